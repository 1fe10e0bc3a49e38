"""Reduces what a pass shows on its own device, and reads it all back at once."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from actlab.measure.device import norm_of, read
from actlab.measure.heads import HeadStats
from actlab.measure.layer import GradientStats, LayerStats
from actlab.measure.reduce import Reduction, gram_of, rank_of, reduce_layers, some_rows
from actlab.recording import Curve

RANK_ROWS = 128  # the cost grows with their cube
SMALL = 1 << 15  # entries; such layers wait, to be reduced together
WAITING = 1 << 20


@dataclass
class Readings:
    """What a meter has read, by the keys that it was given."""

    layers: dict[Hashable, LayerStats] = field(default_factory=dict)
    gradients: dict[Hashable, GradientStats] = field(
        default_factory=lambda: defaultdict(GradientStats)
    )
    heads: dict[str, HeadStats] = field(default_factory=dict)


class Meter:
    """Nothing that is added makes the caller wait for the device."""

    def __init__(self, *, histograms: bool, rank: bool) -> None:
        self._histograms, self._rank = histograms, rank
        self._reduced: list[tuple[list[Hashable], Reduction]] = []
        self._small: dict[Hashable, tuple[Curve, bool, list[Tensor]]] = {}
        self._waiting = 0
        self._grams: dict[Hashable, Tensor] = {}
        self._gradients: list[tuple[Hashable, Tensor, Tensor, int, int]] = []
        self._heads: list[tuple[str, Tensor]] = []

    def add(self, key: Hashable, pre: Tensor, out: Tensor, curve: Curve, exact_zeros: bool) -> None:
        """Stacks of one layer."""
        if pre.numel() > SMALL:
            self._reduce([key], pre, out, curve, exact_zeros)
            return
        rows = torch.cat([pre, out]).transpose(2, 3).flatten(1, 2)  # a copy, which stays as it is
        self._small.setdefault(key, (curve, exact_zeros, []))[2].append(rows)
        self._waiting += pre.numel()
        if self._waiting > WAITING:
            self._reduce_small()

    def add_gradient(
        self, key: Hashable, gradient: Tensor | None, axis: int, real: float = 1
    ) -> None:
        """Examples lie along the first axis, and units along `axis`. `real` is the share of the
        positions that are not padding."""
        if gradient is not None:
            totals = gradient = gradient.detach()
            size = total = norm_of(gradient)
            if positions := [a for a in range(1, gradient.ndim) if a != axis % gradient.ndim]:
                total = norm_of(totals := gradient.sum(positions, dtype=torch.float32))
            self._gradients.append(
                (key, size, total, round(gradient.numel() * real), totals.numel())
            )

    def clear_gradients(self) -> None:
        self._gradients.clear()

    def add_heads(self, name: str, reduced: Tensor) -> None:
        self._heads.append((name, reduced))

    def read(self) -> Readings:
        self._reduce_small()
        tensors = [tensor for _, own in self._reduced for tensor in own.tensors]
        tensors += [tensor for own in self._gradients for tensor in own[1:3]]
        tensors += [*self._grams.values(), *(tensor for _, tensor in self._heads)]
        arrays, found = iter(read(tensors)), Readings()
        for keys, reduction in self._reduced:
            each = reduction.stats(list(islice(arrays, len(reduction.tensors))))
            for key, new in zip(keys, each, strict=True):
                if (stats := found.layers.setdefault(key, new)) is not new:
                    stats.merge(new)
        for key, _, _, entries, units in self._gradients:
            size, total = (float(next(arrays)) for _ in range(2))
            size, total = (own if own < float("inf") else float("nan") for own in (size, total))
            found.gradients[key].merge(GradientStats(size * size, entries, total * total, units))
        for key in self._grams:
            found.layers[key].rank = rank_of(next(arrays))
        for name, _ in self._heads:
            heads = HeadStats(*next(arrays))
            known = found.heads.setdefault(name, heads)
            if known is not heads and len(known.queries) == len(heads.queries):
                known.merge(heads)
        return found

    def _reduce(
        self, keys: list, pre: Tensor, out: Tensor, curve: Curve, exact_zeros: bool
    ) -> None:
        reduced = reduce_layers(
            pre, out, curve, histograms=self._histograms, exact_zeros=exact_zeros
        )
        self._reduced.append((keys, reduced))
        for key, rows in zip(keys, some_rows(out, RANK_ROWS), strict=True) if self._rank else ():
            if key not in self._grams:
                self._grams[key] = gram_of(rows)

    def _reduce_small(self) -> None:
        alike: dict[tuple, list[tuple[Hashable, Tensor]]] = defaultdict(list)
        for key, (curve, exact_zeros, parts) in self._small.items():
            rows = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            alike[id(curve), exact_zeros, rows.shape, rows.dtype, rows.device].append((key, rows))
        for group in alike.values():
            keys, stacks = zip(*group, strict=True)
            pre, out = torch.stack(stacks, dim=1)[..., None]
            self._reduce(list(keys), pre, out, *self._small[keys[0]][:2])
        self._small, self._waiting = {}, 0
