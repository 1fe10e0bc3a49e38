"""Training a few variants of an experiment on several seeds, and reading off the figures."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from actlab.run import Run
from actlab.settings import activations
from actlab.settings.experiment import Experiment
from actlab.studies.parallel import train_many
from actlab.studies.train import train_together

K = TypeVar("K")

SEEDS = 5
SMALL = Experiment(depth=3, width=32, lr=0.01, steps=200)  # learns the digits in a blink


def each_activation(base: Experiment, names: Iterable[str]) -> dict[str, Experiment]:
    """By label, each with the initialisation that suits it."""
    return {
        activations.label(name): base.replace(
            activation=name, init=activations.recommended_init(name)
        )
        for name in names
    }


def trained(
    variants: Mapping[K, Experiment], *, frames: int = 2, weights: bool = False
) -> dict[K, list[Run]]:
    """Every variant on the same seeds. Two frames are the first and the last."""
    experiments = [e.replace(seed=seed) for e in variants.values() for seed in range(SEEDS)]
    runs: dict[int, Run] = {}
    # These take less time than a helper process takes to start.
    train = partial(train_together, frames=frames, bare=not weights)
    for done in train_many(enumerate(experiments), helpers=False, train=train):
        runs |= done
    return {
        key: [runs[index * SEEDS + seed] for seed in range(SEEDS)]
        for index, key in enumerate(variants)
    }


def scores(runs: Sequence[Run]) -> np.ndarray:
    """Held-out accuracy at the end. A run that diverged gets nothing right."""
    return np.nan_to_num([run.recording.overall("val_score")[-1] for run in runs])


def shares(runs: Sequence[Run], measure: str, frame: int = -1) -> np.ndarray:
    return np.array([run.recording.share(measure)[frame] for run in runs])


def for_lab(variants: Mapping[str, Experiment]) -> dict[str, dict[str, Any]]:
    return {label: experiment.settings() for label, experiment in variants.items()}


def described(experiment: Experiment, more: str = "") -> str:
    """Such as "Data: digits. 3 layers of 32 units, 200 steps. Medians of 5 seeds"."""
    layers = f"{experiment.depth} layer{'s' * (experiment.depth > 1)} of {experiment.width} units"
    training = f"{experiment.steps} steps" if experiment.steps else "before any training"
    sentences = [f"Data: {experiment.dataset}.", f"{layers}, {training}.", more]
    return " ".join([*filter(None, sentences), f"Medians of {SEEDS} seeds."])


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def pre_activations(model: nn.Module, x: Tensor) -> list[Tensor]:
    """What goes into each hidden layer's activation, in a network without norms or skips."""
    pre = []
    for block in list(model.children())[:-1]:
        linear, activation = block.children()
        pre.append(linear(x))
        x = activation(pre[-1])
    return pre
