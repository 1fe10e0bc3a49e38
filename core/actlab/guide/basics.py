"""Why a network needs a curve, and why that curve needs a slope."""

import numpy as np
import torch
from torch import Tensor, nn

from actlab.guide.results import ClaimResult, EvidencePlot, check, median, plot_points
from actlab.guide.trials import (
    ROUNDING,
    SEEDS,
    SMALL,
    describe_setup,
    each_activation,
    final_scores,
    lab_settings,
    linear_layers,
    train_on_seeds,
    validation_inputs,
)
from actlab.run import Run
from actlab.settings.experiment import Experiment

DEPTHS = (1, 3, 9)  # hidden layers
CLEAR_LEAD = 0.1  # in accuracy
SPLITS = 10  # of the patients, whose validation parts are pooled
RISK_BANDS = 5  # into which the sigmoid's answer, from 0 to 1, is divided
CALIBRATED = 0.1  # the mean gap between a predicted chance and what happened, at most
NEWTON_STEPS = 8


def one_linear_map() -> ClaimResult:
    """Train linear and ReLU networks on two rings, and multiply the deepest ones' layers out."""
    base = SMALL.replace(dataset="circles", width=16)
    variants = {}
    for depth in DEPTHS:
        by_label = each_activation(base.replace(depth=depth), ["linear", "relu"])
        for label, experiment in by_label.items():
            variants[label, f"{depth} deep"] = experiment
    runs = train_on_seeds(variants, weights=True)
    scores = {key: final_scores(seed_runs) for key, seed_runs in runs.items()}

    shallow, deep = f"{DEPTHS[0]} deep", f"{DEPTHS[-1]} deep"
    linear_gap = max(map(gap_to_one_layer, runs["Linear", deep]))
    relu_gap = max(map(gap_to_one_layer, runs["ReLU", deep]))
    deep_linear_score = median(scores["Linear", deep])
    shallow_relu_score = median(scores["ReLU", shallow])
    return ClaimResult(
        checks=[
            check(
                f"{DEPTHS[-1]} linear layers multiply out to a single one",
                linear_gap < ROUNDING,
                f"Its answers differ from theirs by at most {linear_gap:.0e}. "
                f"With ReLU: by {relu_gap:.3g}.",
            ),
            check(
                "So depth cannot do what one bend does",
                deep_linear_score < shallow_relu_score - CLEAR_LEAD,
                f"On one ring inside another, {DEPTHS[-1]} linear layers get "
                f"{deep_linear_score:.0%} right, and one ReLU layer {shallow_relu_score:.0%}.",
            ),
        ],
        setup=f"Data: circles. Layers of {base.width} units, {base.steps} steps. "
        f"Medians of {SEEDS} seeds.",
        plot=EvidencePlot(
            question="How many unseen points does it get right?", points=plot_points(scores)
        ),
        experiments=lab_settings({label: variants[label, deep] for label in ("Linear", "ReLU")}),
    )


@torch.no_grad()
def gap_to_one_layer(run: Run) -> float:
    """The largest difference between a network and the product of its linear layers."""
    model = run.model().double()
    first, *later = linear_layers(model)
    weight: Tensor = first.weight
    bias: Tensor = first.bias
    for layer in later:
        weight = layer.weight @ weight
        bias = layer(bias)
    x = validation_inputs(run).double()
    return float((model(x) - nn.functional.linear(x, weight, bias)).abs().max())


def step_gradient() -> ClaimResult:
    """Train a step network and a sigmoid one, and count the weights that changed in each layer."""
    variants = each_activation(SMALL, ["step", "sigmoid"])
    untrained = {label: variant.replace(steps=0) for label, variant in variants.items()}
    starts = train_on_seeds(untrained, weights=True)
    runs = train_on_seeds(variants, frames=5, weights=True)

    hidden_names = [f"layer {number}" for number in range(1, SMALL.depth + 1)]
    moved = {}
    largest_gradient = {}
    for label in variants:
        by_seed = np.array(list(map(_shares_moved, starts[label], runs[label])))  # (seeds, layers)
        for index, name in enumerate([*hidden_names, "output"]):
            moved[label, name] = by_seed[:, index]
        largest_gradient[label] = max(
            run.recording.by_layer("grad_norm").max() for run in runs[label]
        )
    hidden_moved = max(moved["Step", name].max() for name in hidden_names)
    return ClaimResult(
        checks=[
            check(
                "No gradient reaches a hidden layer",
                largest_gradient["Step"] == 0,
                f"The largest seen was {largest_gradient['Step']:.2g}. "
                f"With sigmoid: {largest_gradient['Sigmoid']:.2g}.",
            ),
            check(
                "So the hidden weights never move",
                hidden_moved == 0,
                f"{hidden_moved:.0%} of them changed in {SMALL.steps} steps.",
            ),
        ],
        aside=f"The output layer has no step after it. It takes the step network to "
        f"{median(final_scores(runs['Step'])):.0%} accuracy; sigmoid reaches "
        f"{median(final_scores(runs['Sigmoid'])):.0%}.",
        setup=describe_setup(SMALL),
        plot=EvidencePlot(
            question="How many weights changed in training?", points=plot_points(moved)
        ),
        experiments=lab_settings(variants),
    )


def _shares_moved(start: Run, end: Run) -> list[float]:
    """For each linear layer, the share of its weights that differ between two runs."""
    pairs = zip(linear_layers(start.model()), linear_layers(end.model()), strict=True)
    return [float((before.weight != after.weight).float().mean()) for before, after in pairs]


def probability() -> ClaimResult:
    """Read one trained unit through a sigmoid and a step, and compare both with what happened."""
    splits = [_validation_logits(seed) for seed in range(SPLITS)]
    logits = torch.cat([split_logits for split_logits, _ in splits])
    outcomes = torch.cat([split_outcomes for _, split_outcomes in splits])
    chances = {
        "Sigmoid": logits.sigmoid(),
        "Step": (logits >= 0).double(),
        "What happened": outcomes,
    }
    bands = (chances["Sigmoid"] * RISK_BANDS).long().clamp(max=RISK_BANDS - 1)
    groups = [bands == band for band in bands.unique()]  # masks of patients, from low risk to high

    group_means = {}
    points = {}
    for label, chance in chances.items():
        group_means[label] = np.array([float(chance[group].mean()) for group in groups])
        for number, mean in enumerate(group_means[label], start=1):
            points[label, number] = mean
    sigmoid_error = np.abs(group_means["Sigmoid"] - group_means["What happened"]).mean()
    step_error = np.abs(group_means["Step"] - group_means["What happened"]).mean()
    share_wrong = float((chances["Step"] != outcomes).double().mean())
    return ClaimResult(
        checks=[
            check(
                "Sigmoid's answer is within 10 points of how often it comes true",
                sigmoid_error < CALIBRATED,
                f"Over {len(groups)} groups of patients, from low risk to high, it is off by "
                f"{100 * sigmoid_error:.0f} points on average.",
            ),
            check(
                "Step's answer is not",
                step_error >= CALIBRATED,
                f"It is off by {100 * step_error:.0f} points: always certain, and wrong about "
                f"{share_wrong:.0%} of patients.",
            ),
        ],
        setup="Data: diabetes. One unit learns who will fare worse than average, and both curves "
        f"read its sum. Unseen patients from {SPLITS} splits.",
        plot=EvidencePlot(
            question="What chance does each give, and what happened?",
            along="group of patients, from low risk to high",
            points=plot_points(points),
        ),
    )


def fitted_unit(x: Tensor, y: Tensor) -> Tensor:
    """The weights of one sigmoid unit with the least cross-entropy, by Newton's method."""
    weights = x.new_zeros(x.shape[1])
    for _ in range(NEWTON_STEPS):
        chances = torch.sigmoid(x @ weights)  # (examples,)
        gradient = x.T @ (chances - y)  # (inputs,)
        hessian = x.T * (chances * (1 - chances)) @ x  # (inputs, inputs)
        weights -= torch.linalg.solve(hessian, gradient)
    return weights


def _validation_logits(seed: int) -> tuple[Tensor, Tensor]:
    """One unit's sum for each unseen patient, and whether they fared worse than average."""

    def with_bias_column(x: np.ndarray) -> Tensor:
        return nn.functional.pad(torch.tensor(x).double(), (0, 1), value=1)

    def above_average(y: np.ndarray) -> Tensor:
        return torch.tensor(y.ravel() > 0).double()  # the targets are standardised

    split = Experiment(dataset="diabetes", seed=seed).split()
    weights = fitted_unit(with_bias_column(split.x_train), above_average(split.y_train))
    return with_bias_column(split.x_val) @ weights, above_average(split.y_val)
