"""Losses are picked up with their targets, and judged against the best constant guess."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

ROWS = 60
CLASSES = torch.tensor([0, 0, 0, 1, 1, 2] * 10)
BITS = (CLASSES[:, None] == 1).float()
NUMBERS = torch.linspace(0, 2, ROWS)[:, None] ** 3
WEIGHTS = torch.tensor([1.0, 2.0, 5.0])

LOSSES = {
    "cross_entropy": (3, lambda out: F.cross_entropy(out, CLASSES)),
    "cross_entropy ignoring": (3, lambda out: F.cross_entropy(out, CLASSES, ignore_index=1)),
    "cross_entropy weighted and smoothed": (
        3,
        lambda out: F.cross_entropy(out, CLASSES, WEIGHTS, label_smoothing=0.2),
    ),
    "cross_entropy of shares": (
        3,
        lambda out: F.cross_entropy(out, (NUMBERS * WEIGHTS).softmax(1)),
    ),
    "cross_entropy as nll": (3, lambda out: nn.NLLLoss()(out.log_softmax(1), CLASSES)),
    "binary_cross_entropy": (1, lambda out: nn.BCELoss()(out.sigmoid(), BITS)),
    "binary_cross_entropy_with_logits": (
        1,
        lambda out: F.binary_cross_entropy_with_logits(out, BITS, pos_weight=WEIGHTS[2:]),
    ),
    "mse": (1, lambda out: F.mse_loss(out.squeeze(1), NUMBERS.squeeze(1))),
    "mse swapped": (1, lambda out: F.mse_loss(NUMBERS, out)),
    "mse written out": (1, lambda out: ((out - NUMBERS) ** 2).mean()),
    "l1": (1, lambda out: F.l1_loss(out, NUMBERS)),
    "smooth_l1": (1, lambda out: F.smooth_l1_loss(out, NUMBERS, beta=0.1)),
    "huber": (1, lambda out: nn.HuberLoss(delta=3.0)(out, NUMBERS)),
}


def first_frame(outputs, loss):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        error = loss(model(torch.randn(ROWS, 4)))
        error.backward()
        optimizer.step()
    return run, run.recording.frames[0], error.item()


@pytest.mark.parametrize("case", LOSSES)
def test_the_constant_loss_is_what_a_trained_constant_reaches(case):
    outputs, loss = LOSSES[case]
    run, frame, value = first_frame(outputs, loss)

    guess = torch.zeros(1, outputs, requires_grad=True)
    search = torch.optim.LBFGS([guess], max_iter=50, line_search_fn="strong_wolfe")

    def attempt():
        search.zero_grad()
        error = loss(guess.expand(ROWS, -1))
        error.backward()
        return error

    search.step(attempt)
    assert run.recording.setup.loss == case.split()[0]
    assert len(run.recording.setup.classes) == ("cross" in case) * max(2, outputs)
    assert frame.overall["loss"] == pytest.approx(value)
    assert frame.overall["constant_loss"] == pytest.approx(attempt().item(), rel=0.01)


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (3, lambda out, **how: F.cross_entropy(out, CLASSES, WEIGHTS, ignore_index=0, **how)),
        (3, lambda out, **how: F.mse_loss(out, NUMBERS * WEIGHTS, **how)),
    ],
)
def test_a_sum_reads_as_the_mean(outputs, loss):
    _, mean, _ = first_frame(outputs, loss)
    _, total, _ = first_frame(outputs, lambda out: loss(out, reduction="sum"))
    assert total.overall == pytest.approx(mean.overall, rel=1e-5, nan_ok=True)
    assert total.layers["pre_grad_rms"] == pytest.approx(mean.layers["pre_grad_rms"], rel=1e-5)


def test_a_few_rows_of_many_classes_do_not_flatter_the_constant_guess():
    _, frame, _ = first_frame(5000, lambda out: F.cross_entropy(out, torch.arange(ROWS)))
    assert frame.overall["constant_loss"] == pytest.approx(math.log(5000))


def test_a_batch_with_every_target_ignored_is_no_divergence():
    run, frame, _ = first_frame(3, lambda out: F.cross_entropy(out, torch.full((ROWS,), -100)))
    assert run.status == "finished"
    assert math.isnan(frame.overall["loss"])


def test_a_loss_computed_inside_the_model_is_found(mlp, batch):
    class WithLabels(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, *, x, labels):
            return {"loss": F.cross_entropy(self.body(x), labels)}

    model = WithLabels()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with actlab.watch(model, optimizer) as run:
        for _ in range(50):
            x, y = batch()
            optimizer.zero_grad()
            model(x=x, labels=y)["loss"].backward()
            optimizer.step()
    last = run.history.iloc[-1]
    assert (run.verdict, last.step) == ("healthy", 50)
    assert last.input_rms == pytest.approx(1, abs=0.05)
    assert last.linear_loss < last.constant_loss / 2


@pytest.mark.parametrize("when", ["before the step", "after the step"])
def test_a_logged_loss_belongs_to_its_own_step(when, mlp, batch):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        for step in range(30):
            model(batch()[0]).square().mean().backward()
            if when == "before the step":
                run.log(loss=torch.tensor(100.0 + step))
            optimizer.step()
            if when == "after the step":
                run.log(loss=100 + step)
            if step == 20:
                run.log(val_loss=0.5, val_score=0.75)
    history = run.history.set_index("step")
    assert history.loss.tolist() == [100 + min(step, 29) for step in history.index]
    following = history.index[history.index > 20][0]
    assert history.val_score.dropna().to_dict() == {following: 0.75, 30: 0.75}
    with pytest.raises(actlab.InputError, match="val_loss: expected a single number"):
        run.log(val_loss=torch.ones(3))
