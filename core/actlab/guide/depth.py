"""How much of the gradient survives the way back through a deep network."""

from collections.abc import Mapping

import numpy as np

from actlab.experiment import Experiment
from actlab.guide.results import Plot, Result, check, middle, points
from actlab.guide.trials import SMALL, described, for_lab, trained

DEEP = Experiment(depth=20, steps=0)
VANISHED = 0.01  # of the last layer's gradient


def vanishing() -> Result:
    cases = {
        "Sigmoid": ("sigmoid", "xavier", "Sigmoid's vanishes, with Xavier weights"),
        "Tanh": ("tanh", "xavier", "Tanh's vanishes, with Xavier weights"),
        "Tanh, PyTorch's weights": (
            "tanh", "torch_default", "Tanh's vanishes, with PyTorch's default weights",
        ),
    }  # fmt: skip
    return _survival(cases, should_vanish=True)


def kept() -> Result:
    cases = {
        "ReLU": ("relu", "he", "It keeps it with He weights"),
        "ReLU, Xavier weights": ("relu", "xavier", "It keeps it with Xavier weights"),
        "ReLU, PyTorch's weights": (
            "relu", "torch_default", "It keeps it with PyTorch's default weights",
        ),
    }  # fmt: skip
    return _survival(cases, should_vanish=False)


def _survival(cases: Mapping[str, tuple[str, str, str]], *, should_vanish: bool) -> Result:
    """A case is an activation, an initialisation, and what the textbook says of them."""
    variants = {k: DEEP.replace(activation=name, init=init) for k, (name, init, _) in cases.items()}
    arriving: dict[tuple[str, int], np.ndarray] = {}
    for label, runs in trained(variants).items():
        sizes = np.array([run.recording.by_layer("pre_grad_rms")[0] for run in runs])
        arriving |= {(label, n + 1): sizes[:, n] / sizes[:, -1] for n in range(DEEP.depth)}
    first = {label: middle(arriving[label, 1]) for label in cases}
    return Result(
        checks=[
            check(statement, (first[label] < VANISHED) == should_vanish, _in_words(first[label]))
            for label, (_, _, statement) in cases.items()
        ],
        setup=described(DEEP, f"Under {VANISHED:.0%} counts as vanished."),
        plot=Plot(
            question="How much of the last layer's gradient arrives?",
            along="layer",
            scale="log",
            points=points(arriving),
        ),
        experiments=for_lab({k: e.replace(steps=SMALL.steps) for k, e in variants.items()}),
    )


def _in_words(ratio: float) -> str:
    size = f"{ratio:.2g} times"
    if 0 < ratio < VANISHED:
        size = f"1/{float(f'{1 / ratio:.2g}'):,.0f} of"
    return f"The first layer gets {size} what the last one gets."
