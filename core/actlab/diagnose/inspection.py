"""The verdict on a model that was only measured. With no training to judge by, a fault is a problem
only if it is plain."""

from dataclasses import replace

import numpy as np

from actlab.diagnose import flat, gradients, heads, summaries, task, units, wording
from actlab.diagnose.evidence import Evidence, highest
from actlab.diagnose.findings import Cause, Diagnosis

FEW_ROWS = 16
BLOWN = 100  # times the first layer's signal


def diagnose_inspection(e: Evidence) -> Diagnosis:
    if few := _too_few_rows(e):
        return Diagnosis("undetermined", few, ())
    judged = _judged(e)
    judged.sort(key=lambda pair: not pair[1])
    findings = tuple(
        wording.finding(cause, "problem" if plain else "warning", pretrained=e.setup.pretrained)
        for cause, plain in judged
    )
    if judged and judged[0][1]:
        return Diagnosis(findings[0].kind, findings[0].message, findings)
    if unseen := summaries.unobserved(e):
        return Diagnosis("undetermined", f"Not everything could be observed. {unseen}", findings)
    state = wording.headline(judged[0][0]) if judged else "They are sound."
    return Diagnosis(
        "healthy", f"Nothing was trained, so this rests on the layers alone. {state}", findings
    )


def _too_few_rows(e: Evidence) -> str:
    """A unit that was flat on all of its layer's rows says how many those were."""
    units = e.recording.frames[0].units
    for index in range(len(e.curves)):
        own = e.recording.unit_range(index)
        silent = units["rows_since_fired"][own][units["firing_rate"][own] == 0]
        if 0 < (rows := silent.max(initial=0)) < FEW_ROWS:
            return (
                f"Layer {e.name(index)} saw too few rows ({rows:.0f}) to tell a dead unit from one "
                f"that is off by chance. Give it at least {FEW_ROWS}."
            )
    return ""


def _judged(e: Evidence) -> list[tuple[Cause, bool]]:
    """Each cause, and whether it is plain. Trained weights may rightly be sparse or large."""
    fresh = not e.setup.pretrained
    main = np.array([not layer.residual for layer in e.setup.layers], dtype=bool)
    blocked = highest(e.now("off")[main]) >= flat.BLOCKED or bool(
        e.curves and (e.now("off") >= flat.SHUT).all()
    )
    dead, saturated, fading = (
        flat.dying_units(e),
        flat.saturation(e),
        gradients.vanishing_gradients(e),
    )
    if e.last("output_weight_norm") == 0:  # by design; gradients start with the second step
        fading = None
    gates = np.array([layer.gate for layer in e.setup.layers], dtype=bool)
    full = e.saturated[0] >= flat.SATURATED  # a forget gate may be meant to start open
    throughout = bool(full[~gates].any() or 2 * full[gates].sum() > gates.sum())
    if not fresh:
        why = dead.why if dead and dead.why == "zero_factor" else "as_trained"
        dead = dead and replace(dead, what="lie_dead", why=why)
        saturated = saturated if saturated and highest(e.now("saturated")) >= flat.BLOCKED else None
        saturated = saturated and replace(saturated, what="lie_saturated", why="as_trained")
    damage = [
        (_not_finite(e), True),
        (units.no_gradient(e), fresh),
        (units.symmetric_units(e), fresh),
        (saturated, fresh and throughout),
        (heads.saturated_attention(e) if fresh else None, True),
        (dead, blocked),
        (fading if fresh else None, bool(fading and fading.severe)),
        *([_signal(e, main)] if fresh and not (blocked or fading) else []),
    ]
    found = [(cause, plain) for cause, plain in damage if cause]
    unscaled = task.unscaled_data(e) if fresh or found else None
    return [(unscaled, any(plain for _, plain in found)), *found] if unscaled else found


def _not_finite(e: Evidence) -> Cause | None:
    broken = np.flatnonzero(np.isnan(e.now("act_std")))
    if len(broken) or (
        np.isnan(e.series("output_peak")[0]) and "output_peak" in e.recording.frames[0].overall
    ):
        return Cause("not_finite", "not_finite", 0, e.named(broken[:1]))
    return None


def _signal(e: Evidence, main: np.ndarray) -> tuple[Cause | None, bool]:
    """The signal on its way forward, which needs no loss."""
    layers = np.flatnonzero(main)
    if len(layers) < 2:
        return None, False
    first, last = e.now("signal")[layers[[0, -1]]]
    facts, named = {"first": first, "last": last, "top": e.name(layers[-1])}, e.named(layers[:1])
    if last > BLOWN * first and last > BLOWN:
        return Cause("signal_grows", "large_weights", 0, named, facts), True
    if last < gradients.FADED * first:
        slope = min(curve.steepest for curve in e.curves)
        why = "gentle_slope" if slope < 0.5 else "small_weights"
        return Cause(
            "signal_fades", why, 0, named, facts | {"slope": slope}
        ), last < gradients.GONE * first
    return None, False
