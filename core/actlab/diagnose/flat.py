"""Rules about units that sit where their activation is flat: dead, stuck or pinned."""

import numpy as np

from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Grade, Symptom, highest, lowest
from actlab.diagnose.gradients import HUGE

DAMAGED = 0.5  # of a layer; a healthy deep He network starts with up to 0.4 silent
BLOCKED = 0.9
KILLED = 0.25  # the rise in a layer's share of dead units that training is blamed for
PUSHED = -0.25  # a mean pre-activation below this is no accident of a faded signal
NARROW = 4  # units
PINNED = 0.7  # of a layer's outputs
LARGE_STEP = 0.05  # of a layer's weights, in one update; about 0.001 is usual
GROWN = 3  # times a layer's starting weights


def dying_units(e: Evidence) -> Symptom | None:
    off, now = e.table("off"), e.now("off")
    # While the loss is huge, a blow-up has yet to play out, and may still end either way.
    blocked = (off >= BLOCKED) & ~(e.excess >= HUGE)[:, None]
    hurt = _hurt(off, now, blocked)
    if not len(hurt):
        return None
    lost = (now - off[0])[hurt]
    born_blocked = highest(off[0]) >= BLOCKED
    killed = not born_blocked and highest(lost) >= KILLED
    pushed = lowest(e.now("pre_mean")[hurt]) <= PUSHED
    narrow = e.sizes[hurt].min() <= NARROW

    grade: Grade = "warning"
    if blocked[:, hurt].any():
        grade = "evident"
    elif born_blocked or killed or (not e.timid and (narrow or pushed)):
        grade = "cause"

    if killed:
        first = int(hurt[(lost >= KILLED).argmax()])
        start, end = _rise(e, off[:, first])
        what = f"lost {now[first] - off[0, first]:.0%} of its units, "
        what += f"most of them {words.between(start, end)}"
        reason, advice = _killer(e, start, end)
    elif np.isnan(highest(off[0])):  # a watched layer may not have run at the start
        first = int(hurt[0])
        start = e.onset(off[:, first] >= DAMAGED / 2)
        what = "had lost units when it was first seen"
        reason, advice = _killer(e, int(e.steps[0]), start)
    else:
        first = int(np.argmax(off[0] >= min(BLOCKED, highest(off[0]))))
        start = int(e.steps[0])
        what = f"was born dead: {off[0, first]:.0%} of its units were off on every row at the start"
        reason, advice = _birth(e, first)
    worst = int(hurt[now[hurt].argmax()])
    total = np.nansum(now * e.sizes) / e.sizes.sum()
    return Symptom(
        "dying_units", grade, e.named([first, *hurt[hurt != first]]), start,
        f"Layer {e.name(first)} {what}. {reason} Now {total:.0%} of all units are off on every "
        f"row, and {now[worst]:.0%} of those in layer {e.name(worst)}.",
        "dead" if e.now("dead")[worst] > 0 else "units", advice,
        secondary=not (born_blocked or pushed or narrow),
    )  # fmt: skip


def saturation(e: Evidence) -> Symptom | None:
    now = e.pinned[e.latest]
    blocked = (e.table("stuck") >= BLOCKED) & (e.pinned >= BLOCKED)
    hurt = _hurt(e.pinned, now, blocked)
    if not len(hurt):
        return None
    first = int(hurt[0])
    if e.pinned[0, first] >= DAMAGED:
        start, when = int(e.steps[0]), "as they were at the start"
        reason = "The weights or the inputs are too large."
        advice = "Use Xavier initialisation at scale 1, and standardise the inputs."
        mean = e.table("pre_mean")[0, first]
        if abs(mean) >= 2 and abs(e.table("act_mean")[0, first]) > 3 * e.table("act_std")[0, first]:
            reason = f"Their sums start at {words.figure(mean)} on average, as from a large bias."
            advice = "Start the biases at zero."
    else:
        start, end = _rise(e, e.pinned[:, first])
        when = f"having got there {words.between(start, end)}"
        reason, advice = _killer(e, start, end)
    return Symptom(
        "saturation", "evident" if blocked[:, hurt].any() else "cause", e.named(hurt), start,
        f"In layer {e.name(first)}, {now[first]:.0%} of the outputs are pinned where the "
        f"activation is flat, {when}. {reason} Almost no gradient passes there.",
        "saturation", advice,
        secondary=e.diverged or highest(now) < max(PINNED, np.nan_to_num(highest(e.now("off")))),
    )  # fmt: skip


def _hurt(shares: np.ndarray, now: np.ndarray, blocked: np.ndarray) -> np.ndarray:
    """The damaged layers, the first to fail first. One that was blocked stays so until it has
    mostly recovered, which keeps a live verdict steady."""
    hurt = np.flatnonzero((now >= DAMAGED) | (blocked.any(axis=0) & (now >= DAMAGED / 2)))
    return hurt[(shares[:, hurt] >= DAMAGED).argmax(axis=0).argsort(kind="stable")]


def _rise(e: Evidence, share: np.ndarray) -> tuple[int, int]:
    """The steps between which a share made the middle three fifths of its rise."""
    share = share[: e.latest + 1]
    low = lowest(share)
    risen = (share - low) / (share[-1] - low)
    end = int(np.argmax((risen >= 0.8) & (np.arange(len(share)) > np.argmax(share == low))))
    start = max(np.flatnonzero(risen[:end] <= 0.2), default=0)
    return int(e.steps[start]), int(e.steps[end])


def _birth(e: Evidence, layer: int) -> tuple[str, str]:
    """Why units were off from the start, and what helps."""
    means, narrow = e.table("pre_mean")[0], e.sizes[layer] <= NARROW
    if means[layer] <= PUSHED and (highest(means) <= PUSHED or not narrow):
        reason = f"Their sums start at {words.figure(means[layer])} on average"
        return f"{reason}, as from a negative bias.", "Start the biases at zero, or just above."
    if narrow:
        reason = f"In a layer of width {e.sizes[layer]}, that often happens by chance."
        return reason, "Widen the layers, use fewer, or use an activation with no off side."
    reason = "The rows look so alike at this depth that a unit is off for all of them or for none."
    return reason, "Use He initialisation, batch normalisation, or fewer layers."


def _killer(e: Evidence, start: int, end: int) -> tuple[str, str]:
    """Why units were lost between two steps, and what helps."""
    during = (e.steps >= start) & (e.steps <= end)
    step, peak = highest(e.table("update_ratio")[during]), highest(e.excess[during])
    if step >= LARGE_STEP:
        reason = f"The steps are too large: one changed a layer's weights by {min(step, 1):.0%}"
        reason += f", and the loss leapt to {words.times(peak)}." if peak >= 10 else "."
    elif e.growth >= GROWN:
        reason = f"The steps are large: the weights have grown {words.figure(e.growth)}-fold."
    else:
        reason = "No one large step was seen; the units drifted there."
        return reason, "Try a lower learning rate, normalisation, or less weight decay."
    return reason, "Lower the learning rate, by ten times to begin with."
