"""Running statistics of one layer, which merge over batches and over processes."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from actlab.recording import HISTOGRAM_BINS, Curve

# The regions of an activation's curve, as fields of `Segment` and as rows of `LayerStats.counts`.
REGIONS = ("zero", "flat", "saturated", "off")
ZERO = REGIONS.index("zero")
FLAT = REGIONS.index("flat")
OFF = REGIONS.index("off")

SAMPLE_ROWS = 8  # enough to tell units apart, and to see how much they vary


@dataclass(eq=False)
class GradientStats:
    """Sums of the squared gradients at a layer's pre-activations.

    The `unit_` sums first add up each unit's gradient over an example's positions. Pooling shares
    a gradient out over positions, which would otherwise look like a gradient that fades.
    """

    squares: float = 0.0
    entries: int = 0
    unit_squares: float = 0.0
    unit_entries: int = 0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.entries) if self.entries else math.nan

    @property
    def unit_rms(self) -> float:
        return math.sqrt(self.unit_squares / self.unit_entries) if self.entries else math.nan

    def merge(self, other: "GradientStats") -> None:
        self.squares += other.squares
        self.entries += other.entries
        self.unit_squares += other.unit_squares
        self.unit_entries += other.unit_entries

    def scale(self, factor: float) -> None:
        """Multiply the gradients by `factor`. If it is NaN, empty sums can still be merged."""
        if self.entries:
            self.squares *= factor * factor
            self.unit_squares *= factor * factor


@dataclass(eq=False)
class LayerStats:
    """Counts and sums of what one layer did on some rows, from which its metrics are worked out.

    A row is an example, or one position of an image or a sequence.
    """

    curve: Curve
    rows: int
    examples: int
    counts: np.ndarray  # (REGIONS, units): the rows on which the unit lay in each region
    totals: np.ndarray  # (4, units): sums of pre-activations, outputs, |outputs| and outputs²
    peak: float  # the largest output, which becomes the metric `act_max`
    sample: np.ndarray  # (SAMPLE_ROWS, units) pre-activations, or NaN if they are not known
    histogram: np.ndarray | None = None  # (HISTOGRAM_BINS,): of the pre-activations
    gradient: GradientStats = field(default_factory=GradientStats)
    has_pre_activations: bool = True  # see `forget_pre_activations`
    rank: float = math.nan
    signal: float = math.nan  # set by `fix_signal`
    # (units,): the rows that were measured since each unit last fired, in earlier frames too
    silent_rows: np.ndarray | None = None

    @classmethod
    def empty(cls, curve: Curve, units: int) -> Self:
        """Stand in for a layer that did not run. Its metrics come out as missing."""
        return cls(
            curve=curve,
            rows=0,
            examples=0,
            counts=np.zeros((len(REGIONS), units)),
            totals=np.zeros((4, units)),
            peak=math.nan,
            sample=np.zeros((1, units)),
            histogram=np.zeros(HISTOGRAM_BINS, np.float32),
        )

    def forget_pre_activations(self) -> None:
        """Make `pre_mean`, `duplicates` and the histogram missing, as they are for a sparse code.

        Its sum in `totals` stays, since a sum that is not finite would mean that it has diverged.
        """
        self.has_pre_activations = False
        self.sample = np.full_like(self.sample, np.nan)
        if self.histogram is not None:
            self.histogram = np.full_like(self.histogram, np.nan)

    def fix_signal(self) -> None:
        """Work `signal` out from the rows so far, before those of another step are merged in.

        Biases move between steps, and that would pass for variation between examples.
        """
        if self.rows >= SAMPLE_ROWS:
            with np.errstate(all="ignore"):
                _, mean, _, mean_square = self.totals / self.rows
                self.signal = math.sqrt(np.maximum(mean_square - mean**2, 0).mean())

    def recount(self, counts: np.ndarray, rows: int) -> None:
        """Replace the counts with those of more rows. The means and `examples` stay the same."""
        self.totals = self.totals * (rows / self.rows)
        self.counts = counts
        self.rows = rows

    def merge(self, later: Self) -> None:
        """Add later rows. The earliest rank is kept, and the latest sample and signal."""
        self.rows += later.rows
        self.examples += later.examples
        self.counts = self.counts + later.counts
        self.totals = self.totals + later.totals
        self.peak = float(np.maximum(self.peak, later.peak))  # unlike `max`, it passes NaN on
        self.sample = later.sample
        if later.histogram is not None:
            self.histogram = later.histogram + (0 if self.histogram is None else self.histogram)
        self.gradient.merge(later.gradient)
        if math.isnan(self.rank):
            self.rank = later.rank
        if not math.isnan(later.signal):
            self.signal = later.signal
