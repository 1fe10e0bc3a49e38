"""A heat map of how sharp every attention head is."""

from typing import Any

import altair as alt
import numpy as np

from actlab.charts.axes import NAME_LABEL, colour_bar
from actlab.charts.chart import Chart, Tables, View
from actlab.charts.marks import from_table
from actlab.metrics import BY_HEAD


def _build_heads() -> Any:
    head_axis = alt.Axis(labelAngle=0, labelOverlap="parity")
    layer_axis = alt.Axis(labelOverlap="parity", labelSeparation=2, labelExpr=NAME_LABEL)
    tooltip = [alt.Tooltip("name:N", title="layer"), "head:N"]
    for measure, metric in BY_HEAD.items():
        tooltip.append(alt.Tooltip(f"{measure}:Q", title=metric.label.lower(), format=".3~g"))
    cells = from_table("heads").mark_rect()
    return cells.encode(
        alt.X("head:O", title="head", sort=None, axis=head_axis),
        alt.Y("name:O", title=None, sort=None, axis=layer_axis),
        colour_bar("sharpness", BY_HEAD["relative_entropy"], length=95),
        tooltip=tooltip,
    )


def _heads_tables(view: View) -> Tables:
    layer_names, head_numbers = [], []
    for layer in view.recording.setup.attention:
        for head in range(layer.heads):
            layer_names.append(layer.name)
            head_numbers.append(str(head))
    missing = np.full(len(head_numbers), np.nan)
    measures = {measure: view.frame.heads.get(measure, missing) for measure in BY_HEAD}
    return {
        "heads": {
            "name": layer_names,
            "head": head_numbers,
            "sharpness": 1 - measures["relative_entropy"],
            **measures,
        }
    }


HEADS = Chart(
    question="How sharp is each attention head?",
    note="0%: all keys count alike. 100%: only one does, and no gradient passes.",
    build=_build_heads,
    make_tables=_heads_tables,
    height=300,
)
