"""Reduces activations to a few numbers a unit, on their own device, to be read back together.

A *stack* is (layers, outer, units, inner): like layers go together, since a small one is mostly
overhead, and each place along `outer` and `inner` is a row. So an image needs no copy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from actlab.measure.device import at_least_single, largest_size, unit_scale
from actlab.measure.layer import REGIONS, SAMPLE_ROWS, LayerStats
from actlab.recording import BINS, REACH, Curve

HISTOGRAM_VALUES = 8192  # a histogram is a picture; more values do not change it
# Entries worked on at once. On a CPU they stay in the cache; anywhere, float32 counts them exactly.
CPU_CHUNK, CHUNK = 1 << 18, 1 << 23


@dataclass(eq=False)
class Reduction:
    """What was left on the device. `stats` makes statistics of it, once `tensors` are read."""

    curve: Curve
    sizes: list[int]  # the rows of each chunk
    exact_zeros: bool
    tensors: list[Tensor]  # sums and extremes by chunk, a sample, and perhaps histograms

    def stats(self, arrays: list[np.ndarray]) -> list[LayerStats]:
        sums, extremes, sample, *pictured = arrays
        pre, first, offsets, squares, sizes = sums.swapaxes(0, 1)[:5]  # (chunks, layers, units)
        rows, scale = np.reshape(self.sizes, (-1, 1, 1)), extremes[:, 1, :, None]
        with np.errstate(all="ignore"):
            means = (offsets + rows * first) / scale
            squares = (squares + first * (2 * offsets + rows * first)) / scale**2
            sizes = means if self.curve.low >= 0 and not self.exact_zeros else sizes / scale
            totals = np.array([pre, means, sizes, squares]).sum(axis=1).swapaxes(0, 1)
        total, counted = sum(self.sizes), sums[:, 5:].sum(axis=0)
        counts = count_regions(self.curve, counted[: len(self.curve.segments) - 1], total)
        if self.exact_zeros:  # where it is zero it is off, whatever its curve says
            counts[:, 0] = counted[-1]
            counts[:, [1, 3]] = np.maximum(counts[:, [1, 3]], counts[:, :1])
        pictures = pictured[0].astype(np.float32) if pictured else [None] * len(counts)
        parts = zip(
            counts, totals, extremes[:, 0].max(axis=0).tolist(), sample, pictures, strict=True
        )
        return [LayerStats(self.curve, total, total, *own) for own in parts]


def reduce_layers(
    pre: Tensor, out: Tensor, curve: Curve, *, histograms: bool, exact_zeros: bool = False
) -> Reduction:
    """Of stacks of pre-activations and outputs. With `exact_zeros` the outputs are not the curve's
    own, as after a gate, and their zeros are counted."""
    sums, extremes, sizes = [], [], []
    signed = exact_zeros or curve.low < 0
    for x, y in zip(_chunks(pre), _chunks(out), strict=True):
        x, y = at_least_single(x), at_least_single(y)
        peak = y.amax((1, 2, 3))
        scale = unit_scale(torch.maximum(peak, -y.amin((1, 2, 3))) if signed else peak)
        # From the first row, so that a unit that hardly varies keeps its digits.
        first = y[:, :1, :, :1] * (factor := scale.view(-1, 1, 1, 1))
        work = torch.addcmul(-first, y, factor)
        own = [_sum(x), first[:, 0, :, 0], _sum(work), _sum(work.mul_(work))]
        own.append(_sum(torch.abs(y, out=work).mul_(factor)) if signed else own[1])
        own += _below(x, curve, work)
        own += [_sum(torch.eq(y, 0, out=work))] if exact_zeros else []
        sums.append(torch.stack(own))
        extremes.append(torch.stack([peak, scale]))
        sizes.append(y.shape[1] * y.shape[3])
    kept = [at_least_single(some_rows(pre, SAMPLE_ROWS)).clone()]
    kept += [_histograms(pre)] if histograms else []
    return Reduction(curve, sizes, exact_zeros, [torch.stack(sums), torch.stack(extremes), *kept])


def count_below(pre: Tensor, curve: Curve, work: Tensor) -> Tensor:
    """Only the counts of a stack, for `count_regions`: (ends of segments, layers, units)."""
    below = _below(pre, curve, work)
    return torch.stack(below) if below else pre.new_empty(0, len(pre), pre.shape[2])


def count_regions(curve: Curve, below: np.ndarray, rows: int) -> np.ndarray:
    """Rows on which each unit lay in each region: (layers, REGIONS, units)."""
    counts = np.concatenate([below, np.full((1, *below.shape[1:]), rows)])
    return _region_matrix(curve.segments) @ counts.swapaxes(0, 1)


def some_rows(stack: Tensor, count: int) -> Tensor:
    """At most so many, evenly spaced: (layers, rows, units)."""
    stack = stack[:, :: max(1, stack.shape[1] // count)][:, :count]
    if stack.shape[3] == 1:
        return stack[..., 0]
    each = max(1, count // stack.shape[1])
    stride = max(1, stack.shape[3] // each) | 1  # an even one would run down one edge of an image
    return stack[..., stride // 3 :: stride][..., :each].transpose(2, 3).flatten(1, 2)


def gram_of(rows: Tensor) -> Tensor:
    """Of (rows, units), along whichever are fewer, up to a factor."""
    rows = rows.double() if rows.is_cpu else at_least_single(rows)
    rows = rows * unit_scale(largest_size(rows))
    return rows.T @ rows if len(rows) >= rows.shape[1] else rows @ rows.T


def rank_of(gram: np.ndarray) -> float:
    """The effective rank: the exponential of the entropy of the singular values."""
    if not np.isfinite(gram).all():
        return math.nan
    singular = torch.linalg.eigvalsh(torch.from_numpy(gram)).clamp(min=0).sqrt()
    if singular.sum() == 0:
        return 0.0
    return math.exp(torch.special.entr(singular / singular.sum()).sum())


def _chunks(stack: Tensor) -> Iterator[Tensor]:
    """Cut by one layer's size, so that its sums do not depend on the layers beside it."""
    most, each = CPU_CHUNK if stack.is_cpu else CHUNK, math.prod(stack.shape[1:])
    if each <= most:
        yield stack
        return
    for part in stack.split(max(1, most * stack.shape[1] // each), dim=1):
        yield from part.split(max(1, 2 * most // math.prod(part.shape[1:3])), dim=3)


def _sum(stack: Tensor) -> Tensor:
    return stack.sum((1, 3)) if stack.shape[3] > 1 else stack[..., 0].sum(1)


def _below(pre: Tensor, curve: Curve, work: Tensor) -> list[Tensor]:
    """Rows below the end of each segment but the last. Comparing into floats and summing those is
    several times faster than summing booleans."""
    ends = ((torch.le if own.closed else torch.lt, own.end) for own in curve.segments[:-1])
    return [_sum(compare(pre, end, out=work)) for compare, end in ends]


@lru_cache(maxsize=256)
def _region_matrix(segments: tuple) -> np.ndarray:
    """Turns counts below each segment's end into counts in each region."""
    inside = np.array([[getattr(s, region) for s in segments] for region in REGIONS], dtype=float)
    return -np.diff(inside, axis=1, append=0)


def _histograms(pre: Tensor) -> Tensor:
    """(layers, BINS). NaN goes into one more bin, which is dropped."""
    values = at_least_single(some_rows(pre, max(1, HISTOGRAM_VALUES // pre.shape[2])))
    places = (values + REACH).mul_(BINS / (2 * REACH)).clamp_(0, BINS - 1).nan_to_num_(BINS)
    bins = places.flatten(1).long()
    ones = values.new_ones(()).expand_as(bins)
    return values.new_zeros(len(pre), BINS + 1).scatter_add_(1, bins, ones)[:, :BINS]
