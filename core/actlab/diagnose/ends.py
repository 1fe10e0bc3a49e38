"""Rules about the two ends of the network: the data that goes in, and the output."""

import numpy as np

from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Symptom, highest, lowest
from actlab.diagnose.learning import squashed_logits

LARGE = 10  # root mean square of an input or of the targets; initialisations assume about 1
SMALL = 0.01
OUT_OF_REACH = 0.45  # of the targets' range; tanh on standardised targets misses less, and learns
PRESSED = 0.05  # how near to a bound an output has to come, to show that the bound is there
RANGES = ((1.0, 1.0), (0.0, 1.0), (-1.0, 1.0), (0.0, np.inf))  # lone softmax, sigmoid, tanh, ReLU


def unscaled_data(e: Evidence) -> Symptom | None:
    inputs, targets = e.first("input_max"), e.first("target_rms")
    # A norm, or weights chosen to suit, can keep the inputs' scale out of the network.
    spread, pinned = highest(e.table("act_std")[0, :1]), highest(e.pinned[0, :1])
    parts = []
    if inputs >= LARGE and (not spread < 3 or pinned >= 0.4):
        parts.append(f"inputs are as large as {words.figure(inputs)}")
    elif 0 < inputs <= SMALL and not highest(e.table("signal")[0, :1]) > SMALL:
        parts.append(f"inputs are no larger than {words.figure(inputs)}")
    first = e.named([0]) if parts and e.curves else ()
    if targets >= LARGE and e.setup.loss != "cross_entropy":
        parts.append(f"targets are about {words.figure(targets)} in size")
    if not parts:
        return None
    return Symptom(
        "unscaled_data", "cause", first, int(e.steps[0]),
        f"The data is not scaled: {' and '.join(parts)}, where starting weights and learning "
        "rates are made for about 1.",
        "signal", "Standardise inputs and numeric targets to mean 0 and deviation 1.",
    )  # fmt: skip


def output_range(e: Evidence) -> Symptom | None:
    """The output has never left a range that an output activation has, and the targets do."""
    squashed = e.last("output_squashed")
    if squashed == 0 or e.setup.loss == "cross_entropy" or "logits" in e.setup.loss:
        return None
    least, most = lowest(e.series("output_min")), highest(e.series("output_max"))
    bounds = next(((low, high) for low, high in RANGES if low <= least and most <= high), None)
    under, over = lowest(e.series("target_min")), highest(e.series("target_max"))
    if bounds is None or not under < over:
        return None
    low, high = bounds
    missed = (max(low - under, 0) + max(over - high, 0)) / (over - under)
    shut = e.last("output_min") == e.last("output_max") == low == 0
    shut = shut and highest(e.now("off")) < 0.9 and highest(e.now("signal")[-1:]) > 0
    if squashed != 1 and low < high and not shut:  # not known: is it pressing against a bound?
        at_low = under < low and e.last("output_min") <= low + PRESSED
        at_high = over > high and e.last("output_max") >= high - PRESSED
        moving = e.last("output_signal") > PRESSED or e.last("output_min") >= high - PRESSED
        if e.step < 20 or not ((at_low or at_high) and moving):
            return None
    if shut:
        message = "The output's own activation is off on every row, so it passes no gradient"
    elif low == high:
        message = "The output is always 1, as a softmax over a single unit is"
    elif missed >= 0.1:
        reach = f"leave the range {low:g} to {high:g}" if np.isfinite(high) else "go below 0"
        message = f"The output's activation does not let it {reach}"
    else:
        return None
    return Symptom(
        "output_activation", "evident" if shut or missed >= OUT_OF_REACH else "cause", (),
        int(e.steps[0]),
        f"{message}, but the targets run from {words.figure(under)} to {words.figure(over)}.",
        "loss", "Leave the output linear for numbers; use a sigmoid for a single probability.",
        secondary=not shut and missed < OUT_OF_REACH,
    )  # fmt: skip


def squashed_twice(e: Evidence) -> Symptom | None:
    if not squashed_logits(e):
        return None
    return Symptom(
        "output_activation", "cause", (), int(e.steps[0]),
        "The output is squashed twice: once by the network, and again by cross-entropy's own "
        "softmax. It can never be confident, and it learns less well.",
        "loss", "Give cross-entropy the raw logits.", secondary=True,
    )  # fmt: skip


def broadcast(e: Evidence) -> Symptom | None:
    if highest(e.series("broadcast")) != 1:
        return None
    return Symptom(
        "slow_learning", "fatal", (), e.onset(e.series("broadcast") == 1),
        "The outputs and the targets differ in shape, as (N, 1) and (N,) do, so the loss compares "
        "every output with every target. The best answer to that is a constant: the activations "
        "are not to blame.",
        "loss", "Give the targets the shape of the outputs: target.view_as(output).",
        secondary=e.diverged,
    )  # fmt: skip
