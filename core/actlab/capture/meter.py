"""Reduces what a pass shows on its own device, and reads it all back at once."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actlab.capture.tensors import flag_rows
from actlab.measure.device import norm_of, read_nested
from actlab.measure.heads import HeadStats
from actlab.measure.layer import FLAT, OFF, ZERO, GradientStats, LayerStats
from actlab.measure.reduce import Reduction, gram_of, rank_of, reduce_layers
from actlab.measure.sampling import RowReservoir, sample_stack_rows
from actlab.recording import Curve

RANK_ROWS = 128  # the cost of a rank grows with their cube
SMALL_LAYER = 1 << 15  # entries; reducing such a layer is mostly overhead, so it waits for others
MOST_WAITING = 1 << 20  # entries of small layers, which bounds the memory that their copies take


@dataclass
class Readings:
    """The statistics that a `Meter` has read back, under the keys that it was given."""

    layers: dict[Hashable, LayerStats] = field(default_factory=dict)
    gradients: dict[Hashable, GradientStats] = field(
        default_factory=lambda: defaultdict(GradientStats)
    )
    heads: dict[str, HeadStats] = field(default_factory=dict)


class _WaitingLayer(NamedTuple):
    """A small layer that has not been reduced yet."""

    curve: Curve
    exact_zeros: bool
    copies: list[Tensor]  # one for each time that it ran: (2, rows, units), the outputs second


class _GradientNorms(NamedTuple):
    """One gradient, reduced on its device to what `GradientStats` needs."""

    key: Hashable
    norm: Tensor
    entries: int
    unit_norm: Tensor  # NaN if it is not known where the examples lie
    unit_entries: int


class Meter:
    """Collects the measurements of one pass. Only `read` makes the caller wait for the device.

    A key stands for a layer. One that is added several times, as in a loop, has its rows merged.
    """

    def __init__(self, *, histograms: bool, rank: bool) -> None:
        self._histograms = histograms
        self._rank = rank
        self.codes: set[Hashable] = set()  # the keys of sparse codes
        self._reductions: list[tuple[list[Hashable], Reduction]] = []  # with each layer's key
        self._waiting: dict[Hashable, _WaitingLayer] = {}
        self._waiting_entries = 0
        self._rank_samples: dict[Hashable, RowReservoir] = {}
        self._counts: dict[Hashable, Tensor] = {}  # see `add_counts`
        self._gradients: list[_GradientNorms] = []
        self._heads: list[tuple[str, Tensor]] = []

    def add(self, key: Hashable, pre: Tensor, out: Tensor, curve: Curve, exact_zeros: bool) -> None:
        """Measure one layer. The arguments are those of `reduce_layers`, with stacks of one."""
        if pre.numel() > SMALL_LAYER:
            self._reduce([key], pre, out, curve, exact_zeros)
            return
        # The model may go on to overwrite its tensors, so this has to be a copy.
        copy = torch.cat([pre, out]).transpose(2, 3).flatten(1, 2)
        self._waiting.setdefault(key, _WaitingLayer(curve, exact_zeros, [])).copies.append(copy)
        self._waiting_entries += pre.numel()
        if self._waiting_entries > MOST_WAITING:
            self._reduce_waiting()

    def add_counts(self, key: Hashable, counts: Tensor) -> None:
        """Count a rectifier's regions without its curve, since each unit has a curve of its own.

        `counts` is (2, units): the rows on which each unit is zero, and those on which it is flat.
        """
        self._counts[key] = self._counts.get(key, 0) + counts

    def add_gradient(
        self,
        key: Hashable,
        gradient: Tensor,
        axis: int,
        example_axis: int | None,
        real_rows: Tensor | None,
    ) -> None:
        """Measure a gradient that has units along `axis`, and examples along `example_axis`.

        `real_rows` lists the rows that are not padding, numbered as by `as_rows`.
        """
        entries = gradient.numel()
        if real_rows is not None:
            gradient = gradient.where(flag_rows(gradient, axis, real_rows).unsqueeze(axis), 0)
            entries = len(real_rows) * gradient.shape[axis]
        norm = norm_of(gradient)
        unit_totals, unit_norm = gradient, norm
        if gradient.ndim > 2 and example_axis is None:
            unit_norm = torch.full_like(norm, math.nan)
        elif gradient.ndim > 2:
            kept_axes = example_axis, axis % gradient.ndim
            position_axes = [dim for dim in range(gradient.ndim) if dim not in kept_axes]
            unit_totals = gradient.sum(position_axes, dtype=torch.float32)
            unit_norm = norm_of(unit_totals)
        self._gradients.append(_GradientNorms(key, norm, entries, unit_norm, unit_totals.numel()))

    def clear_gradients(self) -> None:
        self._gradients.clear()

    def add_heads(self, name: str, reduced: Tensor) -> None:
        """Keep the result of `reduce_heads` for the attention layer of this name."""
        self._heads.append((name, reduced))

    def read(self) -> Readings:
        """Bring everything back, in one transfer from each device."""
        self._reduce_waiting()
        layer_arrays, counts, gradient_norms, grams, head_arrays = read_nested(
            [
                [reduction.tensors for _, reduction in self._reductions],
                self._counts,
                [(gradient.norm, gradient.unit_norm) for gradient in self._gradients],
                {key: gram_of(sample.rows) for key, sample in self._rank_samples.items()},
                [reduced for _, reduced in self._heads],
            ]
        )
        self._rank_samples.clear()

        readings = Readings(layers=self._merged_layers(layer_arrays))
        for key in self.codes:
            readings.layers[key].forget_pre_activations()
        for key, (zero_rows, flat_rows) in counts.items():
            readings.layers[key].counts[[ZERO, FLAT, OFF]] = zero_rows, flat_rows, flat_rows
        for key, gram in grams.items():
            readings.layers[key].rank = rank_of(gram)
        for gradient, (norm, unit_norm) in zip(self._gradients, gradient_norms, strict=True):
            stats = GradientStats(
                squares=_square_or_nan(float(norm)),
                entries=gradient.entries,
                unit_squares=_square_or_nan(float(unit_norm)),
                unit_entries=gradient.unit_entries,
            )
            readings.gradients[gradient.key].merge(stats)
        for (name, _), fields in zip(self._heads, head_arrays, strict=True):
            heads = HeadStats(*fields)
            if name not in readings.heads:
                readings.heads[name] = heads
            elif len(readings.heads[name].queries) == len(heads.queries):  # as many heads
                readings.heads[name].merge(heads)
        return readings

    def _merged_layers(self, layer_arrays: list[list[np.ndarray]]) -> dict[Hashable, LayerStats]:
        layers: dict[Hashable, LayerStats] = {}
        for (keys, reduction), arrays in zip(self._reductions, layer_arrays, strict=True):
            for key, stats in zip(keys, reduction.stats(arrays), strict=True):
                if key in layers:
                    layers[key].merge(stats)
                else:
                    layers[key] = stats
        return layers

    def _reduce(
        self, keys: list[Hashable], pre: Tensor, out: Tensor, curve: Curve, exact_zeros: bool
    ) -> None:
        """Reduce stacks that have one layer for each key."""
        reduction = reduce_layers(
            pre, out, curve, histograms=self._histograms, exact_zeros=exact_zeros, shuffled=False
        )
        self._reductions.append((keys, reduction))
        if self._rank:
            for key, sample in zip(keys, sample_stack_rows(out, RANK_ROWS), strict=True):
                reservoir = self._rank_samples.setdefault(key, RowReservoir(RANK_ROWS))
                reservoir.add(sample, population=sum(reduction.chunk_rows))

    def _reduce_waiting(self) -> None:
        """Reduce the small layers, with all that are alike in one stack."""
        groups: dict[tuple, dict[Hashable, Tensor]] = defaultdict(dict)
        for key, (curve, exact_zeros, copies) in self._waiting.items():
            rows = copies[0] if len(copies) == 1 else torch.cat(copies, dim=1)
            groups[id(curve), exact_zeros, rows.shape, rows.dtype, rows.device][key] = rows
        for group in groups.values():
            keys = list(group)
            first = self._waiting[keys[0]]
            pre, out = torch.stack(list(group.values()), dim=1)[..., None]
            self._reduce(keys, pre, out, first.curve, first.exact_zeros)
        self._waiting = {}
        self._waiting_entries = 0


def _square_or_nan(norm: float) -> float:
    return norm * norm if math.isfinite(norm) else math.nan
