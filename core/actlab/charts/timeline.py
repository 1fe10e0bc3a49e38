"""What every chart of one run over time has: the range of steps, and the changes in mid-run."""

from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours, marks
from actlab.charts.axes import step_axis
from actlab.charts.chart import Tables, View
from actlab.charts.marks import from_table


def timeline() -> Any:
    """Holds the step axis open, rules a line at each change, and leaves room for a message."""
    changes = from_table("marks")
    rules = changes.mark_rule(color=colours.INK, strokeDash=[3, 3])
    labels = changes.mark_text(align="right", baseline="top", dx=-3, y=1, fontSize=10)
    return (
        marks.invisible_points("span", x=step_axis())
        + rules.encode(step_axis(), tooltip=["step:Q", "label:N"])
        + labels.encode(step_axis(), text="shown:N", color=alt.value(colours.INK))
        + marks.message()
    )


def timeline_tables(view: View, values: np.ndarray) -> Tables:
    """Fills the `timeline`. If none of the chart's `values` is finite, its message says why."""
    recording = view.recording
    last_step = max(recording.frames[-1].step, 1)
    if recording.setup.steps and recording.status in ("running", "finished"):
        last_step = max(last_step, recording.setup.steps)

    changes = [mark for mark in recording.setup.marks if mark.step <= view.frame.step]
    labels = np.array([change.label for change in changes], dtype=str)
    # Only the latest label is written out, since several would collide.
    latest = max(np.flatnonzero(labels != ""), default=-1)
    shown_labels = np.where(np.arange(len(changes)) == latest, labels, "")

    if np.isfinite(values).any():
        message = ""
    elif view.frame.step == 0:
        message = "Known after the first step"
    else:
        message = "Not recorded"
    return {
        "span": {"step": [0, last_step]},
        "marks": {
            "step": [change.step for change in changes],
            "label": labels,
            "shown": shown_labels,
        },
        **marks.message_table(message),
    }
