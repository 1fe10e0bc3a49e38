"""Several runs on shared axes. Runs under one label give a median and a band, least to most."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import altair as alt
import numpy as np

from actlab.charts import colours
from actlab.charts.chart import (
    Chart,
    Tables,
    decades,
    extent,
    layer_axis,
    on,
    power_axis,
    share_axis,
    step_axis,
    thinned,
    zero_label,
    zeros,
)
from actlab.metrics import METRICS, OVERALL
from actlab.recording import Recording
from actlab.settings import activations

WORST = {"loss": np.inf, "val_score": -np.inf}  # where a diverged seed ranks in a median
POINTS = 34  # to a line, or more while the chart has fewer than ALL_POINTS
ALL_POINTS = 400

QUESTIONS = {
    "sparsity": "How sparse?",
    "stuck": "How many units are dead?",
    "saturated": "How saturated?",
    "pre_grad_rms": "How much gradient arrives?",
    "loss": "Which learns fastest?",
    "val_score": "Which ends best?",
}
_BY_LABEL = {row.label: row.colour for row in activations.ACTIVATIONS.values()}


def palette(labels: Sequence[str]) -> dict[str, str]:
    """An activation keeps its own colour; anything else takes one that is free."""
    taken = {_BY_LABEL[label] for label in labels if label in _BY_LABEL}
    free = [colour for colour in colours.SERIES if colour not in taken] or [colours.INK]
    others = [label for label in labels if label not in _BY_LABEL]
    return {name: _BY_LABEL.get(name) or free[others.index(name) % len(free)] for name in labels}


@dataclass(frozen=True)
class Compared:
    """Recordings by label, and the step that each by-layer chart shows, if not the last."""

    groups: Mapping[str, Sequence[Recording]]
    steps: Mapping[str, int] = field(default_factory=dict)

    @property
    def begun(self) -> list[Recording]:
        return [own for group in self.groups.values() for own in group if own.frames]

    @property
    def layers(self) -> np.ndarray:
        """Their names where every run has the same, or else their numbers."""
        names = {tuple(own.names) for own in self.begun}
        numbers = range(1, max(map(len, names), default=0) + 1)
        return np.array(list(names.pop() if len(names) == 1 else numbers), dtype=str)

    def key(self) -> dict[str, str]:
        """Each label's colour. The label says how many of its runs diverged."""
        key = {}
        for label, colour in palette(list(self.groups)).items():
            group = self.groups[label]
            lost = sum(own.status == "diverged" for own in group)
            share = f"{lost} of {len(group)} " * (len(group) > 1)
            key[label + f" ({share}diverged)" * bool(lost)] = colour
        return key

    def charts(self, measures: Sequence[str], *, by_layer: bool) -> dict[str, Chart["Compared"]]:
        named = any(len(name) > 3 for name in self.layers)
        return {f"{m}-{by_layer}": chart(m, by_layer=by_layer, named=named) for m in measures}


def _chart(log: bool, by_layer: bool, named: bool) -> Any:
    x = layer_axis(named).scale(type="point", padding=0.3) if by_layer else step_axis()
    y = power_axis if log else share_axis
    colour = alt.Color("colour:N", scale=None)
    series = on("series").encode(x, colour, detail="label:N")
    tooltip = [
        alt.Tooltip("label:N", title="run"),
        alt.Tooltip("name:N", title="layer") if by_layer else "step:Q",
        alt.Tooltip("value:Q", format=".3~g" if log else ".1%"),
    ]
    middle = series.encode(y("middle"), tooltip=tooltip)
    layers = series.mark_area(opacity=0.15).encode(y("high"), y2="low:Q") + middle.mark_line()
    if by_layer:
        layers += middle.mark_circle(size=22, opacity=1)
    else:
        crosses = on("diverged").mark_text(text="×", fontSize=18, y=4)
        layers += crosses.encode(x, colour, tooltip=[alt.Tooltip("step:Q", title="diverged at")])
    return extent("span", x=x) + layers + extent("range", y=y("y")) + zero_label()


def _over_time(measure: str, recording: Recording) -> dict[int, float]:
    if measure in OVERALL:
        values = recording.overall(measure)
    elif measure == "pre_grad_rms":
        values = recording.first_layer(measure)
    else:
        values = recording.share(measure)
    return {int(s): v for s, v in zip(recording.steps, values, strict=True) if np.isfinite(v)}


def _band(measure: str, values: np.ndarray, diverged: np.ndarray) -> list[np.ndarray]:
    """The least, median and most of (runs, places). Where half have diverged there is none."""
    values = np.where(diverged, WORST.get(measure, np.nan), values)
    values[:, diverged.mean(axis=0) >= 0.5] = np.nan
    with warnings.catch_warnings(action="ignore"):  # about places that no run has a value for
        return [own(values, axis=0) for own in (np.nanmin, np.nanmedian, np.nanmax)]


def _group(
    measure: str, by_layer: bool, compared: Compared, group: Sequence[Recording]
) -> list[np.ndarray]:
    """Places, and the band at each."""
    ends = np.array([[own.steps[-1] if own.status == "diverged" else np.inf] for own in group])
    if by_layer:
        step = compared.steps.get(measure)
        runs = [dict(enumerate(own.at(step).layers.get(measure, ()))) for own in group]
    else:
        runs = [_over_time(measure, own) for own in group]
    x = np.array(sorted({place for run in runs for place in run}), dtype=int)
    if by_layer:
        when = np.full(len(x), np.finfo(float).max if step is None else step)
    else:
        most = max(POINTS, ALL_POINTS // len(compared.groups))
        x = when = x[thinned(len(x), most)] if len(x) else x
    values = np.array([[run.get(place, np.nan) for place in x] for run in runs])
    return [x, *_band(measure, values, when >= ends)]


def _tables(measure: str, by_layer: bool, compared: Compared) -> Tables:
    colour_of, span = palette(list(compared.groups)), METRICS[measure].decades
    labels: list[str] = []
    parts = [np.empty((4, 0))]
    for label, group in compared.groups.items():
        if begun := [own for own in group if own.frames]:
            parts.append(np.array(_group(measure, by_layer, compared, begun)))
            labels += [label] * parts[-1].shape[1]
    x, *band = np.hstack(parts)
    floor, ceiling = decades(np.array(band), *span) if span else (0, 1)
    low, middle, high = ((np.log10(v) if span else v).clip(floor, ceiling) for v in band)
    series = {"low": low, "middle": middle, "high": high, "value": band[1]}
    series["label"] = np.array(labels, dtype=str)
    series["colour"] = np.array([colour_of[label] for label in labels], dtype=str)
    tables = zeros(band[1] if span else np.empty(0)) | {"range": {"y": [floor, ceiling]}}
    if by_layer:
        names = compared.layers
        return tables | {"series": series | {"name": names[x.astype(int)]}, "span": {"name": names}}
    planned = [own.setup.steps or 1 for own in compared.begun]
    lost = [
        (own.steps[-1], colour_of[label])
        for label, group in compared.groups.items()
        for own in group
        if own.status == "diverged"
    ]
    return tables | {
        "series": series | {"step": x},
        "span": {"step": [0, max(planned, default=1)]},
        "diverged": {
            "step": [step for step, _ in lost],
            "colour": np.array([colour for _, colour in lost], dtype=str),
        },
    }


def _when(measure: str, compared: Compared) -> str:
    going = [own for own in compared.begun if own.status != "diverged"] or compared.begun
    steps = {own.at(compared.steps.get(measure)).step for own in going}
    when = f"At step {max(steps):,}." if len(steps) == 1 else "In each run's latest frame."
    return f"{when} {METRICS[measure].meaning}"


@cache
def chart(measure: str, *, by_layer: bool, named: bool = False) -> Chart[Compared]:
    by_layer = by_layer and measure not in OVERALL
    metric = METRICS["gradient" if measure == "pre_grad_rms" and not by_layer else measure]
    build = partial(_chart, metric.decades is not None, by_layer, named)
    data, remark = partial(_tables, measure, by_layer), partial(_when, measure)
    return Chart(QUESTIONS[measure], metric.meaning, build, data, 200, remark if by_layer else None)
