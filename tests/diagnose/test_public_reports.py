"""Networks that people asked for help with, rebuilt as ordinary loops."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import make_circles
from torch import nn

import actlab
from testbed import plain

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

SGD, Adam = torch.optim.SGD, torch.optim.Adam


def network(sizes, activation, output=None, init=nn.init.xavier_uniform_):
    modules = []
    for fans in pairwise(sizes):
        linear = nn.Linear(*fans)
        init(linear.weight)
        nn.init.zeros_(linear.bias)
        modules += [linear, activation()]
    return nn.Sequential(*modules[:-1], *([output] if output else []))


def watch(model, x, y, loss, optimizer, lr, steps, batch=None):
    optimizer = optimizer(model.parameters(), lr)
    with actlab.watch(model, optimizer) as run:
        for _ in range(steps):
            rows = torch.randperm(len(x))[:batch]
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
    assert not run.recording.setup.unobserved
    return run


def test_a_parabola_with_large_targets():
    """Stack Overflow 48934338."""
    x = torch.linspace(0, 4.9, 50)[:, None]
    run = watch(network([1, 50, 30, 1], nn.ReLU), x, 5 * x**2, F.mse_loss, SGD, 0.1, 500, 32)
    assert run.verdict in ("dying_units", "exploding_gradients", "unscaled_data")


def test_xor_with_adam_at_rate_one():
    """FluxML/Flux.jl issue 1352."""
    x = torch.randint(2, (1000, 2)).float()
    y = (x[:, :1] != x[:, 1:]).float()
    run = watch(network([2, 5, 10, 5, 1], nn.ReLU), x, y, F.mse_loss, Adam, 1.0, 300)
    assert run.verdict == "dying_units"


@pytest.mark.slow
def test_eight_sigmoid_layers():
    """AutoTrainer's demo case."""
    x, y = (torch.tensor(a).float() for a in make_circles(700, noise=0.1, random_state=0))
    model = network([2, *[5] * 8, 1], nn.Sigmoid, nn.Sigmoid(), nn.init.kaiming_uniform_)
    run = watch(model, x, y[:, None], F.binary_cross_entropy, Adam, 0.001, 600, 128)
    assert run.verdict == "vanishing_gradients"


@pytest.mark.slow
def test_a_softmax_over_one_unit():
    """Stack Overflow 34311586."""
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([[0.0], [1], [1], [0]])
    small = partial(nn.init.uniform_, a=-0.05, b=0.05)
    model = network([2, 2, 3, 1], nn.Sigmoid, nn.Softmax(1), small)
    assert watch(model, x, y, F.mse_loss, SGD, 0.001, 100).verdict == "output_activation"


def test_a_sigmoid_output_for_targets_up_to_103():
    """Stack Overflow 48221692."""
    x = torch.linspace(-10, 10, 201)[:, None]
    model = network([1, 5, 1], nn.Sigmoid, nn.Sigmoid())
    assert watch(model, x, x**2 + 3, F.mse_loss, SGD, 0.01, 1000).verdict == "output_activation"


def test_thirty_five_small_steps():
    """Stack Overflow 50306988."""
    y = torch.arange(200) // 100
    x = 0.2 + 0.2 * torch.rand(200, 2) + 0.3 * y[:, None]
    run = watch(network([2, 2, 2], nn.Sigmoid), x, y, F.cross_entropy, Adam, 0.001, 35, 32)
    assert run.verdict == "slow_learning"


def test_a_softmax_before_cross_entropy_is_a_warning():
    x, y, _, _ = plain.rows({"dataset": "digits"}, 0)
    model = network([64, 64, 10], nn.ReLU, nn.Softmax(1))
    run = watch(model, x, y, nn.CrossEntropyLoss(), Adam, 0.001, 400, 64)
    assert run.verdict == "healthy"
    assert ("output_activation", "warning") in [(f.kind, f.severity) for f in run.findings]


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_targets_that_broadcast_are_not_blamed_on_activations():
    x = torch.randn(500, 3)
    run = watch(network([3, 32, 1], nn.ReLU), x, x.sum(1), nn.MSELoss(), Adam, 0.01, 200, 64)
    assert run.history.broadcast.eq(1).all()
    assert run.verdict == "wrong_loss"
    assert "(N, 1)" in run.findings[0].message
