"""The classifier of outputs and targets, and the scores that rest on it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.probe.targets import TargetKind, TargetLayout, classify

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

INDICES, ONE_HOT, BINARY, NUMBERS = TargetKind
CLASSES = torch.tensor([0, 2, 1, 2, 0, 1])
ROWS = F.one_hot(CLASSES).float()
SMOOTHED = 0.7 * ROWS + 0.1
BITS = torch.tensor([0.0, 1, 1, 0, 1, 0])
LABEL_SETS = torch.stack([BITS, BITS, 1 - BITS], 1)
TOKENS = CLASSES.view(2, 3)
PIXELS = CLASSES.view(1, 2, 3)
BCE = "binary_cross_entropy"

# The outputs' shape, the target, the loss, and the kind and axis to be found.
CASES = {
    "indices": ((6, 3), CLASSES, "", (INDICES, 1)),
    "indices in a column": ((6, 3), CLASSES[:, None], "", (INDICES, 1)),
    "indices as floats": ((6, 3), CLASSES.float(), "", (INDICES, 1)),
    "indices with padding": ((6, 3), CLASSES.where(CLASSES > 0, -100), "", (INDICES, 1)),
    "indices beyond the classes": ((6, 2), CLASSES, "", None),
    "one unbatched example": ((3,), CLASSES[1], "cross_entropy", (INDICES, 0)),
    "one logit under cross-entropy": ((6, 1), 0 * CLASSES, "cross_entropy", (INDICES, 1)),
    "tokens": ((2, 3, 5), TOKENS, "", (INDICES, 2)),
    "tokens, classes first": ((2, 5, 3), TOKENS, "", (INDICES, 1)),
    "tokens, either axis": ((2, 3, 3), TOKENS, "", (INDICES, 2)),
    "tokens, either axis, under a loss": ((2, 3, 3), TOKENS, "nll_loss", (INDICES, 1)),
    "pixels": ((1, 4, 2, 3), PIXELS, "", (INDICES, 1)),
    "one-hot": ((6, 3), ROWS, "", (ONE_HOT, 1)),
    "one-hot integers": ((6, 3), ROWS.long(), "", (ONE_HOT, 1)),
    "one-hot under a squared error": ((6, 3), ROWS, "mse_loss", (ONE_HOT, 1)),
    "one-hot under a binary loss": ((6, 3), ROWS, BCE, (ONE_HOT, 1)),
    "one-hot tokens": ((2, 3, 3), F.one_hot(TOKENS), "mse_loss", (ONE_HOT, 2)),
    "one-hot pixels": ((1, 3, 2, 3), F.one_hot(PIXELS).movedim(3, 1), "", (ONE_HOT, 1)),
    "smoothed labels": ((6, 3), SMOOTHED, "", (ONE_HOT, 1)),
    "smoothed labels under cross-entropy": ((6, 3), SMOOTHED, "cross_entropy", (ONE_HOT, 1)),
    "shares under a squared error": ((6, 3), SMOOTHED, "mse_loss", (NUMBERS, 1)),
    "bits": ((6,), BITS, "", (BINARY, 0)),
    "bits for a column": ((6, 1), BITS.bool(), BCE, (BINARY, 1)),
    "a column of ones": ((6, 1), torch.ones(6, 1), "", (BINARY, 1)),
    "several labels": ((6, 3), LABEL_SETS, "", (BINARY, 1)),
    "bits under an absolute error": ((6, 1), BITS, "l1_loss", (NUMBERS, 1)),
    "grey levels under a binary loss": ((6, 3), SMOOTHED, BCE, (NUMBERS, 1)),
    "classes for one output": ((6, 1), CLASSES, "", (NUMBERS, 1)),
    "a sequence of numbers": ((2, 3, 1), TOKENS / 7, "", (NUMBERS, 2)),
    "fractions for several outputs": ((6, 3), CLASSES / 7, "", None),
    "another length": ((5, 3), CLASSES, "", None),
    "no targets": ((0, 3), CLASSES[:0], "", None),
    "a scalar output": ((), BITS[0], "", None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kind_of_targets_and_their_axis(case):
    shape, target, loss, expected = CASES[case]
    assert classify(shape, target, loss) == (expected and TargetLayout(*expected))


def test_an_ignored_index_may_lie_beyond_the_classes():
    target = CLASSES.where(CLASSES > 0, 255)
    assert classify((6, 3), target) is None
    assert classify((6, 3), target, ignore_index=255) == TargetLayout(INDICES, 1)


def r_squared(prediction, target):
    prediction, target = prediction.flatten(0, -2), target.flatten(0, -2)
    return float(1 - F.mse_loss(prediction, target) / target.var(0, correction=0).mean())


def watched_and_task_frames(model, x, y, loss):
    """Return the first frame of a watched step on this batch, and that of a task of it."""
    task = actlab.Task(model, [(x, y)], loss, val_data=[(x, y)], steps=1)
    task_frame = actlab.train(task).recording.frames[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with actlab.watch(model, optimizer, quiet=True) as run:
        loss(model(x), y).backward()
        optimizer.step()
    return run.recording.frames[0].overall, task_frame.overall


def test_grey_levels_under_a_binary_loss_are_scored_as_numbers_everywhere():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    x = torch.randn(256, 4)
    y = x[:, :2].sigmoid()
    watched, task = watched_and_task_frames(model, x, y, F.binary_cross_entropy_with_logits)
    expected = r_squared(model(x).detach().sigmoid(), y)
    assert (watched["score"], task["val_score"]) == pytest.approx((expected, expected), rel=1e-4)
    assert task["fit_score"] == pytest.approx(0.98, abs=0.02)  # a sigmoid is nearly straight


# Four positions, and four times the entries that are sampled: a stride would see position 0 only.
SEQUENCES, POSITIONS, WIDTH = 2048, 4, 64


@pytest.mark.slow
def test_the_accuracy_of_a_large_batch_counts_every_position():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, WIDTH))
    x = torch.randn(SEQUENCES, POSITIONS, 3)
    y = torch.randint(WIDTH, (SEQUENCES, POSITIONS))
    answers = model(x).argmax(-1)
    y[:, 0] = answers[:, 0]
    watched, task = watched_and_task_frames(
        model, x, y, lambda output, y: F.cross_entropy(output.flatten(0, 1), y.flatten())
    )
    accuracy = float((answers == y).double().mean())
    assert (watched["score"], task["val_score"]) == pytest.approx((accuracy, accuracy))
    assert watched["constant_score"] == pytest.approx(
        y.flatten().bincount().max().item() / y.numel()
    )


@pytest.mark.slow
def test_the_r_squared_and_baseline_of_a_large_batch_count_every_position():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, WIDTH))
    x = torch.randn(SEQUENCES, POSITIONS, 3)
    output = model(x).detach()
    y = output + 0.1 * torch.randn_like(output) * torch.arange(POSITIONS)[:, None]
    watched, task = watched_and_task_frames(model, x, y, F.mse_loss)
    expected = r_squared(output, y)
    assert (watched["score"], task["val_score"]) == pytest.approx((expected, expected), abs=0.02)
    variance = y.flatten(0, 1).var(0).mean().item()
    assert watched["constant_loss"] == pytest.approx(variance, rel=0.03)
    assert watched["target_rms"] == pytest.approx(y.square().mean().sqrt().item(), rel=0.03)


def test_an_unknown_loss_on_a_large_batch_pairs_each_output_with_its_own_label():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, WIDTH))
    x = torch.randn(2 * SEQUENCES, 3)
    y = model(x).argmax(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with actlab.watch(model, optimizer, quiet=True) as run:
        F.multi_margin_loss(model(x), y).backward()
        optimizer.step()
    output, labels = (rows - rows.mean(0) for rows in (model(x), F.one_hot(y, WIDTH).float()))
    expected = F.cosine_similarity(output.flatten(), labels.flatten(), dim=0).item()
    assert run.history.target_correlation[0] == pytest.approx(expected, abs=0.01)
