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


# These three take (..., outputs, rows) in float64, with classes (..., rows) or numbers like it. Any
# leading axis is of networks. Sums run along the rows first, so no network's depends on another's.


@np.errstate(all="ignore")
def losses(prediction: np.ndarray, y: np.ndarray, loss: str) -> np.ndarray:
    if loss == "cross_entropy":
        logits = prediction - prediction.max(-2, keepdims=True)
        right = np.take_along_axis(logits, y[..., None, :], -2)[..., 0, :]
        return (np.log(np.exp(logits).sum(-2)) - right).mean(-1)
    if y.ndim < prediction.ndim:
        y = y[..., None, :] == np.arange(prediction.shape[-2])[:, None]
    return _mean(np.square(prediction - y))


@np.errstate(all="ignore")
def scores(prediction: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Accuracy for classes and R² for numbers; NaN once the network has diverged."""
    if y.ndim < prediction.ndim:
        found = (prediction.argmax(-2) == y).mean(-1)
    else:
        found = 1 - _mean(np.square(prediction - y)) / y.var(-1, dtype=float).mean(-1)
    return np.where(np.isfinite(prediction).all((-2, -1)), found, np.nan)


@np.errstate(all="ignore")
def output_ranges(prediction: np.ndarray) -> dict[str, np.ndarray]:
    """Of what goes into the loss."""
    signal = np.sqrt(prediction.var(-1).mean(-1))
    return {
        "output_min": prediction.min((-2, -1)),
        "output_max": prediction.max((-2, -1)),
        "output_signal": signal if prediction.shape[-1] > 1 else signal * np.nan,
        "output_sum_gap": np.abs(prediction.sum(-2) - 1).max(-1),  # 0 after a softmax
    }


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(-1).mean(-1)


# The same of one network's (rows, outputs), with classes (rows,) or numbers (rows, outputs).


def loss_of(prediction: Tensor, y: Tensor, loss: str) -> float:
    return float(losses(_columns(prediction), _columns(y), loss))


def score_of(prediction: Tensor, y: Tensor) -> float:
    return float(scores(_columns(prediction), _columns(y)))


def output_range(prediction: Tensor) -> dict[str, float]:
    return {name: float(own) for name, own in output_ranges(_columns(prediction)).items()}


def _columns(rows: Tensor) -> np.ndarray:
    values = on_host(rows) if rows.ndim > 1 or rows.is_floating_point() else rows.cpu()
    return np.ascontiguousarray(values.numpy().T)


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


def as_numbers(y: Tensor, outputs: int) -> Tensor:
    return y.double() if y.is_floating_point() else functional.one_hot(y, outputs).double()
