"""Histograms of each layer's pre-activations, stacked under the activation's curve.

The y axis runs from 0 at the top of the plot to 1 at the bottom. The curve takes the top strip,
and each layer has a strip of equal height below it.
"""

import math
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import Chart, Columns, Tables, View
from actlab.charts.marks import from_table
from actlab.recording import CURVE_X, HISTOGRAM_BINS, PRE_ACTIVATION_LIMIT, Curve

MAX_HISTOGRAMS = 48  # layers; a deeper network shows evenly spaced ones
MAX_NAMES = 9  # layers that have their name beside them
CURVE_STRIP = 0.24  # The share of the plot's height that the curve takes.
CURVE_GAP = 0.03  # The part of that which is left empty under the curve.
TALLEST_BIN = 0.88  # The share of its strip that a histogram fills.
NAME_X = -6  # pixels; the names stand to the left of the plot, in place of an axis
BIN_CENTRES = CURVE_X[1::2]


def _build_histograms() -> Any:
    x = alt.X(
        "x:Q",
        title="pre-activation",
        scale=alt.Scale(domain=[-PRE_ACTIVATION_LIMIT, PRE_ACTIVATION_LIMIT], nice=False),
    )
    x = x.axis(grid=False, tickCount=7)
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[0, 1], reverse=True))
    shading = from_table("flat").mark_rect(color=colours.STATE_COLOURS["stuck"], opacity=0.16)
    histograms = from_table("ridges").mark_area(
        color=colours.ACCENT, opacity=0.85, interpolate="step"
    )
    curves = from_table("curves").mark_line(color=colours.INK, strokeWidth=2)
    names = from_table("names").mark_text(
        align="right", x=NAME_X, fontSize=10, color=colours.INK, limit=110
    )
    return (
        shading.encode(x, y, x2="x2:Q", y2="y2:Q")
        + histograms.encode(x, y, y2="base:Q", detail="row:N")
        + curves.encode(x, y, detail="row:N")
        + names.encode(y, text="name:N")
    )


def _histogram_tables(view: View) -> Tables:
    layers = view.recording.setup.layers
    drawn = np.unique(np.linspace(0, len(layers) - 1, MAX_HISTOGRAMS).round().astype(int))
    strip_height = (1 - CURVE_STRIP) / len(drawn)
    strip_bottoms = CURVE_STRIP + strip_height * np.arange(1, len(drawn) + 1)
    strip_middles = strip_bottoms - strip_height / 2

    all_counts = view.picture("pre_histogram")  # (layers, HISTOGRAM_BINS)
    counts = np.zeros((len(drawn), HISTOGRAM_BINS)) if all_counts is None else all_counts[drawn]
    bin_heights = np.nan_to_num(counts / counts.max(axis=1, keepdims=True))

    curves = list({layer.activation: layer.curve for layer in layers}.values())
    shaded_strips: list[tuple[Curve, float, float]] = []
    for index, bottom in zip(drawn, strip_bottoms, strict=True):
        shaded_strips.append((layers[index].curve, bottom - strip_height, bottom))
    if len(curves) == 1:  # Several curves in one strip would be flat in different places.
        shaded_strips.append((curves[0], 0, CURVE_STRIP))

    name_stride = math.ceil(len(drawn) / MAX_NAMES)
    return {
        "flat": _shading_table(shaded_strips),
        "ridges": {
            "row": np.repeat(drawn, HISTOGRAM_BINS),
            "x": np.tile(BIN_CENTRES, len(drawn)),
            "y": strip_bottoms[:, None] - TALLEST_BIN * strip_height * bin_heights,
            "base": np.repeat(strip_bottoms, HISTOGRAM_BINS),
        },
        "curves": _curve_table(curves),
        "names": {
            "name": ["curve", *view.layer_names[drawn][::name_stride]],
            "y": [CURVE_STRIP / 2, *strip_middles[::name_stride]],
        },
    }


def _shading_table(strips: list[tuple[Curve, float, float]]) -> Columns:
    """Gives a rectangle for each stretch on which a strip's curve is flat."""
    rectangles = []
    for curve, top, bottom in strips:
        for left, right in curve.flat_spans:
            rectangles.append((left, right, top, bottom))
    lefts, rights, tops, bottoms = np.array(rectangles).reshape(-1, 4).T
    return {"x": lefts, "x2": rights, "y": tops, "y2": bottoms}


def _curve_table(curves: list[Curve]) -> Columns:
    """Scales each curve to fill the top strip."""
    heights = np.array(
        [
            (np.array(curve.values) - curve.output_range[0]) / np.ptp(curve.output_range)
            for curve in curves
        ]
    )
    return {
        "row": np.repeat(np.arange(len(curves)), len(CURVE_X)),
        "x": np.tile(CURVE_X, len(curves)),
        "y": (CURVE_STRIP - CURVE_GAP) * (1 - heights),
    }


HISTOGRAMS = Chart(
    question="Where on the curve is each layer?",
    note="Shaded: the curve is flat. The ends hold all beyond ±6.",
    build=_build_histograms,
    make_tables=_histogram_tables,
    height=300,
)
