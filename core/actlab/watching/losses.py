"""Reads the usual loss functions: the mean loss, its targets, and what simple guesses score."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from actlab.measure import task
from actlab.watching.tensors import as_rows, thinned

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
LINEAR_FIT_INPUTS = 128  # the fit's cost grows with their square

_signature = cache(inspect.signature)


@dataclass(eq=False)
class Score:
    """One call of a loss function."""

    name: str
    value: float  # the mean loss
    summed: float = 1.0  # the function's result over `value`, where it was asked for a sum
    rows: int = 0  # how many predictions were scored
    outputs: int = 0
    targets: Tensor | None = None  # classes (rows,) or numbers (rows, outputs)
    options: dict[str, Any] = field(default_factory=dict)  # those that change the loss
    overall: dict[str, float] = field(default_factory=dict)
    scale: float = 0.0  # the gradient that came back to the mean loss; 0 until it has

    def receive(self, gradient: Tensor) -> None:
        self.scale += float(gradient.sum()) * self.summed


def read(func: Callable, args: tuple, kwargs: dict, result: Tensor) -> tuple[Score, Tensor]:
    """The score in a call of one of LOSSES, and the prediction that it was given."""
    name = LOSSES[func.__name__]
    given = _signature(func).bind(*args, **kwargs).arguments
    prediction, y = given["input"], given["target"]
    if y.requires_grad and not prediction.requires_grad:
        prediction, y = y, prediction
    options = {
        key: given[key]
        for key in ("weight", "pos_weight", "label_smoothing", "delta", "beta")
        if isinstance(given.get(key), Tensor) or given.get(key)
    }
    overall = {}
    if name == "cross_entropy":
        axis = min(1, prediction.ndim - 1)
        predicted = as_rows(prediction, axis)
        if y.is_floating_point():
            targets = as_rows(y, axis)
        else:
            targets = y.flatten()[y.flatten() != given.get("ignore_index", -100)].long()
        weighted = "weight" in options and targets.ndim == 1
        count = float(options["weight"][targets].sum()) if weighted else len(targets)
    else:
        predicted, targets = _columns(prediction), _columns(y)
        count = torch.broadcast_tensors(prediction, y)[0].numel()
        overall["broadcast"] = float(count > max(prediction.numel(), y.numel()))
    reduction = given.get("reduction", "mean")
    value = float(result.sum()) / (1 if reduction == "mean" else count or 1)
    overall |= task.output_range(thinned(predicted, ENTRIES))
    summed = count if reduction == "sum" else 1
    kept = thinned(targets, ENTRIES).to("cpu", copy=True)
    score = Score(name, value, summed, len(targets), predicted.shape[1], kept, options, overall)
    return score, prediction


def _columns(tensor: Tensor) -> Tensor:
    """An image or a sequence of targets has one constant guess per channel or feature."""
    if tensor.ndim < 2:
        return tensor.detach().reshape(-1, 1).float()
    return as_rows(tensor, 1 if tensor.ndim > 3 else -1).float()


def classes(score: Score) -> tuple[str, ...]:
    y = score.targets
    one_hot = (
        y is not None and y.ndim == 2 and y.shape[1] > 1 and _binary(y) and y.sum(1).eq(1).all()
    )
    count = max(2, score.outputs) if "cross_entropy" in score.name or one_hot else 0
    return tuple(map(str, range(count)))


def yardsticks(batches: Sequence[tuple[Tensor | None, Score | None]]) -> dict[str, float]:
    """The scale of these inputs and targets, and what a constant and a linear fit would score."""
    latest_x, score = batches[-1]
    measures = {}
    inputs = [x for x, _ in batches if x is not None and _alike(x, latest_x)]
    if inputs:
        share = max(1, ENTRIES // len(inputs))
        x = torch.cat([thinned(x, share).reshape(-1, x[0].numel()) for x in inputs])
        measures |= task.input_scale(x.cpu())
    if score is None or score.targets is None:
        return measures
    pairs = [
        (x, other.targets)
        for x, other in batches
        if other and other.targets is not None
        if other.name == score.name and _alike(other.targets, score.targets)
    ]
    y = torch.cat([targets for _, targets in pairs])
    if not len(y):
        return measures
    paired = [x for x, y in pairs if x is not None and _alike(x, latest_x) and len(x) == len(y)]
    fits = len(paired) == len(pairs) and paired[0][0].numel() <= min(LINEAR_FIT_INPUTS, len(y) / 2)
    fitted = torch.cat(paired).reshape(len(y), -1).cpu() if fits and not score.options else None
    if y.ndim == 2:
        measures |= task.yardsticks(fitted if score.name == "mse" else None, y, y.shape[1], "mse")
        if fitted is not None and "binary" in score.name and y.shape[1] == 1 and _binary(y):
            two = task.yardsticks(fitted, y.flatten().long(), 2, "cross_entropy")
            measures["linear_loss"] = two.get("linear_loss", torch.nan)
    elif len(y) * score.outputs <= 8 * ENTRIES:  # a language model's one-hot targets are too large
        measures |= task.yardsticks(fitted, y, score.outputs, "cross_entropy")
    return measures | {"constant_loss": _constant_loss(score, y)}


def _constant_loss(score: Score, y: Tensor) -> float:
    """The best constant guess under the user's own class weights, smoothing or threshold."""
    options = {k: v.cpu().double() if torch.is_tensor(v) else v for k, v in score.options.items()}
    if score.name == "cross_entropy":
        shares = y.double().mean(0) if y.ndim == 2 else y.bincount(minlength=score.outputs) / len(y)
        weight = options.get("weight", 1.0)
        smoothing = options.get("label_smoothing", 0.0)
        mass = weight * ((1 - smoothing) * shares + smoothing / score.outputs)
        total = 1.0 if y.ndim == 2 else (weight * shares).sum()
        return float(-torch.xlogy(mass, mass / mass.sum()).sum() / total)
    y = y.double()
    weight = float(options.pop("weight").mean()) if "weight" in options else 1.0
    if "binary" in score.name:
        boost = options["pos_weight"].flatten() if "pos_weight" in options else torch.ones(1)
        no = 1 - y.mean(0)
        yes = y.mean(0) * (boost if len(boost) == len(no) else boost.mean())
        both = torch.stack([yes, no])
        return weight * float(-torch.xlogy(both, both / both.sum(0)).sum(0).mean())
    function = getattr(functional, f"{score.name}_loss")
    guesses = [y.mean(0)] if score.name == "mse" else [y.mean(0), y.median(0).values]
    return weight * min(float(function(guess.expand_as(y), y, **options)) for guess in guesses)


def _alike(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.shape[1:] == other.shape[1:]


def _binary(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all())
