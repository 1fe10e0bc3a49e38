"""The pasted lines that clip, warm up and hold the learning rate, in loops unlike our own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab import Task


def paste(model, optimizer, data, *, scheduled=False, **changes):
    task = Task(model, data, F.cross_entropy, optimizer, **changes)
    task.source.scheduled = scheduled
    exec(task.edit().code, {"torch": torch, "nn": nn, "model": model, "optimizer": optimizer})


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaling", ["none", "scaled", "unscaled by hand"])
def test_clipping_limits_the_true_gradient(fused, scaling, mlp, rows):
    model = mlp()
    trained = [*model.parameters()][2:]  # the first layer's gradients are never unscaled
    optimizer = torch.optim.SGD(trained, 1.0, fused=fused)
    paste(model, optimizer, rows, clip=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=scaling != "none")
    before = weights(model)
    scaler.scale(F.cross_entropy(model(rows[0]), rows[1])).backward()
    if scaling == "unscaled by hand":
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert float((weights(model) - before).norm()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_clipping_reaches_the_gradients_of_a_closure(by_keyword, mlp, rows):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    paste(model, optimizer, rows, clip=0.01)

    def closure():
        loss = F.cross_entropy(model(rows[0]), rows[1])
        loss.backward()
        return loss

    before = weights(model)
    loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert loss > 0
    assert float((weights(model) - before).norm()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_skipped_step_does_not_count_towards_the_warm_up(fused, scheduled, mlp, rows):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 5.0, fused=fused)
    paste(model, optimizer, rows, scheduled=scheduled, lr=0.4, warmup=4)
    scaler = torch.amp.GradScaler("cpu")
    bias, rates = model[-1].bias, []
    for gradient in [torch.inf, 1, torch.inf, torch.inf, 1, 1, 1, 1]:
        if scheduled:
            optimizer.param_groups[0]["lr"] = 5.0
        before = bias[0].item()
        optimizer.zero_grad()
        scaler.scale(bias[0] * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        rates.append(before - bias[0].item())
    assert rates == pytest.approx([0, 0.1, 0, 0, 0.2, 0.3, 0.4, 0.4], abs=1e-6)


def test_a_held_rate_covers_the_groups_that_a_change_adds(mlp, rows):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, 1.0)
    paste(model, optimizer, rows, scheduled=True, lr=0.1, unfreeze=True)
    for group in optimizer.param_groups:
        group["lr"] = 7.0
    optimizer.step()
    first, second, *added = (group["lr"] for group in optimizer.param_groups)
    assert (first, second, set(added)) == (0.05, 0.1, {0.05})


class Logging(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_a_subclass_that_calls_its_parent_counts_each_step_once(mlp, rows):
    model = mlp()
    torch.optim.SGD(model.parameters())  # which makes the parent's `step` run the hooks too
    optimizer = Logging(model.parameters(), 1.0)
    paste(model, optimizer, rows, warmup=4)
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_run_warms_up_towards_a_rate_that_changes_on_the_way(scheduled, mlp, listed):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    changes = {"lr": 0.4, "warmup": 4, "events": [{"step": 2, "lr": 0.2}]}
    task = Task(model, listed, F.cross_entropy, optimizer, steps=5, **changes)
    task.source.scheduled = scheduled
    trained = actlab.train(task, frames=2).model()
    for rate, (x, y) in zip([0.1, 0.2, 0.15, 0.2, 0.2], listed, strict=False):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(weights(trained), weights(model))
