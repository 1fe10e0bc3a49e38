"""`revive` recycles lost units, and refuses where it cannot tell which weights are theirs."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6)
        self.gate, self.up, self.out = nn.Linear(24, 10), nn.Linear(24, 10), nn.Linear(10, 3)
        self.norm.bias.data[[1, 4]] = -50
        self.gate.bias.data[7] = -500

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2).flatten(1)
        return self.out(F.silu(self.gate(x)) * self.up(x))


def draw():
    x = torch.randn(64, 1, 6, 6)
    return x, x.flatten(1)[:, :3].argmax(1)


def test_lost_units_come_back_and_the_answers_stay(loop):
    model, x = CNN(), draw()[0]
    optimizer = torch.optim.Adam(model.parameters())
    with actlab.watch(model) as run:
        loop(model, optimizer, 5, draw)
    wiring = [layer.wiring for layer in run.recording.setup.layers]
    assert [(wires.fed_by, wires.read_by) for wires in wiring] == [
        (("conv.weight",), ("gate.weight", "up.weight")),
        (("gate.weight", "up.weight"), ("out.weight",)),
    ]
    optimizer.state[model.conv.weight]["exp_avg"] += 1
    answers, kept, random = model(x), model.conv.weight[0].clone(), torch.get_rng_state()
    assert actlab.revive(model, run, optimizer) == {"conv": [1, 4], "gate": [7]}
    torch.testing.assert_close(model(x), answers)
    assert model.conv.weight[0].equal(kept) and random.equal(torch.get_rng_state())
    moments = optimizer.state[model.conv.weight]["exp_avg"].flatten(1).any(1)
    assert moments.tolist() == [True, False, True, True, False, True]
    assert actlab.inspect(model, [x]).dead_units == {"conv": [], "gate": []}
    loop(model, optimizer, 3, draw)
    assert model.out.weight[:, 7].all() and model.gate.weight[0, 4:8].all()


def test_a_network_that_had_died_learns_again(loop):
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    )
    model[0].bias.data[:], model[2].bias.data[:] = -20, -20
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with actlab.watch(model) as run:
        assert min(loop(model, optimizer, 50)) > 1
        actlab.revive(model, run, optimizer)
        assert loop(model, optimizer, 100)[-1] < 0.3


def revive_after_inspecting(model, x):
    """Kill the first unit, and return the weights that it is revived with."""
    model[0].bias.data[0] = -99
    assert actlab.revive(model, actlab.inspect(model, x, quiet=True))["1"] == [0]
    return model[0].weight[0].detach().clone()


def test_each_revival_draws_new_weights_and_leaves_the_random_state():
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3))
    x, random_state = torch.randn(256, 8), torch.get_rng_state()
    draws = [revive_after_inspecting(model, x) for _ in range(3)]
    assert len({tuple(weights.tolist()) for weights in draws}) == 3
    assert random_state.equal(torch.get_rng_state())


def test_equal_replicas_get_equal_weights_whatever_their_random_state_and_buffers():
    model, x = CNN(), draw()[0]
    replica, before = deepcopy(model), model.conv.weight.detach().clone()
    replica.norm.running_mean += 0.01  # under DDP, each rank has statistics of its own
    run = actlab.inspect(model, [x])
    actlab.revive(model, run)
    torch.manual_seed(1)
    actlab.revive(replica, run)
    assert not model.conv.weight.equal(before)
    assert all(map(torch.equal, model.parameters(), replica.parameters()))


class Wired(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.a, self.b, self.c = how, nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm, self.raw = nn.LayerNorm(8), nn.Parameter(torch.randn(8, 8))
        self.a.bias.data[0] = -99

    def forward(self, x):
        return self.c(self.how(self, x))


@pytest.mark.parametrize(
    ("how", "why"),
    [
        (lambda m, x: (h := F.relu(m.a(x))) + m.b(h), "go through add"),
        (lambda m, x: F.relu(m.b(x) + m.a(x)), "not fed by one row"),
        (lambda m, x: (z := m.a(x)) + m.b(F.relu(z)), "used elsewhere"),
        (lambda m, x: m.norm(F.relu(m.a(x))), "go through layer_norm"),
        (lambda m, x: F.relu(m.a(x)) @ m.raw, "raw is not of a plain linear layer"),
        (lambda m, x: F.relu(m.a(x)).mT, "does not read it unit by unit"),
        (lambda m, x: F.relu(m.norm(m.a(x))), "share the statistics of a norm"),
        (lambda m, x: m.b(F.relu(m.a(x))) + m.b(x), "b.weight is applied to something else"),
        (lambda m, x: F.linear(m.b(F.relu(m.a(x))), m.a.weight.T), "a.weight is applied to"),
        (lambda m, x: F.max_pool1d(F.relu(m.a(x)), 3, 1, 1), "go through max_pool1d"),
        (lambda m, x: F.relu(m.a(x)).mean(2), "go through mean"),
    ],
)
def test_it_refuses_where_it_cannot_tell_whose_weights_are_whose(how, why):
    model = Wired(how)
    run, before = actlab.inspect(model, [torch.randn(32, 8, 8)]), model.a.weight.clone()
    with pytest.raises(actlab.InputError, match=why):
        actlab.revive(model, run)
    assert model.a.weight.equal(before)


def test_the_run_must_be_of_this_model():
    run = actlab.inspect(CNN(), [draw()[0]])
    with pytest.raises(actlab.InputError, match=r"has no parameter conv.weight"):
        actlab.revive(nn.Linear(2, 2), run)
