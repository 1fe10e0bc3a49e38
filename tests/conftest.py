"""Set-up for the whole suite, and the small model and loop that many tests use."""

import compileall
import gc
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from torch import nn
from torch.nn.modules import module as modules

from actlab.private_torch.compiler import compiler_listeners
from actlab.private_torch.hooks import step_listeners

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the suite runs on every core already
# For the processes that tests start. By default PyTorch's threads spin while they wait for each
# other, which makes a small model up to ten times slower when the cores are busy.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_sessionstart(session):
    """Where Python keeps no bytecode, each process that a test starts would compile the source."""
    is_worker = hasattr(session.config, "workerinput")
    if sys.dont_write_bytecode and not is_worker:
        for folder in ("core", "dashboard"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # later collections need not walk through all that has been imported


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees or changes the user's own runs."""
    monkeypatch.setenv("ACTLAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def nothing_left_behind(capsys):
    """A test that uses this also shows that no hook remains, and that no fault was swallowed."""
    torch.manual_seed(0)
    yield
    assert not (modules._global_forward_pre_hooks or modules._global_forward_hooks)
    assert not modules._has_any_global_hook()
    assert not step_listeners.all and not compiler_listeners.all
    assert torch._C._len_torch_function_stack() == 0
    assert torch._dynamo.eval_frame._stance.stance == "default"
    assert not any("global hooks" in str(entry[1]) for entry in warnings.filters)
    assert "stopped watching" not in capsys.readouterr().err


@pytest.fixture
def mlp():
    def build(*between):
        return nn.Sequential(
            nn.Linear(8, 16), nn.ReLU(), *between, nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 3)
        )

    return build


@pytest.fixture
def batch():
    """Fresh rows whose class is the largest of their first three inputs."""

    def draw(rows=64):
        x = torch.randn(rows, 8)
        return x, x[:, :3].argmax(1)

    return draw


@pytest.fixture
def loop(batch):
    def train(model, optimizer, steps, draw=batch, loss=F.cross_entropy):
        losses = []
        for _ in range(steps):
            x, y = draw()
            error = loss(model(x), y)
            optimizer.zero_grad()
            error.backward()
            optimizer.step()
            losses.append(error.item())
        return losses

    return train


@pytest.fixture
def by_hand():
    """The measures of `mlp` on one batch, from retained gradients."""

    def measure(model, x, y):
        pres, h = [], x
        for module in model:
            h = module(h)
            if isinstance(module, nn.Linear):
                pres.append(h)
        total = F.cross_entropy(h, y, reduction="sum")
        weights = [module.weight for module in model if isinstance(module, nn.Linear)]
        grads = torch.autograd.grad(total, pres + weights)
        return {
            "loss": total.item() / len(x),
            "pre_grad_rms": [g.square().mean().sqrt().item() for g in grads[:2]],
            "grad_norm": [g.norm().item() / len(x) for g in grads[3:5]],
            "weight_norm": [w.norm().item() for w in weights[:2]],
            "act_mean": [pres[0].relu().mean().item(), pres[1].tanh().mean().item()],
            "sparsity": [(pres[0] <= 0).float().mean().item(), 0],
            "rows": [len(x)] * 2,
            "output_peak": h.abs().max().item(),
            "output_pre_grad_rms": grads[2].square().mean().sqrt().item(),
            "output_grad_norm": grads[5].norm().item() / len(x),
            "score": (h.argmax(1) == y).float().mean().item(),
        }

    return measure


@pytest.fixture
def agrees():
    def check(frame, expected, rel=1e-4, without=()):
        found = frame.overall | frame.layers
        for name in expected.keys() - set(without):
            assert found[name] == pytest.approx(expected[name], rel=rel, abs=rel / 10), name

    return check
