"""A sweep over two settings, drawn as a phase diagram with one cell for each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.axes import colour_bar
from actlab.charts.chart import Chart, Tables
from actlab.charts.marks import from_table
from actlab.diagnose import STATES
from actlab.metrics import METRICS

SELECTION = "cell"  # The name under which the browser reports the clicked cell.
MEASURES = ("stuck", "gradient", "val_score")  # A cell shows these in its tooltip.
# What the cells can be coloured by, with the label of each choice.
COLOURINGS = {"verdict": "Verdict"} | {measure: METRICS[measure].label for measure in MEASURES}

TRANSPARENT = colours.VERDICT_COLOURS["refused"]
DIVERGED_COLOUR = colours.STATE_COLOURS["missing"]
# The key to the colours that are not on a measure's colour bar.
OFF_SCALE_COLOURS = {"Diverged (×)": DIVERGED_COLOUR, "Exactly 0": colours.ZERO}


@dataclass(frozen=True)
class Diagram:
    """The subject of a phase diagram: the cells of one panel, and the labels of its axes."""

    across: Sequence[str]  # The labels of the x axis.
    up: Sequence[str]  # The labels of the y axis.
    cells: Sequence[int]  # Each cell's position in the sweep, row by row from the bottom left.
    outcomes: Mapping[int, Mapping[str, Any]]  # By that position, for the runs that have finished.


@cache
def chart(colouring: str, across: str, up: str) -> Chart[Diagram]:
    """Returns the diagram for a key of `COLOURINGS`. `across` and `up` are the axes' titles."""
    return Chart(
        question="Where does it break?",
        note="Each cell is one run; click it to open that run in the Lab.",
        build=partial(_build_diagram, colouring, across, up),
        make_tables=partial(_diagram_tables, colouring),
        height=520,
    )


def _build_diagram(colouring: str, x_title: str, y_title: str) -> Any:
    x_axis = alt.Axis(ticks=False, labelOverlap="parity", labelSeparation=4, labelAngle=-40)
    y_axis = alt.Axis(ticks=False, labelOverlap="parity", labelSeparation=4)
    x_scale = alt.Scale(paddingInner=0.05)
    y_scale = alt.Scale(paddingInner=0.05, reverse=True)
    x = alt.X("across:O", title=x_title, sort=None, axis=x_axis, scale=x_scale)
    y = alt.Y("up:O", title=y_title, sort=None, axis=y_axis, scale=y_scale)
    tooltip = [
        alt.Tooltip("across:N", title=x_title),
        alt.Tooltip("up:N", title=y_title),
        "verdict:N",
        "evidence:N",
    ]
    for measure in MEASURES:
        metric = METRICS[measure]
        tooltip.append(
            alt.Tooltip(f"{measure}:Q", title=metric.label.lower(), format=metric.format)
        )

    placeholders = from_table("grid").mark_rect(color=colours.INK, opacity=0.12).encode(x, y)
    colour = alt.Color("colour:N", scale=None)  # The page shows a key to the colours that occur.
    cells = from_table("cells").mark_rect(cursor="pointer").encode(x, y, colour, tooltip=tooltip)
    cells = cells.add_params(alt.selection_point(SELECTION, fields=["cell"], toggle=False))
    signs = from_table("cells").mark_text(color="#b9bec6", fontSize=13).encode(x, y, text="sign:N")
    if colouring == "verdict":
        return alt.layer(placeholders, cells, signs).resolve_scale(color="independent")
    # The heat map lies under the cells, which are transparent wherever it has a colour.
    heat = colour_bar("level", METRICS[colouring], length=200)
    heat_map = from_table("cells").mark_rect().encode(x, y, heat)
    return alt.layer(placeholders, heat_map, cells, signs).resolve_scale(color="independent")


def _diagram_tables(colouring: str, diagram: Diagram) -> Tables:
    x_labels = np.tile(np.array(diagram.across), len(diagram.up))
    y_labels = np.repeat(np.array(diagram.up), len(diagram.across))
    finished = np.array([cell in diagram.outcomes for cell in diagram.cells])
    cells = np.array(diagram.cells)[finished]
    outcomes = [diagram.outcomes[cell] for cell in cells]
    states = [outcome["state"] for outcome in outcomes]
    refused = np.array([state == "refused" for state in states], dtype=bool)
    measures = {}
    for measure in MEASURES:
        measures[measure] = np.array([outcome[measure] for outcome in outcomes], dtype=float)

    if colouring == "verdict":
        values = measures["stuck"]  # Nothing draws these.
        cell_colours = np.array([colours.VERDICT_COLOURS[state] for state in states], dtype=str)
        signs = np.where(refused, "–", "")
    else:
        values = measures[colouring]
        diverged = np.isnan(values) & ~refused
        cell_colours = np.select(
            [diverged, values == 0], [DIVERGED_COLOUR, colours.ZERO], default=TRANSPARENT
        )
        signs = np.select([refused, diverged], ["–", "×"], default="")
    return {
        "grid": {"across": x_labels, "up": y_labels},
        "cells": {
            "cell": cells,
            "across": x_labels[finished],
            "up": y_labels[finished],
            "verdict": np.array([STATES[state] for state in states], dtype=str),
            "colour": cell_colours,
            "evidence": np.array([outcome["evidence"] for outcome in outcomes], dtype=str),
            "sign": signs,
            "level": np.log10(values) if colouring == "gradient" else values,
            **measures,
        },
    }
