"""What a watched or inspected run shows of itself: on stderr, in a notebook, and to a logger."""

import math
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from actlab.errors import printable
from actlab.recording import Frame, Setup
from actlab.run import Run

SHOWN_LAYERS, SHOWN_UNITS = 8, 12
LOGGED = (
    "sparsity", "dead", "stuck", "saturated", "dormant", "act_mean", "act_std", "act_max",
    "grad_norm", "pre_grad_rms", "weight_norm", "update_ratio", "rank",
)  # fmt: skip
DRAWING_SHARE = 0.02  # of the time, at most, goes on redrawing a notebook


def say(text: str) -> None:
    """To stderr, clear of the user's results."""
    with suppress(OSError, ValueError):  # a closed pipe is no reason to end training
        print(printable(text), file=sys.stderr, flush=True)


def summary(run: Run) -> str:
    diagnosis = run.diagnosis
    lines = [f"Activation Lab: {diagnosis.label}. {diagnosis.summary}"]
    for finding in diagnosis.findings:
        if finding.message not in diagnosis.summary:
            lines.append(f"  {finding.severity}: {finding.message}")
        if finding.advice:
            lines.append(f"    Advice (untried): {finding.advice}")
    dead = [(layer, units) for layer, units in run.dead_units.items() if units]
    for layer, units in dead[:SHOWN_LAYERS]:
        more = f" and {len(units) - SHOWN_UNITS} more" * (len(units) > SHOWN_UNITS)
        listed = f"unit{'s' * (len(units) > 1)} {', '.join(map(str, units[:SHOWN_UNITS]))}"
        lines.append(f"  Dead in {layer}: {listed}{more}")
    if len(dead) > SHOWN_LAYERS:
        lines.append(f"  run.dead_units lists those of all {len(dead)} layers.")
    lines += [f"  Not observed: {sentence}" for sentence in run.recording.setup.unobserved]
    if run.folder:
        lines.append(f"  {commands(run.folder)}")
    return "\n".join(lines)


def commands(folder: Path) -> str:
    return f"To see it, run `actlab` and open the Runs page, or `actlab report {folder.name}`."


def scalars(setup: Setup, frame: Frame) -> dict[str, float]:
    """Finite numbers, under names such as "loss" and "dead/fc1" that every logger accepts."""
    found = {name: frame.value(name) for name in ("loss", "score", "lr", "val_loss", "val_score")}
    for measure in (name for name in LOGGED if name in frame.layers):
        named = zip(setup.layers, frame.layers[measure], strict=True)
        found |= {f"{measure}/{layer.name}": value for layer, value in named}
    start = 0
    for layer in setup.attention if frame.heads else ():
        own, start = slice(start, start + layer.heads), start + layer.heads
        found[f"entropy/{layer.name}"] = frame.heads["entropy"][own].mean()
        found[f"max_logit/{layer.name}"] = frame.heads["max_logit"][own].max()
    plain = {re.sub(r"[^\w./-]+", "_", name).strip("_"): value for name, value in found.items()}
    return {name: float(value) for name, value in plain.items() if math.isfinite(value)}


def in_notebook() -> bool:
    module = sys.modules.get("IPython")
    return hasattr(module and module.get_ipython(), "kernel")


class Display:
    """A run's report in a notebook, redrawn in place."""

    def __init__(self, run: Run) -> None:
        from IPython.display import display

        self._handle: Any = display(self._drawn(run), raw=True, display_id=True)
        self._due = 0.0

    def update(self, run: Run) -> None:
        began = time.monotonic()
        if self._handle and (began >= self._due or run.status != "running"):
            self._handle.update(self._drawn(run), raw=True)
            self._due = began + min((time.monotonic() - began) / DRAWING_SHARE, 30)

    def _drawn(self, run: Run) -> dict[str, str]:
        from actlab.report import html  # the charts take half a second to import

        return {"text/html": html.embedded(html.page(run)), "text/plain": repr(run)}
