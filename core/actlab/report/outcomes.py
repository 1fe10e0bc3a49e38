"""How a run ended, as one row of a study, and how the seeds of one setting ended together."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from actlab.diagnose import SICK, STATES, Finding
from actlab.diagnose.evidence import highest, lowest
from actlab.diagnose.wording import figure
from actlab.metrics import number
from actlab.recording import Recording
from actlab.store.record import RunRecord

SHARES = ("dead", "stuck", "sparsity", "saturated")
NUMBERS = ("val_score", *SHARES, "gradient", "loss", "input_max", "last_step")

Outcome = dict[str, Any]


def outcome(run: RunRecord) -> Outcome:
    """The verdict and the last frame. `gradient` is the first layer's `pre_grad_rms`."""
    last = run.recording.frames[-1]
    return {
        "verdict": run.verdict,
        "state": run.state,
        "learning": run.learning,
        "val_score": final_score(run),
        **{name: float(run.recording.share(name)[-1]) for name in SHARES},
        "gradient": float(run.recording.first_layer("pre_grad_rms")[-1]),
        "loss": last.value("loss"),
        "input_max": last.value("input_max"),
        "last_step": last.step,
        "status": run.status,
        "evidence": evidence(run),
    }


def final_score(run: RunRecord) -> float:
    """The latest held-out score, by a task's own `score` if it has one. A run that diverged has
    none."""
    scores = np.array(
        [f.logged.get("val_score", f.value("val_score")) for f in run.recording.frames]
    )
    known = scores[np.isfinite(scores)]
    return float(known[-1]) if len(known) and run.status != "diverged" else np.nan


def refusal(reason: object) -> Outcome:
    """In place of the outcome of a run that is not possible."""
    words = dict.fromkeys(("verdict", "state", "status"), "refused") | {"learning": "unknown"}
    return words | dict.fromkeys(NUMBERS, np.nan) | {"evidence": str(reason)}


def evidence(run: RunRecord) -> str:
    """What was measured of its first problem or warning, in a few words."""
    found = [own for own in run.findings if own.severity != "note"]
    if not found:
        return ""
    if run.status == "diverged":
        return f"diverged by step {run.recording.frames[-1].step:,}"
    # The data's scale is only a cause. The harm that it does comes after it.
    told = found[: 2 if found[0].kind == "unscaled_data" else 1]
    return ", then ".join(_measured(run.recording, finding) for finding in told)


def _measured(recording: Recording, finding: Finding) -> str:
    last, loss = recording.frames[-1], recording.overall("loss")
    match finding.kind if recording.setup.layers else "":
        case "dying_units" if finding.chart == "dead":
            dead_shares = recording.by_layer("dead")  # missing in frames of too few examples
            off = highest(recording.by_layer("off")[np.isfinite(dead_shares)])
            dead = highest(dead_shares)
            return f"up to {off:.0%} of a layer {'dead' if dead >= off else 'stuck'}"
        case "dying_units":
            return f"up to {highest(last.layers['flat']):.0%} of a layer's outputs off"
        case "saturation" if finding.chart == "saturation":
            return f"up to {highest(last.layers['saturated']):.0%} of a layer saturated"
        case "vanishing_gradients":
            gradients = recording.at(finding.step).layers["pre_grad_rms"]
            return f"gradient down to {figure(lowest(gradients))}"
        case "exploding_gradients":
            return f"loss up to {figure(highest(loss))}"
        case "no_gradient":
            return "no gradient gets back"
        case "unscaled_data":
            size = max(last.value("input_max"), np.nan_to_num(last.value("target_rms")))
            return f"values of about {number(size, '.2g')}"
    return f"{finding.kind.replace('_', ' ')}, loss {figure(loss[-1])}"


def worst_first(states: Sequence[str]) -> list[tuple[str, int]]:
    """How many seeds had each state. No majority of good seeds hides a bad one."""
    rank = {"refused": 0, **dict.fromkeys(SICK, 1), "damaged": 2, "undetermined": 3, "healthy": 4}
    return sorted(Counter(states).most_common(), key=lambda counted: rank[counted[0]])


def verdicts(states: Sequence[str]) -> str:
    """Such as "Dying units (3 of 5), Healthy (2 of 5)"."""
    return ", ".join(
        STATES[state] + f" ({count} of {len(states)})" * (count < len(states))
        for state, count in worst_first(states)
    )


def median_score(scores: Sequence[float]) -> float:
    """A seed that diverged has no score, and ranks last. With half of them so, there is none."""
    middle = float(np.median(np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)))
    return middle if np.isfinite(middle) else np.nan
