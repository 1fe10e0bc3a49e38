"""Finds the examples in batches of any layout, so that one which comes round again is known."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actlab.capture.tensors import tensors_in
from actlab.tasks.batches import Batch, map_tensors

Axes = list[int | None]  # of the examples, in each tensor of a batch; None for a constant


class Examples(NamedTuple):
    """Of some batches."""

    keys: list[list[int]]  # a hash of each example, by batch
    axes: list[Axes] | None  # None if they cannot be taken apart; keys are then of the first tensor

    @property
    def novelty(self) -> float:
        listed = [key for own in self.keys for key in own]
        return len({*listed}) / len(listed)


def examples_in(batches: Sequence[Batch], axes: int = 2) -> Examples:
    """They lie along the first axis or, as for a recurrent layer, the second. If both fit, it is
    the one along which they repeat, as they do from one epoch to the next."""
    tensors = [[t for t in tensors_in(own) if t.layout == torch.strided] for own in batches]
    if not all(own and own[0].ndim for own in tensors):
        return Examples([[id(batch)] for batch in batches], None)
    reached: list[Tensor] = []
    map_tensors(batches[0], lambda tensor: reached.append(tensor) or tensor)  # type: ignore[func-returns-value]
    whole = len(reached) == len(tensors_in(batches[0])) == len(tensors[0])
    whole &= len({*map(len, tensors)}) == 1
    constant = [_is_constant(own) for own in zip(*tensors, strict=False)]
    constant = [own and not constant[0] for own in constant]  # or it is one batch, over and over
    found = []
    for axis in range(min(axes, *(own[0].ndim for own in tensors))):
        fitted = [_axes(own, constant, axis) for own in tensors] if whole else [[]]
        first: list[Axes] = [[axis]] * len(tensors)
        keys = _keys(tensors, fitted if all(fitted) else first)
        found.append(Examples(keys, fitted if all(fitted) else None))
    rows, columns = found[0], found[-1]
    # Blank columns repeat too, but they do so within a batch.
    distinct = all(len({*own}) > 0.9 * len(own) for own in columns.keys[:4])
    repeat = rows.novelty > 0.99 and columns.novelty < 0.9 and distinct
    return columns if repeat or (columns.axes and not rows.axes) else rows


def picked(batch: Batch, axes: Axes, rows: Tensor) -> Batch:
    each = iter(axes)

    def pick(tensor: Tensor) -> Tensor:
        axis = next(each)
        return tensor if axis is None else tensor.index_select(axis, rows.to(tensor.device))

    return map_tensors(batch, pick)


def _is_constant(tensors: Sequence[Tensor]) -> bool:
    """As class weights and a causal mask are."""
    return all(own.shape == tensors[0].shape and own.equal(tensors[0]) for own in tensors[1:])


def _axes(tensors: list[Tensor], constant: list[bool], axis: int) -> Axes:
    """Empty if some tensor has no entry for each example, or one for each pair as a graph has."""
    size = tensors[0].shape[axis]
    axes: Axes = []
    for own, fixed in zip(tensors, constant, strict=True):
        fitting = [a for a in (axis, 0) if a < own.ndim and own.shape[a] == size]
        pairs = own.shape == (size, size) != tensors[0].shape[:2] and size > 1
        if not fixed and (pairs or not fitting):
            return []
        axes.append(fitting[0] if fitting and not pairs else None)
    return axes


def _keys(tensors: list[list[Tensor]], axes: list[Axes]) -> list[list[int]]:
    columns = [
        _hashes(
            [own[place].movedim(a[place] or 0, 0) for own, a in zip(tensors, axes, strict=True)]
        )
        for place in range(len(axes[0]))
        if all(own[place] is not None for own in axes)
    ]
    return [[*map(hash, zip(*own, strict=True))] for own in zip(*columns, strict=True)]


def _hashes(tensors: list[Tensor]) -> list[list[int]]:
    """Of each row. Where batches differ in width, the padding at its ends is no part of it."""
    flat = (own.detach().cpu().reshape(len(own), own.numel() // (len(own) or 1)) for own in tensors)
    arrays = [(own.float() if own.dtype == torch.bfloat16 else own).numpy() for own in flat]
    if len({own.shape[1] for own in arrays}) == 1:
        return [[hash(row.tobytes()) for row in own] for own in arrays]
    ends = Counter(
        value for own in arrays if own.size for value in own[:, [0, -1]].ravel().tolist()
    )
    ((padding, _),) = ends.most_common(1)
    return [[hash(np.compress(row != padding, row).tobytes()) for row in own] for own in arrays]
