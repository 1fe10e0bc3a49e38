"""What recent batches say about the task: the data's scale, its order, and the baselines."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actlab.capture.tensors import subsample
from actlab.measure import task
from actlab.measure.baselines import constant_guess, reduced, simple_fits
from actlab.probe.losses import ENTRIES, LossRecord
from actlab.probe.replay import Batch

FITTED_INPUTS = 128  # a fit's cost grows with their square
LEAST_ROWS = 32


def describe(batches: Sequence[Batch], loss: LossRecord | None, *, fit: bool) -> dict[str, float]:
    """Batches unlike the latest, or scored otherwise than by `loss`, are left out."""
    xs = [batch.x for batch in batches]
    found: dict[str, float] = {}
    if inputs := [x for x in xs if x is not None and _alike(x, xs[-1]) and x.is_floating_point()]:
        share = ENTRIES // len(inputs)
        rows = torch.cat([subsample(x, share).reshape(-1, x[0].numel()) for x in inputs])
        found |= task.input_scale(rows.cpu())
    if loss is None or loss.targets is None:
        return found
    pairs = [
        (x, batch.loss.targets)
        for x, batch in zip(xs, batches, strict=True)
        if batch.loss and batch.loss.key == loss.key and batch.loss.targets is not None
        if _alike(batch.loss.targets, loss.targets) and len(batch.loss.targets)
    ]
    if not pairs:
        return found
    y = torch.cat([targets for _, targets in pairs])
    found |= task.target_scale(y, loss.spec.outputs) | constant_guess(loss.spec, y, sampled=True)
    if loss.spec.classes and len(pairs) >= 4:
        alike = [(targets == targets[0]).all().item() for _, targets in pairs]
        by_chance = found["constant_score"] ** (len(y) / len(pairs) - 1)
        found["one_class_batches"] = max(float(np.mean(alike)) - by_chance, 0)
    paired = [x for x, own in pairs if x is not None and _alike(x, xs[-1]) and len(x) == len(own)]
    # A linear map rebuilds its own input perfectly, which no autoencoder is meant to.
    rebuilds = bool(paired) and paired[0][0].numel() == y[0].numel() > 1
    if fit and len(paired) == len(pairs) and not rebuilds:
        x, y = _distinct(torch.cat([reduced(own.cpu(), FITTED_INPUTS) for own in paired]), y)
        if len(x) >= LEAST_ROWS and len(x) * loss.spec.outputs <= 8 * ENTRIES:
            found |= simple_fits(loss.spec, x, y)
            plain = paired[0].is_floating_point() and paired[0][0].numel() <= FITTED_INPUTS
            found["fit_reduced"] = float(not plain)
    return found


def _distinct(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A row that came round again in a later epoch would be its own nearest neighbour. One that
    has another target this time is kept: the labels are then noisy, or belong to other rows."""
    both = np.column_stack([x.double().numpy(), y.double().numpy()])
    hashes = both @ np.sqrt(np.arange(2, both.shape[1] + 2) + math.pi)
    rows = np.sort(np.unique(hashes, return_index=True)[1])
    return (x[rows], y[rows]) if len(rows) >= LEAST_ROWS else (x, y)  # as with a truth table


def _alike(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.shape[1:] == other.shape[1:]
