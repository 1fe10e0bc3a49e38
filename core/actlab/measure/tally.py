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
    sums = out.new_empty((4, out.shape[1]), dtype=torch.float64)
    sums[0] = pre.sum(0)
    wide = out.to(torch.float64, copy=True)  # float32 squares vanish at 1e-23 and overflow at 1e19
    torch.sum(wide, 0, out=sums[1])
    torch.sum(wide.abs_(), 0, out=sums[2])
    torch.sum(wide.mul_(wide), 0, out=sums[3])
    return Tally(
        len(pre),
        count_regions(pre, curve),
        sums.cpu().numpy(),
        float(out.amax()),
        _spread(pre, SAMPLE_ROWS).to("cpu", torch.float64, copy=True).numpy(),
        _histograms(pre, out, curve) if histograms else None,
    )


def count_regions(pre: Tensor, curve: Curve) -> np.ndarray:
    """On how many rows each unit lay in each of REGIONS."""
    below = np.full((len(curve.segments), pre.shape[1]), float(len(pre)))
    # Comparing into floats and summing those is several times faster than summing booleans.
    hits = torch.empty_like(pre, dtype=torch.float64 if len(pre) >= 2**24 else torch.float32)
    for index, segment in enumerate(curve.segments[:-1]):
        compare = torch.le if segment.closed else torch.lt
        below[index] = compare(pre, segment.end, out=hits).sum(0).cpu().numpy()
    return _region_matrix(curve.segments) @ below


@lru_cache(maxsize=256)
def _region_matrix(segments: tuple) -> np.ndarray:
    """Turns counts below each segment's end into counts in each region."""
    inside = np.array([[getattr(s, region) for s in segments] for region in REGIONS], dtype=float)
    return -np.diff(inside, axis=1, append=0)


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(1, len(rows) // count)][:count]


def _histograms(pre: Tensor, out: Tensor, curve: Curve) -> np.ndarray:
    rows = max(1, HISTOGRAM_VALUES // pre.shape[1])
    counts = np.empty((2, BINS), dtype=np.float32)
    for own, values, (low, high) in zip(
        counts, (pre, out), ((-REACH, REACH), curve.span), strict=True
    ):
        places = _spread(values, rows).double().sub(low).mul_(BINS / (high - low))
        bins = places.clamp_(0, BINS - 1).nan_to_num_(BINS).long().cpu().numpy()
        own[:] = np.bincount(bins.ravel(), minlength=BINS)[:BINS]  # twice as fast as histc
    return counts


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
