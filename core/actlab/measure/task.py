"""Statistics of the task: the loss and score, and the scale of inputs, targets and outputs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from actlab.measure.device import on_host
from actlab.metrics import OVERALL

_EXTREMES = {"min": np.minimum, "max": np.maximum}  # which pass NaN on


@dataclass(eq=False)
class TaskStats:
    """Overall metrics of some batches, each merged as the table of metrics says."""

    _values: dict[str, float] = field(default_factory=dict)  # of a mean, the total
    _rows: Counter[str] = field(default_factory=Counter)  # behind each mean

    @property
    def values(self) -> dict[str, float]:
        return {name: value / (self._rows[name] or 1) for name, value in self._values.items()}

    def add(self, values: Mapping[str, float], rows: int = 1) -> None:
        for name, value in values.items():
            self._merge(name, value * rows if OVERALL[name].merge == "mean" else value, rows)

    def merge(self, later: Self) -> None:
        for name, value in later._values.items():
            self._merge(name, value, later._rows[name])

    def _merge(self, name: str, value: float, rows: int) -> None:
        how = OVERALL[name].merge
        if how == "mean":
            value += self._values.get(name, 0.0)
            self._rows[name] += rows
        elif how in _EXTREMES:
            value = _EXTREMES[how](self._values.get(name, value), value)
        self._values[name] = value


def loss_of(prediction: Tensor, y: Tensor, loss: str) -> float:
    """The mean loss of (rows, outputs) against classes (rows,) or numbers (rows, outputs)."""
    if loss == "cross_entropy":
        # Classes go first: softmax along a short last axis is several times slower.
        logits = prediction.T.double().contiguous()
        return -float(logits.log_softmax(0).gather(0, y[None]).mean())
    return float(functional.mse_loss(prediction.double(), as_numbers(y, prediction.shape[1])))


def score_of(prediction: Tensor, y: Tensor) -> float:
    """Accuracy for classes and R² for numbers; NaN once the network has diverged."""
    values = prediction.double().cpu().numpy()  # NumPy's argmax is ten times faster on few classes
    if not np.isfinite(values).all():
        return math.nan
    if not y.is_floating_point():
        return np.count_nonzero(values.argmax(1) == y.cpu().numpy()) / len(y)
    error = (prediction.double() - y).square().mean()
    return float(1 - error / y.double().var(0, correction=0).mean())


def input_scale(x: Tensor) -> dict[str, float]:
    """`x` is (rows, features)."""
    sizes = x.double().square().mean(0).sqrt()
    return {
        "input_rms": float(sizes.square().mean().sqrt()),
        "input_max": float(sizes.max()),
        "input_signal": float((x - x[0]).abs().max()) if len(x) > 1 else math.nan,
    }


def mean_cosine(outputs: Tensor) -> float:
    """Between the outputs of different examples, which lie along the first axis."""
    rows = functional.normalize(on_host(outputs).flatten(1), eps=1e-30)
    lengths = rows.square().sum()  # an output of zero has no direction, and is like any other such
    if not lengths:
        return 1.0
    return float((rows.sum(0).square().sum() - lengths) / (len(rows) * (len(rows) - 1)))


def target_scale(y: Tensor, outputs: int) -> dict[str, float]:
    """Classes count as one-hot rows."""
    if not y.is_floating_point():
        return {"target_min": 0.0, "target_max": 1.0, "target_rms": math.sqrt(1 / outputs)}
    rms = float(y.double().square().mean().sqrt())
    return {"target_min": float(y.min()), "target_max": float(y.max()), "target_rms": rms}


def output_range(prediction: Tensor) -> dict[str, float]:
    """Of what goes into the loss: (rows, outputs)."""
    wide = prediction.double()
    signal = float((wide - wide.mean(0)).square().mean().sqrt()) if len(wide) > 1 else math.nan
    return {
        "output_min": float(wide.min()),
        "output_max": float(wide.max()),
        "output_signal": signal,
        "output_sum_gap": float((wide.sum(1) - 1).abs().max()),  # 0 after a softmax
    }


def as_numbers(y: Tensor, outputs: int) -> Tensor:
    return y.double() if y.is_floating_point() else functional.one_hot(y, outputs).double()
