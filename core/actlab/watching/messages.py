"""What a watched run prints. It is plain text, and goes to stderr, clear of the user's results."""

import sys
from contextlib import suppress
from pathlib import Path

from actlab.diagnose import VERDICTS
from actlab.runs.run import Run

SHOWN_LAYERS, SHOWN_UNITS = 8, 12


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed pipe is no reason to end training
        print(text, file=sys.stderr, flush=True)


def where(name: str, folder: Path) -> str:
    return f"Activation Lab is watching {name}. {_commands(folder)}"


def summary(run: Run) -> str:
    diagnosis = run.diagnosis
    lines = [f"Activation Lab: {VERDICTS[diagnosis.verdict]}. {diagnosis.summary}"]
    for finding in diagnosis.findings:
        lines.append(f"  {finding.severity}: {finding.message}")
        if finding.advice:
            lines.append(f"    Advice (untried): {finding.advice}")
    dead = [(layer, units) for layer, units in run.dead_units.items() if units]
    for layer, units in dead[:SHOWN_LAYERS]:
        more = f" and {len(units) - SHOWN_UNITS} more" * (len(units) > SHOWN_UNITS)
        lines.append(f"  Dead in {layer}: {', '.join(map(str, units[:SHOWN_UNITS]))}{more}")
    if len(dead) > SHOWN_LAYERS:
        lines.append(f"  run.dead_units lists those of all {len(dead)} layers.")
    lines += [f"  Not observed: {sentence}" for sentence in run.recording.setup.unobserved]
    if run.folder:
        lines.append(f"  {_commands(run.folder)}")
    return "\n".join(lines)


def _commands(folder: Path) -> str:
    return f"To see it, run `actlab` and open the Runs page, or `actlab report {folder.name}`."
