"""One frame, layer by layer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import (
    Chart,
    Columns,
    Tables,
    View,
    decades,
    extent,
    layer_axis,
    message,
    on,
    power_axis,
    powers,
    share_axis,
)
from actlab.diagnose import wording
from actlab.metrics import number
from actlab.recording import BINS, CURVE_X, REACH, UNIT_STATES

HEIGHT = 175
LABELLED_LAYERS = 10  # with more bars, their numbers would collide
HEADROOM = 1.12  # for the number over a full bar
LOST = ("dead", "stuck")
RIDGES = 48  # rows of pre-activations; a deeper network shows evenly spaced layers
NAME = alt.Tooltip("name:N", title="layer")


def _labels(view: View, values: np.ndarray, heights: np.ndarray, pattern: str) -> Columns:
    """Each bar's number or, where there are many, a mark on those that have no bar."""
    text = [number(value, pattern) for value in values]
    if len(values) > LABELLED_LAYERS:
        text = ["×" if np.isnan(value) else "0" * bool(value == 0) for value in values]
    return {"name": view.names, "height": heights, "text": text}


def _label_marks(x: alt.X, y: alt.Y) -> alt.Chart:
    """Drawn first, they keep the layers in order even where a bar is missing."""
    marks = on("labels").mark_text(baseline="bottom", dy=-2, fontSize=10, color=colours.INK)
    return marks.encode(x, y, text="text:N")


def _last_known(measure: str, view: View) -> str:
    frame = view.last_finite(measure)
    return "" if frame is view.frame else f"At step {frame.step:,}, the last with finite numbers."


def _share_chart(colour: str, x: alt.X) -> Any:
    tooltip = [NAME, alt.Tooltip("share:Q", format=".1%")]
    bars = on("bars").mark_bar(color=colour)
    bars = bars.encode(x, share_axis("share", HEADROOM), tooltip=tooltip)
    return _label_marks(x, share_axis("height", HEADROOM)) + bars


def _share(measure: str, view: View) -> Tables:
    share = view.last_finite(measure).layers[measure]
    return {
        "bars": {"name": view.names, "share": share},
        "labels": _labels(view, share, np.nan_to_num(share), ".0%"),
    }


def _lost_chart(x: alt.X) -> Any:
    colour = alt.Color("state:N", scale=colours.scale(colours.STATE_COLOURS), legend=None)
    tooltip = [NAME, "state:N", alt.Tooltip("share:Q", format=".1%")]
    bars = on("bars").mark_bar()
    bars = bars.encode(x, share_axis("top", HEADROOM), colour, y2="bottom:Q", tooltip=tooltip)
    return _label_marks(x, share_axis("height", HEADROOM)) + bars


def _lost(view: View) -> Tables:
    sizes, frame = view.recording.sizes, view.last_finite("sparsity")
    flags = frame.units["state"] == np.array([[UNIT_STATES.index(state)] for state in LOST])
    shares = np.add.reduceat(flags, np.cumsum(sizes) - sizes, axis=1, dtype=float) / sizes
    tops = shares.cumsum(axis=0)
    return {
        "bars": {
            "name": np.tile(view.names, len(LOST)),
            "state": np.repeat(LOST, len(sizes)),
            "share": shares,
            "top": tops,
            "bottom": tops - shares,
        },
        "labels": _labels(view, frame.layers["stuck"], tops[-1], ".0%"),
    }


def _about_lost(view: View) -> str:
    layers = view.frame.layers
    if (np.isnan(layers["stuck"]) & np.isfinite(layers["sparsity"])).any():
        return "Some layers have seen too few examples to tell. Their bars show only certain cases."
    return _last_known("sparsity", view)


def _gradient_chart(x: alt.X) -> Any:
    tooltip = [
        NAME,
        alt.Tooltip("size:Q", title="at the pre-activations (RMS)", format=".3~g"),
        alt.Tooltip("norm:Q", title="of the weights (L2 norm)", format=".3~g"),
    ]
    y = power_axis("power")
    bars = on("bars").mark_bar(color=colours.GRADIENT).encode(x, y, y2="floor:Q", tooltip=tooltip)
    start = on("start").mark_line(color=colours.SERIES[1], strokeDash=[4, 2], strokeWidth=1.8)
    labels = _label_marks(x, power_axis("height"))
    return labels + bars + start.encode(x, y) + extent("range", y=y) + message()


def _log_bars(view: View, size: np.ndarray, floor: float) -> dict[str, Any]:
    """A bar for each layer, from the foot of a log scale."""
    power, foot = powers(size, floor), np.full(len(size), floor)
    return {"name": view.names, "size": size, "power": power, "floor": foot}


def _gradient(view: View) -> Tables:
    frame, everything = view.last_finite("pre_grad_rms"), view.recording.by_layer("pre_grad_rms")
    size = frame.layers["pre_grad_rms"]
    floor, ceiling = decades(everything, -4, 0)
    return {
        "bars": _log_bars(view, size, floor) | {"norm": frame.layers["grad_norm"]},
        "start": {"name": view.names, "power": powers(everything[0], floor)},
        "labels": _labels(view, size, np.where(size > 0, ceiling, floor), ".1g"),
        "range": {"power": [floor, ceiling + 0.1 * (ceiling - floor)]},
        "message": {"text": ["Exactly 0: these layers cannot learn" * bool((size == 0).all())]},
    }


def _signal_chart(x: alt.X) -> Any:
    y, tooltip = power_axis("power"), [NAME, alt.Tooltip("size:Q", format=".3~g")]
    bars = on("bars").mark_bar(color=colours.ACCENT).encode(x, y, y2="floor:Q", tooltip=tooltip)
    return _label_marks(x, power_axis("height")) + bars + extent("range", y=y)


def _signal(view: View) -> Tables:
    size = view.frame.layers["signal"]
    floor, ceiling = decades(size, -1, 1)
    bars = _log_bars(view, size, floor)
    return {
        "bars": bars,
        "labels": _labels(view, size, np.nan_to_num(bars["power"], nan=floor), ".1g"),
        "range": {"power": [floor, ceiling]},
    }


def _about_gradient(view: View) -> str:
    none = np.flatnonzero(view.frame.layers["pre_grad_rms"] == 0)
    if len(none):
        return f"None at all reaches {wording.layers([view.recording.names[i] for i in none])}."
    if np.isnan(view.recording.by_layer("pre_grad_rms")).all():
        return "It was not measured."
    return _last_known("pre_grad_rms", view)


def _inputs_chart() -> Any:
    x = alt.X("x:Q", title="pre-activation", scale=alt.Scale(domain=[-REACH, REACH], nice=False))
    x = x.axis(grid=False, tickCount=7)
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[0, 1], reverse=True))
    flat = on("flat").mark_rect(color=colours.STATE_COLOURS["stuck"], opacity=0.16)
    ridges = on("ridges").mark_area(color=colours.ACCENT, opacity=0.85, interpolate="step")
    curves = on("curves").mark_line(color=colours.INK, strokeWidth=2)
    names = on("names").mark_text(align="right", x=-6, fontSize=10, color=colours.INK, limit=110)
    return (
        flat.encode(x, y, x2="x2:Q", y2="y2:Q")
        + ridges.encode(x, y, y2="base:Q", detail="row:N")
        + curves.encode(x, y, detail="row:N")
        + names.encode(y, text="name:N")
    )


def _inputs(view: View) -> Tables:
    """The top of the plot holds the curve, and the rest one ridge per layer."""
    layers, top = view.recording.setup.layers, 0.24
    shown = np.unique(np.linspace(0, len(layers) - 1, RIDGES).round().astype(int))
    height = (1 - top) / len(shown)
    bases = top + height * np.arange(1, len(shown) + 1)
    counts = view.picture("pre_histogram")
    counts = np.zeros((len(shown), BINS)) if counts is None else counts[shown]
    ridges = np.nan_to_num(counts / counts.max(axis=1, keepdims=True))
    kinds = list({layer.activation: layer.curve for layer in layers}.values())
    curves = np.array([(np.array(c.values) - c.span[0]) / np.ptp(c.span) for c in kinds])
    bands = [(layers[i].curve, base - height, base) for i, base in zip(shown, bases, strict=True)]
    bands += [(kinds[0], 0, top)] * (len(kinds) == 1)
    flat = np.array([(*ends, y, y2) for c, y, y2 in bands for ends in c.flat_spans]).reshape(-1, 4)
    named = slice(None, None, -(-len(shown) // 9))
    return {
        "flat": dict(zip(("x", "x2", "y", "y2"), flat.T, strict=True)),
        "ridges": {
            "row": np.repeat(shown, BINS),
            "x": np.tile(CURVE_X[1::2], len(shown)),
            "y": bases[:, None] - 0.88 * height * ridges,
            "base": np.repeat(bases, BINS),
        },
        "curves": {
            "row": np.repeat(np.arange(len(kinds)), len(CURVE_X)),
            "x": np.tile(CURVE_X, len(kinds)),
            "y": (top - 0.03) * (1 - curves),
        },
        "names": {
            "name": ["curve", *view.names[shown][named]],
            "y": [top / 2, *(bases - height / 2)[named]],
        },
    }


@cache
def bars(named: bool) -> dict[str, Chart[View]]:
    """The bar charts, for layers that have names or numbers."""

    def chart(question: str, note: str, build: Callable, data: Callable, remark: Callable) -> Chart:
        return Chart(question, note, lambda: build(layer_axis(named)), data, HEIGHT, remark)

    def shares(question: str, note: str, measure: str, colour: str) -> Chart:
        data, remark = partial(_share, measure), partial(_last_known, measure)
        return chart(question, note, partial(_share_chart, colour), data, remark)

    return {
        "sparsity": shares(
            "How sparse is each layer?", "Share of outputs that are zero. Half is normal for ReLU.",
            "sparsity", colours.SPARSE,
        ),
        "saturation": shares(
            "How saturated is each layer?", "Share of outputs where the curve has levelled off.",
            "saturated", colours.STATE_COLOURS["stuck"],
        ),
        "dead": chart(
            "How many units are dead?", "Dead (red) or stuck (orange): no gradient passes.",
            _lost_chart, _lost, _about_lost,
        ),
        "gradient": chart(
            "How much gradient arrives?", "Its typical size, on a log scale. Dashed: at the start.",
            _gradient_chart, _gradient, _about_gradient,
        ),
        "signal": chart(
            "How large is the signal?", "How much outputs vary from row to row, on a log scale.",
            _signal_chart, _signal, partial(_last_known, "signal"),
        ),
    }  # fmt: skip


INPUTS = Chart(
    "Where on the curve is each layer?",
    "Shaded: the curve is flat. The ends hold all beyond ±6.",
    _inputs_chart,
    _inputs,
    height=300,
)
