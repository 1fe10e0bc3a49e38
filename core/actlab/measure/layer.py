"""Running statistics of one layer, which merge over batches and over processes."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from actlab.recording import BINS, Curve

REGIONS = ("zero", "flat", "saturated", "off")
SAMPLE_ROWS = 8  # enough to tell units apart, and to see how much they vary


@dataclass(eq=False)
class GradientStats:
    """Sums of squared gradients: of each entry, and of each example's total for a unit."""

    squares: float = 0.0
    entries: int = 0
    unit_squares: float = 0.0
    unit_entries: int = 0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.entries) if self.entries else math.nan

    @property
    def unit_rms(self) -> float:
        """Pooling shares a gradient out over positions, which is no fading. This undoes it."""
        return math.sqrt(self.unit_squares / self.unit_entries) if self.entries else math.nan

    def merge(self, other: "GradientStats") -> None:
        self.squares += other.squares
        self.entries += other.entries
        self.unit_squares += other.unit_squares
        self.unit_entries += other.unit_entries

    def scale(self, factor: float) -> None:
        if self.entries:
            self.squares *= factor * factor
            self.unit_squares *= factor * factor


@dataclass(eq=False)
class LayerStats:
    """What one layer did on some rows. Each array has one entry per unit along its last axis."""

    curve: Curve
    rows: int  # each position of an image or a sequence is one
    examples: int
    counts: np.ndarray  # (REGIONS, units): rows on which the unit lay in each region
    totals: np.ndarray  # (4, units): of pre-activations, outputs, |outputs| and outputs²
    peak: float  # the largest output
    sample: np.ndarray  # (SAMPLE_ROWS, units) pre-activations
    histogram: np.ndarray | None = None  # (BINS,): of the pre-activations
    gradient: GradientStats = field(default_factory=GradientStats)  # at the pre-activations
    rank: float = math.nan
    signal: float = math.nan  # set by `fix_signal`
    silent_rows: np.ndarray | None = (
        None  # seen since each unit last fired, earlier frames included
    )

    @classmethod
    def empty(cls, curve: Curve, units: int) -> Self:
        """For a layer that did not run: its metrics come out as missing."""
        counts, totals, sample = (np.zeros((rows, units)) for rows in (len(REGIONS), 4, 1))
        return cls(curve, 0, 0, counts, totals, math.nan, sample, np.zeros(BINS, np.float32))

    def fix_signal(self) -> None:
        """Take `signal` from the rows so far. Across steps, moving biases would pass for signal."""
        if self.rows >= SAMPLE_ROWS:
            with np.errstate(all="ignore"):
                _, mean, _, square = self.totals / self.rows
                self.signal = math.sqrt(np.maximum(square - mean**2, 0).mean())

    def recount(self, counts: np.ndarray, rows: int) -> None:
        """Take the counts from more rows than the rest. `examples` stays the lesser number."""
        self.counts, self.totals, self.rows = counts, self.totals * (rows / self.rows), rows

    def merge(self, later: Self) -> None:
        self.rows += later.rows
        self.examples += later.examples
        self.counts = self.counts + later.counts
        self.totals = self.totals + later.totals
        self.peak = float(np.maximum(self.peak, later.peak))
        self.sample = later.sample
        if later.histogram is not None:
            self.histogram = later.histogram + (0 if self.histogram is None else self.histogram)
        self.gradient.merge(later.gradient)
        self.rank = later.rank if math.isnan(self.rank) else self.rank
        self.signal = self.signal if math.isnan(later.signal) else later.signal
