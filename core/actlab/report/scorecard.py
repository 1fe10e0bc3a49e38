"""Runs side by side: each one's problems, with evidence from the step at which they show."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from actlab.charts.comparison import Compared
from actlab.diagnose import Finding
from actlab.diagnose.evidence import highest
from actlab.metrics import number
from actlab.report.outcomes import evidence, final_score, median_score, verdicts, worst_first
from actlab.report.tables import Table
from actlab.store.record import RunRecord

Groups = Mapping[str, Sequence[RunRecord]]
Layers = Mapping[str, np.ndarray]


class Column(NamedTuple):
    """A measure of a frame's layers, and the kind of finding that it is evidence for."""

    heading: str
    format: str
    kind: str
    value: Callable[[Layers], float]
    at_onset: bool = False  # whether it is of the start or where the finding arose, not the end


COLUMNS = (
    Column("Dead or stuck", ".0%", "dying_units", lambda own: highest(own["stuck"])),
    Column("Saturated", ".0%", "saturation", lambda own: highest(own["saturated"])),
    Column(
        "First layer's gradient", ".2g", "no_gradient",
        lambda own: own["pre_grad_rms"][0], at_onset=True,
    ),
    Column(
        "÷ last layer's", ".2g", "vanishing_gradients",
        lambda own: own["pre_grad_rms"][0] / own["pre_grad_rms"][-1], at_onset=True,
    ),
    Column("Sparsity", ".0%", "dense", lambda own: own["sparsity"].mean()),
    Column("Mean output", ".2f", "not_zero_centred", lambda own: own["act_mean"].mean()),
    Column("Largest output", ".3g", "unbounded", lambda own: highest(own["act_max"])),
)  # fmt: skip
NOTE = (
    "Medians over seeds; a flagged figure is of the seeds with that finding. Gradients are at the "
    "start or the step given, and the rest in the last finite frame, with dead and saturated for "
    "the worst layer. ▲ a problem, △ a warning, grey a note."
)


def scorecard(groups: Groups) -> Table:
    """A row for each label."""
    table = Table(["Run", "Verdict", "Score", *(own.heading for own in COLUMNS)], [], note=NOTE)
    for label, group in groups.items():
        if not (runs := [run for run in group if run.recording.frames]):
            continue
        states = [run.state for run in runs]
        worst = runs[states.index(worst_first(states)[0][0])]
        why = "" if worst.verdict in (column.kind for column in COLUMNS) else evidence(worst)
        why = why.removeprefix(f"{worst.verdict.replace('_', ' ')}, ")
        row = [label, verdicts(states) + f": {why}" * bool(why), _score(runs)]
        for column in COLUMNS:
            text, severity = _cell(column, [run for run in runs if run.recording.setup.layers])
            if severity:
                table.flags[len(table.rows), len(row)] = severity
            row.append(text)
        table.rows.append(row)
    return table


def compared(groups: Groups, step: int | None = None) -> Compared:
    """What the charts draw. Without a step, the gradient is drawn where it first vanished, or else
    at the start: by the end, a network that has learnt has less than one that has not."""
    runs = [run for group in groups.values() for run in group]
    onsets = [own.step for run in runs if (own := _finding(run, "vanishing_gradients"))]
    steps = {"pre_grad_rms": min(onsets, default=0)}
    if step is not None:
        steps = dict.fromkeys(("pre_grad_rms", "sparsity", "stuck", "saturated"), step)
    return Compared({own: [run.recording for run in group] for own, group in groups.items()}, steps)


def progress(groups: Groups) -> str:
    """Which seeds were trained, and how far."""
    runs = [run for group in groups.values() for run in group]
    seeds = sorted({run.experiment.seed for run in runs if run.experiment})
    which = f"Seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}. " * bool(seeds)
    unfinished = [run for run in runs if run.status in ("running", "stopped")]
    if not unfinished:
        return f"{which}Training has finished."
    step = min(run.recording.steps.max(initial=0) for run in unfinished)
    return f"{which}Training has not finished: it is at step {step:,}, and verdicts may change."


def _score(runs: Sequence[RunRecord]) -> str:
    lost = sum(run.status == "diverged" for run in runs)
    median = median_score([final_score(run) for run in runs])
    if lost and np.isnan(median):
        return "diverged" if lost == len(runs) else f"{lost} of {len(runs)} diverged"
    return number(median, ".3f") + f" ({lost} of {len(runs)} diverged)" * bool(lost)


def _finding(run: RunRecord, kind: str) -> Finding | None:
    return next((finding for finding in run.findings if finding.kind == kind), None)


def _cell(column: Column, runs: Sequence[RunRecord]) -> tuple[str, str]:
    """Its text, and the worst severity of its finding."""
    found = [(run, own) for run in runs if (own := _finding(run, column.kind))]
    onsets = [(run, own.step) for run, own in found] or [(run, 0) for run in runs]
    frames = [
        run.recording.at(step) if column.at_onset else run.recording.last_finite("act_max")
        for run, step in onsets
    ]
    with np.errstate(all="ignore"):
        values = np.array([column.value(frame.layers) for frame in frames])
    known = values[~np.isnan(values)]
    text = number(np.median(known) if len(known) else np.nan, column.format)
    if found and column.at_onset:
        text += f" at step {Counter(frame.step for frame in frames).most_common(1)[0][0]:,}"
    severities = {own.severity for _, own in found}
    return text, next((own for own in ("problem", "warning", "note") if own in severities), "")
