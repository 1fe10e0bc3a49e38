"""Rules about the signal: fading or blowing up, with depth or in time."""

import numpy as np

from actlab.diagnose.evidence import Evidence, highest, lowest
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.learning import ENOUGH_STEPS, above_best, best_loss

FADED = 0.03  # a layer's gradient over the last's; sound networks lie between 0.1 and 10
GONE = 1e-3
WEAKENED = 0.25  # enough to hold plain SGD back
CALM, HUGE = 10, 100  # times the loss of a constant guess
HIGH_START = 5
LARGE_BIAS = 3  # a mean pre-activation at the start; it makes the loss high too
RUNAWAY = 1000  # times a layer's starting weights; steps of a bounded size do not get that far
PLAIN_DESCENT = ("sgd", "momentum")


def vanishing_gradients(e: Evidence) -> Cause | None:
    """A ratio, since every gradient is tiny after convergence; and at the pre-activations, since
    weight gradients are equally tiny everywhere if the signal fades on the way forward too.

    Each layer is held against the last of its own path. One in a residual branch blocks nothing.
    """
    layers = e.setup.layers
    metric = "unit_grad_rms" if np.isfinite(e.table("unit_grad_rms")).any() else "pre_grad_rms"
    gradients, output = e.table(metric), e.series(f"output_{metric}")
    main = [
        i for i, own in enumerate(layers) if not own.residual and np.isfinite(gradients[:, i]).any()
    ]
    if not main or min(curve.steepest for curve in e.curves) == 0:
        return None
    tops = np.column_stack(
        [gradients[:, list(layers[i].ends or main[-1:])].max(axis=1) for i in main]
    )
    # The output's own gradient shows a loss in the last weights. Width alone may cost a factor 10.
    one_head = len({layers[i].ends[-1:] for i in main}) == 1
    ratios = gradients[:, main] / np.fmax(tops, output[:, None] / 10 * one_head)
    # A gradient of zero has underflowed, unless a dead layer has stopped it.
    stopped = (e.table("flat") == 1).any(axis=1, keepdims=True)
    ratios = np.where((ratios == 0) & stopped, np.nan, ratios)
    least = np.fmin.reduce(ratios, axis=1)
    start = int(np.isfinite(least).argmax())
    limit = FADED
    mild = e.setup.optimizer in PLAIN_DESCENT and e.step >= ENOUGH_STEPS and not e.barely_trained
    if mild and not lowest(least[[start, e.latest]]) < FADED:
        limit = WEAKENED
    faded = least < limit
    born, still = faded[start], faded[e.latest]
    if not (born or (still and limit == FADED)):
        return None
    frame = e.latest if still else start
    hurt = np.array(main)[ratios[frame] < limit]
    top = (layers[hurt[0]].ends or main)[-1]
    slope = min(curve.steepest for curve in e.curves)
    why = "small_weights" if len(main) > 3 else "small_weights_shallow"
    why = "flat_units" if not born else "gentle_slope" if slope < 0.5 else why
    shown = e.table("pre_grad_rms")[frame]
    facts = {"slope": slope, "gets": shown[hurt[0]], "top": e.name(top), "top_gets": shown[top]}
    if not shown[hurt[0]] < limit * shown[top]:
        if not born:  # the last layer is off on just the rows that are wrong
            return None
        facts |= {"top": None, "top_gets": e.series("output_pre_grad_rms")[frame]}
    if not np.isfinite(facts["gets"] + facts["top_gets"]):
        return None
    return Cause(
        "fades" if still else "faded", why, e.onset(faded), e.named(hurt), facts,
        Stage.BEHIND if limit == FADED else Stage.FAILED, secondary=not born or limit != FADED,
        severe=bool(least[frame] < GONE),
        warns=born and still and limit == FADED and e.supervised and not e.setup.pretrained,
    )  # fmt: skip


def exploding_gradients(e: Evidence) -> Cause | None:
    # A value function's loss, say, grows with the returns.
    loss = e.relative_loss if e.supervised else np.full(len(e.steps), np.nan)
    born = loss[0] >= (HUGE**2 if e.barely_trained else HUGE)
    runaway = e.growth >= RUNAWAY and np.fmax(e.peak("output_peak"), highest(loss)) >= HUGE
    if not (e.diverged or born or runaway or (loss[-1] >= HUGE and not e.barely_trained)):
        return None

    what = (
        "diverged" if e.diverged else "loss_blew_up" if highest(loss) >= HUGE else "weights_blew_up"
    )
    # It began where the loss last climbed clear of a constant guess's, on its way to the top.
    top = len(loss) - 1 if e.diverged else int(np.nan_to_num(loss).argmax())
    calm = np.flatnonzero(loss[:top] < CALM)
    began = 0 if born or not len(calm) else calm[-1] + 1
    why = "high_initial_loss" if began == 0 and loss[0] >= CALM else "took_off"
    if e.diverged and not (highest(loss) >= CALM or e.growth >= 2 or e.peak("output_peak") >= 1e3):
        why = why if e.step < ENOUGH_STEPS / 5 and not e.setup.watched else "sudden"
    # A high initial loss that training brought down without harm explains little.
    overcome = loss[0] < HUGE**2 and loss[-1] < CALM and e.growth < CALM
    stage = Stage.LEARNING if runaway or loss[0] >= HUGE**2 else Stage.BEHIND
    return Cause(
        what, why, int(e.steps[began]), _first_blown(e, began), _losses(e),
        Stage.LEARNT if e.diverged else stage,
        secondary=not (e.diverged or runaway or (born and not overcome)),
        chart="gradient" if e.curves and e.diverged else "loss",
    )  # fmt: skip


def high_initial_loss(e: Evidence) -> Cause | None:
    """Weights too large for the outputs to start near a guess, though short of a blow-up."""
    loss = e.relative_loss
    if not (HIGH_START <= loss[0] < HUGE and loss[-1] < HUGE and e.last("constant_loss") > 0):
        return None
    if e.diverged or e.barely_trained or not e.supervised or not e.first("output_peak") >= CALM:
        return None
    return Cause(
        "started_high", "high_initial_loss", e.start, _first_blown(e, 0), _losses(e),
        secondary=loss[0] < CALM or lowest(e.table("pre_mean")[0]) >= LARGE_BIAS, warns=False,
    )  # fmt: skip


def loss_jump(e: Evidence) -> Cause | None:
    """Training that was going well, until its own steps threw it back."""
    loss, best = e.series("loss"), best_loss(e)
    jumped = above_best(e, loss[-1]) and 0 <= best < 0.7 * e.guess
    if not (jumped and e.supervised and e.relative_loss[-1] < HUGE) or e.diverged:
        return None
    began = min(max(np.flatnonzero(loss <= 2 * best), default=-1) + 1, len(loss) - 1)
    return Cause(
        "loss_jumped", "took_off", int(e.steps[began]), (), _losses(e) | {"best": best},
        secondary=True, warns=False,
    )  # fmt: skip


def _losses(e: Evidence) -> dict[str, float]:
    """The figures for a message."""
    loss = e.series("loss")
    now, peak = e.last("loss"), highest(loss)
    found = {"now": now, "peak": peak * (peak > 2 * now), "start": loss[0], "guess": e.guess}
    return found | {"end": e.step, "growth": e.growth}


def _first_blown(e: Evidence, frame: int) -> tuple[int | str, ...]:
    """The layers whose outputs were the first, from this frame on, to be huge or not finite."""
    std = e.table("act_std")
    blown = (std[frame:] >= HUGE) | (np.isnan(std[frame:]) & np.isfinite(std[0]))
    return e.named(np.flatnonzero(blown[blown.any(axis=1).argmax()]))
