"""The numbers are right however the training loop is written."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


@pytest.fixture
def one_step(mlp, batch, by_hand):
    """Watches `step(model, optimizer, x, y)`; returns the run, and the right first frame."""

    def watch(step, model=None, optimizer=torch.optim.SGD):
        model, (x, y) = model or mlp(), batch()
        expected = by_hand(model, x, y)
        optimizer = optimizer(model.parameters(), 0.1)
        with actlab.watch(model, optimizer) as run:
            step(model, optimizer, x, y)
        assert not run.recording.setup.unobserved
        return run, expected, by_hand(model, x, y)

    return watch


def plain(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def summed(model, optimizer, x, y):
    nn.CrossEntropyLoss(reduction="sum")(model(x), y).backward()
    optimizer.step()


def unreduced(model, optimizer, x, y):
    F.cross_entropy(model(x), y, reduction="none").mean().backward()
    optimizer.step()


def clipped(model, optimizer, x, y):
    F.nll_loss(model(x).log_softmax(1), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()


def closure(model, optimizer, x, y):
    optimizer.step(lambda: F.cross_entropy(model(x), y).backward())


def validated(model, optimizer, x, y):
    with torch.no_grad():
        F.cross_entropy(model(x + 100), y)
    F.cross_entropy(model(x - 100), y)  # someone forgot no_grad
    loss = F.cross_entropy(model(x), y)
    with torch.inference_mode():
        model(x * 100)
    model(x * 7)
    loss.backward()
    optimizer.step()


def checkpointed(model, optimizer, x, y):
    F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()
    optimizer.step()


def attacked(model, optimizer, x, y):
    other = (x + 1).requires_grad_()
    torch.autograd.grad(F.cross_entropy(model(other), y), other)
    torch.autograd.backward(F.cross_entropy(model(x), y))
    optimizer.step()


def scaled(model, optimizer, x, y):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.step(optimizer)


@pytest.mark.parametrize(
    "step", [plain, summed, unreduced, clipped, closure, validated, checkpointed, attacked, scaled]
)
def test_first_and_last_frames_agree_with_retained_gradients(step, one_step, agrees):
    run, before, after = one_step(step)
    assert run.recording.steps.tolist() == [0, 1]
    agrees(run.recording.frames[0], before)
    agrees(run.recording.frames[1], after)


@pytest.mark.parametrize("divisor", [1, 4])
def test_accumulation_reads_as_one_batch(divisor, one_step, agrees):
    def step(model, optimizer, x, y):
        for part, labels in zip(x.chunk(4), y.chunk(4), strict=True):
            (F.cross_entropy(model(part), labels) / divisor).backward()
        optimizer.step()

    run, before, _ = one_step(step)
    agrees(run.recording.frames[0], before)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_steps_that_the_scaler_skips(fused, one_step, agrees):
    def step(model, optimizer, x, y):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
        while not scaler.state_dict()["_growth_tracker"]:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2**25

    run, before, after = one_step(step, optimizer=lambda *a: torch.optim.SGD(*a, fused=fused))
    assert (run.recording.steps.tolist(), run.status) == ([0, 1], "finished")
    agrees(run.recording.frames[0], before, rel=0.02, without=["score"])
    agrees(run.recording.frames[1], after, rel=0.02, without=["score", "rows"])


def test_a_checkpoint_is_not_upset_by_slopes_taken_inside_it(mlp, one_step, agrees):
    class Doubled(nn.Module):
        def forward(self, x):
            return 2 * torch.relu(x / 2)

    model = mlp()
    model[1] = Doubled()
    run, before, _ = one_step(checkpointed, model)
    agrees(run.recording.frames[0], before)


def test_a_reentrant_checkpoint_leaves_inner_gradients_missing(one_step, agrees):
    def step(model, optimizer, x, y):
        F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), y).backward()
        optimizer.step()

    run, before, _ = one_step(step)
    first = run.recording.frames[0]
    agrees(first, before, without=["pre_grad_rms", "output_pre_grad_rms"])
    assert all(map(math.isnan, first.layers["pre_grad_rms"]))


def test_a_hand_written_loss_is_unscaled(one_step, agrees):
    def step(model, optimizer, x, y):
        loss = -model(x).log_softmax(1)[range(len(y)), y].sum() / len(y)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss / 4).backward()
        scaler.step(optimizer)

    run, before, after = one_step(step)
    agrees(run.recording.frames[0], before, without=["score"])
    agrees(run.recording.frames[1], after, without=["score"])


def test_update_ratio_is_the_step_before_each_frame(mlp, loop):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ratios = [math.nan]
    with actlab.watch(model, optimizer, steps=40) as run:
        for _ in range(40):
            before = model[0].weight.detach().clone()
            loop(model, optimizer, 1)
            ratios.append(((model[0].weight - before).norm() / model[0].weight.norm()).item())
    expected = [ratios[step] for step in run.recording.steps]
    found = run.recording.by_layer("update_ratio")[:, 0]
    assert found == pytest.approx(expected, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("given", ["compiled", "original"])
@pytest.mark.slow
def test_a_compiled_model_keeps_one_graph(given, mlp, loop):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    model = mlp()
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend=backend)
    runs = []
    for watched, called in ((compiled if given == "compiled" else model, compiled), (twin, twin)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(watched.parameters(), 0.1)
        with actlab.watch(watched, optimizer) as run:
            loop(called, optimizer, 100)
        runs.append(run)
    assert len(graphs) == 1
    assert len(calls) > 50
    assert runs[0].layers.equals(runs[1].layers)


@pytest.mark.slow
def test_a_compiled_training_step_is_watched_too(mlp, batch):
    torch.compiler.reset()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    @torch.compile(backend="eager")
    def step(x, y):
        optimizer.zero_grad()
        plain(model, optimizer, x, y)

    with actlab.watch(model, optimizer) as run:
        for _ in range(60):
            step(*batch())
    assert (run.verdict, run.recording.steps[-1]) == ("healthy", 60)
    assert run.layers.pre_grad_rms.gt(0).all()
