"""Which layers are found, what they are called, and which of their units are dead."""

import math
from itertools import cycle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from testbed.models import CNN, MLP, Transformer

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class Net(nn.Module):
    """Three layers, with any code between them."""

    def __init__(self, between):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        self.between = between

    def forward(self, x):
        return self.out(F.relu(self.b(self.between(self.a(x)))))


class HandWrittenGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.fixture
def watched(loop):
    def train(model, steps=3, call=None, options=None, **how):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        with actlab.watch(model, optimizer, **(options or {})) as run:
            loop(call or model, optimizer, steps, **how)
        return run

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "inputs", "killed"),
    [
        (lambda: MLP(20, 32), lambda: torch.randn(32, 20), {"fc1": [3], "fc2": [], "fc3": [0, 31]}),
        (lambda: CNN(4), lambda: torch.randn(8, 1, 12, 12), {"bn1": [1], "bn2": [], "bn3": [2, 9]}),
        (
            lambda: Transformer(8),
            lambda: torch.randint(100, (4, 8)),
            {"encoder.layers.0.linear1": [5, 6], "encoder.layers.1.linear1": [30]},
        ),
    ],
)
def test_dead_units_are_those_of_hand_written_hooks(build, inputs, killed, loop):
    batches = [(x := inputs(), torch.randint(10, (len(x),))) for _ in range(4)]
    model, draw = build(), cycle(batches).__next__
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with actlab.watch(model, optimizer) as run:
        loop(model, optimizer, 29, draw)
        for name, units in killed.items():  # after the last sampled step
            model.get_submodule(name).bias.data[units] = -50
        loop(model, optimizer, 2, draw)

    fired = dict.fromkeys(killed, False)
    for name in killed:

        def hook(module, args, pre, name=name):
            rows = pre.movedim(1 if pre.ndim == 4 else -1, -1).flatten(0, -2)
            fired[name] = fired[name] | (rows > 0).any(0)

        model.get_submodule(name).register_forward_hook(hook)
    model.train(not isinstance(model, Transformer))  # dropout off, batch statistics on
    for x, _ in batches:
        model(x)
    dead = {
        name.replace("bn", "conv"): (~on).nonzero().flatten().tolist() for name, on in fired.items()
    }
    assert run.dead_units == dead
    assert all(set(k) <= set(d) for k, d in zip(killed.values(), dead.values(), strict=True))
    assert not run.recording.setup.unobserved
    assert run.layers.pre_grad_rms.gt(0).all()


def test_activation_modules_are_named_by_path_and_one_on_the_output_is_no_layer(watched, mlp):
    run = watched(nn.Sequential(mlp(), nn.Sigmoid()))
    layers = [(layer.name, layer.activation, layer.units) for layer in run.recording.setup.layers]
    assert layers == [("0.1", "relu", 16), ("0.3", "tanh", 12)]
    assert run.history.output_squashed.eq(1).all()


@pytest.mark.parametrize(
    ("between", "reference"),
    [
        (torch.relu_, nn.ReLU()),
        (lambda x: x.relu(), nn.ReLU()),
        (lambda x: x.clamp(min=0), nn.ReLU()),
        (lambda x: F.relu(x.view(4, 16, 16), inplace=True).view(64, 16), nn.ReLU()),
        (lambda x: F.relu(x.T).T, nn.ReLU()),
        (lambda x: F.leaky_relu(x, 0.2, inplace=True), nn.LeakyReLU(0.2)),
        (nn.PReLU(), nn.LeakyReLU(0.25)),
        (nn.SiLU(inplace=True), nn.SiLU()),
        (HandWrittenGELU(), nn.GELU("tanh")),
        (HandWrittenGELU().forward, nn.GELU("tanh")),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), nn.GELU()),
        (lambda x: x * torch.sigmoid(x), nn.SiLU()),
        (lambda x: x.mul_(torch.sigmoid(x.clone())), nn.SiLU()),
        (lambda x: x * torch.tanh(F.softplus(x)), nn.Mish()),
        (lambda x: x * F.relu6(x + 3) / 6, nn.Hardswish()),
        (lambda x: torch.where(x > 0, x, 0.2 * x), nn.LeakyReLU(0.2)),
        (lambda x: torch.max(x, torch.zeros_like(x)), nn.ReLU()),
        (lambda x: x * (x > 0).float(), nn.ReLU()),
        (lambda x: F.dropout(x * torch.sigmoid(x), 0.0), nn.SiLU()),
    ],
)
def test_every_spelling_of_an_activation_measures_the_same(between, reference, watched):
    frames = []
    for spelling in (between, reference):
        torch.manual_seed(0)
        frames.append(watched(Net(spelling), 1).recording.frames[0])
    assert len(frames[0].layers["dead"]) == 2
    for name in ("sparsity", "flat", "saturated", "act_std", "pre_mean", "pre_grad_rms", "signal"):
        assert frames[0].layers[name] == pytest.approx(frames[1].layers[name], rel=1e-4), name


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("between", "named"),
    [
        (lambda: lambda x: torch.maximum(x, torch.linspace(0, 1, 16)), "after a is written with"),
        (lambda: torch.jit.script(nn.ReLU()), "inside between"),
        (lambda: torch.jit.trace(lambda x: x.relu(), torch.ones(1)), "input of b comes from"),
    ],
)
def test_what_cannot_be_seen_is_named_and_is_never_healthy(between, named, watched, capsys):
    run = watched(Net(between()), 60)
    assert named in run.recording.setup.unobserved[0]
    assert named in capsys.readouterr().err
    assert run.history.loss.iloc[-1] < 0.3
    assert run.verdict == "undetermined"


def test_an_inline_gelu_is_one_layer_and_is_called_so(watched):
    run = watched(Net(HandWrittenGELU().forward))
    assert [layer.activation for layer in run.recording.setup.layers] == ["gelu", "relu"]


@pytest.mark.slow
def test_calling_forward_directly_is_seen(watched):
    model = Net(torch.tanh)
    run = watched(model, 60, call=model.forward)
    assert (run.recording.names, run.verdict) == (["a", "b"], "healthy")
    assert run.recording.steps[-1] == 60


def test_a_model_without_activations_shows_its_linear_layers(watched):
    def xor():
        x = torch.randn(64, 2)
        return x, (x.prod(1) > 0).long()

    run = watched(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 8), nn.Linear(8, 2)), 30, draw=xor)
    assert (run.recording.names, run.verdict) == (["0", "1"], "no_nonlinearity")


def test_a_model_without_hidden_layers_still_makes_a_run_that_opens(watched):
    run = actlab.load(watched(nn.Linear(8, 3), 20).folder)
    assert run.layers.empty
    assert run.history.loss.notna().all()
    assert "No hidden layer" in run.recording.setup.unobserved[0]


def test_layers_that_come_and_go_fit_every_frame(watched):
    class Growing(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            x = torch.tanh(self.a(x))
            x = F.relu(self.b(x)) if self.calls % 2 == 0 else x
            return self.out(F.elu(self.between(x)) if self.calls > 12 else x)

    run = actlab.load(watched(Growing(nn.Linear(16, 16)), 30).folder)
    assert run.recording.names == ["a", "b"]
    assert np.isnan(run.recording.by_layer("dead")[:4, 1]).tolist() == [True, False, True, False]
    assert run.recording.setup.unobserved == (
        "The elu at between first ran after the layers had been listed.",
    )


def test_a_loop_over_the_same_weights_is_one_layer(watched):
    class Recurrent(Net):
        def forward(self, x):
            h = self.a(x)
            for _ in range(5):
                h = torch.tanh(self.b(h))
            return self.out(h)

    assert watched(Recurrent(None)).recording.names == ["b"]


@pytest.mark.slow
def test_a_filter_gets_a_verdict_on_the_layers_that_it_keeps(watched):
    run = watched(Net(nn.Tanh()), 60, options={"layers": "betw*"})
    assert run.recording.names == ["between"]
    assert (run.recording.setup.unobserved, run.verdict) == ((), "healthy")
    assert "`layers=`" in watched(Net(nn.Tanh()), options={"layers": "no"}).diagnosis.summary


def test_a_flattened_convolution_has_a_unit_for_each_feature(watched):
    conv = nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 64, 7)  # as many channels as the batch has rows
    run = watched(nn.Sequential(*conv, nn.Flatten(), nn.ReLU(), nn.Linear(128, 3)))
    assert run.recording.sizes.tolist() == [128]


def test_the_axis_of_units_can_be_chosen(watched):
    def grouped(x):
        return torch.tanh(x.view(-1, 2, 8)).flatten(1)

    assert watched(Net(grouped)).recording.sizes[0] == 8
    assert watched(Net(grouped), options={"axes": {"a": 1}}).recording.sizes[0] == 2
