"""What the Guide's measurements send back to its page."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

# Its series, its place on the x axis, and the least, median and largest value over the seeds.
Point = tuple[str, str | float, float, float, float]
Outcome = Literal["holds", "partly", "fails"]


class Check(BaseModel):
    """One part of a claim, put so that figures can decide it."""

    statement: str
    holds: bool
    measured: str  # the figures that decided it, as a sentence


class EvidencePlot(BaseModel):
    """The chart of a claim's evidence."""

    question: str
    points: list[Point]
    scale: Literal["share", "log", "plain"] = "share"
    along: str = ""  # the title of the x axis, for lines; without one it is drawn as bars


class ClaimResult(BaseModel):
    """What a claim's experiment found."""

    checks: list[Check]
    setup: str  # the data and the network, in words
    plot: EvidencePlot
    aside: str = ""  # a further measurement, which decides nothing
    experiments: dict[str, dict[str, Any]] = {}  # settings that the Lab can open, by label

    @property
    def outcome(self) -> Outcome:
        if all(check.holds for check in self.checks):
            return "holds"
        if any(check.holds for check in self.checks):
            return "partly"
        return "fails"


class Profile(BaseModel):
    """One activation's curve, cost and character, as measured from the function itself."""

    x: list[float]
    values: list[float]
    slopes: list[float]
    flat: list[tuple[float, float]]  # the ends may be infinite
    nanoseconds: float  # for one value, forward and backward
    facts: dict[str, str]  # by title
    good_for: str
    goes_wrong: str


def check(statement: str, holds: bool | np.bool_, measured: str) -> Check:
    """Make a `Check` from a comparison, which may be one of NumPy's."""
    return Check(statement=statement, holds=bool(holds), measured=measured)


def median(values: ArrayLike) -> float:
    """The median over the seeds that have a value."""
    _, middle, _ = _spread(values)
    return middle


def plot_points(values: Mapping[tuple[str, Any], ArrayLike]) -> list[Point]:
    """Summarise the seeds' values, which are given by series and place on the x axis."""
    return [(series, place, *_spread(by_seed)) for (series, place), by_seed in values.items()]


def _spread(values: ArrayLike) -> tuple[float, float, float]:
    """The least, the median and the largest of the values that are not NaN."""
    numbers = np.asarray(values, dtype=float).ravel()
    known = numbers[~np.isnan(numbers)]
    if len(known) == 0:
        return np.nan, np.nan, np.nan
    return float(known.min()), float(np.median(known)), float(known.max())
