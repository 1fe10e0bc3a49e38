"""Rules about what units can express: no slope, no difference between them, or no bend."""

import numpy as np

from actlab import activations
from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Grade, Symptom, highest
from actlab.diagnose.flat import BLOCKED
from actlab.diagnose.learning import typical
from actlab.recording import CURVE_X, Curve

COPIED = 0.9  # of the units after a layer's first are still copies; at the start, all were
PARTED_BY = 10  # steps; dropout, or unequal weights further on, would have parted copies by then
STRAIGHT = 0.9  # the least slope over the greatest, where a layer works
NEEDS_MORE = 0.25  # of a constant guess's loss: by how much neighbours beat a linear fit


def no_gradient(e: Evidence) -> Symptom | None:
    flat = [index for index, curve in enumerate(e.curves) if curve.steepest == 0]
    if not flat:
        return None
    name, layers = activations.label(e.setup.layers[flat[-1]].activation), e.named(flat)
    return Symptom(
        "no_gradient", "fatal", layers, int(e.steps[0]),
        f"The activation of {words.layers(layers)} ({name}) has no slope anywhere. "
        f"No gradient passes it, so only what comes after layer {layers[-1]} can learn.",
        "gradient", "Use an activation with a slope, such as ReLU or tanh.",
    )  # fmt: skip


def symmetric_units(e: Evidence) -> Symptom | None:
    shares = e.table("duplicates") * e.sizes / (e.sizes - 1)
    # Units that are fed nothing all sit at their bias, and look alike whatever their weights.
    lively = (e.table("signal")[0] > 0) & ~(e.table("flat")[0] >= BLOCKED)
    fed = np.concatenate([[True], lively[1:] & lively[:-1]])[: len(lively)] & (e.sizes > 1)
    born = np.flatnonzero((shares[0] > 0.999) & fed)
    if not len(born):
        return None
    still = born[shares[e.latest, born] >= COPIED]
    layers = e.named(still if len(still) else born)
    grade: Grade = "cause"
    if len(still):
        grade = "fatal" if e.step >= PARTED_BY or e.recording.status != "running" else "evident"
        what = f"are copies of each other: layer {layers[0]} has {e.sizes[still[0]]} and works as "
        what += "one. They started with equal weights, and so get equal updates"
    else:
        what = "started as copies of each other. Only noise has parted them since, which is slow"
    return Symptom(
        "symmetric_units", grade, layers, int(e.steps[0]),
        f"The units of {words.layers(layers)} {what}.",
        "units", "Draw the starting weights at random, as He and Xavier initialisation do.",
    )  # fmt: skip


def no_nonlinearity(e: Evidence) -> Symptom | None:
    if not e.curves or highest(e.now("flat")) > 0.01 or e.setup.unobserved:
        return None
    linear = typical(e, "linear_loss")
    if by_design := all(_even(np.array(curve.slopes)) for curve in e.curves):
        how = "Every activation is a straight line"
        advice = "Use an activation that bends, such as ReLU or tanh."
    else:
        working = zip(e.curves, e.now("pre_mean"), e.now("act_std"), strict=True)
        beats_linear = e.excess[-1] < 0.8 * linear
        if e.timid or beats_linear or not all(_even(_slopes_used(*layer)) for layer in working):
            return None
        how = "Every layer stays on a straight part of its activation"
        advice = "Start the biases at zero and the weights at their usual scale."

    grade: Grade = "cause"
    neighbours = typical(e, "neighbour_loss")
    if linear - neighbours >= NEEDS_MORE:
        grade = "fatal" if by_design else "cause"
        reason = f"The data needs more: a linear fit removes {max(1 - linear, 0):.0%} of the loss, "
        reason += f"and guessing from similar rows removes {1 - neighbours:.0%}."
    elif linear <= 1 - NEEDS_MORE:
        grade, reason, advice = "note", "A linear fit suits this data, so that does no harm.", ""
    else:
        reason = "It can do no better than a linear fit, however deep it is."
    return Symptom(
        "no_nonlinearity", grade, tuple(e.recording.names), int(e.steps[0]),
        f"{how}, so the whole network is one linear map. {reason}", "inputs", advice,
    )  # fmt: skip


def _slopes_used(curve: Curve, mean: float, spread: float) -> np.ndarray:
    """Within two deviations of the mean pre-activation, less the flat parts, where none lies."""
    reach = 2 * spread / (curve.steepest or np.nan) + CURVE_X[1] - CURVE_X[0]
    near = np.abs(CURVE_X - np.clip(mean, CURVE_X[0], CURVE_X[-1])) <= reach
    slopes = np.array(curve.slopes)[near]
    return slopes[(slopes > 0.05 * curve.steepest) | (slopes < -0.25 * curve.steepest)]


def _even(slopes: np.ndarray) -> bool:
    size = np.abs(slopes).max(initial=0)
    return bool(size and np.ptp(slopes) <= (1 - STRAIGHT) * size)
