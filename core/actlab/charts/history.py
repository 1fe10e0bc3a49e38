"""A run over time."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import (
    NAME_LABEL,
    Chart,
    Tables,
    View,
    colour_bar,
    decades,
    extent,
    message,
    on,
    power_axis,
    powers,
    share_axis,
    step_axis,
    thinned,
    zero_key,
    zero_label,
    zeros,
)
from actlab.metrics import METRICS, Metric

POINTS = 64  # to a line
LINES = 8  # a deeper network gets a map of layers against time
MAP_ROWS, MAP_COLUMNS = 32, 26

QUESTIONS = {
    "stuck": "When did units die?",
    "sparsity": "How did sparsity change?",
    "saturated": "How did saturation change?",
    "pre_grad_rms": "How did the gradient change?",
    "update_ratio": "How large are the steps?",
    "signal": "How large is the signal?",
}


def timeline() -> Any:
    """The span of steps, the changes made in mid-run, and room for a message."""
    rules = on("marks").mark_rule(color=colours.INK, strokeDash=[3, 3])
    labels = on("marks").mark_text(align="right", baseline="top", dx=-3, y=1, fontSize=10)
    return (
        extent("span", x=step_axis())
        + rules.encode(step_axis(), tooltip=["step:Q", "label:N"])
        + labels.encode(step_axis(), text="shown:N", color=alt.value(colours.INK))
        + message()
    )


def timeline_tables(view: View, values: np.ndarray) -> Tables:
    recording = view.recording
    marks = [mark for mark in recording.setup.marks if mark.step <= view.frame.step]
    labels = np.array([mark.label for mark in marks], dtype=str)
    latest = max(np.flatnonzero(labels != ""), default=-1)  # more than one would collide
    planned = recording.setup.steps if recording.status in ("running", "finished") else 0
    empty = "Not recorded" if view.frame.step else "Known after the first step"
    return {
        "span": {"step": [0, max(planned or 0, recording.frames[-1].step, 1)]},
        "marks": {
            "step": [mark.step for mark in marks],
            "label": labels,
            "shown": np.where(np.arange(len(marks)) == latest, labels, ""),
        },
        "message": {"text": ["" if np.isfinite(values).any() else empty]},
    }


def _tooltip(log: bool) -> list[Any]:
    value = alt.Tooltip("value:Q", format=".3~g" if log else ".1%")
    return [alt.Tooltip("name:N", title="layer"), "step:Q", value]


def _lines_chart(log: bool, layers: int) -> Any:
    y = power_axis("y") if log else share_axis("y")
    legend = alt.Legend(
        title="layer",
        titleFontSize=11,
        titlePadding=2,
        labelFontSize=11,
        labelExpr=NAME_LABEL,
        orient="right",
        offset=4,
        symbolType="stroke",
        rowPadding=0,
    )
    scale = alt.Scale(range=colours.blend(colours.DEPTH, np.linspace(0, 1, layers)))
    lines = on("lines").mark_line(strokeWidth=1.8)
    colour = alt.Color("name:O", sort=None, scale=scale, legend=legend)
    lines = lines.encode(step_axis(), y, colour, tooltip=_tooltip(log))
    return lines + extent("range", y=y) + zero_label() + timeline()


def _map_chart(metric: Metric) -> Any:
    axis = alt.Axis(labelOverlap="parity", labelSeparation=3, labelExpr=NAME_LABEL)
    place: dict[str, Any] = {
        "x": step_axis("since"),
        "x2": "until:Q",
        "y": alt.Y("name:O", title="layer", sort=None, axis=axis),
        "tooltip": _tooltip(metric.decades is not None),
    }
    # An outline in a cell's own colour closes the seams between cells.
    cells = on("lines").mark_rect(stroke=alt.ExprRef("scale('color', datum.y)"))
    cells = cells.encode(colour_bar("y", metric, 95), **place)
    nothing = on("zeros").mark_rect(stroke=colours.ZERO)
    both = (cells + nothing.encode(zero_key("key"), **place)).resolve_scale(fill="independent")
    return extent("layers", y=place["y"]) + both + timeline()  # the first gives the order


def _by_layer(measure: str, deep: bool, view: View) -> Tables:
    everything, span = view.recording.by_layer(measure), METRICS[measure].decades
    frames = thinned(len(view.frames), MAP_COLUMNS if deep else POINTS)
    layers = thinned(len(view.numbers), MAP_ROWS)
    values, steps = everything[frames][:, layers], view.recording.steps[frames]
    low, high = decades(everything, *span) if span else (0, 1)
    edges = np.concatenate([steps[:1], (steps[1:] + steps[:-1]) / 2, [max(steps[-1], 0.5)]])
    lines = {
        "step": np.repeat(steps, len(layers)),
        "since": np.repeat(edges[:-1], len(layers)),
        "until": np.repeat(edges[1:], len(layers)),
        "name": np.tile(view.names[layers], len(frames)),
        "value": values,
        "y": powers(values, low) if span else values,
    }
    order: Tables = {"layers": {"name": view.names[layers]}}
    axis: Tables = {"range": {"y": [low, high]}} | zeros(values[:, : len(layers) * bool(span)])
    return timeline_tables(view, values) | (
        order | _cells(lines) if deep else {"lines": lines} | axis
    )


def _cells(lines: dict[str, np.ndarray]) -> Tables:
    value = lines["value"].ravel()
    some, none = ({k: v.ravel()[own] for k, v in lines.items()} for own in (value > 0, value == 0))
    return {"lines": some, "zeros": none | {"key": np.full(len(none["y"]), "0")}}


def over_time(measure: str, view: View) -> Chart[View]:
    return _over_time(measure, min(len(view.numbers), LINES + 1))


@cache
def _over_time(measure: str, layers: int) -> Chart[View]:
    metric, deep = METRICS[measure], layers > LINES
    build = (
        partial(_map_chart, metric) if deep else partial(_lines_chart, bool(metric.decades), layers)
    )
    return Chart(QUESTIONS[measure], metric.meaning, build, partial(_by_layer, measure, deep))


LOSSES = {"loss": "training", "val_loss": "held out", "constant_loss": "guess"}


def _loss_chart() -> Any:
    palette = dict(zip(LOSSES.values(), (*colours.SERIES[4:6], colours.INK), strict=True))
    legend = alt.Legend(
        title=None,
        orient="top",
        offset=2,
        symbolType="stroke",
        symbolSize=60,
        columnPadding=4,
        labelOffset=2,
        labelFontSize=11,
    )
    colour = alt.Color("series:N", scale=colours.scale(palette), legend=legend)
    tooltip = ["series:N", "step:Q", alt.Tooltip("value:Q", format=".4~g")]
    lines = on("lines").mark_line(strokeWidth=1.8)
    lines = lines.encode(step_axis(), power_axis("y"), colour, tooltip=tooltip)
    return lines + extent("range", y=power_axis("y")) + zero_label() + timeline()


def _loss(view: View) -> Tables:
    everything = np.array([view.recording.overall(name) for name in LOSSES])
    frames = thinned(len(view.frames), 2 * POINTS)
    low, high = decades(everything, -1, 0)
    values = everything[:, frames]
    known = np.isfinite(values)  # a watched model's held-out loss comes only now and then
    return (
        timeline_tables(view, values)
        | zeros(values)
        | {
            "lines": {
                "series": np.repeat(list(LOSSES.values()), len(frames))[known.ravel()],
                "step": np.tile(view.recording.steps[frames], len(LOSSES))[known.ravel()],
                "value": values[known],
                "y": powers(values[known], low),
            },
            "range": {"y": [low, high]},
        }
    )


def _score_chart() -> Any:
    tooltip = ["step:Q", alt.Tooltip("value:Q", title="score", format=".3f")]
    line = on("lines").mark_line(strokeWidth=1.8, color=colours.SERIES[5])
    return line.encode(step_axis(), share_axis("y"), tooltip=tooltip) + timeline()


def _score(view: View) -> Tables:
    scores = view.recording.overall("val_score")[: len(view.frames)]
    known = np.isfinite(scores)
    steps = view.recording.steps[: len(scores)][known]
    lines = {"step": steps, "value": scores[known], "y": scores[known].clip(0, 1)}
    return timeline_tables(view, scores) | {"lines": lines}


LOSS = Chart(
    "Is it learning?", "The loss should fall below a constant guess's.", _loss_chart, _loss
)
ACCURACY = Chart("How good is it?", "Accuracy on held-out rows.", _score_chart, _score)
R_SQUARED = replace(ACCURACY, note="R² on held-out rows; below 0 is drawn at 0.")
