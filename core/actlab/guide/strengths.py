"""What is said for ReLU: it is sparse, cheap, good on new examples, and easy to prune."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from actlab.guide import profiles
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
    shares,
    train_on_seeds,
    training_inputs,
    validation_inputs,
)
from actlab.run import Run
from actlab.settings import activations

RIVALS = ("relu", "sigmoid", "tanh")
DATASETS = ("digits", "breast_cancer", "spirals")
RATES = (0.003, 0.02, 0.1)  # each activation gets the best of these
SCORE_TIE_MARGIN = 0.01  # accuracies that differ by no more count as equal


def sparse() -> ClaimResult:
    """Count the outputs that are exactly zero, before and after training."""
    variants = each_activation(SMALL, RIVALS)
    frames = {"at the start": 0, "after training": -1}
    zeros = {}
    for label, runs in train_on_seeds(variants).items():
        for when, frame in frames.items():
            zeros[label, when] = shares(runs, "sparsity", frame)

    checks = []
    for when in frames:
        share = median(zeros["ReLU", when])
        statement = f"40 to 60% of ReLU's outputs are zero {when}"
        checks.append(check(statement, 0.4 <= share <= 0.6, f"{share:.0%} are."))
    others = max(by_seed.max() for (label, _), by_seed in zeros.items() if label != "ReLU")
    checks.append(
        check("None of sigmoid's or tanh's are", others == 0, f"At most {others:.1%} are.")
    )
    return ClaimResult(
        checks=checks,
        setup=describe_setup(SMALL),
        plot=EvidencePlot(question="How many outputs are exactly zero?", points=plot_points(zeros)),
        experiments=lab_settings(variants),
    )


def cheap() -> ClaimResult:
    """Time each activation on this computer, beside the matrix products of the layer it is in."""
    names = (*RIVALS, "swish")
    passes = {activations.label(name): profiles.forward_and_backward(name) for name in names}
    costs = profiles.nanoseconds(passes | {"sums": _weighted_sums()})
    sums_cost = costs.pop("sums")
    relu_cost = costs["ReLU"]
    saved = 1 - (sums_cost + relu_cost) / (sums_cost + costs["Sigmoid"])

    checks = []
    for label, cost in costs.items():
        if label != "ReLU":
            measured = f"{label} takes {cost / relu_cost:.1f} times as long."
            checks.append(check(f"It is quicker than {label}", relu_cost < cost, measured))
    bars = {(label, "the activation alone"): cost for label, cost in costs.items()}
    return ClaimResult(
        checks=checks,
        aside=f"A layer of {profiles.UNITS} units also spends {sums_cost:.1f} ns a value on its "
        f"weighted sums, so changing from sigmoid to ReLU saves {saved:.0%} of its time.",
        setup=f"Forward and backward over {profiles.ROWS * profiles.UNITS:,} values, on one core "
        f"of this computer. The best of {profiles.ROUNDS} rounds.",
        plot=EvidencePlot(
            question="How many nanoseconds does one value take?",
            scale="plain",
            points=plot_points(bars),
        ),
    )


def _weighted_sums() -> Callable[[], object]:
    """A layer's three matrix products: its sums, and the gradients of its inputs and weights."""
    x = torch.ones(profiles.ROWS, profiles.UNITS)
    weight = torch.eye(profiles.UNITS)
    return lambda: (x @ weight.T, x @ weight, x.T @ x)


def generalises() -> ClaimResult:
    """Compare validation accuracy on three data sets, with each activation at its best rate."""
    base = SMALL.replace(steps=400)
    by_label = each_activation(base, RIVALS)
    variants = {}
    for dataset in DATASETS:
        for label, experiment in by_label.items():
            for rate in RATES:
                variants[label, dataset, rate] = experiment.replace(dataset=dataset, lr=rate)
    scores = {key: final_scores(runs) for key, runs in train_on_seeds(variants).items()}

    def best(label: str, dataset: str) -> tuple[str, str, float]:
        keys = [(label, dataset, rate) for rate in RATES]
        return max(keys, key=lambda key: median(scores[key]))

    checks = []
    best_scores = {}
    for dataset in DATASETS:
        title = dataset.replace("_", " ")
        for label in by_label:
            best_scores[label, title] = scores[best(label, dataset)]
        relu, sigmoid, tanh = (median(best_scores[label, title]) for label in by_label)
        statement = f"On {title} it is best, or within a point"
        measured = f"ReLU {relu:.1%}, sigmoid {sigmoid:.1%}, tanh {tanh:.1%}."
        checks.append(check(statement, relu >= max(sigmoid, tanh) - SCORE_TIE_MARGIN, measured))
    return ClaimResult(
        checks=checks,
        setup=f"{base.depth} layers of {base.width} units, {base.steps} steps. Each gets the "
        f"best of {len(RATES)} learning rates. Medians of {SEEDS} seeds.",
        plot=EvidencePlot(
            question="How many unseen rows does it get right?", points=plot_points(best_scores)
        ),
        experiments=lab_settings({label: variants[best(label, DATASETS[0])] for label in by_label}),
    )


class PruningEffect(NamedTuple):
    """What cutting out the dead units did, in counts of examples over all seeds."""

    examples: int
    changed_outputs: int
    changed_classes: int


def pruning() -> ClaimResult:
    """Cut the dead units out of trained networks, and compare the outputs before and after."""
    base = SMALL.replace(lr=0.05)  # large enough to kill units, and small enough to learn
    runs = train_on_seeds({"ReLU": base}, weights=True)["ReLU"]
    training = _pruning_effect(runs, training_inputs)
    validation = _pruning_effect(runs, validation_inputs)
    on_validation = (
        f"The output changed on {validation.changed_outputs} of {validation.examples:,} rows, and "
        f"the predicted digit on {validation.changed_classes}. "
    )
    if validation.changed_outputs:
        on_validation += "A new row can wake a unit that no training row did."
    dead = np.array([run.recording.by_layer("dead")[-1] for run in runs])  # (seeds, layers)
    bars = {("ReLU", f"layer {index + 1}"): by_seed for index, by_seed in enumerate(dead.T)}
    return ClaimResult(
        checks=[
            check(
                "Nothing changes on the training rows",
                training.changed_outputs == 0,
                f"With {median(shares(runs, 'dead')):.0%} of the units cut out, the output changed "
                f"on {training.changed_outputs} of {training.examples:,} rows.",
            ),
            check("Nothing changes on unseen rows", validation.changed_outputs == 0, on_validation),
        ],
        setup=describe_setup(
            base, f"A learning rate of {base.lr}. Rows are counted over all seeds."
        ),
        plot=EvidencePlot(question="How many units were cut out?", points=plot_points(bars)),
        experiments=lab_settings({"ReLU": base}),
    )


@torch.no_grad()
def pruned(run: Run) -> nn.Module:
    """The network in float64, with its dead units cut out of the weight matrices."""
    model = run.model().double()
    layers = linear_layers(model)
    for index, dead_units in enumerate(run.dead_units.values()):
        layer, next_layer = layers[index], layers[index + 1]
        alive = [unit for unit in range(layer.out_features) if unit not in dead_units]
        layer.weight = nn.Parameter(layer.weight[alive])
        layer.bias = nn.Parameter(layer.bias[alive])
        next_layer.weight = nn.Parameter(next_layer.weight[:, alive])
    return model


@torch.no_grad()
def _pruning_effect(runs: Sequence[Run], inputs_of: Callable[[Run], Tensor]) -> PruningEffect:
    whole_outputs, pruned_outputs = [], []
    for run in runs:
        x = inputs_of(run).double()
        whole_outputs.append(run.model().double()(x))
        pruned_outputs.append(pruned(run)(x))
    before, after = torch.cat(whole_outputs), torch.cat(pruned_outputs)  # (examples, classes)
    return PruningEffect(
        examples=len(before),
        changed_outputs=int(((before - after).abs().amax(1) > ROUNDING).sum()),
        changed_classes=int((before.argmax(1) != after.argmax(1)).sum()),
    )
