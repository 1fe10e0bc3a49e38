"""The scale of recent batches, and what simple guesses would score under the user's own loss."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actlab.measure import task
from actlab.watching.losses import ENTRIES, Score, is_binary
from actlab.watching.tensors import thinned

FITTED_INPUTS = 128  # a fit's cost grows with their square
FITS = ("linear_loss", "neighbour_loss")


def measure(batches: Sequence[tuple[Tensor | None, Score | None]]) -> dict[str, float]:
    """Batches that differ in kind or shape from the latest are left out."""
    latest_x, score = batches[-1]
    measures: dict[str, float] = {}
    if inputs := [x for x, _ in batches if x is not None and _alike(x, latest_x)]:
        share = ENTRIES // len(inputs)
        rows = torch.cat([thinned(x, share).reshape(-1, x[0].numel()) for x in inputs])
        measures |= task.input_scale(rows.cpu())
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
    if len(paired) == len(pairs) and paired[0][0].numel() <= FITTED_INPUTS and not score.options:
        measures |= _fits(score, torch.cat(paired).reshape(len(y), -1).cpu(), y)
    if y.ndim == 2:
        measures |= task.yardsticks(None, y, y.shape[1], "mse")
    if score.classes and (y.ndim == 1 or is_binary(y)):
        shares = _shares(score, y)
        chance = torch.maximum(shares, 1 - shares).mean() if score.binary else shares.max()
        measures["constant_score"] = float(chance)
    return measures | {"constant_loss": _constant_loss(score, y)}


def _fits(score: Score, x: Tensor, y: Tensor) -> dict[str, float]:
    """A row that came round again in a later epoch would be its own nearest neighbour."""
    marks = x.double().numpy() @ np.sqrt(np.arange(2, x.shape[1] + 2) + math.pi)
    distinct = np.sort(np.unique(marks, return_index=True)[1])
    x, y = x[distinct], y[distinct]
    if len(x) < 2 * x.shape[1] or len(y) * score.outputs > 8 * ENTRIES:
        return {}
    if score.binary and y.shape[1] == 1 and is_binary(y):
        found = task.yardsticks(x, y.flatten().long(), 2, "cross_entropy")
    elif (score.name, y.ndim) in (("mse", 2), ("cross_entropy", 1)):
        found = task.yardsticks(x, y, score.outputs, score.name)
    else:
        return {}
    return {name: found[name] for name in FITS if name in found}


def _shares(score: Score, y: Tensor) -> Tensor:
    """Counted, as a language model's one-hot targets would not fit in memory."""
    return y.double().mean(0) if y.ndim == 2 else y.bincount(minlength=score.outputs) / len(y)


def _constant_loss(score: Score, y: Tensor) -> float:
    """The best constant guess under the user's own class weights, smoothing or threshold."""
    options = {k: v.cpu().double() if torch.is_tensor(v) else v for k, v in score.options.items()}
    if score.name == "cross_entropy":
        shares = _shares(score, y)
        weight = options.get("weight", 1.0)
        smoothing = options.get("label_smoothing", 0.0)
        mass = weight * ((1 - smoothing) * shares + smoothing / score.outputs)
        total = 1.0 if y.ndim == 2 else (weight * shares).sum()
        return float(-torch.xlogy(mass, mass / mass.sum() * _discount(score, y)).sum() / total)
    y = y.double()
    weight = float(options.pop("weight").mean()) if "weight" in options else 1.0
    if score.binary:
        boost = options["pos_weight"].flatten() if "pos_weight" in options else torch.ones(1)
        no = 1 - y.mean(0)
        yes = y.mean(0) * (boost if len(boost) == len(no) else boost.mean())
        both = torch.stack([yes, no])
        return weight * float(-torch.xlogy(both, both / both.sum(0)).sum(0).mean())
    function = getattr(functional, f"{score.name}_loss")
    guesses = [y.mean(0)]
    if score.name != "mse":  # the best lies near the mean, the median, or between them
        guesses += [y.mean(0).lerp(y.median(0).values, share / 4) for share in range(1, 5)]
    return weight * min(float(function(guess.expand_as(y), y, **options)) for guess in guesses)


def _discount(score: Score, y: Tensor) -> Tensor | float:
    """Classes seen once share their probability with those not seen yet (Good and Turing).
    Otherwise a guess fitted to a few rows of a large vocabulary would beat a good model."""
    if y.ndim == 2:
        return 1.0
    counts = y.bincount(minlength=score.outputs)
    return torch.where(counts == 1, (counts == 1).sum() / (counts <= 1).sum(), 1.0)


def _alike(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.shape[1:] == other.shape[1:]
