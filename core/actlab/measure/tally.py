"""Per-unit counts and sums of one layer, which add up over batches and over processes."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actlab.recording import BINS, REACH, Curve

REGIONS = ("zero", "flat", "saturated", "off")
SAMPLE_ROWS = 8  # enough to tell units apart
HISTOGRAM_VALUES = 8192  # a histogram is a picture; more values do not change it


@dataclass(eq=False)
class Tally:
    """Each array has one entry per unit along its last axis."""

    rows: int
    counts: np.ndarray  # (REGIONS, units): rows on which the unit lay in each region
    sums: np.ndarray  # (4, units): of pre-activations, outputs, |outputs| and outputs²
    peak: float  # the largest output
    sample: np.ndarray  # (SAMPLE_ROWS, units) pre-activations
    histograms: np.ndarray | None = None  # (2, BINS): of pre-activations and of outputs

    def __add__(self, other: Self) -> Self:
        histograms = None
        if self.histograms is not None and other.histograms is not None:
            histograms = self.histograms + other.histograms
        return type(self)(
            self.rows + other.rows,
            self.counts + other.counts,
            self.sums + other.sums,
            float(np.maximum(self.peak, other.peak)),
            other.sample,
            histograms,
        )


def tally(pre: Tensor, out: Tensor, curve: Curve, *, histograms: bool = True) -> Tally:
    """Tally pre-activations and outputs, both (rows, units)."""
    return tally_stack(pre[None], out[None], curve, histograms=histograms)[0]


def tally_stack(pre: Tensor, out: Tensor, curve: Curve, *, histograms: bool) -> list[Tally]:
    """Several like layers, (layers, rows, units), in one go: small ones are mostly overhead."""
    sums = out.new_empty((4, len(out), out.shape[2]), dtype=torch.float64)
    sums[0] = pre.sum(1)
    wide = out.to(torch.float64, copy=True)  # float32 squares vanish at 1e-23 and overflow at 1e19
    torch.sum(wide, 1, out=sums[1])
    torch.sum(wide.abs_(), 1, out=sums[2])
    torch.sum(wide.mul_(wide), 1, out=sums[3])
    parts = zip(
        count_regions(pre, curve),
        sums.cpu().numpy().swapaxes(0, 1),
        out.amax((1, 2)).tolist(),
        _spread(pre, SAMPLE_ROWS).to("cpu", torch.float64, copy=True).numpy(),
        _histograms(pre, out, curve) if histograms else [None] * len(pre),
        strict=True,
    )
    return [Tally(pre.shape[1], *own) for own in parts]


def count_regions(pre: Tensor, curve: Curve) -> np.ndarray:
    """Rows on which each unit lay in each region: (..., rows, units) to (..., REGIONS, units)."""
    *layers, rows, units = pre.shape
    below = np.full((*layers, len(curve.segments), units), float(rows))
    # Comparing into floats and summing those is several times faster than summing booleans.
    hits = torch.empty_like(pre, dtype=torch.float64 if rows >= 2**24 else torch.float32)
    for index, segment in enumerate(curve.segments[:-1]):
        compare = torch.le if segment.closed else torch.lt
        below[..., index, :] = compare(pre, segment.end, out=hits).sum(-2).cpu().numpy()
    return _region_matrix(curve.segments) @ below


@lru_cache(maxsize=256)
def _region_matrix(segments: tuple) -> np.ndarray:
    """Turns counts below each segment's end into counts in each region."""
    inside = np.array([[getattr(s, region) for s in segments] for region in REGIONS], dtype=float)
    return -np.diff(inside, axis=1, append=0)


def _spread(stack: Tensor, rows: int) -> Tensor:
    return stack[:, :: max(1, stack.shape[1] // rows)][:, :rows]


def _histograms(pre: Tensor, out: Tensor, curve: Curve) -> np.ndarray:
    """(layers, 2, BINS). NaN goes into one more bin, which is dropped."""
    rows = max(1, HISTOGRAM_VALUES // pre.shape[2])
    counts = []
    for values, (low, high) in ((pre, (-REACH, REACH)), (out, curve.span)):
        places = _spread(values, rows).double().sub(low).mul_(BINS / (high - low))
        bins = places.clamp_(0, BINS - 1).nan_to_num_(BINS).long().flatten(1).cpu().numpy()
        counts.append([np.bincount(own, minlength=BINS)[:BINS] for own in bins])
    return np.array(counts, dtype=np.float32).swapaxes(0, 1)


def norm(values: Tensor) -> float:
    """The L2 norm, right for entries of 1e-25 and of 1e20; NaN if any entry is not finite."""
    flat = values.reshape(-1).double()
    size = math.sqrt(torch.dot(flat, flat).item())
    return size if math.isfinite(size) else math.nan


def effective_rank(out: Tensor) -> float:
    """The exponential of the entropy of the singular values of (rows, units)."""
    wide = out.double()
    gram = wide.T @ wide if len(wide) >= wide.shape[1] else wide @ wide.T
    if not gram.isfinite().all():
        return math.nan
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    if singular.sum() == 0:
        return 0.0
    return math.exp(torch.special.entr(singular / singular.sum()).sum())
