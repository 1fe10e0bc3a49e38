"""The values of the settings that a study varies, and the grid of all their combinations.

People type values as a list ("relu, tanh") or as a range ("0.001..1", or "1..9/5" for five values).
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np

from actlab.errors import InputError
from actlab.settings import activations
from actlab.settings.experiment import SETTINGS, Experiment, choices
from actlab.settings.task import ALL_SETTINGS, AnySettings

if TYPE_CHECKING:
    import pandas as pd

MAX_COMPARED = 1000  # runs in a comparison, which keeps them all in memory
MAX_CELLS = 1_000_000  # runs in a sweep
DEFAULT_RANGE_COUNT = 16  # values in a range, unless it says otherwise
MAX_RANGE_COUNT = 10_000  # values in a range
MAX_RANGE_SIZE = 1e18  # of a range's two ends together
RANGE_TEXT = re.compile(r"(?P<low>[^/]+?)\.\.(?P<high>[^/]+)(?:/\s*(?P<count>\d{1,9})\s*)?")


def _named_values() -> dict[str, tuple[str, ...]]:
    values_by_setting = {}
    for name, setting in ALL_SETTINGS.items():
        has_control = bool(setting.group)
        if has_control and not isinstance(setting.sweep, str):
            values = setting.sweep or choices(name)
            if values:
                values_by_setting[name] = values
    return values_by_setting


# The settings that can be varied, with the values worth trying: as a range, or as names.
RANGES = {
    name: setting.sweep for name, setting in SETTINGS.items() if isinstance(setting.sweep, str)
}
NAMED_VALUES = _named_values()


def usual_values(name: str, count: int = DEFAULT_RANGE_COUNT) -> str:
    """Return the values of a setting that are worth trying, as a user would type them."""
    return ", ".join(NAMED_VALUES[name]) if name in NAMED_VALUES else f"{RANGES[name]}/{count}"


def parse_values(name: str, text: str) -> list[Any]:
    """Read a range as numbers, or a list with commas as texts. Repeats are dropped."""
    match = RANGE_TEXT.fullmatch(text) if name in RANGES else None
    if not match:
        values = [value.strip() for value in _split_at_outer_commas(text)]
        return _without_repeats(value for value in values if value)
    try:
        low, high = float(match["low"]), float(match["high"])
    except ValueError:
        raise InputError(f"{name}: write a range as LOW..HIGH or LOW..HIGH/COUNT") from None
    return _range_values(name, low, high, count=int(match["count"] or DEFAULT_RANGE_COUNT))


def _split_at_outer_commas(text: str) -> list[str]:
    """Split at commas, except inside brackets, where they belong to a formula or a list."""
    parts = [""]
    open_brackets = 0
    for character in text:
        if character in "([":
            open_brackets += 1
        elif character in ")]":
            open_brackets -= 1
        if character == "," and open_brackets == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _range_values(name: str, low: float, high: float, count: int) -> list[Any]:
    """Space values by ratio for rates and sizes, and otherwise evenly. Round them to read well."""
    has_finite_ends = abs(low) + abs(high) < MAX_RANGE_SIZE  # This is false for NaN too.
    if not (has_finite_ends and 1 <= count <= MAX_RANGE_COUNT):
        raise InputError(f"{name}: a range needs finite ends and 1 to {MAX_RANGE_COUNT:,} values")
    if SETTINGS[name].log_spaced and min(low, high) > 0:
        exact = np.geomspace(low, high, count)
    else:
        exact = np.linspace(low, high, count)
    if isinstance(Experiment.model_fields[name].default, int):
        return _without_repeats(round(value) for value in exact)

    # Use as few significant digits as keep the values apart. The ends stay as they were typed.
    for digits in range(2, 17):
        # Rounding to 15 decimals first turns a stray 1e-17 into 0.
        inner = [float(f"{round(value, 15):.{digits}g}") for value in exact[1:-1]]
        values = _without_repeats([low, *inner, high][:count])
        if len(values) == count:
            break
    return values


def _without_repeats(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


class Grid:
    """Every combination of some settings' values, applied to one base experiment or task.

    A cell is one combination, as a mapping from setting to value. The last axis varies fastest.
    `most` limits the number of cells. With `own_init`, each activation gets the initialisation
    that suits it. An impossible value raises at once, unless the grid is `lenient`: then it
    raises only when the experiment of one of its cells is made.
    """

    def __init__(
        self,
        base: AnySettings,
        axes: Mapping[str, Any],
        *,
        most: int = MAX_CELLS,
        own_init: bool = False,
        lenient: bool = False,
    ) -> None:
        self.base = base
        self.own_init = own_init
        self.lenient = lenient
        if not axes:
            raise InputError('name a setting and its values, such as activation=["relu", "tanh"]')
        self.axes = {name: _list_values(name, values, most) for name, values in axes.items()}
        if math.prod(map(len, self.axes.values())) > most:  # `len` would overflow on a huge grid.
            raise InputError(f"{', '.join(axes)}: together these make more than {most:,} runs")
        # The values are checked now, and not an hour into the job.
        self.axes = self._leniently_checked_axes() if lenient else self._checked_axes()

    def _checked_axes(self) -> dict[str, list[Any]]:
        """Convert each value as its setting does, with the other axes at their first values."""
        first_cell = self.cell(0)
        checked = {}
        for name, values in self.axes.items():
            checked[name] = [self._convert(name, first_cell | {name: value}) for value in values]
        return checked

    def _leniently_checked_axes(self) -> dict[str, list[Any]]:
        """Convert each value that its setting accepts, and keep the others as they are."""
        checked = {name: list(values) for name, values in self.axes.items()}
        for name, values in checked.items():
            if name not in self.base.offered:
                continue
            for index, value in enumerate(values):
                with suppress(InputError):
                    values[index] = self._convert(name, {name: value})
        return checked

    def _convert(self, name: str, changes: Mapping[str, Any]) -> Any:
        return getattr(self.base.replace(**changes), name)

    @property
    def varied(self) -> list[str]:
        """The settings that the cells take from the grid, and not from `base`."""
        return [*self.axes, "init"] if self.own_init else list(self.axes)

    @property
    def datasets(self) -> list[str]:
        """The data sets on the grid's own axis or, without one, any data file of `base`."""
        return self.axes.get("dataset", self.base.files)

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[AnySettings]:
        return map(self.experiment, self.cells())

    def cells(self) -> Iterator[dict[str, Any]]:
        for values in product(*self.axes.values()):
            yield dict(zip(self.axes, values, strict=True))

    def cell(self, index: int) -> dict[str, Any]:
        return next(islice(self.cells(), index, None))

    def experiment(self, cell: Mapping[str, Any]) -> AnySettings:
        """Return the experiment or task that a cell stands for."""
        experiment = self.base.replace(**cell)
        if self.own_init and "init" not in cell:
            return experiment.replace(init=_suitable_init(experiment))
        return experiment

    def table(self, outcomes: Mapping[int, Mapping[str, Any]]) -> "pd.DataFrame":
        """Tabulate the settings and outcome of each finished cell, indexed by its position.

        Where the setting `loss` is an axis, the measured loss is called `final_loss`.
        """
        import pandas as pd

        rows = {}
        for index, cell in enumerate(self.cells()):
            if index not in outcomes:
                continue
            row = dict(cell)
            for measure, value in outcomes[index].items():
                row[f"final_{measure}" if measure in cell else measure] = value
            rows[index] = row
        return pd.DataFrame(list(rows.values()), index=list(rows))


def _suitable_init(settings: AnySettings) -> str | None:
    if isinstance(settings, Experiment):
        return activations.recommended_init(settings.activations[0])
    if settings.activation is None:  # A task that keeps its activations keeps its weights too.
        return None
    return activations.recommended_init(settings.activation)


def _list_values(name: str, values: Any, max_cells: int) -> list[Any]:
    """List one axis as plain Python values. Of an endless one, take enough to be refused."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    listed = [
        value.tolist() if hasattr(value, "tolist") else value
        for value in islice(values, max_cells + 1)
    ]
    if not listed:
        raise InputError(f"{name}: has no values")
    return listed
