"""The Guide's charts: an activation's curve and cost, softmax, and the evidence for a claim."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import altair as alt
import numpy as np

from actlab.charts import axes, colours
from actlab.charts.chart import Chart, Tables
from actlab.charts.comparison import palette
from actlab.charts.marks import from_table, invisible_points

# The evidence for a claim. Each point is a series' name, a place on the axis, and then the lowest,
# the median and the highest value there.
Points = Sequence[tuple[str, str | float, float, float, float]]

COLOUR_FROM_TABLE = alt.Color("colour:N", scale=None)
BAR_HEIGHT = 17  # pixels
MAX_DOTS = 25  # A line with more points than this does not mark them with dots.


class Trace(NamedTuple):
    """An activation's curve or its slope, with the stretches of x on which the curve is flat."""

    x: Sequence[float]
    y: Sequence[float]
    flat: Sequence[tuple[float, float]]
    colour: str


class Amounts(NamedTuple):
    """The heights of some bars by their names, and their colours in the same order."""

    values: Mapping[str, float]
    colours: Sequence[str]


def _build_trace() -> Any:
    x = alt.X("x:Q", title="the unit's sum, x", scale=alt.Scale(nice=False))
    x = x.axis(grid=False, tickCount=8)
    y = alt.Y("y:Q", title=None, axis=alt.Axis(tickCount=5, minExtent=26))
    shading = from_table("flat").mark_rect(color=colours.STATE_COLOURS["stuck"], opacity=0.16)
    through_origin = from_table("origin").mark_rule(color=colours.INK, opacity=0.5)
    tooltip = [alt.Tooltip("x:Q", format=".2f"), alt.Tooltip("y:Q", format=".3~g")]
    line = from_table("line").mark_line(strokeWidth=3, strokeJoin="round")
    return (
        shading.encode(x, x2="x2:Q")
        + through_origin.encode(x)
        + through_origin.encode(y)
        + line.encode(x, y, COLOUR_FROM_TABLE, tooltip=tooltip)
        + invisible_points("range", y=y)
    )


def _trace_tables(trace: Trace) -> Tables:
    flat_starts, flat_ends = np.reshape(trace.flat, (-1, 2)).clip(trace.x[0], trace.x[-1]).T
    return {
        "flat": {"x": flat_starts, "x2": flat_ends},
        "origin": {"x": [0], "y": [0]},
        "line": {"x": trace.x, "y": trace.y, "colour": [trace.colour] * len(trace.x)},
        "range": {"y": [0, 1]},  # The axis covers at least this, so a gentle slope looks gentle.
    }


def _value_labels(table: str, pattern: str, **placement: Any) -> alt.Chart:
    labels = from_table(table).mark_text(fontSize=11, color=colours.INK, **placement)
    return labels.encode(text=alt.Text("value:Q", format=pattern))


def _build_amounts(pattern: str, largest: float | None = None) -> Any:
    """`largest` is the most that a value can be. It fixes the axis, with room for a label."""
    x = alt.X("name:N", title=None, sort=None)
    x = x.axis(labelAngle=0, labelOverlap=False, labelLimit=66)
    scale = alt.Scale(domain=[0, 1.12 * largest], nice=False) if largest else alt.Scale()
    y = alt.Y("value:Q", axis=None, scale=scale)
    bars = from_table("bars").mark_bar(cornerRadiusEnd=3).encode(x, y, COLOUR_FROM_TABLE)
    return bars + _value_labels("bars", pattern, baseline="bottom", dy=-3).encode(x, y)


def _amounts_tables(amounts: Amounts) -> Tables:
    return {
        "bars": {
            "name": list(amounts.values),
            "value": list(amounts.values.values()),
            "colour": amounts.colours,
        }
    }


@cache
def evidence(question: str, scale: str, along: str, count: int) -> Chart[Points]:
    """Returns the chart of a claim's evidence.

    If `along` gives the title of an x axis, the chart has lines. Otherwise it has `count` bars.
    `scale` is "share" for percentages and "log" for a log axis. Any other gives plain numbers.
    """
    if along:
        return Chart(
            question=question,
            note="On a log scale." if scale == "log" else "",
            build=partial(_build_evidence_lines, scale, along),
            make_tables=partial(_evidence_tables, scale),
            height=220,
        )
    return Chart(
        question=question,
        note="",
        build=partial(_build_evidence_bars, scale),
        make_tables=partial(_evidence_tables, scale),
        height=40 + BAR_HEIGHT * count,
    )


def series_colours(points: Points) -> dict[str, str]:
    series_names = dict.fromkeys(series for series, *_ in points)
    return palette(list(series_names))


def _evidence_tooltip(scale: str) -> list[Any]:
    return ["series:N", alt.Tooltip("value:Q", format=".1%" if scale == "share" else ".3~g")]


def _build_evidence_bars(scale: str) -> Any:
    x_scale = alt.Scale(domain=[0, 1.1], nice=False) if scale == "share" else alt.Scale()
    x = partial(alt.X, axis=None, scale=x_scale)
    y = alt.Y("place:N", title=None, sort=None, scale=alt.Scale(paddingInner=0.22))
    row_channels: dict[str, Any] = {
        "y": y.axis(labelLimit=140),
        "yOffset": alt.YOffset("series:N", sort=None),
    }
    points = from_table("points").encode(**row_channels)
    bars = points.mark_bar(cornerRadiusEnd=3)
    error_bars = points.mark_rule(color=colours.INK, strokeWidth=1.5)
    pattern = ".0%" if scale == "share" else ".2f"
    labels = _value_labels("points", pattern, align="left", baseline="middle", dx=5)
    return (
        bars.encode(x("middle:Q"), COLOUR_FROM_TABLE, tooltip=_evidence_tooltip(scale))
        + error_bars.encode(x("low:Q"), x2="high:Q")
        + labels.encode(x("high:Q"), **row_channels)
    )


def _evidence_axis(scale: str, field: str) -> alt.Y:
    if scale == "log":
        return axes.log_axis(field)
    if scale == "share":
        return axes.share_axis(field)
    return alt.Y(f"{field}:Q", title=None, axis=alt.Axis(tickCount=5))


def _build_evidence_lines(scale: str, x_title: str) -> Any:
    x = alt.X("place:Q", title=x_title, scale=alt.Scale(zero=False, nice=False, padding=6))
    x = x.axis(grid=False, tickMinStep=1, format="d", tickCount=5)
    points = from_table("points").encode(x, COLOUR_FROM_TABLE, detail="series:N")
    medians = points.encode(_evidence_axis(scale, "middle"), tooltip=_evidence_tooltip(scale))
    return (
        points.mark_area(opacity=0.15).encode(_evidence_axis(scale, "high"), y2="low:Q")
        + medians.mark_line()
        + medians.mark_circle(size=26, opacity=1).transform_filter("datum.dotted")
        + invisible_points("range", y=_evidence_axis(scale, "y"))
    )


def _evidence_tables(scale: str, points: Points) -> Tables:
    series_names, places, lowest, medians, highest = zip(*points, strict=True)
    values = np.array([lowest, medians, highest])
    if scale == "log":
        floor, ceiling = axes.exponent_range(values, low=0, high=0)
        low, middle, high = axes.to_exponents(values, floor)
    else:
        floor, ceiling = 0, 0  # The axis only has to include zero.
        low, middle, high = values
    colour_by_series = series_colours(points)
    return {
        "points": {
            "series": series_names,
            "colour": [colour_by_series[name] for name in series_names],
            "place": places,
            "low": low,
            "middle": middle,
            "high": high,
            "value": medians,
            "dotted": np.full(len(points), len(set(places)) <= MAX_DOTS),
        },
        "range": {"y": [floor, ceiling]},
    }


CURVE = Chart(
    question="What comes out?",
    note="Shaded: flat, with 5% of its steepest slope or less.",
    build=_build_trace,
    make_tables=_trace_tables,
    height=230,
)
SLOPE = Chart(
    question="How much gradient gets back?",
    note="Its slope. Where it is zero, nothing is learnt.",
    build=_build_trace,
    make_tables=_trace_tables,
    height=230,
)
COST = Chart(
    question="What does each cost on this computer?",
    note="Nanoseconds for one value, forward and backward, measured just now.",
    build=partial(_build_amounts, ".2f"),
    make_tables=_amounts_tables,
    height=120,
)
PROBABILITIES = Chart(
    question="How likely is each class?",
    note="Each takes its share.",
    build=partial(_build_amounts, ".1%", largest=1),
    make_tables=_amounts_tables,
)
SOFTMAX_SLOPES = Chart(
    question="How much gradient gets back?",
    note="Each one's slope against its own score.",
    build=partial(_build_amounts, ".4f", largest=0.25),  # p * (1 - p) peaks at p = 0.5.
    make_tables=_amounts_tables,
)
