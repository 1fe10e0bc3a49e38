"""Runs as small tables of text, for the terminal, the pages and the reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from actlab.data import Preview
from actlab.diagnose import VERDICTS
from actlab.runs.fix import Fix
from actlab.runs.outcome import outcome
from actlab.runs.run import Run

LISTED = 12  # dead units named in a cell

LAYER_COLUMNS = {
    "sparsity": ("Sparsity", ".0%"),
    "dead": ("Dead", ".0%"),
    "stuck": ("Stuck", ".0%"),
    "saturated": ("Saturated", ".0%"),
    "act_std": ("Output std", ".3g"),
    "pre_grad_rms": ("Gradient", ".2g"),
    "update_ratio": ("Step ratio", ".2g"),
}
# A column of the scorecard: its heading, format, and the kinds of finding that it is evidence for.
SCORE_COLUMNS = {
    "val_score": ("Score", ".3f", ()),
    "stuck": ("Dead or stuck", ".0%", ("dying_units",)),
    "saturated": ("Saturated", ".0%", ("saturation",)),
    "reach": (
        "First-layer gradient ÷ last",
        ".2g",
        ("vanishing_gradients", "exploding_gradients", "no_gradient"),
    ),
    "sparsity": ("Sparsity", ".0%", ("dense",)),
    "centre": ("Mean output", ".2f", ("not_zero_centred",)),
    "largest": ("Largest output", ".3g", ("unbounded",)),
}


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    flags: dict[tuple[int, int], str] = field(default_factory=dict)  # a severity, by row and column


def number(value: float, pattern: str) -> str:
    if not np.isfinite(value):
        return "n/a"
    return format(value, ".2g" if abs(value) >= 1e6 else pattern)


def progress(run: Run, index: int = -1) -> str:
    """Such as "Step 120 of 500 · loss 0.31 · accuracy 91.2%"."""
    if not run.recording.frames:
        return "No frame yet"
    frame, setup = run.recording.frames[index], run.recording.setup
    parts = [f"Step {frame.step:,}" + (f" of {setup.steps:,}" if setup.steps else "")]
    parts.append(f"loss {number(frame.overall.get('loss', np.nan), '.3g')}")
    if np.isfinite(score := frame.overall.get("val_score", np.nan)):
        parts.append(f"{run.recording.score_name} {score:{'.1%' if setup.classes else '.3g'}}")
    return " · ".join(parts + [run.status] * (run.status in ("diverged", "stopped")))


def reading(preview: Preview) -> str:
    """What was read from a user's file, in a sentence."""
    kind = f"{len(preview.classes):,} classes" if preview.classes else "a number"
    size = f"{preview.rows:,} rows of {preview.inputs:,} inputs"
    return f"Read {size}, to predict {preview.target} ({kind})."


def layers(run: Run) -> Table:
    """The last frame."""
    rows = []
    for frame in run.recording.frames[-1:]:
        dead = run.dead_units.values()
        for index, (layer, units) in enumerate(zip(run.recording.setup.layers, dead, strict=True)):
            cells = [number(frame.layers[m][index], form) for m, (_, form) in LAYER_COLUMNS.items()]
            listed = " ".join(map(str, units[:LISTED])) + " …" * (len(units) > LISTED)
            rows.append([str(layer.name), layer.activation, str(layer.units), *cells, listed])
    measures = [heading for heading, _ in LAYER_COLUMNS.values()]
    return Table(["Layer", "Activation", "Units", *measures, "Dead units"], rows)


def fixes(tried: Sequence[Fix]) -> Table:
    rows = [
        [
            fix.label,
            "yes" if fix.works else "no" if fix.changes else "",
            number(fix.val_score, ".3f"),
            "  ".join(number(score, ".2f") for score in fix.scores),
            VERDICTS.get(fix.verdict, fix.verdict),
        ]
        for fix in tried
    ]
    return Table(["Change", "Works", "Score", "By seed", "Verdict"], rows)


def conclusion(tried: Sequence[Fix]) -> str:
    """What a finished trial of fixes comes to."""
    if not tried[0].works:
        return "None of these changes cures it."
    if not tried[0].changes:
        return "No change does clearly better than leaving it alone."
    return "Best first. Each was trained on three seeds."


def best_code(tried: Sequence[Fix]) -> str:
    return tried[0].code if tried[0].works else ""


def scorecard(groups: Mapping[str, Sequence[Run]]) -> Table:
    """A row per label: the median over its seeds, flagged where most of them have that finding."""
    headings = [heading for heading, _, _ in SCORE_COLUMNS.values()]
    table = Table(["Run", "Verdict", *headings], [])
    for label, group in groups.items():
        if not (runs := [run for run in group if run.recording.frames]):
            continue
        outcomes = [outcome(run) | _extremes(run) for run in runs]
        verdict, count = Counter(run.verdict for run in runs).most_common(1)[0]
        row = [label, VERDICTS[verdict] + f" ({count} of {len(runs)})" * (count < len(runs))]
        for name, (_, pattern, kinds) in SCORE_COLUMNS.items():
            known = [own[name] for own in outcomes if np.isfinite(own[name])]
            found = [next((f.severity for f in r.findings if f.kind in kinds), "") for r in runs]
            if severity := Counter(found).most_common(1)[0][0]:
                table.flags[len(table.rows), len(row)] = severity
            row.append(number(float(np.median(known)) if known else np.nan, pattern))
        table.rows.append(row)
    return table


def _extremes(run: Run) -> dict[str, float]:
    if not run.recording.setup.layers:
        return dict.fromkeys(("reach", "centre", "largest"), np.nan)
    last = run.recording.frames[-1].layers
    with np.errstate(all="ignore"):
        reach = last["pre_grad_rms"][0] / last["pre_grad_rms"][-1]
    return {"reach": reach, "centre": last["act_mean"].mean(), "largest": last["act_max"].max()}
