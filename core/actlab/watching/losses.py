"""Reads the usual loss functions: the mean loss, its targets, and the range of what it is given."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from actlab.measure import task
from actlab.watching.tensors import as_rows, mapped, thinned

# torch's name for the function, and `Setup.loss`.
LOSSES = {
    "cross_entropy": "cross_entropy",
    "nll_loss": "cross_entropy",
    "binary_cross_entropy": "binary_cross_entropy",
    "binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "mse_loss": "mse",
    "l1_loss": "l1",
    "smooth_l1_loss": "smooth_l1",
    "huber_loss": "huber",
}
ENTRIES = 1 << 17  # of inputs, outputs or targets: more do not change a scale or a yardstick

_signature = cache(inspect.signature)


@dataclass(eq=False)
class Score:
    """One call of a loss function."""

    name: str
    value: float  # the mean loss
    summed: float = 1.0  # the function's result over `value`, where it was asked for a sum
    rows: int = 0  # how many predictions were scored
    outputs: int = 0
    classes: int = 0  # how many; 0 for numbers
    accuracy: float = math.nan
    targets: Tensor | None = None  # classes (rows,) or numbers (rows, outputs)
    options: dict[str, Any] = field(default_factory=dict)  # those that change the loss
    overall: dict[str, float] = field(default_factory=dict)
    scale: float = 0.0  # the gradient that came back to the mean loss; 0 until it has

    @property
    def binary(self) -> bool:
        return self.name.startswith("binary")

    def receive(self, gradient: Tensor) -> None:
        self.scale += float(gradient.detach().sum()) * self.summed


def read(func: Callable, args: tuple, kwargs: dict, result: Tensor) -> tuple[Score, Tensor]:
    """The score in a call of one of LOSSES, and the prediction that it was given."""
    name = LOSSES[func.__name__]
    given = _signature(func).bind(*args, **kwargs).arguments
    prediction, y = given["input"], given["target"]
    if y.requires_grad and not prediction.requires_grad:
        prediction, y = y, prediction
    options = {
        key: mapped(given[key], Tensor, Tensor.detach)
        for key in ("weight", "pos_weight", "label_smoothing", "delta", "beta")
        if isinstance(given.get(key), Tensor) or given.get(key)
    }
    overall, scored = {}, None
    if name == "cross_entropy":
        axis = min(1, prediction.ndim - 1)
        predicted = as_rows(prediction, axis)
        if y.is_floating_point():
            targets = as_rows(y, axis)
        else:
            scored = (y.flatten() != given.get("ignore_index", -100)).nonzero().flatten()
            targets = y.flatten()[scored].long()
        weighted = "weight" in options and targets.ndim == 1
        count = float(options["weight"][targets].sum()) if weighted else len(targets)
    else:
        predicted, targets = _columns(prediction), _columns(y)
        count = math.prod(np.broadcast_shapes(prediction.shape, y.shape))
        overall["broadcast"] = float(count > max(prediction.numel(), y.numel()))
    reduction = given.get("reduction", "mean")
    value = float(result.detach().sum()) / (1 if reduction == "mean" else count or 1)
    summed = count if reduction == "sum" else 1
    kept = thinned(targets, ENTRIES).to("cpu", copy=True)
    outputs = predicted.shape[1]
    score = Score(name, value, summed, len(targets), outputs, 0, math.nan, kept, options, overall)
    if "cross_entropy" in name or (outputs > 1 and is_binary(kept) and kept.sum(1).eq(1).all()):
        score.classes = max(2, outputs)
    if len(targets):
        some = slice(None, None, math.ceil(predicted.numel() / ENTRIES))
        predicted = predicted[some] if scored is None else predicted[scored[some]]
        overall |= task.output_range(predicted)
        if score.classes and not overall.get("broadcast"):
            score.accuracy = _accuracy(score, predicted, targets[some])
    return score, prediction


def recognise(written: Score, prediction: Tensor, y: Tensor) -> Score | None:
    """A loss that the loop wrote out, if its value shows it to be a mean or sum of usual errors."""
    errors = prediction.float() - y
    for func, each in ((functional.mse_loss, errors.square()), (functional.l1_loss, errors.abs())):
        for summed in (1, errors.numel()):
            if math.isclose(float(each.mean()) * summed, written.value, rel_tol=1e-3):
                score, _ = read(func, (prediction, y.float()), {}, each.mean())
                score.scale = written.scale * summed
                return score
    return None


def _columns(tensor: Tensor) -> Tensor:
    """An image or a sequence of targets has one constant guess per channel or feature."""
    if tensor.ndim < 2:
        return tensor.detach().reshape(-1, 1).float()
    return as_rows(tensor, 1 if tensor.ndim > 3 else -1).float()


def _accuracy(score: Score, predicted: Tensor, targets: Tensor) -> float:
    if score.binary:
        guesses = predicted > (0 if "logits" in score.name else 0.5)
        return float((guesses == (targets > 0.5)).float().mean())
    return task.score_of(predicted, targets if targets.ndim == 1 else targets.argmax(1))


def is_binary(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all())
