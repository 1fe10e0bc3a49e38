"""The table of operations, and the origins that follow from it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.capture import ModuleIndex, Tracer, operations

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.fc1, self.fc2, self.between = nn.Linear(4, 8), nn.Linear(8, 8), between

    def forward(self, x):
        self.a = self.fc1(x)
        self.h = self.between(self.a)
        return self.fc2(self.h)


def test_origins_along_a_pass():
    model = Net(torch.relu)
    with Tracer(ModuleIndex(model)) as tracer:
        output = model(torch.randn(5, 4))
    a, h, b = map(tracer.passes[-1].provenance.get, (model.a, model.h, output))
    assert (a.weight, a.order, a.ancestors, a.units) == ("fc1.weight", 1, 0b010, 8)
    assert (a.pre_activation, h.pre_activation, h.order) == (True, False, 1)
    assert [site.activation for site in h.sites] == ["relu"]
    assert (b.weight, b.order, b.ancestors, b.sites) == ("fc2.weight", 2, 0b110, frozenset())


def test_one_row_adds_an_operation(monkeypatch):
    def unrevivable_reason():
        operations.operation_named.cache_clear()
        model = Net(lambda a: F.feature_alpha_dropout(a.relu()))
        (layer,) = actlab.inspect(model, torch.randn(5, 4)).recording.setup.layers
        return layer.wiring.unrevivable_reason

    monkeypatch.delitem(operations.OPERATIONS, "feature_alpha_dropout", raising=False)
    assert "go through feature_alpha_dropout" in unrevivable_reason()
    with monkeypatch.context() as patch:
        patch.setitem(operations.OPERATIONS, "feature_alpha_dropout", operations.DROPOUT)
        assert unrevivable_reason() == ""
    operations.operation_named.cache_clear()


def test_every_row_names_an_operation_of_torch():
    homes = torch, torch.Tensor, F
    names = {name.strip("_") for home in homes for name in dir(home)}
    names.add(F.logsigmoid.__name__)
    assert operations.OPERATIONS.keys() - names == {"grouped_mm_fallback"}  # of `transformers`


def squared_in_place(a):
    h = a.relu().clone()
    h **= 2
    return h


@pytest.mark.parametrize(
    ("spelling", "usual"),
    [
        (lambda a: a.swapdims(0, 1).relu().swapdims(0, 1), torch.relu),
        (lambda a: a.expand(5, 8).relu().broadcast_to(5, 8), torch.relu),
        (lambda a: a.half().relu().float(), torch.relu),
        (lambda a: a.bfloat16().double().relu().type(torch.float32), torch.relu),
        (lambda a: a.cpu().relu().type_as(a), torch.relu),
        (lambda a: F.feature_alpha_dropout(a.relu()), torch.relu),
        (lambda a: torch.concatenate([a, a]).relu(), lambda a: torch.cat([a, a]).relu()),
        (lambda a: torch.hstack([a]).relu(), lambda a: torch.cat([a], 1).relu()),
        (squared_in_place, lambda a: a.relu().square()),
        (lambda a: a.divide(a.absolute() + 1), lambda a: a / (a.abs() + 1)),
        (lambda a: a.subtract(a.clamp_max(0)), lambda a: a - a.clamp(max=0)),
        (lambda a: a * a.greater(0), lambda a: a * (a > 0)),
        (lambda a: a.negative().arctan(), lambda a: a.neg().atan()),
        (lambda a: a.adjoint().relu().adjoint().reshape_as(torch.empty(5, 8)), torch.relu),
        (lambda a: torch.rrelu(a, 0.8, 0.9), lambda a: F.rrelu(a, lower=0.8, upper=0.9)),
        (lambda a: a.arcsinh(), lambda a: a.asinh()),
    ],
)
def test_other_spellings_give_the_same_layer(spelling, usual):
    def described(between):
        setup = actlab.inspect(Net(between), torch.randn(5, 4)).recording.setup
        (layer,) = setup.layers
        return layer.activation, layer.units, layer.curve.segments, layer.wiring, setup.unobserved

    assert described(spelling) == described(usual)
