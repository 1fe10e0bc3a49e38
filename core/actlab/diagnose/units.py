"""Rules about units: without a slope, dead, pinned, copied or linear."""

import numpy as np

from actlab import activations
from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Grade, Symptom, highest, lowest
from actlab.diagnose.gradients import HUGE
from actlab.diagnose.learning import typical
from actlab.recording import CURVE_X, Curve

DAMAGED = 0.5  # of a layer's units; a healthy deep He network starts with up to 0.4 silent
BLOCKED = 0.9
KILLED = 0.25  # the rise in a layer's share of dead units that training is blamed for
PUSHED = -0.25  # a mean pre-activation below this is no accident of a faded signal
BOTTLENECK = 2  # units left alive
PINNED = 0.7  # of a layer's outputs
LARGE_STEP = 0.05  # of a layer's weights, in one update; about 0.001 is usual
COPIED = 0.9  # of the units after a layer's first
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
    fed = (e.table("signal")[0] > 0) & ~(e.table("flat")[0] >= BLOCKED)
    fed = np.concatenate([[True], fed[1:] & fed[:-1]])[: len(fed)]
    copied = np.flatnonzero((shares[0] >= COPIED) & (shares[e.latest] >= COPIED) & fed)
    if not len(copied):
        return None
    layers = e.named(copied)
    # Dropout, or unequal weights further on, part the copies within the first few steps.
    settled = e.step >= 10 or e.recording.status != "running"
    return Symptom(
        "symmetric_units", "fatal" if settled else "warning", layers, int(e.steps[0]),
        f"The units of {words.layers(layers)} are copies of each other: layer {layers[0]} has "
        f"{e.sizes[copied[0]]} and works as one. They started with equal weights, and so get "
        "equal updates.",
        "units", "Draw the starting weights at random, as He and Xavier initialisation do.",
    )  # fmt: skip


def dying_units(e: Evidence) -> Symptom | None:
    off, now = e.table("off"), e.now("off")
    # Units that were blocked at birth hold learning up even if some have come back since.
    hurt = np.flatnonzero((now >= DAMAGED) | ((off[0] >= BLOCKED) & (now >= DAMAGED / 2)))
    if not len(hurt):
        return None
    hurt = hurt[np.lexsort((-now[hurt], (off[:, hurt] >= DAMAGED).argmax(axis=0)))]
    worst = int(hurt[now[hurt].argmax()])
    blocked_at_birth = highest(off[0]) >= BLOCKED
    killed = not blocked_at_birth and highest((now - off[0])[hurt]) >= KILLED
    pushed = lowest(e.now("pre_mean")[hurt]) <= PUSHED
    narrow = lowest(np.round((1 - now) * e.sizes)[hurt]) <= BOTTLENECK and e.sizes[worst] < 8

    grade: Grade = "warning"
    if blocked_at_birth or now[worst] >= BLOCKED or (killed and pushed and now[worst] >= PINNED):
        grade = "cause" if e.excess[-1] >= HUGE else "evident"  # a blow-up has yet to play out
    elif killed or (not e.timid and (narrow or pushed)):
        grade = "cause"

    if killed:
        first = int(next(i for i in hurt if now[i] - off[0, i] >= KILLED))
        start, end = _decline(e, off[:, first])
        message = (
            f"Layer {e.named([first])[0]} lost {now[first] - off[0, first]:.0%} of its units, "
            f"most of them {words.between(start, end)}. "
        )
        reason, advice = _killer(e, start, end)
    else:
        first, start = int(hurt[(off[0, hurt] >= min(BLOCKED, highest(off[0, hurt]))).argmax()]), 0
        message, reason, advice = _born_dead(e, first, narrow)
    total = np.nansum(now * e.sizes) / e.sizes.sum()
    return Symptom(
        "dying_units", grade, e.named([first, *hurt[hurt != first]]), max(start, int(e.steps[0])),
        f"{message}{reason} In all, {total:.0%} of the network's units are now off on every row, "
        f"and {now[worst]:.0%} of layer {e.named([worst])[0]}.",
        "dead" if e.now("dead")[worst] > 0 else "units", advice,
        secondary=not (blocked_at_birth or pushed or narrow),
    )  # fmt: skip


def _born_dead(e: Evidence, layer: int, narrow: bool) -> tuple[str, str, str]:
    """What happened, why, and what helps."""
    share, mean = np.nan_to_num(e.table("off")[0, layer]), e.table("pre_mean")[0, layer]
    message = (
        f"Layer {e.named([layer])[0]} was born dead: {share:.0%} of its units were off on every "
        "row from the start. "
    )
    if narrow and not lowest(e.table("pre_mean")[0]) < -1 <= -highest(e.table("off")[0, :1]):
        reason = f"With only {e.sizes[layer]} units in a layer, that often happens by chance."
        return (
            message,
            reason,
            "Widen the layers, use fewer, or use an activation with no off side.",
        )
    if mean <= PUSHED:
        reason = f"Their sums start at {words.figure(mean)} on average, as from a negative bias."
        return message, reason, "Start the biases at zero, or slightly above."
    reason = "The rows look so alike by this depth that a unit is off for all of them or for none."
    return message, reason, "Use He initialisation, batch normalisation, or fewer layers."


def saturation(e: Evidence) -> Symptom | None:
    now = e.pinned[e.latest]
    hurt = np.flatnonzero(now >= DAMAGED)
    if not len(hurt):
        return None
    hurt = hurt[np.lexsort((-now[hurt], (e.pinned[:, hurt] >= DAMAGED).argmax(axis=0)))]
    first, worst = hurt[0], highest(now)
    if e.pinned[0, first] >= DAMAGED:
        start, when = int(e.steps[0]), "as they were from the start"
        mean = e.table("pre_mean")[0, first]
        reason = "The weights or the inputs are too large."
        advice = "Use Xavier initialisation at scale 1, and standardise the inputs."
        if abs(mean) >= 2 and e.table("stuck")[0, first] >= DAMAGED / 2:
            reason = f"Their sums start at {words.figure(mean)} on average, as from a large bias."
            advice = "Start the biases at zero."
    else:
        start, end = _decline(e, e.pinned[:, first])
        when = f"most having got there {words.between(start, end)}"
        reason, advice = _killer(e, start, end)
    stuck = highest(e.now("stuck")[hurt]) >= BLOCKED
    return Symptom(
        "saturation", "evident" if stuck else "cause", e.named(hurt), start,
        f"{now[first]:.0%} of layer {e.named([first])[0]}'s outputs are pinned where the "
        f"activation is flat, {when}. {reason} Almost no gradient passes there.",
        "saturation", advice,
        secondary=e.diverged or worst < PINNED or highest(e.now("off")) > worst,
    )  # fmt: skip


def _decline(e: Evidence, share: np.ndarray) -> tuple[int, int]:
    """The steps between which a share made the middle of its rise."""
    share = share[: e.latest + 1]
    low = lowest(share)
    risen = (share - low) / (share[-1] - low)
    end = int(np.argmax((risen >= 0.8) & (np.arange(len(share)) > np.argmax(share == low))))
    start = max(np.flatnonzero(risen[:end] <= 0.2), default=0)
    return int(e.steps[start]), int(e.steps[end])


def _killer(e: Evidence, start: int, end: int) -> tuple[str, str]:
    """Why units were lost between two steps, and what helps."""
    during = (e.steps >= start) & (e.steps <= end)
    step, peak = highest(e.table("update_ratio")[during]), highest(e.excess[during])
    growth = highest(e.now("weight_norm") / e.table("weight_norm")[0])
    if step >= LARGE_STEP:
        reason = f"The steps are too large: one changed a layer's weights by {min(step, 1):.0%}"
        reason += f", and the loss rose {words.figure(peak)}-fold." if peak >= 10 else "."
    elif growth >= 3:
        reason = f"The steps are large: the weights have grown {words.figure(growth)}-fold."
    else:
        reason = "The steps were small, but they all pushed the same way."
        return reason, "Try normalisation, a wider layer, or less weight decay."
    return reason, "Lower the learning rate, by ten times to begin with."


def no_nonlinearity(e: Evidence) -> Symptom | None:
    if not e.curves or highest(e.now("flat")) > 0.01:
        return None
    by_design = all(_straight(curve, 0, np.inf) for curve in e.curves)
    working = zip(e.curves, e.now("pre_mean"), e.now("act_std"), strict=True)
    if not by_design and (e.timid or not all(_straight(*layer) for layer in working)):
        return None
    linear, gap = typical(e, "linear_loss"), np.nan
    if e.excess[-1] < 0.8 * linear and not by_design:  # no linear map could do that well
        return None
    gap = linear - typical(e, "neighbour_loss")

    grade: Grade = "cause"
    if gap >= NEEDS_MORE:
        grade = "fatal" if by_design else "cause"
        reason = f"The data needs more: a linear fit removes {max(1 - linear, 0):.0%} of the loss, "
        reason += f"and guessing from similar rows {1 - linear + gap:.0%}."
    elif linear <= 1 - NEEDS_MORE:
        grade, reason = "note", "A linear fit suits this data, so that does no harm."
    else:
        reason = "It can do no better than a linear fit, however deep it is."
    how = "Every activation is a straight line"
    advice = "Use an activation that bends, such as ReLU or tanh."
    if not by_design:
        how = "Every layer stays on a straight part of its activation"
        advice = "Start the biases at zero and the weights at their usual scale."
    return Symptom(
        "no_nonlinearity", grade, tuple(e.recording.names), int(e.steps[0]),
        f"{how}, so the whole network is one linear map. {reason}", "inputs", advice,
    )  # fmt: skip


def _straight(curve: Curve, mean: float, spread: float) -> bool:
    """Whether the slope is even within two deviations of the mean pre-activation."""
    if not curve.steepest or np.isnan(mean + spread):
        return False
    reach = 2 * spread / curve.steepest + CURVE_X[1] - CURVE_X[0]
    slopes = np.abs(curve.slopes)[np.abs(CURVE_X - np.clip(mean, *CURVE_X[[0, -1]])) <= reach]
    signs = np.sign(curve.slopes)
    if np.isfinite(spread):  # no output was seen in a flat region
        slopes = slopes[slopes > 0.05 * curve.steepest]
    elif signs.min() != signs.max():
        return False
    return bool(len(slopes) and slopes.min() >= STRAIGHT * slopes.max() and signs.min() > -1)
