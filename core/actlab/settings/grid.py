"""The values of settings to vary, as people type them ("relu, tanh", "0.001..1", "1..9/5"), and
the grid of all their combinations."""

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
from actlab.settings.task import UNFREEZE, AnySettings

if TYPE_CHECKING:
    import pandas as pd

MAX_COMPARED = 1000  # runs, all kept in memory
MAX_CELLS = 1_000_000
COUNT = 16  # values in a range, unless it says otherwise
MAX_COUNT = 10_000
RANGES = {name: own.sweep for name, own in SETTINGS.items() if isinstance(own.sweep, str)}
NAMED = {
    name: named
    for name, own in (SETTINGS | {"unfreeze": UNFREEZE}).items()
    if own.group and name not in RANGES and (named := tuple(own.sweep) or choices(name))
}


def usual(name: str, count: int = COUNT) -> str:
    """Values worth trying, as text."""
    return ", ".join(NAMED[name]) if name in NAMED else f"{RANGES[name]}/{count}"


def parse_values(name: str, text: str) -> list[Any]:
    """Values between commas, or a range: spaced by ratio for rates and sizes, else evenly."""
    if name in RANGES and (
        match := re.fullmatch(r"([^/]+?)\.\.([^/]+)(?:/\s*(\d{1,9})\s*)?", text)
    ):
        try:
            low, high = float(match[1]), float(match[2])
        except ValueError:
            raise InputError(f"{name}: write a range as LOW..HIGH or LOW..HIGH/COUNT") from None
        return _range(name, low, high, int(match[3] or COUNT))
    values, depth = [""], 0
    for character in text:  # a comma inside brackets belongs to a formula or a list
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return list(dict.fromkeys(value.strip() for value in values if value.strip()))


def _range(name: str, low: float, high: float, count: int) -> list[Any]:
    if not (1 <= count <= MAX_COUNT and abs(low) + abs(high) < 1e18):
        raise InputError(f"{name}: a range needs finite ends and 1 to {MAX_COUNT:,} values")
    space = np.geomspace if SETTINGS[name].log and min(low, high) > 0 else np.linspace
    exact = space(low, high, count)
    if isinstance(Experiment.model_fields[name].default, int):
        return list(dict.fromkeys(round(value) for value in exact))
    for digits in range(2, 17):  # as few as keep the values apart
        inner = [float(f"{round(value, 15):.{digits}g}") for value in exact[1:-1]]
        values = list(dict.fromkeys([low, *inner, high][:count]))
        if len(values) == count:
            break
    return values


class Grid:
    """The last axis varies fastest. With `own_init`, activations get the init that suits them.

    A `lenient` grid keeps impossible values: only their own cells are refused.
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
        self.base, self.own_init, self.lenient = base, own_init, lenient
        if not axes:
            raise InputError('name a setting and its values, such as activation=["relu", "tanh"]')
        self.axes = {name: _values(name, values, most) for name, values in axes.items()}
        if math.prod(map(len, self.axes.values())) > most:
            raise InputError(f"{', '.join(axes)}: together these make more than {most:,} runs")
        first = {} if lenient else {name: values[0] for name, values in self.axes.items()}
        for name, values in self.axes.items():  # checked now, and not an hour into the job
            for index, value in enumerate(values if name in base.offered or not lenient else ()):
                with suppress(*[InputError] * lenient):
                    values[index] = getattr(base.replace(**first | {name: value}), name)

    @property
    def varied(self) -> list[str]:
        """The settings of `base` that no cell keeps."""
        return [*self.axes, *["init"] * self.own_init]

    @property
    def datasets(self) -> list[str]:
        return self.axes.get("dataset", self.base.files)

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def cells(self) -> Iterator[dict[str, Any]]:
        for values in product(*self.axes.values()):
            yield dict(zip(self.axes, values, strict=True))

    def experiment(self, cell: Mapping[str, Any]) -> AnySettings:
        experiment = self.base.replace(**cell)
        if self.own_init and "init" not in cell:
            first = experiment.activations[0] if isinstance(experiment, Experiment) else None
            name = first or experiment.activation
            return experiment.replace(init=name and activations.recommended_init(str(name)))
        return experiment

    def cell(self, index: int) -> dict[str, Any]:
        return next(islice(self.cells(), index, None))

    def __iter__(self) -> Iterator[AnySettings]:
        return map(self.experiment, self.cells())

    def table(self, outcomes: Mapping[int, Mapping[str, Any]]) -> "pd.DataFrame":
        """The settings and outcome of each finished cell, indexed by its position.

        Where the setting `loss` is an axis, the measured loss is called `final_loss`.
        """
        import pandas as pd

        rows = {
            index: cell | {f"final_{k}" if k in cell else k: v for k, v in outcomes[index].items()}
            for index, cell in enumerate(self.cells())
            if index in outcomes
        }
        return pd.DataFrame(list(rows.values()), index=list(rows))


def _values(name: str, values: Any, most: int) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    listed = [v.tolist() if hasattr(v, "tolist") else v for v in islice(values, most + 1)]
    if not listed:
        raise InputError(f"{name}: has no values")
    return listed
