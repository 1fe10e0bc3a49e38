"""Sigmoid and tanh: the signs of their gradients, their speed, and their saturation."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from actlab.guide.results import ClaimResult, EvidencePlot, check, median, plot_points
from actlab.guide.trials import (
    SMALL,
    describe_setup,
    each_activation,
    lab_settings,
    linear_layers,
    shares,
    train_on_seeds,
)
from actlab.run import Run

SQUASHERS = ("sigmoid", "tanh")
LABELS = ("Sigmoid", "Tanh")
BATCHES = 16  # whose gradients are looked at, in each run
RATES = {"sgd": (0.3, 1, 3, 10), "adam": (0.01, 0.03, 0.1, 0.3)}  # each gets the best of these
OPTIMIZER_NAMES = {"sgd": "plain SGD", "adam": "Adam"}
LEARNT = 0.3  # the training loss that ends the race; guessing gives 2.3
SCALES = (1, 3, 10, 30)  # by which the starting weights are multiplied


def one_sign() -> ClaimResult:
    """Count the units whose weight gradients share a sign, for one example and for a batch."""
    base = SMALL.replace(steps=50)
    variants = each_activation(base, SQUASHERS)
    single, batch = "one example", f"a batch of {base.batch_size}"
    agreeing = {}
    for label, runs in train_on_seeds(variants, weights=True).items():
        agreeing[label, single] = [share_of_one_sign(run, 1) for run in runs]
        agreeing[label, batch] = [share_of_one_sign(run, base.batch_size) for run in runs]
    share = {key: median(by_seed) for key, by_seed in agreeing.items()}
    return ClaimResult(
        checks=[
            check(
                "After sigmoid, every unit's weight gradients share a sign",
                min(agreeing["Sigmoid", single]) == 1,
                f"True of {share['Sigmoid', single]:.0%} of units, one example at a time.",
            ),
            check(
                "After tanh they are free to differ",
                share["Tanh", single] < 0.5,
                f"They share a sign in {share['Tanh', single]:.0%} of units.",
            ),
        ],
        aside=f"Training adds up {batch}. Then it is true of {share['Sigmoid', batch]:.0%} of the "
        "units after sigmoid.",
        setup=describe_setup(base, "Measured at the second layer."),
        plot=EvidencePlot(
            question="In how many units do all gradients share a sign?",
            points=plot_points(agreeing),
        ),
        experiments=lab_settings(variants),
    )


def share_of_one_sign(run: Run, batch_size: int) -> float:
    """Measure it at the second layer, whose inputs are the first layer's outputs."""
    model = run.model()
    x, y, _, _ = run.data()
    weight = linear_layers(model)[1].weight
    has_one_sign = []
    for indices in torch.arange(BATCHES * batch_size).view(BATCHES, batch_size):
        loss = nn.functional.cross_entropy(model(x[indices]), y[indices])
        (gradient,) = torch.autograd.grad(loss, weight)  # (units, inputs)
        has_one_sign.append((gradient >= 0).all(1) | (gradient <= 0).all(1))
    return float(torch.cat(has_one_sign).float().mean())


def tanh_faster() -> ClaimResult:
    """Race the two to a low training loss, each at its best learning rate for each optimizer."""
    base = SMALL.replace(depth=2, steps=100)
    variants = {}
    for label, experiment in each_activation(base, SQUASHERS).items():
        for optimizer, rates in RATES.items():
            for rate in rates:
                variants[label, optimizer, rate] = experiment.replace(optimizer=optimizer, lr=rate)
    runs = train_on_seeds(variants, frames=9)
    steps_taken = {key: median(list(map(steps_to_learn, runs[key]))) for key in runs}

    def fastest(label: str, optimizer: str) -> tuple[str, str, float]:
        keys = [(label, optimizer, rate) for rate in RATES[optimizer]]
        return min(keys, key=lambda key: steps_taken[key])

    def in_words(steps: float) -> str:
        return f"{steps:.0f}" if np.isfinite(steps) else f"over {base.steps}"

    checks = []
    for optimizer, name in OPTIMIZER_NAMES.items():
        tanh = steps_taken[fastest("Tanh", optimizer)]
        sigmoid = steps_taken[fastest("Sigmoid", optimizer)]
        measured = (
            f"It takes {in_words(tanh)} steps to bring the loss down to {LEARNT}. "
            f"Sigmoid takes {in_words(sigmoid)}."
        )
        checks.append(check(f"Tanh gets there first with {name}", tanh < sigmoid, measured))

    shown = {label: fastest(label, "sgd") for label in LABELS}
    return ClaimResult(
        checks=checks,
        setup=describe_setup(base, f"Each gets the best of {len(RATES['sgd'])} learning rates."),
        plot=EvidencePlot(
            question="How fast does the loss fall, with plain SGD?",
            along="step",
            scale="log",
            points=plot_points(_losses_by_step({label: runs[shown[label]] for label in LABELS})),
        ),
        experiments=lab_settings({label: variants[shown[label]] for label in LABELS}),
    )


def steps_to_learn(run: Run) -> float:
    """When the training loss first fell to LEARNT, interpolated between two frames' log losses."""
    log_losses = np.log(run.recording.overall("loss"))
    frames_below = np.flatnonzero(log_losses <= np.log(LEARNT))
    if len(frames_below) == 0:
        return np.inf
    first = frames_below[0]
    around = [first, max(first - 1, 0)]  # in the order of rising loss, which `interp` needs
    return float(np.interp(np.log(LEARNT), log_losses[around], run.recording.steps[around]))


def _losses_by_step(runs: Mapping[str, Sequence[Run]]) -> dict[tuple[str, int], list[float]]:
    """The seeds' training losses, by label and step. A run that diverged has fewer frames."""
    losses: dict[tuple[str, int], list[float]] = {}
    for label, seed_runs in runs.items():
        for run in seed_runs:
            for frame in run.recording.frames:
                losses.setdefault((label, frame.step), []).append(frame.overall["loss"])
    return losses


def saturation() -> ClaimResult:
    """Scale up the weights of untrained networks, and count the outputs on a level tail."""
    base = SMALL.replace(steps=0)
    variants = {}
    for scale in SCALES:
        for label, experiment in each_activation(base, SQUASHERS).items():
            variants[label, f"weights × {scale}"] = experiment.replace(init_scale=scale)
    saturated = {key: shares(runs, "saturated") for key, runs in train_on_seeds(variants).items()}

    usual, large = f"weights × {SCALES[0]}", f"weights × {SCALES[-1]}"
    checks = []
    for label in LABELS:
        with_large = median(saturated[label, large])
        with_usual = median(saturated[label, usual])
        statement = f"Large weights put most of {label.lower()}'s outputs on its tails"
        measured = (
            f"{with_large:.0%} with weights {SCALES[-1]} times the usual size, and "
            f"{with_usual:.0%} with the usual ones."
        )
        checks.append(check(statement, with_large > 0.5, measured))
    trainable = {label: variants[label, large].replace(steps=SMALL.steps) for label in LABELS}
    return ClaimResult(
        checks=checks,
        setup=describe_setup(base, "Xavier weights."),
        plot=EvidencePlot(
            question="How many outputs are on a level tail?", points=plot_points(saturated)
        ),
        experiments=lab_settings(trainable),
    )
