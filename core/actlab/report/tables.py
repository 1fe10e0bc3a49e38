"""Runs as small tables, for the terminal, the pages and the reports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from actlab.data import Preview
from actlab.diagnose import SICK, STATES
from actlab.metrics import METRICS, number
from actlab.report import selection
from actlab.settings.experiment import SETTINGS, Experiment
from actlab.settings.labels import AS_WRITTEN
from actlab.settings.task import AnySettings, TaskSettings
from actlab.store.format import OUT_OF_TIME, TIE, Fix
from actlab.store.record import RunRecord

LISTED = 12  # dead units named in a cell

LAYER_COLUMNS = (
    "sparsity",
    "dead",
    "stuck",
    "saturated",
    "act_std",
    "pre_grad_rms",
    "update_ratio",
)


@dataclass(frozen=True)
class Table:
    """Cells of text, ready to be drawn."""

    headings: list[str]
    rows: list[list[str]]
    flags: dict[tuple[int, int], str] = field(default_factory=dict)  # a severity, by row and column
    note: str = ""  # how to read it


def progress(run: RunRecord, index: int = -1) -> str:
    """Such as "Step 120 of 500 · loss 0.31 · accuracy 91.2% (guessing: 12.0%)"."""
    if not run.recording.frames:
        return "No frame yet"
    frame, setup = run.recording.frames[index], run.recording.setup
    if setup.inspected:
        return f"{np.nanmax(frame.layers.get('rows', 0)):,.0f} examples, no training"
    parts = [f"Step {frame.step:,}" + (f" of {setup.steps:,}" if setup.steps else "")]
    if run.experiment and (rate := run.experiment.rate_at(frame.step)) != run.experiment.rate:
        parts.append(f"rate now {rate:g}")
    parts.append(f"loss {number(frame.value('loss'), '.3g')}")
    if np.isfinite(score := frame.value("val_score")):
        parts.append(
            f"{run.recording.score_name} {number(score, '.1%' if setup.classes else '.3g')}"
        )
        chance = frame.overall.get("val_constant_score", frame.value("constant_score"))
        parts[-1] += f" (guessing: {chance:.1%})" * bool(setup.classes and np.isfinite(chance))
    return " · ".join(parts + ["diverged"] * (run.status == "diverged" and index == -1))


def settings(run: RunRecord) -> dict[str, str]:
    """What was trained on what, by each setting's title."""
    setup = run.recording.setup
    known = {"Optimizer": setup.optimizer, "Loss": setup.loss}
    known["Learning rate"] = number(next(iter(run.recording.overall("lr")), np.nan), ".3g")
    known = {title: text for title, text in known.items() if text not in ("", "n/a")}
    if run.experiment is None:
        return known
    shown = {own.title: run.experiment.value(name) for name, own in run.experiment.offered.items()}
    if isinstance(run.experiment, TaskSettings):
        changed = {title: text for title, text in shown.items() if text not in ("", AS_WRITTEN)}
        return {"Network": run.experiment.value("network")} | known | changed
    kind = f"{len(setup.classes):,} classes" if setup.classes else "a number"
    target = setup.target or run.experiment.target
    shown |= {"Target": f"{target} ({kind})" if target else kind, "Task": ""}
    return {title: text for title, text in shown.items() if text}


def differences(experiments: Sequence[AnySettings | None]) -> list[str]:
    """For each MLP, the settings in which it differs from most of the others."""
    experiments = [own if isinstance(own, Experiment) else None for own in experiments]
    known = [own for own in experiments if own]
    counts = {name: Counter(getattr(own, name) for own in known) for name in SETTINGS}

    def unusual(own: AnySettings) -> list[str]:
        return [name for name in SETTINGS if 2 * counts[name][getattr(own, name)] <= len(known)]

    return [", ".join(map(own.setting, unusual(own))) if own else "" for own in experiments]


def reading(preview: Preview) -> str:
    """What was read from a user's file, in a sentence."""
    kind = f"{len(preview.classes):,} classes" if preview.classes else "a number"
    size = f"{preview.rows:,} rows of {preview.inputs:,} input{'s' * (preview.inputs > 1)}"
    return f"Read {size}, to predict {preview.target} ({kind})."


def spans(units: Sequence[int]) -> str:
    """Ascending indices, with three or more in a row as a range."""
    parts: list[str] = []
    for own in np.split(units, np.flatnonzero(np.diff(units) > 1) + 1)[: LISTED + 1]:
        parts += [f"{own[0]}–{own[-1]}"] if len(own) > 2 else map(str, own)
    return " ".join(parts[:LISTED]) + " …" * (len(parts) > LISTED)


def layers(run: RunRecord, search: str = "") -> Table:
    """The last frame. A watched model's layers also say which weights feed and read them."""
    recording, rows = run.recording, []
    watched, large = recording.setup.watched, selection.is_large(run)
    for frame in recording.frames[-1:]:
        dead = list(run.dead_units.values())
        for index in selection.listed(run, search):
            layer, units = recording.setup.layers[index], dead[index]
            cells = [METRICS[name].show(frame.layers[name][index]) for name in LAYER_COLUMNS]
            cells.append(spans(units))
            module = selection.module_of(layer.name) * large
            wires = [layer.wiring.fed_by, layer.wiring.read_by] * watched
            inside = (", ".join(own.removeprefix(f"{module}.") for own in names) for names in wires)
            name = str(layer.name).removeprefix(f"{module}.")
            rows.append(
                [*[module] * large, name, layer.activation, f"{layer.units:,}", *cells, *inside]
            )
    for row, above in zip(rows[:0:-1], rows[-2::-1], strict=True) if large else ():
        row[0] *= row[0] != above[0]  # a module is named once
    measures = [METRICS[name].label for name in LAYER_COLUMNS]
    headings = [*["Module"] * large, "Layer", "Activation", "Units", *measures, "Dead units"]
    return Table(headings + ["Fed by", "Read by"] * watched, rows)


def fixes(tried: Sequence[Fix]) -> Table:
    rows = [
        [
            fix.label,
            "yes" if fix.works else "no" if fix.changes and not _unproven(fix) else "",
            number(fix.val_score, ".3f") if fix.scores else "",
            "  ".join(number(score, ".2f") for score in fix.scores),
            _standing(fix, tried),
        ]
        for fix in tried
    ]
    return Table(["Change", "Works", "Score", "By seed", "Verdict"], rows)


def _unproven(fix: Fix) -> bool:
    """Whether it has fewer than all the seeds, and has failed on none."""
    return bool(fix.note) and fix.verdict not in SICK


def _standing(fix: Fix, tried: Sequence[Fix]) -> str:
    """Its verdict, with whatever else decides its place."""
    verdict = STATES.get("damaged" if fix.damaged else fix.verdict, fix.verdict)
    if fix.works:
        level = [own for own in tried if own.works and own.merit >= _best_merit(tried) - TIE]
        verdict += "; undoes a fault" * fix.undoes_fault
        return verdict + "; level with the best" * (fix in level and len(level) > 1)
    if fix.changes and _unproven(fix):
        return fix.note
    if fix.verdict != "healthy":
        return verdict
    if any(fix.merit < own.merit - TIE for own in tried if not own.changes):
        return "Scores lower than no change"
    return "No better than guessing on held-out rows"


def _best_merit(tried: Sequence[Fix]) -> float:
    return max(own.merit for own in tried if own.works)


def conclusion(tried: Sequence[Fix]) -> str:
    """What a finished trial of fixes comes to."""
    remarks = [fix.note for fix in tried if not fix.changes and fix.note not in ("", OUT_OF_TIME)]
    return " ".join(remarks + [_outcome(tried)] * (len(tried) > 1 or not remarks))


def _outcome(tried: Sequence[Fix]) -> str:
    if not tried[0].works and any(fix.note == OUT_OF_TIME for fix in tried):
        return "The time ran out before any change was proven."
    if not tried[0].works:
        return "None of these changes cures it."
    if not tried[0].changes:
        return "None of the changes is clearly better than your settings."
    undoing = f" A change that undoes a fault comes first if it is within {2 * TIE} of the best."
    return (
        f"Best first, by the mean and the worst of three seeds. Scores within {TIE} of the best "
        "are level, and among those the sounder and smaller changes lead."
    ) + undoing * any(fix.undoes_fault and fix.works for fix in tried)


def best_code(tried: Sequence[Fix]) -> str:
    return tried[0].code if tried[0].works else ""
