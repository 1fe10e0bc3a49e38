"""Reads the usual loss functions: the mean loss, its targets, and what is wrong with the call."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, product

import numpy as np
from torch import Tensor
from torch.nn import functional

from actlab.capture.tensors import as_rows, map_nested, subsample
from actlab.measure import task
from actlab.measure.baselines import LossSpec, is_binary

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
ENTRIES = 1 << 17  # of inputs, outputs or targets: more do not change a scale or a baseline

_signature = cache(inspect.signature)


@dataclass(eq=False)
class LossRecord:
    """One call of a loss function."""

    spec: LossSpec
    value: float  # the mean loss
    multiple: float = 1.0  # the function's result over `value`, where it was asked for a sum
    rows: int = 0  # how many predictions were scored
    targets: Tensor | None = None  # classes (rows,) or numbers (rows, outputs)
    overall: dict[str, float] = field(default_factory=dict)  # metrics of the predictions
    score: float = math.nan  # accuracy, or R²
    scale: float = 0.0  # the gradient that came back to the mean loss; 0 until it has
    misuse: str = ""  # a key of `diagnose.direct.SEEN`
    made_by: frozenset[str] = frozenset()  # see `Origin`; "model" if the model made the targets too
    ancestors: int = 0  # of the prediction; see `Origin`

    @property
    def key(self) -> tuple[str, int]:
        """Tells the terms of a sum of losses apart."""
        return self.spec.name, self.spec.outputs

    def receive(self, gradient: Tensor) -> None:
        self.scale += float(gradient.detach().sum()) * self.multiple


def read(
    func: Callable, args: tuple, kwargs: dict, result: Tensor, *, measure: bool = True
) -> tuple[LossRecord, Tensor, Tensor]:
    """The record of a call of one of LOSSES, with the prediction and target that it was given."""
    name = LOSSES[func.__name__]
    given = _signature(func).bind(*args, **kwargs).arguments
    prediction, y = given["input"], given["target"]
    if swapped := y.requires_grad and not prediction.requires_grad:
        prediction, y = y, prediction
    options = {
        key: map_nested(given[key], Tensor, Tensor.detach)
        for key in ("weight", "pos_weight", "label_smoothing", "delta", "beta")
        if isinstance(given.get(key), Tensor) or given.get(key)
    }
    overall, scored = {}, None
    if name == "cross_entropy":
        axis = min(1, prediction.ndim - 1)
        predicted = as_rows(prediction, axis)
        if y.is_floating_point():
            targets = as_rows(y, axis).float()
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
    kept = subsample(targets, ENTRIES).to("cpu", copy=True)
    outputs = predicted.shape[1]
    one_hot = outputs > 1 and is_binary(kept) and kept.ndim == 2 and kept.sum(1).eq(1).all()
    classes = max(2, outputs) if "cross_entropy" in name or one_hot else 0
    spec, multiple = LossSpec(name, outputs, classes, options), count if reduction == "sum" else 1
    record = LossRecord(spec, value, multiple, len(targets), kept, overall)
    if measure and len(targets):
        some = slice(None, None, math.ceil(predicted.numel() / ENTRIES))
        predicted = (predicted[some] if scored is None else predicted[scored[some]]).cpu().float()
        overall |= task.output_range(predicted)
        if not overall.get("broadcast") and (targets.ndim == 1 or targets.shape[1] == outputs):
            record.score = _score(spec, predicted, targets[some].cpu())
        record.misuse = _misuse(func.__name__, spec, predicted, kept)
        if swapped and "cross_entropy" in name:
            record.misuse = "swapped_arguments"
    return record, prediction, y


def recognise(
    written: LossRecord, predictions: list[Tensor], ys: list[Tensor]
) -> LossRecord | None:
    """A loss that the loop wrote out, if its value shows it to be a usual one, or its negative."""
    for prediction, y in product(predictions, ys) if math.isfinite(written.value) else ():
        for func, args in _candidates(prediction.float(), y):
            mean = func(*args)
            for multiple in (1, prediction.numel() // len(prediction), len(y), prediction.numel()):
                if math.isclose(float(mean) * multiple, abs(written.value), rel_tol=1e-3):
                    record, *_ = read(func, args, {}, mean)
                    signed = math.copysign(multiple, written.value)
                    record.scale = written.scale * signed
                    return record
    return None


def agreement(prediction: Tensor, ys: list[Tensor]) -> dict[str, float]:
    """The correlation with whichever of `ys` the prediction follows best. Only labels can show
    that it goes the wrong way: other numbers, such as a force, may rightly be opposed to it."""
    found = []
    for y in ys:
        for _, (x, target) in islice(_candidates(prediction.float(), y), 1):
            x, target = (subsample(own, ENTRIES).cpu().nan_to_num() for own in (x, target))
            x, target = _columns(x).double(), _columns(task.as_numbers(target, x.shape[-1]))
            if (target == target[0]).all():
                continue
            correlation = _correlation(x, target)
            if labels := not y.is_floating_point() or is_binary(y.abs()):
                answers = x > 0 if y.numel() == prediction.numel() else x == x.amax(1, True)
                correlation = min(correlation, _correlation(answers.double(), target))
            found.append((correlation, labels))
    best, labels = max(found, default=(0, False))
    return {"target_correlation": best} if labels or best > 0 else {}


def _correlation(x: Tensor, y: Tensor) -> float:
    x, y = x - x.mean(0), y - y.mean(0)
    return float(((x * y).sum() / (x.norm() * y.norm())).nan_to_num())


def _candidates(x: Tensor, y: Tensor) -> Iterator[tuple[Callable, tuple[Tensor, Tensor]]]:
    if not (x.ndim and y.ndim and len(x) == len(y) and y.numel()):
        return
    indices = x.ndim == 2 and not y.is_floating_point() and y.numel() == len(y)
    if indices and y.min() >= 0 and y.max() < x.shape[1] > 1:
        yield functional.cross_entropy, (x, y.flatten().long())
    if x.numel() == y.numel():
        y = y.float().reshape(x.shape)
        if x.ndim == 2 and x.shape[1] > 1 and is_binary(y) and y.sum(1).eq(1).all():
            yield functional.cross_entropy, (x, y.argmax(1))
        for func in (
            functional.mse_loss,
            functional.l1_loss,
            functional.binary_cross_entropy_with_logits,
        ):
            yield func, (x, y)


def _misuse(function: str, spec: LossSpec, predicted: Tensor, targets: Tensor) -> str:
    """What the values show to be wrong with this call, if anything."""
    if len(predicted) > 1 and not _near_one(predicted.sum(1)):
        log_sums = predicted.logsumexp(0).exp()
        over_batch = (_near_one(predicted.sum(0)) and predicted.min() >= 0) or _near_one(log_sums)
        if over_batch and not _near_one(predicted.logsumexp(1).exp()):
            return "softmax_over_batch"
    if spec.name == "cross_entropy":
        if spec.outputs == 1:
            return "one_logit"
        if targets.ndim == 2 and not _near_one(targets.sum(1)):
            return "targets_not_probabilities"
        if function == "nll_loss" and not _near_one(predicted.logsumexp(1).exp()):
            if predicted.max() <= 0:
                return "nll_unnormalised"
            return "nll_probabilities" if _near_one(predicted.sum(1)) else "nll_logits"
    elif spec.binary and (targets.min() < 0 or targets.max() > 1):
        return "targets_out_of_range"
    elif spec.outputs == 1 and not (spec.binary or (targets % 1).any() or targets.min()):
        return "classes_as_numbers" if 3 <= len(targets.unique()) <= len(targets) / 4 else ""
    return ""


def _near_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() < 0.02).all())


def _columns(tensor: Tensor) -> Tensor:
    """An image or a sequence of targets has one constant guess per channel or feature."""
    if tensor.ndim < 2:
        return tensor.detach().reshape(-1, 1).float()
    return as_rows(tensor, 1 if tensor.ndim > 3 else -1).float()


def _score(spec: LossSpec, predicted: Tensor, targets: Tensor) -> float:
    if not spec.classes:
        return task.score_of(predicted, targets) if len(targets) >= 8 else math.nan
    if spec.binary:
        guesses = predicted > (0 if "logits" in spec.name else 0.5)
        return float((guesses == (targets > 0.5)).float().mean())
    return task.score_of(predicted, targets if targets.ndim == 1 else targets.argmax(1))
