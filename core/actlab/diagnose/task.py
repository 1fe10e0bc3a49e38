"""Rules about the two ends of the network: the data that goes in, and the output."""

import numpy as np

from actlab.diagnose.evidence import LARGE, Evidence, highest, lowest
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.flat import BLOCKED, DAMAGED

SMALL = 0.01
OUT_OF_REACH = 0.45  # of the targets' range; tanh on standardised targets misses less, and learns
PRESSED = 0.05  # how near to a bound an output has to come, to show that the bound is there
RANGES = ((1.0, 1.0), (0.0, 1.0), (-1.0, 1.0), (0.0, np.inf))  # lone softmax, sigmoid, tanh, ReLU


def unscaled_data(e: Evidence) -> Cause | None:
    inputs, targets = e.first("input_max"), e.first("target_rms")
    # A norm, or weights chosen to suit, can keep the inputs' scale out of the network.
    std, saturated = highest(e.table("act_std")[0, :1]), highest(e.saturated[0, :1])
    what = ""
    if inputs >= LARGE and (not std < 3 or saturated >= 0.4):
        what = "large_inputs"
    elif 0 < inputs <= SMALL and not highest(e.table("signal")[0, :1]) > SMALL:
        what = "small_inputs"
    first = e.named([0]) if what and e.curves else ()
    if targets >= LARGE and e.setup.loss != "cross_entropy" and e.supervised:
        what = "unscaled_both" if what else "large_targets"
    facts = {"inputs": inputs, "targets": targets}
    return Cause(what, "unscaled", e.start, first, facts) if what else None


def output_range(e: Evidence) -> Cause | None:
    """The output has never left a range that an output activation has, and the targets do."""
    squashed = e.last("output_squashed")
    if squashed == 0 or _takes_logits(e) or (squashed != 1 and not e.supervised):
        return None
    least, most = lowest(e.series("output_min")), highest(e.series("output_max"))
    bounds = next(((low, high) for low, high in RANGES if low <= least and most <= high), None)
    under, over = lowest(e.series("target_min")), highest(e.series("target_max"))
    if bounds is None or not under < over:
        return None
    low, high = bounds
    missed = (max(low - under, 0) + max(over - high, 0)) / (over - under)
    shut = e.last("output_min") == e.last("output_max") == low == 0
    shut = shut and highest(e.now("off")) < BLOCKED and highest(e.now("signal")[-1:]) > 0
    if squashed != 1 and low < high and not shut:  # not known: is it pressing against a bound?
        at_low = under < low and e.last("output_min") <= low + PRESSED
        at_high = over > high and e.last("output_max") >= high - PRESSED
        moving = e.last("output_signal") > PRESSED or e.last("output_min") >= high - PRESSED
        if e.step < 20 or not ((at_low or at_high) and moving):
            return None
    if shut:
        what = "output_off"
    elif low == high:
        what = "output_one"
    elif missed >= 0.1:
        what = "output_bounded" if np.isfinite(high) else "output_positive"
    else:
        return None
    evident = shut or missed >= OUT_OF_REACH
    facts = {"low": low, "high": high, "under": under, "over": over}
    stage = Stage.LEARNING if evident else Stage.BEHIND
    if squashed == 1 and np.isnan(e.fit_gain) and e.relative_loss[-1] >= 0.2 and not e.live:
        stage = Stage.LEARNT  # no simple fit shows how much it costs
    return Cause(what, "output_range", e.start, (), facts, stage, not evident, severe=True)


def squashed_twice(e: Evidence) -> Cause | None:
    if _squashed_logits(e):
        return Cause("squashed_twice", "squashed_twice", e.start, secondary=True, severe=True)
    return None


def rectified_logits(e: Evidence) -> Cause | None:
    rectified = e.last("output_squashed") == 1 and lowest(e.series("output_min")) == 0
    if _takes_logits(e) and rectified and not _squashed_logits(e):
        return Cause("rectified_logits", "rectified_logits", e.start, severe=True)
    return None


def flat_loss(e: Evidence) -> Cause | None:
    """No gradient reaches the output layer, though the answers are poor."""
    gradient = e.series("output_pre_grad_rms")
    if e.step and highest(gradient) == 0 and not 0 < e.relative_loss[-1] < 0.1:
        return Cause("flat_loss", "flat_loss", e.start, blamed_from=Stage.EARLY)
    stuck, peak = gradient < 1e-5 * highest(gradient[:1]), e.last("output_peak")
    if stuck[-1] and peak >= LARGE and e.last("loss") >= 0.5 * e.last("constant_loss"):
        return Cause("output_stuck", "output_stuck", e.onset(stuck), facts={"peak": peak})
    return None


def blind(e: Evidence) -> Cause | None:
    """The inputs vary, and the output has never done so."""
    if not (e.peak("input_signal") > 0 and e.peak("output_signal") <= 1e-6 * e.peak("output_peak")):
        return None
    silent = np.flatnonzero(e.now("signal") <= 1e-6 * e.now("act_max"))
    if any(e.now("flat")[first] == 1 and e.now("pre_mean")[first] for first in silent[:1]):
        return None  # its inputs lie on a flat part, and were not erased before they got there
    return Cause("blind", "blind", e.start, e.named(silent), secondary=True)


def went_blind(e: Evidence) -> Cause | None:
    """Damage in a residual branch cannot stop the signal, so it does not explain this."""
    residual = np.array([layer.residual for layer in e.setup.layers], dtype=bool)
    same = e.series("output_signal") <= 1e-3 * e.series("output_peak")
    if not (residual.any() and same[-1] and not same[0] and e.relative_loss[-1] < LARGE):
        return None
    if highest(np.fmax(e.now("off"), e.saturated[e.latest])[~residual]) >= DAMAGED:
        return None
    return Cause("blind", "went_blind", e.onset(same))


def overflow(e: Evidence) -> Cause | None:
    """An activation that turned finite inputs into numbers that are not finite."""
    layers = np.flatnonzero(e.table("overflow")[-1] == 1)
    if not (e.diverged and len(layers)):
        return None
    facts = {"activation": e.setup.layers[layers[0]].activation}
    return Cause("overflow", "overflow", e.step, e.named(layers[:1]), facts, Stage.LEARNT)


def _squashed_logits(e: Evidence) -> bool:
    """Whether a loss with a softmax or sigmoid of its own is given outputs that are squashed."""
    least, most = lowest(e.series("output_min")), e.peak("output_max")
    softmax = e.peak("output_sum_gap") < 1e-2 and least >= 0
    bounded = e.last("output_squashed") == 1 and least >= -1 and most <= 1
    return _takes_logits(e) and (softmax or bounded)


def _takes_logits(e: Evidence) -> bool:
    return e.setup.loss == "cross_entropy" or "logits" in e.setup.loss
