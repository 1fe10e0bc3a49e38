"""Another seed gives a module other starting weights, drawn as its own were."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from actlab import Task

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def start(model, seed, inputs=8):
    """The model that a run with this seed starts from."""
    task = Task(model, (torch.randn(4, inputs), torch.zeros(4)), lambda y, _: y.sum(), seed=seed)
    return task.trained({})


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Raw(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.w = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x @ self.w


class Table(nn.Embedding):
    def forward(self, x):
        return super().forward((x > 0).long())


def linear():
    return nn.Linear(8, 8)


LAYERS = {
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "orthogonal by Cayley": lambda: parametrizations.orthogonal(
        linear(), orthogonal_map="cayley", use_trivialization=False
    ),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "parametrised": lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    "raw matrix": lambda: Raw(8, 5),
    "raw column": lambda: Raw(8, 1),
    "raw vector": lambda: Raw(8),
    "embedding": lambda: Table(2, 8),
    "recurrent cell": lambda: nn.GRUCell(8, 8),
    "transposed convolution": lambda: nn.ConvTranspose1d(4, 2, 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_seed_starts_elsewhere(name):
    model, x = LAYERS[name]().eval(), torch.randn(4, 8)
    first, second, third, again = (start(model, seed)(x) for seed in (0, 1, 2, 1))
    torch.testing.assert_close(first, model(x))
    assert torch.equal(second, again)
    for one, other in [(first, second), (first, third), (second, third)]:
        assert not torch.allclose(one, other, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "weight_norm",
        "old weight_norm",
        "spectral_norm",
        "old spectral_norm",
        "orthogonal",
        "pruned",
    ],
)
def test_each_unit_keeps_its_weights_in_another_order(name):
    model = LAYERS[name]().eval()
    before, after = ((m(torch.eye(8)) - m.bias).T for m in (model, start(model, 1)))
    torch.testing.assert_close(after.sort().values, before.sort().values, rtol=1e-4, atol=1e-4)
    if name == "pruned":
        assert torch.equal(after == 0, before == 0)


def test_frozen_weights_stay_and_tied_ones_stay_tied(rows):
    model = nn.Sequential(linear().requires_grad_(False), linear(), linear())
    model[2].weight = model[1].weight
    other = Task(model, rows, F.cross_entropy, seed=1).trained({})
    assert torch.equal(other[0].weight, model[0].weight)
    assert other[2].weight is other[1].weight
