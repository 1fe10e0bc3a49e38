"""How much of the gradient survives the way back through a deep, untrained network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actlab.guide.results import ClaimResult, EvidencePlot, check, median, plot_points
from actlab.guide.trials import SMALL, describe_setup, lab_settings, train_on_seeds
from actlab.settings.experiment import Experiment

DEEP = Experiment(depth=20, steps=0)
VANISHED = 0.01  # a share of the last layer's gradient; less counts as vanished


class GradientCase(NamedTuple):
    """An activation with an initialisation, and what the textbook says of the two."""

    label: str
    activation: str
    init: str
    statement: str


SAID_TO_VANISH = (
    GradientCase("Sigmoid", "sigmoid", "xavier", "Sigmoid's vanishes, with Xavier weights"),
    GradientCase("Tanh", "tanh", "xavier", "Tanh's vanishes, with Xavier weights"),
    GradientCase(
        "Tanh, PyTorch's weights",
        "tanh",
        "torch_default",
        "Tanh's vanishes, with PyTorch's default weights",
    ),
)
SAID_TO_SURVIVE = (
    GradientCase("ReLU", "relu", "he", "It keeps it with He weights"),
    GradientCase("ReLU, Xavier weights", "relu", "xavier", "It keeps it with Xavier weights"),
    GradientCase(
        "ReLU, PyTorch's weights",
        "relu",
        "torch_default",
        "It keeps it with PyTorch's default weights",
    ),
)


def vanishing() -> ClaimResult:
    return _gradient_by_layer(SAID_TO_VANISH, should_vanish=True)


def kept() -> ClaimResult:
    return _gradient_by_layer(SAID_TO_SURVIVE, should_vanish=False)


def _gradient_by_layer(cases: Sequence[GradientCase], *, should_vanish: bool) -> ClaimResult:
    """Measure the gradient that reaches each layer, as a share of the last layer's."""
    variants = {
        case.label: DEEP.replace(activation=case.activation, init=case.init) for case in cases
    }
    arriving = {}
    for label, runs in train_on_seeds(variants).items():
        # (seeds, layers)
        gradients = np.array([run.recording.by_layer("pre_grad_rms")[0] for run in runs])
        for index in range(DEEP.depth):
            arriving[label, index + 1] = gradients[:, index] / gradients[:, -1]

    checks = []
    for case in cases:
        at_first_layer = median(arriving[case.label, 1])
        has_vanished = at_first_layer < VANISHED
        holds = has_vanished == should_vanish
        checks.append(check(case.statement, holds, _ratio_in_words(at_first_layer)))
    trainable = {label: variant.replace(steps=SMALL.steps) for label, variant in variants.items()}
    return ClaimResult(
        checks=checks,
        setup=describe_setup(DEEP, f"Under {VANISHED:.0%} counts as vanished."),
        plot=EvidencePlot(
            question="How much of the last layer's gradient arrives?",
            along="layer",
            scale="log",
            points=plot_points(arriving),
        ),
        experiments=lab_settings(trainable),
    )


def _ratio_in_words(ratio: float) -> str:
    if 0 < ratio < VANISHED:
        denominator = float(f"{1 / ratio:.2g}")  # to two significant digits
        size = f"1/{denominator:,.0f} of"
    else:
        size = f"{ratio:.2g} times"
    return f"The first layer gets {size} what the last one gets."
