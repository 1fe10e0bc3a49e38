"""Rules about units that sit where their activation is flat: dead, stuck or saturated."""

from typing import Any

import numpy as np

from actlab.diagnose.evidence import LARGE, Evidence, highest, lowest
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.gradients import HUGE

DAMAGED = 0.5  # of a layer; a healthy deep He network starts with up to 0.4 silent
SEVERE, BLOCKED, SHUT = 0.75, 0.9, 0.98
ROUGH = 0.2  # of a layer's outputs; with Xavier weights, under 0.05 start saturated
SILENT = 0.85  # of a rectifier's outputs
KILLED = 0.25  # the rise in a layer's share of dead units that training is blamed for
PUSHED = -0.25  # a mean pre-activation below this is no accident of a faded signal
NARROW = 4  # units
DEEP = 3  # layers before one, for depth to be a reason
SATURATED = 0.7  # of a layer's outputs
LARGE_STEP = 0.05  # of a layer's weights, in one update; about 0.001 is usual
GROWN = 3  # times a layer's starting weights

Why = tuple[str, dict[str, Any]]  # a reason, and its facts


def dying_units(e: Evidence) -> Cause | None:
    off, now = e.table("off"), e.now("off")
    # While the loss is huge, a blow-up has yet to play out, and may still end either way.
    blocked = (off >= BLOCKED) & ~(e.relative_loss >= HUGE)[:, None]
    hurt = _hurt(e, off, now, blocked)
    if not len(hurt):
        return None
    lost = (now - off[0])[hurt]
    born_blocked = highest(off[0]) >= BLOCKED
    killed = not born_blocked and highest(lost) >= KILLED
    pushed = lowest(e.now("pre_mean")[hurt]) <= PUSHED
    narrow = e.sizes[hurt].min() <= NARROW

    stage = None
    if _blocks(e, blocked, now, hurt):
        stage = Stage.LEARNING
    elif born_blocked or killed or (not e.barely_trained and (narrow or pushed)):
        stage = Stage.BEHIND

    if killed:
        first = int(hurt[(lost >= KILLED).argmax()])
        start, end = _rise(e, off[:, first])
        what, (why, facts) = "killed", _why_lost(e, start, end)
        facts["during"] = start, end
    elif np.isnan(highest(off[0])):  # a watched layer may not have run at the start
        first = int(hurt[0])
        start = e.onset(off[:, first] >= DAMAGED / 2)
        what, (why, facts) = "found_dead", _why_lost(e, e.start, start)
    else:
        first, start = int(np.argmax(off[0] >= min(BLOCKED, highest(off[0])))), e.start
        what, (why, facts) = "born_dead", _why_born_off(e, first)
        facts["born"] = off[0, first]
        facts["when"] = (
            "on the first batch" if np.isnan(e.table("dead")[0, first]) else "at the start"
        )
    dead = (e.now("dead")[hurt] == now[hurt]).all()
    facts |= _shares(e, now, hurt) | {"state": "dead" if dead else "stuck on the off side"}
    if np.isnan(e.now("dead")[hurt]).any():  # too few examples to tell dead from rarely active
        facts["state"] = "off on the latest few examples"
    return Cause(
        what, why, start, e.named([first, *hurt[hurt != first]]), facts, stage,
        secondary=not (born_blocked or pushed or narrow), severe=highest(now) >= SEVERE,
        chart="dead",
    )  # fmt: skip


def silent_units(e: Evidence) -> Cause | None:
    """Units that a negative bias keeps off on nearly every row, though few are off on all."""
    rectifiers = np.array([curve.rectifier for curve in e.curves], dtype=bool)
    flat = e.now("flat") * rectifiers
    hurt = np.flatnonzero((flat >= SILENT) & (e.table("pre_mean")[0] <= PUSHED))
    if not len(hurt) or highest(e.now("off")) >= DAMAGED or e.setup.pretrained:
        return None
    if e.first("input_max") >= LARGE and lowest(e.table("pre_mean")[0]) <= -LARGE:
        return None  # it is the inputs' own mean
    facts = _shares(e, flat, hurt) | {"mean": lowest(e.table("pre_mean")[0])}
    return Cause("silent", "negative_bias", e.start, e.named(hurt), facts, warns=False)


def saturation(e: Evidence) -> Cause | None:
    now = e.saturated[e.latest]
    blocked = (e.table("stuck") >= BLOCKED) & (e.saturated >= BLOCKED)
    hurt = _hurt(e, e.saturated, now, blocked)
    if not len(hurt):
        return None
    first = int(hurt[0])
    if e.saturated[0, first] >= DAMAGED:
        pre, mean, std = (e.table(name)[0, first] for name in ("pre_mean", "act_mean", "act_std"))
        why = "large_bias" if abs(pre) >= 2 and abs(mean) > 3 * std else "large_weights"
        what, start, facts = "born_saturated", e.start, {"mean": pre}
    else:
        start, end = _rise(e, e.saturated[:, first])
        what, (why, facts) = "saturated", _why_lost(e, start, end)
        facts["during"] = start, end
    return Cause(
        what, why, start, e.named(hurt), facts | _shares(e, now, hurt),
        Stage.LEARNING if _blocks(e, blocked, now, hurt) else Stage.BEHIND,
        secondary=e.diverged or highest(now) < max(SATURATED, np.nan_to_num(highest(e.now("off")))),
        warns=e.supervised,
    )  # fmt: skip


def partly_saturated(e: Evidence) -> Cause | None:
    """Weights that start large make a rough function of a deep network well before it is stuck."""
    now = e.saturated[e.latest]
    hurt = np.flatnonzero((e.saturated[0] >= ROUGH) & (now >= ROUGH))
    if not len(hurt) or highest(now) >= DAMAGED or e.barely_trained or e.setup.pretrained:
        return None
    facts = _shares(e, now, hurt)
    return Cause(
        "born_saturated",
        "large_weights",
        e.start,
        e.named(hurt),
        facts,
        Stage.FAILED,
        True,
        warns=False,
    )


def _hurt(e: Evidence, shares: np.ndarray, now: np.ndarray, blocked: np.ndarray) -> np.ndarray:
    """The damaged layers, the first to fail first. One stays so until it has clearly
    recovered, which keeps a live verdict steady."""
    least = np.where((shares >= DAMAGED).any(axis=0) & e.live, 0.7 * DAMAGED, DAMAGED)
    hurt = np.flatnonzero(now >= np.where(blocked.any(axis=0), DAMAGED / 2, least))
    return hurt[(shares[:, hurt] >= DAMAGED).argmax(axis=0).argsort(kind="stable")]


def _blocks(e: Evidence, blocked: np.ndarray, now: np.ndarray, hurt: np.ndarray) -> bool:
    """Whether the damage is plain. Where the loss cannot say, it must shut every path for that."""
    layers = e.setup.layers
    if e.supervised and e.last("constant_loss") > 0:
        return bool(blocked[:, hurt].any())
    ends = [set(() if own.residual else own.ends or [len(layers) - 1]) for own in layers]
    shut = set().union(
        *(ends[index] for index in hurt if blocked[-1, index] and now[index] >= SHUT)
    )
    return bool(shut) and shut == set().union(*ends)


def _shares(e: Evidence, now: np.ndarray, hurt: np.ndarray) -> dict[str, Any]:
    """The state of the damaged layers, or of the worst if some are blocked."""
    blocked = hurt[now[hurt] >= BLOCKED]
    worst = np.sort(blocked if len(blocked) else hurt)
    total = np.nansum(now * e.sizes) / e.sizes.sum()
    return {"worst": e.named(worst), "shares": now[worst], "total": total}


def _rise(e: Evidence, share: np.ndarray) -> tuple[int, int]:
    """The steps between which a share made the middle three fifths of its rise."""
    share = share[: e.latest + 1]
    low = lowest(share)
    risen = (share - low) / (share[-1] - low)
    end = int(np.argmax((risen >= 0.8) & (np.arange(len(share)) > np.argmax(share == low))))
    start = max(np.flatnonzero(risen[:end] <= 0.2), default=0)
    return int(e.steps[start]), int(e.steps[end])


def _why_born_off(e: Evidence, layer: int) -> Why:
    means, narrow = e.table("pre_mean")[0], e.sizes[layer] <= NARROW
    if (own := e.setup.layers[layer]).is_code:
        return "never_chosen", {}
    if e.first("input_max") >= LARGE and not -LARGE < means[layer] <= highest(means) <= PUSHED:
        return "one_sided", {}  # the inputs' own mean moves the pre-activations, as a bias would
    if means[layer] <= PUSHED and (highest(means) <= PUSHED or not narrow):
        return "negative_bias", {"mean": means[layer]}
    never_zero = not any(part.zero for part in own.curve.segments)
    if len(own.wiring.fed_by) > 1 and never_zero and e.table("sparsity")[0, layer] >= DAMAGED:
        return "zero_factor", {"weight": own.wiring.fed_by[1]}
    if narrow:
        return "narrow", {"units": e.sizes[layer]}
    return "rows_alike" if layer >= DEEP else "one_sided", {}


def _why_lost(e: Evidence, start: int, end: int) -> Why:
    """Why units were lost between two steps."""
    during = (e.steps >= start) & (e.steps <= end)
    update, peak = highest(e.table("update_ratio")[during]), highest(e.series("loss")[during])
    if update >= LARGE_STEP:
        why = "loss_spike" if highest(e.relative_loss[during]) >= 10 else "large_step"
        return why, {"update": min(update, 1), "peak": peak, "guess": e.guess}
    return "weights_grew" if e.growth >= GROWN else "drift", {"growth": e.growth}
