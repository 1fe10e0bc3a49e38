"""Every unit at once, and one unit alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import (
    IMAGE,
    Chart,
    Tables,
    View,
    image,
    on,
    picture,
    share_axis,
    step_axis,
    thinned,
)
from actlab.charts.fit import signed
from actlab.charts.history import timeline, timeline_tables
from actlab.recording import UNIT_STATES

DRAWN = 1200  # units drawn as marks; more become a picture, under unseen marks that take clicks
CLICKABLE = 8192  # marks; with more units, one stands for several neighbours
PICTURE_WIDTH = 1024
SELECTION = "unit"
SHOWN = (*UNIT_STATES, "saturated")  # the last is an active unit that is on a tail for most rows
MEANINGS = {
    "dead": "always zero",
    "stuck": "always on a flat part",
    "saturated": "mostly on a flat part",
    "dormant": "barely active",
    "missing": "no longer finite, not run, or too few examples to tell",
}


def _shown(states: np.ndarray, rates: np.ndarray, bounded: np.ndarray | bool) -> np.ndarray:
    """Indices into SHOWN. A rectifier is meant to be flat on many rows, and does not count."""
    saturated = bounded & (states == UNIT_STATES.index("active")) & (rates < 0.5)
    return np.where(saturated, len(UNIT_STATES), states)


def _states(view: View) -> np.ndarray:
    layers, units = view.recording.setup.layers, view.frame.units
    bounded = np.repeat([not layer.curve.rectifier for layer in layers], view.recording.sizes)
    return _shown(units["state"], units["firing_rate"], bounded)


def _census(view: View) -> str:
    counts = dict(zip(SHOWN, np.bincount(_states(view), minlength=len(SHOWN)), strict=True))
    parts = [
        f"{counts[state]:,} {state} ({why})" for state, why in MEANINGS.items() if counts[state]
    ]
    return f"Of {sum(counts.values()):,} units: {', '.join(parts)}." if parts else ""


def _state_colour(legend: alt.Legend | None) -> alt.Color:
    return alt.Color("state:N", scale=colours.scale(colours.STATE_COLOURS), legend=legend)


def _map_chart(legend_columns: int = 0) -> Any:
    x = alt.X("left:Q", axis=None, scale=alt.Scale(domain=[0, 1], nice=False))
    axis = alt.Axis(labelOverlap="parity", labelSeparation=2, ticks=False, labelLimit=150)
    y = alt.Y("name:O", title="layer", sort=None, axis=axis, scale=alt.Scale(paddingInner=0.08))
    legend = alt.Legend(
        title=None,
        orient="bottom",
        offset=6,
        symbolType="square",
        symbolOpacity=1,
        columns=legend_columns,
    )
    cells = on("cells").mark_rect(cursor="pointer", aria=False)
    cells = cells.encode(
        x,
        y,
        _state_colour(legend),
        alt.Opacity("seen:Q", scale=None),
        x2="right:Q",
        tooltip=[alt.Tooltip("name:N", title="layer"), "unit:Q"],
    ).add_params(alt.selection_point(SELECTION, fields=["layer", "unit"], toggle=False))
    chosen = on("chosen").mark_rect(filled=False, stroke="#7a3cff", strokeWidth=2)
    return picture(smooth=False) + cells + chosen.encode(x, y, x2="right:Q")


def _map(view: View) -> Tables:
    sizes, states = view.recording.sizes, _states(view)
    starts, drawn = np.cumsum(sizes) - sizes, len(states) <= DRAWN
    stride = -(-len(states) // CLICKABLE)
    layer = np.repeat(np.arange(len(sizes)), -(-sizes // stride))
    unit = np.concatenate([np.arange(0, size, stride) for size in sizes])
    gap = np.minimum(0.12 / sizes[layer], 0.003) * drawn
    pixels = None
    if not drawn:
        across = (np.arange(PICTURE_WIDTH) + 0.5) / PICTURE_WIDTH
        shown = states[starts[:, None] + (across * sizes[:, None]).astype(int)]
        pixels = colours.rgb(map(colours.STATE_COLOURS.__getitem__, SHOWN)).astype(np.uint8)[shown]
    return {
        IMAGE: image(pixels),
        "cells": {
            "layer": layer,
            "name": view.names[layer],
            "unit": unit,
            "left": unit / sizes[layer],
            "right": np.minimum((unit + stride) / sizes[layer], 1) - gap,
            # Unseen marks stay the same from frame to frame, so the browser leaves them alone.
            "state": np.array(SHOWN)[states if drawn else np.zeros_like(unit)],
            "seen": np.full(len(unit), drawn),
        },
        "chosen": {
            "name": view.names[[view.layer] * view.outlined],
            "left": [view.unit / sizes[view.layer]] * view.outlined,
            "right": [(view.unit + 1) / sizes[view.layer]] * view.outlined,
        },
    }


def _history_chart() -> Any:
    tooltip = ["step:Q", "state:N", alt.Tooltip("rate:Q", title="firing rate", format=".1%")]
    base = on("history").encode(step_axis(), share_axis("rate"))
    dots = base.mark_circle(size=28, opacity=1).encode(_state_colour(None), tooltip=tooltip)
    return base.mark_line(color=colours.INK, strokeWidth=1) + dots + timeline()


def _position(view: View) -> int:
    return view.recording.unit_range(view.layer).start + view.unit


def _history(view: View) -> Tables:
    frames, position = view.frames, _position(view)
    frames = [frames[index] for index in thinned(len(frames), 128)]
    rates = np.array([frame.units["firing_rate"][position] for frame in frames])
    states = np.array([frame.units["state"][position] for frame in frames])
    curve = view.recording.setup.layers[view.layer].curve
    return timeline_tables(view, rates) | {
        "history": {
            "step": [frame.step for frame in frames],
            "rate": rates,
            "state": np.array(SHOWN)[_shown(states, rates, not curve.rectifier)],
        }
    }


def _response(view: View) -> Tables:
    responses = view.picture("responses")
    return {IMAGE: image(None if responses is None else signed(responses[_position(view)] / 127))}


def describe(view: View) -> str:
    """The chosen unit in a line."""
    state = SHOWN[_states(view)[_position(view)]]
    return f"Layer {view.names[view.layer]}, unit {view.unit}: {state}"


UNIT_MAP = Chart(
    "Which units are alive?",
    "All are active.",
    _map_chart,
    _map,
    height=215,
    remark=_census,
)
NARROW_UNIT_MAP = replace(UNIT_MAP, build=partial(_map_chart, 2), height=250)
UNIT_HISTORY = Chart(
    "What happened to this unit?",
    "Share of rows on which it is not flat. Click any unit.",
    _history_chart,
    _history,
    height=215,
)
UNIT_RESPONSE = Chart(
    "What does it respond to?",
    "Blue above zero, orange below, grey at zero.",
    lambda: picture(smooth=True),
    _response,
    height=215,
)
