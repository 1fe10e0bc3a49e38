"""Several runs on shared axes.

The runs under one label, usually the seeds of one setting, are drawn as their median, in a band
from the lowest to the highest.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import axes, colours, marks
from actlab.charts.chart import Chart, Tables, thinned_indices
from actlab.charts.marks import from_table
from actlab.metrics import METRICS, OVERALL
from actlab.recording import Recording
from actlab.settings import activations

POINTS_PER_CHART = 400  # They are shared out among the lines,
POINTS_PER_LINE = 34  # but each line may have this many.
# What a diverged run counts as in a median. For any other measure, it is left out.
VALUE_AFTER_DIVERGING = {"loss": np.inf, "val_score": -np.inf}

QUESTIONS = {
    "sparsity": "How sparse?",
    "stuck": "How many units are dead?",
    "saturated": "How saturated?",
    "pre_grad_rms": "How much gradient arrives?",
    "loss": "Which learns fastest?",
    "val_score": "Which ends best?",
}
ACTIVATION_COLOURS = {
    activation.label: activation.colour for activation in activations.ACTIVATIONS.values()
}


def palette(labels: Sequence[str]) -> dict[str, str]:
    """Gives each label a colour. An activation keeps its own, and the rest take unused ones."""
    taken = {ACTIVATION_COLOURS[label] for label in labels if label in ACTIVATION_COLOURS}
    unused = [colour for colour in colours.SERIES if colour not in taken] or [colours.INK]
    other_labels = [label for label in labels if label not in ACTIVATION_COLOURS]
    colour_by_label = {}
    for label in labels:
        if label in ACTIVATION_COLOURS:
            colour_by_label[label] = ACTIVATION_COLOURS[label]
        else:
            colour_by_label[label] = unused[other_labels.index(label) % len(unused)]
    return colour_by_label


@dataclass(frozen=True)
class Compared:
    """The subject of a comparison's charts: groups of recordings, each under a label."""

    groups: Mapping[str, Sequence[Recording]]
    # The step that each measure's chart by layer shows. Without one, it shows the last frame.
    steps: Mapping[str, int] = field(default_factory=dict)

    @property
    def started(self) -> list[Recording]:
        """The recordings that have a frame."""
        recordings = []
        for group in self.groups.values():
            recordings += [recording for recording in group if recording.frames]
        return recordings

    @property
    def layer_names(self) -> np.ndarray:
        """The layers' names if every run has the same ones, or else their numbers."""
        distinct_names = {tuple(recording.names) for recording in self.started}
        if len(distinct_names) == 1:
            return np.array(distinct_names.pop(), dtype=str)
        greatest_depth = max(map(len, distinct_names), default=0)
        return np.array(range(1, greatest_depth + 1), dtype=str)

    def key(self) -> dict[str, str]:
        """Returns the colour of each label. A label also says how many of its runs diverged."""
        colour_by_text = {}
        for label, colour in palette(list(self.groups)).items():
            group = self.groups[label]
            diverged_count = sum(recording.status == "diverged" for recording in group)
            if diverged_count == 0:
                text = label
            elif len(group) == 1:
                text = f"{label} (diverged)"
            else:
                text = f"{label} ({diverged_count} of {len(group)} diverged)"
            colour_by_text[text] = colour
        return colour_by_text

    def charts(self, measures: Sequence[str], *, by_layer: bool) -> dict[str, Chart["Compared"]]:
        """Returns a row of charts, one for each measure."""
        long_names = axes.needs_slanted_labels(self.layer_names)
        return {
            f"{measure}-{by_layer}": chart(measure, by_layer=by_layer, long_names=long_names)
            for measure in measures
        }


@cache
def chart(measure: str, *, by_layer: bool, long_names: bool = False) -> Chart[Compared]:
    """Returns a measure's chart, by layer or over time. A loss or a score is always over time."""
    by_layer = by_layer and measure not in OVERALL
    metric = METRICS[measure]
    if measure == "pre_grad_rms" and not by_layer:
        metric = METRICS["gradient"]  # Over time, only the first layer's gradient is drawn.
    return Chart(
        question=QUESTIONS[measure],
        note=metric.meaning,
        build=partial(_build_bands, metric.decades is not None, by_layer, long_names),
        make_tables=partial(_by_layer_tables if by_layer else _over_time_tables, measure),
        height=200,
        remark=partial(_shown_step_remark, measure) if by_layer else None,
    )


def _build_bands(log_scale: bool, by_layer: bool, long_names: bool) -> Any:
    if by_layer:
        x = axes.layer_axis(long_names).scale(type="point", padding=0.3)
    else:
        x = axes.step_axis()
    y_axis = axes.log_axis if log_scale else axes.share_axis
    colour = alt.Color("colour:N", scale=None)
    tooltip = [
        alt.Tooltip("label:N", title="run"),
        alt.Tooltip("name:N", title="layer") if by_layer else "step:Q",
        alt.Tooltip("value:Q", format=".3~g" if log_scale else ".1%"),
    ]
    series = from_table("series").encode(x, colour, detail="label:N")
    bands = series.mark_area(opacity=0.15).encode(y_axis("high"), y2="low:Q")
    medians = series.encode(y_axis("middle"), tooltip=tooltip)
    layers = bands + medians.mark_line()
    if by_layer:
        layers += medians.mark_circle(size=22, opacity=1)
    else:
        crosses = from_table("diverged").mark_text(text="×", fontSize=18, y=4)
        layers += crosses.encode(x, colour, tooltip=[alt.Tooltip("step:Q", title="diverged at")])
    return (
        marks.invisible_points("span", x=x)
        + layers
        + marks.invisible_points("range", y=y_axis("y"))
        + marks.zero_label()
    )


def _by_layer_tables(measure: str, compared: Compared) -> Tables:
    tables, positions = _band_tables(measure, compared, by_layer=True)
    names = compared.layer_names
    tables["series"] = {**tables["series"], "name": names[positions]}
    tables["span"] = {"name": names}
    return tables


def _over_time_tables(measure: str, compared: Compared) -> Tables:
    tables, steps = _band_tables(measure, compared, by_layer=False)
    planned_steps = [recording.setup.steps or 1 for recording in compared.started]
    cross_steps, cross_colours = [], []
    for label, colour in palette(list(compared.groups)).items():
        for recording in compared.groups[label]:
            if recording.status == "diverged":
                cross_steps.append(recording.steps[-1])
                cross_colours.append(colour)
    tables["series"] = {**tables["series"], "step": steps}
    tables["span"] = {"step": [0, max(planned_steps, default=1)]}
    tables["diverged"] = {"step": cross_steps, "colour": np.array(cross_colours, dtype=str)}
    return tables


def _band_tables(measure: str, compared: Compared, *, by_layer: bool) -> tuple[Tables, np.ndarray]:
    """Returns the tables that both kinds of chart have, and the x of each row of "series".

    An x is a layer's position or a step.
    """
    max_points = max(POINTS_PER_LINE, POINTS_PER_CHART // max(len(compared.groups), 1))
    labels: list[str] = []
    all_x: list[int] = []
    bands = [np.empty((3, 0))]
    for label, group in compared.groups.items():
        recordings = [recording for recording in group if recording.frames]
        if not recordings:
            continue
        if by_layer:
            x, band = _band_by_layer(measure, recordings, compared.steps.get(measure))
        else:
            x, band = _band_over_time(measure, recordings, max_points)
        labels += [label] * len(x)
        all_x.extend(x)
        bands.append(band)
    values = np.hstack(bands)  # (3, points): the lowest, the median and the highest
    medians = values[1]

    least_range = METRICS[measure].decades
    if least_range:
        floor, ceiling = axes.exponent_range(values, *least_range)
        low, middle, high = np.log10(values).clip(floor, ceiling)
    else:
        floor, ceiling = 0, 1
        low, middle, high = values.clip(floor, ceiling)
    colour_by_label = palette(list(compared.groups))
    tables: Tables = {
        **marks.zero_label_table(shown=least_range is not None and bool((medians == 0).any())),
        "range": {"y": [floor, ceiling]},
        "series": {
            "low": low,
            "middle": middle,
            "high": high,
            "value": medians,
            "label": np.array(labels, dtype=str),
            "colour": np.array([colour_by_label[label] for label in labels], dtype=str),
        },
    }
    return tables, np.array(all_x, dtype=int)


def _band_by_layer(
    measure: str, recordings: Sequence[Recording], step: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the layers' positions and the band over them, at one step or else at the end."""
    runs = [recording.at(step).layers.get(measure, ()) for recording in recordings]
    depth = max(map(len, runs))
    values = np.full((len(runs), depth), np.nan)
    for row, layer_values in enumerate(runs):
        values[row, : len(layer_values)] = layer_values
    steps = np.full(depth, np.inf if step is None else step)
    return np.arange(depth), _band(measure, values, _diverged_by(recordings, steps))


def _band_over_time(
    measure: str, recordings: Sequence[Recording], max_points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps at which any of the runs has a value, and the band over those steps."""
    runs = [_value_by_step(measure, recording) for recording in recordings]
    steps = np.array(sorted(set().union(*runs)), dtype=int)
    if len(steps):
        steps = steps[thinned_indices(len(steps), max_points)]
    values = np.empty((len(runs), len(steps)))
    for row, value_by_step in enumerate(runs):
        values[row] = [value_by_step.get(step, np.nan) for step in steps]
    return steps, _band(measure, values, _diverged_by(recordings, steps))


def _value_by_step(measure: str, recording: Recording) -> dict[int, float]:
    """Returns the finite values of one number for the whole network."""
    if measure in OVERALL:
        values = recording.overall(measure)
    elif measure == "pre_grad_rms":
        values = recording.first_layer(measure)
    else:
        values = recording.share(measure)
    pairs = zip(recording.steps, values, strict=True)
    return {int(step): value for step, value in pairs if np.isfinite(value)}


def _diverged_by(recordings: Sequence[Recording], steps: np.ndarray) -> np.ndarray:
    """Says whether each run had diverged by each step. The shape is (runs, steps)."""
    diverged = np.zeros((len(recordings), len(steps)), dtype=bool)
    for row, recording in enumerate(recordings):
        if recording.status == "diverged":
            diverged[row] = steps >= recording.steps[-1]
    return diverged


def _band(measure: str, values: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """Reduces (runs, points) to (3, points): the lowest, the median and the highest.

    Where half of the runs or more have diverged, all three are missing.
    """
    values = np.where(diverged, VALUE_AFTER_DIVERGING.get(measure, np.nan), values)
    values[:, diverged.mean(axis=0) >= 0.5] = np.nan
    with warnings.catch_warnings(action="ignore"):  # NumPy warns where no run has a value.
        lowest = np.nanmin(values, axis=0)
        median = np.nanmedian(values, axis=0)
        highest = np.nanmax(values, axis=0)
    return np.array([lowest, median, highest])


def _shown_step_remark(measure: str, compared: Compared) -> str:
    """Says which step a chart by layer shows. Diverged runs count only if there are no others."""
    recordings = [recording for recording in compared.started if recording.status != "diverged"]
    if not recordings:
        recordings = compared.started
    steps = {recording.at(compared.steps.get(measure)).step for recording in recordings}
    when = f"At step {steps.pop():,}." if len(steps) == 1 else "In each run's latest frame."
    return f"{when} {METRICS[measure].meaning}"
