"""What is said against ReLU's shape: no ceiling, no negative side, and a kink."""

import numpy as np
import torch
from torch import Tensor, nn

from actlab.guide.results import ClaimResult, EvidencePlot, check, median, plot_points
from actlab.guide.trials import (
    SEEDS,
    SMALL,
    describe_setup,
    each_activation,
    final_scores,
    lab_settings,
    linear_layers,
    pre_activations,
    shares,
    train_on_seeds,
    training_inputs,
    validation_inputs,
)
from actlab.measure.curve import slope
from actlab.run import Run

POWERS = range(5)  # of ten, by which the inputs are multiplied
UNITS_PER_INPUT = (1, 2, 4, 8)  # the widths of the layers whose inputs are worked out again
RECOVERED = 1e-6  # the largest error in an input that counts as worked out exactly
GRID_POINTS = 2001  # at which the fitted curve's slope is taken
DRAWN_EVERY = 5  # of those points, for the chart
JUST_OFF_ZERO = 1e-9


def unbounded() -> ClaimResult:
    """Feed trained networks ever larger inputs, and follow their last hidden layer's output."""
    variants = each_activation(SMALL, ["relu", "tanh"])
    largest = {}
    for label, runs in train_on_seeds(variants, weights=True).items():
        for power in POWERS:
            largest[label, power] = [_largest_output(run, 10**power) for run in runs]
    factor = 10 ** POWERS[-1]
    relu_usual = median(largest["ReLU", POWERS[0]])
    relu_scaled = median(largest["ReLU", POWERS[-1]])
    tanh_usual = median(largest["Tanh", POWERS[0]])
    tanh_scaled = median(largest["Tanh", POWERS[-1]])
    return ClaimResult(
        checks=[
            check(
                "ReLU's outputs grow in step with the inputs",
                relu_scaled / relu_usual > factor / 2,
                f"With inputs {factor:,} times too large, its largest goes from "
                f"{relu_usual:,.0f} to {relu_scaled:,.0f}.",
            ),
            check(
                "Tanh's stay put",
                tanh_scaled / tanh_usual < 2,
                f"Its largest goes from {tanh_usual:.3f} to {tanh_scaled:.3f}.",
            ),
        ],
        setup=describe_setup(SMALL, "Then unseen rows are scaled up."),
        plot=EvidencePlot(
            question="How large does the last hidden layer's output get?",
            along="inputs multiplied by 10 to the power of",
            scale="log",
            points=plot_points(largest),
        ),
        experiments=lab_settings(variants),
    )


@torch.no_grad()
def _largest_output(run: Run, factor: float) -> float:
    """The last hidden layer's largest output, when the inputs are multiplied by a factor."""
    *hidden_blocks, _ = run.model().children()
    outputs = nn.Sequential(*hidden_blocks)(validation_inputs(run) * factor)
    return float(outputs.abs().max())


def discards() -> ClaimResult:
    """Try to work a ReLU layer's inputs out again from its outputs, at several widths."""
    base = SMALL.replace(dataset="wine", depth=1, steps=0)
    inputs = base.split().inputs
    widths = [multiple * inputs for multiple in UNITS_PER_INPUT]
    runs = train_on_seeds({width: base.replace(width=width) for width in widths}, weights=True)
    recovered = {width: list(map(share_recovered, runs[width])) for width in widths}

    zeros = median(shares(runs[widths[-1]], "sparsity"))
    checks = [
        check("About half of all values are thrown away", 0.4 <= zeros <= 0.6, f"{zeros:.0%} are.")
    ]
    for size, width in (("narrow", widths[0]), ("wide", widths[-1])):
        share = median(recovered[width])
        measured = (
            f"From the outputs of {width} units, all {inputs} inputs can be worked out "
            f"again for {share:.0%} of the rows."
        )
        checks.append(check(f"So a {size} layer loses part of its input", share < 1, measured))
    return ClaimResult(
        checks=checks,
        setup=f"Data: wine. One layer, before any training. Medians of {SEEDS} seeds.",
        plot=EvidencePlot(
            question="How many rows can be rebuilt exactly from the outputs?",
            points=plot_points({("ReLU", f"{width} units"): recovered[width] for width in widths}),
        ),
    )


@torch.no_grad()
def share_recovered(run: Run) -> float:
    """The share of examples that can be worked out again from the first layer's outputs.

    Each active unit gives one linear equation for the inputs, and an inactive one gives none.
    """
    layer = linear_layers(run.model().double())[0]
    x = training_inputs(run).double()  # (examples, inputs)
    outputs = layer(x).relu()  # (examples, units)
    is_active = (outputs > 0)[..., None]  # (examples, units, 1)
    coefficients = layer.weight * is_active  # (examples, units, inputs)
    right_sides = (outputs - layer.bias)[..., None] * is_active  # (examples, units, 1)
    solved = (torch.linalg.pinv(coefficients) @ right_sides)[..., 0]  # (examples, inputs)
    errors = (solved - x).abs().amax(1)
    return float((errors < RECOVERED).double().mean())


def kink() -> ClaimResult:
    """Fit a sine wave with ReLU and with Swish, and look for jumps in the slope of each fit."""
    base = SMALL.replace(dataset="sine", depth=2, width=16, steps=600)
    variants = each_activation(base, ["relu", "swish"])
    runs = train_on_seeds(variants, weights=True)
    largest_jump = {}
    drawn = {}
    for label in variants:
        fits = [_fitted_slopes(run) for run in runs[label]]
        largest_jump[label] = median([float(slopes.diff().abs().max()) for _, slopes in fits])
        first_fit = torch.stack(fits[0], dim=1)  # (points, 2)
        for x, fitted_slope in first_fit[::DRAWN_EVERY].tolist():
            drawn[label, x] = fitted_slope

    _, relu_slopes = slope(torch.relu, torch.tensor([-JUST_OFF_ZERO, JUST_OFF_ZERO]))
    below, above = relu_slopes.tolist()
    with torch.no_grad():
        sums = np.ravel(
            [pre_activations(run.model(), training_inputs(run)) for run in runs["ReLU"]]
        )
    relu_score = median(final_scores(runs["ReLU"]))
    swish_score = median(final_scores(runs["Swish"]))
    return ClaimResult(
        checks=[
            check(
                "Its slope jumps at zero",
                above != below,
                f"It is {below:g} just below zero, and {above:g} just above.",
            ),
            check(
                "So the slope of what it learns jumps too",
                largest_jump["ReLU"] > 10 * largest_jump["Swish"],
                f"Fitted to a sine wave, by up to {largest_jump['ReLU']:.2g} between neighbouring "
                f"points. With Swish: {largest_jump['Swish']:.2g}.",
            ),
        ],
        aside=f"Of {sums.size:,} pre-activations, {int((sums == 0).sum())} were on the kink. The "
        f"fit has R² {relu_score:.3f} with ReLU and {swish_score:.3f} with Swish.",
        setup=describe_setup(base, "The chart shows the first seed."),
        plot=EvidencePlot(
            question="What is the slope of the fitted wave?",
            along="input",
            scale="plain",
            points=plot_points(drawn),
        ),
        experiments=lab_settings(variants),
    )


def _fitted_slopes(run: Run) -> tuple[Tensor, Tensor]:
    """A grid over a network's one input, and the slope of its output at each point."""
    x = training_inputs(run)
    grid = torch.linspace(float(x.min()), float(x.max()), GRID_POINTS, dtype=torch.float64)
    _, slopes = slope(run.model().double(), grid[:, None])
    return grid, slopes[:, 0]
