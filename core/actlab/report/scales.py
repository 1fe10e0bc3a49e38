"""Vega-Lite's scales and ticks, as far as our charts use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actlab.charts import colours
from actlab.charts.chart import NAME_LABEL, NAME_LENGTH, POWER_LABEL
from actlab.metrics import number

Channel = dict[str, Any]  # an entry of a spec's `encoding`


@dataclass
class Scale:
    """What one channel does with the values of all the layers that use it."""

    channel: Channel
    values: Sequence[Any]

    def __post_init__(self) -> None:
        self.options = self.channel.get("scale") or {}
        self.discrete = self.channel["type"] != "quantitative"
        known = [value for value in self.values if value is not None]
        if "domain" in self.options:
            self.domain = self.options["domain"]
        elif self.discrete:
            self.domain = list(dict.fromkeys(known))
        else:
            known += [0] * self.options.get("zero", True)
            self.domain = [min(known, default=0), max(known, default=1)]
        self._order = {value: index for index, value in enumerate(self.domain)}

    @property
    def band(self) -> float:
        """The share of the length that one discrete value takes."""
        if not self.discrete or self.options.get("type") == "point":
            return 0
        return (1 - self.options.get("paddingInner", 0)) / max(len(self.domain), 1)

    def share(self, value: Any) -> float:
        """How far along it a value lies; for a discrete one, its middle."""
        if self.discrete:
            return (self._order[value] + 0.5) / len(self.domain)
        bend = math.sqrt if self.options.get("type") == "sqrt" else float
        low, high = map(bend, self.domain)
        share = (bend(value) - low) / (high - low) if high > low else 0.5
        return 1 - share if self.options.get("reverse") else share

    def colour(self, value: Any) -> str:
        if not self.options:
            return value
        if self.discrete:
            return self.options["range"][self._order[value]]
        return colours.blend(self.options["range"], np.array([self.share(value)]))[0]

    def ticks(self, guide: dict[str, Any]) -> list[tuple[float, str]]:
        """The share and label of each tick of an axis or a legend."""
        values = self.domain
        if not self.discrete:
            low, high = self.domain
            even = _round_numbers(low, high, guide.get("tickCount", 5), guide.get("tickMinStep", 0))
            values = [value for value in guide.get("values", even) if low <= value <= high]
        return [(self.share(value), _label(value, guide)) for value in values]


def _round_numbers(low: float, high: float, count: int, least: float) -> list[float]:
    rough = max((high - low) / count, least) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= 0.8 * rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: Any, guide: dict[str, Any]) -> str:
    if guide.get("labelExpr") == POWER_LABEL:
        return number(10.0**value, "g") if abs(value) < 4 else f"1e{value:.0f}"
    if guide.get("labelExpr") == NAME_LABEL and len(value) > NAME_LENGTH:
        return "…" + value[1 - NAME_LENGTH :]
    if isinstance(value, str):
        return value
    return number(value, ".0%" if guide.get("format") == "%" else ".6g")
