"""Measures of the job itself: how the data is scaled, and how well simple guesses do."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

RIDGE = 1e-3  # keeps the linear fit defined when inputs are constant or repeat each other
TEMPERATURES = (1, 2, 4, 8, 16, 32)
NEIGHBOURS = 8
NEIGHBOUR_ROWS = 512  # the cost grows with their square


def loss_of(prediction: Tensor, y: Tensor, loss: str) -> float:
    """The mean loss of (rows, outputs) against classes (rows,) or numbers (rows, outputs)."""
    if loss == "cross_entropy":
        # Classes go first: softmax along a short last axis is several times slower.
        logits = prediction.T.double().contiguous()
        return -float(logits.log_softmax(0).gather(0, y[None]).mean())
    return float(functional.mse_loss(prediction.double(), _as_numbers(y, prediction.shape[1])))


def score_of(prediction: Tensor, y: Tensor) -> float:
    """Accuracy for classes and R² for numbers; NaN once the network has diverged."""
    values = prediction.double().cpu().numpy()  # NumPy's argmax is ten times faster on few classes
    if not np.isfinite(values).all():
        return float("nan")
    if not y.is_floating_point():
        return np.count_nonzero(values.argmax(1) == y.cpu().numpy()) / len(y)
    error = (prediction.double() - y).square().mean()
    return float(1 - error / y.double().var(0, correction=0).mean())


def input_scale(x: Tensor) -> dict[str, float]:
    """`x` is (rows, features)."""
    sizes = x.double().square().mean(0).sqrt()
    return {"input_rms": float(sizes.square().mean().sqrt()), "input_max": float(sizes.max())}


def yardsticks(x: Tensor | None, y: Tensor, outputs: int, loss: str) -> dict[str, float]:
    """The targets' scale, and the loss of the best constant guess and of simple fits to `x`."""
    targets = _as_numbers(y, outputs)
    mean = targets.mean(0)
    constant = mean.clamp(min=1e-12).log() if loss == "cross_entropy" else mean
    measures = {
        "target_min": float(targets.min()),
        "target_max": float(targets.max()),
        "target_rms": float(targets.square().mean().sqrt()),
        "constant_loss": loss_of(constant.expand(len(y), -1), y, loss),
    }
    measures["constant_score"] = 0.0 if y.is_floating_point() else float(mean.max())
    if x is not None and x.isfinite().all():
        centred = x.double() - x.double().mean(0)
        centred /= centred.norm(dim=0).clamp(min=1e-30)
        gram = centred.T @ centred
        gram.diagonal().add_(RIDGE)
        fit = centred @ torch.linalg.solve(gram, centred.T @ (targets - mean))
        # Least squares gives probabilities; scaled up, they serve as logits.
        scales = TEMPERATURES if loss == "cross_entropy" else (1,)
        measures["linear_loss"] = min(loss_of(constant + s * fit, y, loss) for s in scales)
        if len(y) > 4 * NEIGHBOURS:
            guess = _from_neighbours(centred[:NEIGHBOUR_ROWS], targets[:NEIGHBOUR_ROWS])
            guess = guess.clamp(min=1e-12).log() if loss == "cross_entropy" else guess
            measures["neighbour_loss"] = loss_of(guess, y[:NEIGHBOUR_ROWS], loss)
    return measures


def output_range(prediction: Tensor) -> dict[str, float]:
    """Of what goes into the loss: (rows, outputs)."""
    wide = prediction.double()
    return {
        "output_min": float(wide.min()),
        "output_max": float(wide.max()),
        "output_signal": float((wide - wide.mean(0)).square().mean().sqrt()),
        "output_sum_gap": float((wide.sum(1) - 1).abs().max()),  # 0 after a softmax
    }


def _from_neighbours(x: Tensor, targets: Tensor) -> Tensor:
    """Each row's guess from the nearest other rows, with the mean as half a neighbour more."""
    distances = torch.cdist(x.float(), x.float()).fill_diagonal_(torch.inf)
    nearest = distances.topk(NEIGHBOURS, largest=False, sorted=False).indices
    return (targets[nearest].sum(1) + targets.mean(0) / 2) / (NEIGHBOURS + 0.5)


def _as_numbers(y: Tensor, outputs: int) -> Tensor:
    return y.double() if y.is_floating_point() else functional.one_hot(y, outputs).double()
