"""Traits of an activation that are worth knowing, and never a verdict."""

import numpy as np

from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Symptom, highest

DENSE = 0.01  # of a layer's outputs are zero
VERY_LARGE = 100


def not_zero_centred(e: Evidence) -> Symptom | None:
    mean = e.now("act_mean")
    shifted = np.flatnonzero(mean > np.fmax(e.now("act_std"), 0.1))
    if not len(shifted):
        return None
    return Symptom(
        "not_zero_centred", "note", e.named(shifted), e.step,
        f"The outputs of {words.layers(e.named(shifted))} are not centred on zero: their mean, up "
        f"to {words.figure(highest(mean))}, exceeds their spread. A unit after them has to move "
        "all its weights the same way at once, which slows descent.",
        "signal", "Tanh, ELU and normalisation keep outputs nearer to zero.",
    )  # fmt: skip


def dense(e: Evidence) -> Symptom | None:
    if not highest(e.now("sparsity")) < DENSE:
        return None
    return Symptom(
        "dense", "note", tuple(e.recording.names), e.step,
        "Next to no output is zero, so every unit takes part in every answer.",
        "sparsity", "If you want sparse outputs, ReLU makes about half of them zero.",
    )  # fmt: skip


def unbounded(e: Evidence) -> Symptom | None:
    large = e.table("act_max") >= VERY_LARGE
    if not large[e.latest].any():
        return None
    layers = e.named(np.flatnonzero(large[e.latest]))
    return Symptom(
        "unbounded", "note", layers, e.onset(np.logical_or.reduce(large, axis=1)),
        f"The outputs of {words.layers(layers)} reach {words.figure(highest(e.now('act_max')))}: "
        "the activation has no ceiling.",
        "signal", "Normalisation, weight decay or ReLU6 keeps them small, as 16-bit numbers need.",
    )  # fmt: skip
