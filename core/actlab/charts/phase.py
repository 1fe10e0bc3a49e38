"""A sweep over two settings, as a phase diagram."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import Chart, Tables, colour_bar, on
from actlab.diagnose import STATES
from actlab.metrics import METRICS

SELECTION = "cell"
NUMBERS = ("stuck", "gradient", "val_score")
CLEAR = colours.VERDICT_COLOURS["refused"]
SPECIAL = {"Diverged (×)": colours.STATE_COLOURS["missing"], "Exactly 0": colours.ZERO}
COLOURINGS = {"verdict": "Verdict"} | {name: METRICS[name].label for name in NUMBERS}


@dataclass(frozen=True)
class Diagram:
    """One panel's cells, with the labels of its axes."""

    across: Sequence[str]
    up: Sequence[str]
    cells: Sequence[int]  # each one's position in the sweep, row by row from the bottom left
    outcomes: Mapping[int, Mapping[str, Any]]  # of those that have finished


def _chart(colouring: str, across: str, up: str) -> Any:
    padding: dict[str, Any] = {"paddingInner": 0.05}
    axis = alt.Axis(ticks=False, labelOverlap="parity", labelSeparation=4)
    x = alt.X("across:O", title=across, sort=None, axis=axis.copy(), scale=alt.Scale(**padding))
    x["axis"].labelAngle = -40
    y = alt.Y("up:O", title=up, sort=None, axis=axis, scale=alt.Scale(reverse=True, **padding))
    tooltip = [
        alt.Tooltip("across:N", title=across),
        alt.Tooltip("up:N", title=up),
        "verdict:N",
        "evidence:N",
        *(
            alt.Tooltip(f"{name}:Q", title=METRICS[name].label.lower(), format=METRICS[name].format)
            for name in NUMBERS
        ),
    ]
    waiting = on("grid").mark_rect(color=colours.INK, opacity=0.12).encode(x, y)
    colour = alt.Color("colour:N", scale=None)  # the page shows a key to those that occur
    cells = on("cells").mark_rect(cursor="pointer").encode(x, y, colour, tooltip=tooltip)
    cells = cells.add_params(alt.selection_point(SELECTION, fields=["cell"], toggle=False))
    signs = on("cells").mark_text(color="#b9bec6", fontSize=13).encode(x, y, text="sign:N")
    layers = [waiting, cells, signs]
    if colouring != "verdict":  # under the cells, which are clear wherever there is a level
        levels = on("cells").mark_rect().encode(x, y, colour_bar("level", METRICS[colouring], 200))
        layers.insert(1, levels)
    return alt.layer(*layers).resolve_scale(color="independent")


def _tables(colouring: str, diagram: Diagram) -> Tables:
    across = np.tile(np.array(diagram.across), len(diagram.up))
    up = np.repeat(np.array(diagram.up), len(diagram.across))
    done = np.array([cell in diagram.outcomes for cell in diagram.cells])
    cells = np.array(diagram.cells)[done]
    rows = [diagram.outcomes[cell] for cell in cells]
    numbers = {name: np.array([row[name] for row in rows], dtype=float) for name in NUMBERS}
    states = [row["state"] for row in rows]
    colour = np.array([colours.VERDICT_COLOURS[state] for state in states], dtype=str)
    refused = np.array([state == "refused" for state in states], dtype=bool)
    value = numbers.get(colouring, numbers["stuck"])
    if colouring != "verdict":
        special = [refused, np.isnan(value), value == 0]
        colour = np.select(special, [CLEAR, *SPECIAL.values()], CLEAR)
    return {
        "grid": {"across": across, "up": up},
        "cells": {
            "cell": cells,
            "across": across[done],
            "up": up[done],
            "verdict": np.array([STATES[state] for state in states], dtype=str),
            "colour": colour,
            "evidence": np.array([row["evidence"] for row in rows], dtype=str),
            "sign": np.select(
                [refused, np.isnan(value) & (colouring != "verdict")], ["–", "×"], ""
            ),
            "level": np.log10(value) if colouring == "gradient" else value,
            **numbers,
        },
    }


@cache
def chart(colouring: str, across: str, up: str) -> Chart[Diagram]:
    """`across` and `up` are the titles of the axes."""
    note = "Each cell is one run; click it to open that run in the Lab."
    build = partial(_chart, colouring, across, up)
    return Chart("Where does it break?", note, build, partial(_tables, colouring), height=520)
