"""What a chart is: a constant spec on named data, and the tables that fill it.

A live page redraws ten times a second. Building Altair objects is far too slow for that, and any
change of spec rebuilds the chart and drops clicks. So whatever changes is data, even an axis.
"""

import base64
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import altair as alt
import numpy as np
import pyarrow as pa
from PIL import Image

from actlab.charts.colours import HEAT, INK, VIRIDIS, ZERO
from actlab.metrics import Metric
from actlab.recording import Frame, Recording

Columns = Mapping[str, Any]
Tables = dict[str, Columns]
T = TypeVar("T")

IMAGE = "image"  # the name of the table that holds a chart's picture
AXIS = {
    "labelPadding": 4,
    "titlePadding": 3,
    "ticks": False,
    "labelFontSize": 11,
    "titleFontSize": 11,
}
STEP_TICKS = [0, *(digit * 10**power for power in range(9) for digit in (1, 2, 5))]


@dataclass(frozen=True)
class Chart(Generic[T]):
    """A chart of some subject: its spec, and the function that makes its tables."""

    question: str  # its title
    note: str  # how to read it
    build: Callable[[], Any]  # the Altair chart
    data: Callable[[T], Tables]
    height: int = 190
    remark: Callable[[T], str] | None = None  # where it has anything to say, it replaces the note

    def note_for(self, subject: T) -> str:
        return (self.remark and self.remark(subject)) or self.note

    @cached_property
    def _spec(self) -> str:
        with alt.utils.schemapi.debug_mode(False):  # the tests validate every spec
            spec = self.build().properties(height=self.height).to_dict(validate=False)
        spec.setdefault("config", {}).pop("view", None)  # Altair's default size
        spec["config"] |= {"axisX": AXIS, "axisY": AXIS, "axis": AXIS}
        spec["padding"] = {"left": 2, "right": 8, "top": 6, "bottom": 2}
        spec["usermeta"] = {"embedOptions": {"renderer": "canvas"}}
        return json.dumps(spec)

    def spec(self) -> dict[str, Any]:
        """Vega-Lite, without data."""
        return json.loads(self._spec)

    def tables(self, subject: T) -> dict[str, pa.Table]:
        with np.errstate(all="ignore"):
            tables = self.data(subject)
        return {name: pa.table({k: _column(v) for k, v in t.items()}) for name, t in tables.items()}


def _column(values: Any) -> pa.Array:
    array = np.asarray(values).ravel()
    if array.dtype.kind in "UO":
        return pa.array(array.tolist(), pa.string())
    numbers = array.astype(float)
    return pa.array(numbers, mask=~np.isfinite(numbers))


def on(table: str) -> alt.Chart:
    return alt.Chart(alt.NamedData(table))


def extent(table: str, **channels: Any) -> alt.Chart:
    """Unseen marks that hold an axis open, so that it does not jump as data arrives."""
    return on(table).mark_point(opacity=0, size=0, aria=False).encode(**channels)


def message() -> alt.Chart:
    """Says, from the table "message", why something is not drawn."""
    place: dict[str, Any] = {"x": alt.ExprRef("width / 2"), "y": 7}
    return on("message").mark_text(color=INK, fontSize=12, **place).encode(text="text:N")


def picture(*, smooth: bool) -> alt.Chart:
    """Fills the plot with the table IMAGE. A page may add earlier rows, which stop it blinking."""
    box: dict[str, Any] = {
        "x": 0,
        "y": 0,
        "width": alt.ExprRef("width"),
        "height": alt.ExprRef("height"),
    }
    return (
        on(IMAGE)
        .mark_image(aspect=False, smooth=smooth, align="left", baseline="top", aria=False, **box)
        .encode(url="url:N", key="url:N", order="order:Q")
    )


def image(pixels: np.ndarray | None) -> Columns:
    """(rows, columns, RGB) as the table IMAGE."""
    if pixels is None:
        return {"url": np.array([], dtype=str), "order": []}
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG", compress_level=1)
    return {
        "url": ["data:image/png;base64," + base64.b64encode(png.getvalue()).decode()],
        "order": [0],
    }


def share_axis(field: str, top: float = 1) -> alt.Y:
    axis = alt.Axis(format="%", values=[0, 0.25, 0.5, 0.75, 1])
    return alt.Y(f"{field}:Q", title=None, scale=alt.Scale(domain=[0, top], nice=False), axis=axis)


POWER_LABEL = (
    "datum.value % 1 ? '' : abs(datum.value) < 4 ? format(pow(10, datum.value), ',~f') "
    ": '1e' + datum.value"
)
# The end of a module's path tells it from its neighbours.
NAME_LENGTH = 16
NAME_LABEL = f"truncate(datum.value, {NAME_LENGTH}, 'left')"


def power_axis(field: str) -> alt.Y:
    """For the base-10 logarithms that `powers` gives."""
    axis = alt.Axis(labelExpr=POWER_LABEL, tickMinStep=1, tickCount=4, minExtent=32)
    return alt.Y(f"{field}:Q", title=None, scale=alt.Scale(zero=False, nice=False), axis=axis)


def layer_axis(named: bool) -> alt.X:
    """Layers in their order. Those that are `named`, and not numbered, need slanted labels."""
    axis = alt.Axis(
        labelAngle=-35 * named, labelExpr=NAME_LABEL, labelOverlap="parity", labelSeparation=4
    )
    if named:  # slanted labels overlap as boxes long before they do as text
        axis.labelOverlap, axis.labelFontSize = alt.ExprRef("length(domain('x')) > 16"), 10
    return alt.X("name:O", title=None if named else "layer", sort=None, axis=axis)


def step_axis(field: str = "step") -> alt.X:
    """A square-root scale: units die in the first few steps, and a log would hide the rest."""
    axis = alt.Axis(
        values=STEP_TICKS, format="~s", grid=False, labelOverlap="greedy", labelSeparation=6
    )
    return alt.X(f"{field}:Q", title="step", scale=alt.Scale(type="sqrt", nice=False), axis=axis)


def decades(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Whole powers of ten that hold the values, and at least 10^low to 10^high. If any is zero,
    the floor lies lower still, and between two powers, so that no label gives it a size."""
    seen = np.log10(values[np.isfinite(values) & (values > 0)])
    floor = np.floor(seen.min(initial=low + 0.2) - 0.2)
    ceiling = np.ceil(seen.max(initial=high - 0.5) + 0.5)
    return floor - ((ceiling - floor) // 8 + 0.7) * (values == 0).any(), ceiling


def powers(values: np.ndarray, floor: float) -> np.ndarray:
    """Logarithms, with zero on the floor of the axis."""
    return np.maximum(np.log10(values), floor)


def zero_label() -> alt.Chart:
    """Says, from the table that `zeros` makes, that the floor of a log axis stands for zero."""
    right: dict[str, Any] = {"x": alt.ExprRef("width"), "y": alt.ExprRef("height - 3")}
    marks = on("zero").mark_text(align="right", baseline="bottom", fontSize=10, color=INK, **right)
    return marks.encode(text="text:N")


def zeros(values: np.ndarray) -> Tables:
    return {"zero": {"text": ["exactly 0" * bool((values == 0).any())]}}


def colour_bar(field: str, metric: Metric, length: int) -> alt.Color:
    """A fixed scale, so that a colour means the same in every run. On a log scale, the field holds
    powers of ten, and those beyond the ends take the ends' colours."""
    legend = alt.Legend(
        type="gradient", title=None, offset=6, gradientThickness=8, gradientLength=length,
        labelFontSize=11, values=[0, 0.25, 0.5, 0.75, 1], format="%",
    )  # fmt: skip
    if metric.decades:
        low, high = metric.ends
        legend.values, legend.labelExpr = list(range(low, high + 1, 2)), POWER_LABEL
    stops = list(VIRIDIS if metric.decades else HEAT)
    scale = alt.Scale(
        domain=list(metric.ends), range=stops, interpolate="rgb", clamp=True, nice=False
    )
    return alt.Color(f"{field}:Q", scale=scale, legend=legend)


def zero_key(field: str) -> alt.Fill:
    """The colour of exactly zero, with its own entry beside a `colour_bar`."""
    legend = alt.Legend(title=None, symbolType="square", labelFontSize=11, offset=6)
    return alt.Fill(f"{field}:N", scale=alt.Scale(domain=["0"], range=[ZERO]), legend=legend)


def thinned(count: int, most: int) -> np.ndarray:
    """At most `most` positions, the first and last included. As `count` grows, those chosen stay
    chosen until the stride doubles, so that lines do not shimmer."""
    stride = 1 << max(0, int(np.ceil(np.log2(max(count, 1) / (most - 1)))))
    return np.unique(np.append(np.arange(0, count, stride), count - 1))


@dataclass(frozen=True)
class View:
    """A recording at one of its frames, with one unit chosen."""

    recording: Recording
    index: int = -1
    layer: int = 0  # by position
    unit: int = 0
    outlined: bool = False  # whether the map of units points it out

    @property
    def frames(self) -> list[Frame]:
        """Up to the one in view."""
        return self.recording.frames[: self.index + 1 or None]

    @property
    def frame(self) -> Frame:
        return self.recording.frames[self.index]

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(1, len(self.recording.setup.layers) + 1)

    @property
    def names(self) -> np.ndarray:
        return np.array([str(name) for name in self.recording.names])

    @property
    def named(self) -> bool:
        """Whether any layer's name is longer than a number."""
        return any(len(name) > 3 for name in self.names)

    def last_finite(self, measure: str) -> Frame:
        """Once a run has diverged, its last numbers say more than none."""
        return Recording(self.recording.setup, self.frames).last_finite(measure)

    def picture(self, name: str) -> np.ndarray | None:
        """The latest of a picture that not every frame has."""
        return next((f.pictures[name] for f in reversed(self.frames) if name in f.pictures), None)
