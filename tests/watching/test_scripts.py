"""What scripts do around their training: parts, resets, new heads, new tasks and exports."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.watching.discovery import Discovery

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


def adam(*parts):
    return torch.optim.Adam([own for part in parts for own in part.parameters()], 0.02)


def test_parts_under_one_optimizer_are_one_model(loop):
    encoder, head = nn.Sequential(nn.Linear(8, 32), nn.ReLU()), nn.Linear(32, 3)
    found = Discovery("train.py", lambda: [*encoder.modules(), head])
    found.on_optimizer(optimizer := adam(encoder, head))
    loop(lambda x: head(encoder(x)), optimizer, 120)
    found.finish(stopped=False)
    (run,) = found.runs
    assert (run.recording.names, run.verdict) == (["Sequential.1"], "healthy")


def test_a_training_after_one_that_diverged_is_a_new_run(mlp, loop):
    model = mlp()
    found = Discovery("train.py", lambda: list(model.modules()))
    start = copy.deepcopy(model.state_dict())
    for make in (lambda: torch.optim.SGD(model.parameters(), 1e38), lambda: adam(model)):
        model.load_state_dict(start)
        found.on_optimizer(optimizer := make())
        loop(model, optimizer, 120)
    found.finish(stopped=False)
    assert [run.learning for run in found.runs] == ["diverged", "learnt"]


@pytest.mark.parametrize("kept_at", [0, 140])
def test_weights_loaded_after_the_last_step_are_not_blamed_on_the_steps(kept_at, mlp, loop):
    model = mlp()
    with actlab.watch(model) as run:
        loop(model, optimizer := adam(model), kept_at)
        kept = copy.deepcopy(model.state_dict())
        loop(model, optimizer, 150 - kept_at)
        model.load_state_dict(kept)
    assert run.verdict == ("healthy" if kept_at else "undetermined")
    assert ("Other weights were loaded" in run.diagnosis.summary) != bool(kept_at)


def test_steps_go_on_counting_after_a_new_head(mlp, loop):
    model = mlp()
    with actlab.watch(model) as run:
        loop(model, adam(model), 40)
        model[-1] = nn.Linear(model[-1].in_features, 3)
        loop(model, adam(model), 100)
    assert (run.history.step.iloc[-1], run.verdict) == (140, "healthy")


@pytest.mark.slow
def test_the_last_frame_is_of_the_last_of_many_short_tasks(mlp, loop):
    model, rules = mlp(), torch.randn(12, 8, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with actlab.watch(model) as run:
        for rule in rules:
            loop(model, optimizer, 100, lambda r=rule: (x := torch.randn(32, 8), (x @ r).argmax(1)))
    x = torch.randn(4096, 8)
    true = F.cross_entropy(model(x), (x @ rules[-1]).argmax(1)).item()
    assert run.history.loss.iloc[-1] == pytest.approx(true, rel=0.3)


@pytest.mark.filterwarnings("ignore")
def test_exporting_the_model_is_no_pass(mlp, loop):
    model = mlp()
    with actlab.watch(model, every=1) as run:
        loop(model, adam(model), 40)
        torch.export.export(model, (torch.randn(2, 8),))
    assert (run.status, run.recording.setup.unobserved) == ("finished", ())


def test_the_loops_own_warning_is_shown_once(mlp, loop):
    model = mlp()
    optimizer = adam(model)
    with warnings.catch_warnings(record=True, action="default") as shown, actlab.watch(model):
        for _ in range(60):
            loop(model, optimizer, 1)
            warnings.warn("mine", stacklevel=1)
    assert [str(own.message) for own in shown].count("mine") == 1
