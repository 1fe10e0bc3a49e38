"""Every attention head at once."""

from typing import Any

import altair as alt
import numpy as np

from actlab.charts.chart import NAME_LABEL, Chart, Tables, View, colour_bar, on
from actlab.metrics import BY_HEAD


def _chart() -> Any:
    axis = alt.Axis(labelOverlap="parity", labelSeparation=2, labelExpr=NAME_LABEL)
    tooltip = [
        alt.Tooltip("name:N", title="layer"),
        "head:N",
        *(
            alt.Tooltip(f"{name}:Q", title=own.label.lower(), format=".3~g")
            for name, own in BY_HEAD.items()
        ),
    ]
    return (
        on("heads")
        .mark_rect()
        .encode(
            alt.X(
                "head:O",
                title="head",
                sort=None,
                axis=alt.Axis(labelAngle=0, labelOverlap="parity"),
            ),
            alt.Y("name:O", title=None, sort=None, axis=axis),
            colour_bar("sharpness", BY_HEAD["relative_entropy"], 95),
            tooltip=tooltip,
        )
    )


def _tables(view: View) -> Tables:
    layers, known = view.recording.setup.attention, view.frame.heads
    heads = [(layer.name, str(head)) for layer in layers for head in range(layer.heads)]
    values = {name: known.get(name, np.full(len(heads), np.nan)) for name in BY_HEAD}
    name, head = np.array(heads).T
    return {
        "heads": {"name": name, "head": head, "sharpness": 1 - values["relative_entropy"], **values}
    }


HEADS = Chart(
    "How sharp is each attention head?",
    "0%: all keys count alike. 100%: only one does, and no gradient passes.",
    _chart,
    _tables,
    height=300,
)
