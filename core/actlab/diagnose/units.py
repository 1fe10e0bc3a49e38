"""Rules about what units can express, and notes on their activation's traits."""

import warnings

import numpy as np

from actlab.diagnose.evidence import Evidence, highest
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.flat import BLOCKED
from actlab.diagnose.learning import typical
from actlab.recording import CURVE_X, Curve
from actlab.settings import activations

COPIED = 0.9  # of the units after a layer's first are still copies; at the start, all were
PARTED_BY = 10  # steps; dropout, or unequal weights further on, would have parted copies by then
STRAIGHT = 0.9  # the least slope over the greatest, where a layer works
NEEDS_MORE = 0.25  # of a constant guess's loss: by how much neighbours beat a linear fit
DENSE = 0.01  # of a layer's outputs are zero
VERY_LARGE = 100
LONG_RUN = 1000  # steps
MORE_DORMANT, LESS_RANK = 0.1, 0.85


def no_gradient(e: Evidence) -> Cause | None:
    flat = [index for index, curve in enumerate(e.curves) if curve.stepwise]
    if not flat or highest(e.table("grad_norm")[:, flat]) > 0:  # a straight-through estimator
        return None
    last = e.setup.layers[flat[-1]]
    facts = {"activation": activations.label(last.activation), "last": last.name}
    return Cause("no_slope", "no_slope", e.start, e.named(flat), facts, Stage.LEARNT)


def symmetric_units(e: Evidence) -> Cause | None:
    shares = e.table("duplicates") * e.sizes / (e.sizes - 1)
    # Units that are fed nothing all sit at their bias, and look alike whatever their weights.
    lively = (e.table("signal")[0] > 0) & ~(e.table("flat")[0] >= BLOCKED)
    fed = np.concatenate([[True], lively[1:] & lively[:-1]])[: len(lively)] & (e.sizes > 1)
    fed &= np.array([not layer.is_code for layer in e.setup.layers], dtype=bool)
    born = np.flatnonzero((shares[0] > 0.999) & fed)
    if not len(born):
        return None
    still = born[shares[e.latest, born] >= COPIED]
    if not len(still):
        return Cause("were_copies", "parted_by_noise", e.start, e.named(born))
    for_good = e.step >= PARTED_BY or e.recording.status != "running"
    stage, facts = Stage.LEARNT if for_good else Stage.LEARNING, {"units": e.sizes[still[0]]}
    return Cause("copies", "equal_weights", e.start, e.named(still), facts, stage)


def no_nonlinearity(e: Evidence) -> Cause | None:
    if not e.curves or highest(e.now("flat")) > 0.01 or e.setup.unobserved:
        return None
    if e.setup.attention or any(own.gate or len(own.wiring.fed_by) > 1 for own in e.setup.layers):
        return None  # a product of two signals is no straight line
    linear, neighbours = typical(e, "linear_loss"), typical(e, "neighbour_loss")
    by_design = all(_even(np.array(curve.slopes)) for curve in e.curves)
    if not by_design:
        working = zip(e.curves, e.now("pre_mean"), e.now("act_std"), strict=True)
        straight = all(_even(_slopes_used(*layer)) for layer in working)
        if e.barely_trained or e.relative_loss[-1] < 0.8 * linear or not straight:
            return None
    stage: Stage | None = Stage.BEHIND
    if linear - neighbours >= NEEDS_MORE:
        why, stage = "needs_a_bend", Stage.LEARNT if by_design else stage
    elif linear <= 1 - NEEDS_MORE:
        why, stage = "linear_suits", None
    else:
        why = "linear_at_best"
    what = "straight" if by_design else "stays_straight"
    facts = {"linear": max(1 - linear, 0), "neighbours": 1 - neighbours}
    return Cause(what, why, e.start, tuple(e.recording.names), facts, stage)


def lost_plasticity(e: Evidence) -> Cause | None:
    """Long after the first learning, units go on falling dormant and the rank goes on falling,
    while the loss gets no better. Every network loses some of both at the start."""
    if e.step < LONG_RUN or not e.curves or e.diverged:
        return None
    early, late = (e.steps >= e.step / 50) & (e.steps <= e.step / 4), e.steps >= 0.6 * e.step

    def then_and_now(values: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # the rank is not in every frame
            return np.array([np.nanmean(values[own], axis=0) for own in (early, late)])

    dormant, rank = then_and_now(e.table("dormant")), then_and_now(e.table("rank"))
    hurt = np.flatnonzero(
        (dormant[1] - dormant[0] >= MORE_DORMANT) & (rank[1] <= LESS_RANK * rank[0])
    )
    loss = then_and_now(e.series("loss"))
    if not len(hurt) or not loss[1] >= 0.9 * loss[0] > 0.05 * e.guess:
        return None
    worst = hurt[np.argsort(dormant[0, hurt] - dormant[1, hurt])]
    facts = {"dormant": dormant[:, worst[0]], "rank": rank[:, worst[0]]}
    return Cause("plasticity", "plasticity", int(e.steps[early][-1]), e.named(worst), facts, None)


def not_zero_centred(e: Evidence) -> Cause | None:
    mean = e.now("act_mean") * [not layer.gate for layer in e.setup.layers]
    shifted = e.named(np.flatnonzero(mean > np.fmax(e.now("act_std"), 0.1)))
    return _note("not_zero_centred", e.step, shifted, mean=highest(mean)) if shifted else None


def dense(e: Evidence) -> Cause | None:
    layers = tuple(e.recording.names)
    return _note("dense", e.step, layers) if highest(e.now("sparsity")) < DENSE else None


def unbounded(e: Evidence) -> Cause | None:
    large = e.table("act_max") >= VERY_LARGE
    if not (layers := e.named(np.flatnonzero(large[e.latest]))):
        return None
    step = e.onset(np.logical_or.reduce(large, axis=1))
    return _note("unbounded", step, layers, largest=highest(e.now("act_max")))


def _note(name: str, step: int, layers: tuple[int | str, ...], **facts: float) -> Cause:
    return Cause(name, name, step, layers, facts, blamed_from=None)


def _slopes_used(curve: Curve, mean: float, std: float) -> np.ndarray:
    """Within two deviations of the mean pre-activation, less the flat parts, where none lies."""
    reach = 2 * std / (curve.steepest or np.nan) + CURVE_X[1] - CURVE_X[0]
    near = np.abs(CURVE_X - np.clip(mean, CURVE_X[0], CURVE_X[-1])) <= reach
    slopes = np.array(curve.slopes)[near]
    return slopes[(slopes > 0.05 * curve.steepest) | (slopes < -0.25 * curve.steepest)]


def _even(slopes: np.ndarray) -> bool:
    size = np.abs(slopes).max(initial=0)
    return bool(size and np.ptp(slopes) <= (1 - STRAIGHT) * size)
