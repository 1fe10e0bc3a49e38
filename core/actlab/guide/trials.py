"""Trains a few variants of an experiment on several seeds, and reads off the figures."""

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

Key = TypeVar("Key")

SEEDS = 5
SMALL = Experiment(depth=3, width=32, lr=0.01, steps=200)  # learns the digits in a blink
ROUNDING = 1e-9  # in float64, outputs that differ by less are the same


def each_activation(base: Experiment, names: Iterable[str]) -> dict[str, Experiment]:
    """A variant for each activation, by its label, with the initialisation that suits it."""
    variants = {}
    for name in names:
        init = activations.recommended_init(name)
        variants[activations.label(name)] = base.replace(activation=name, init=init)
    return variants


def train_on_seeds(
    variants: Mapping[Key, Experiment], *, frames: int = 2, weights: bool = False
) -> dict[Key, list[Run]]:
    """Train every variant on the same seeds, and return its runs in their order.

    Two frames are the first and the last. Only with `weights` do the runs have a `model()`.
    """
    experiments = []
    for variant in variants.values():
        experiments += [variant.replace(seed=seed) for seed in range(SEEDS)]
    train = partial(train_together, frames=frames, verdict_only=not weights)
    runs: dict[int, Run] = {}
    # These take less time than a helper process takes to start.
    for finished in train_many(enumerate(experiments), helpers=False, train=train):
        runs |= finished
    runs_by_variant = {}
    for index, key in enumerate(variants):
        runs_by_variant[key] = [runs[index * SEEDS + seed] for seed in range(SEEDS)]
    return runs_by_variant


def final_scores(runs: Sequence[Run]) -> np.ndarray:
    """Each run's validation score at the end. A run that diverged gets nothing right."""
    return np.nan_to_num([run.recording.overall("val_score")[-1] for run in runs])


def shares(runs: Sequence[Run], measure: str, frame: int = -1) -> np.ndarray:
    """A share such as "dead" over each run's whole network, by default in its last frame."""
    return np.array([run.recording.share(measure)[frame] for run in runs])


def training_inputs(run: Run) -> Tensor:
    x_train, _, _, _ = run.data()
    return x_train


def validation_inputs(run: Run) -> Tensor:
    _, _, x_val, _ = run.data()
    return x_val


def lab_settings(variants: Mapping[str, Experiment]) -> dict[str, dict[str, Any]]:
    """The variants in the form in which the page hands them to the Lab."""
    return {label: experiment.settings() for label, experiment in variants.items()}


def describe_setup(experiment: Experiment, detail: str = "") -> str:
    """Such as "Data: digits. 3 layers of 32 units, 200 steps. Medians of 5 seeds"."""
    layers = "layers" if experiment.depth > 1 else "layer"
    training = f"{experiment.steps} steps" if experiment.steps else "before any training"
    sentences = [
        f"Data: {experiment.dataset}.",
        f"{experiment.depth} {layers} of {experiment.width} units, {training}.",
    ]
    if detail:
        sentences.append(detail)
    sentences.append(f"Medians of {SEEDS} seeds.")
    return " ".join(sentences)


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def pre_activations(model: nn.Module, x: Tensor) -> list[Tensor]:
    """What goes into each hidden layer's activation, in a network without norms or skips."""
    *hidden_blocks, _ = model.children()
    sums = []
    for block in hidden_blocks:
        linear, activation = block.children()
        sums.append(linear(x))
        x = activation(sums[-1])
    return sums
