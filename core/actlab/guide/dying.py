"""Three ways to kill ReLU units, and whether a leak or Swish saves them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from actlab.guide.results import Check, ClaimResult, EvidencePlot, check, median, plot_points
from actlab.guide.trials import (
    SEEDS,
    SMALL,
    describe_setup,
    each_activation,
    final_scores,
    lab_settings,
    shares,
    train_on_seeds,
)
from actlab.run import Run
from actlab.settings import activations
from actlab.settings.experiment import Experiment

HEALTHY = SMALL.replace(depth=5)
WINE = SMALL.replace(dataset="wine", optimizer="sgd")
WINE_WITH_ADAM = WINE.replace(optimizer="adam")
MARGIN = 0.05  # by which two medians must differ, as a share of the units or of the examples
CLEARLY = f"A difference counts if every seed shows it, and it is over {100 * MARGIN:.0f} points."


class FaultAndControl(NamedTuple):
    """An experiment with one fault, and the same experiment without it."""

    faulty: Experiment
    control: Experiment


BAD_STARTS = {
    "A bias of −1": FaultAndControl(HEALTHY.replace(bias=-1), HEALTHY),
    "A bias of −3": FaultAndControl(HEALTHY.replace(bias=-3), HEALTHY),
    "Weights × 10": FaultAndControl(HEALTHY.replace(init_scale=10), HEALTHY),
}
RAW_INPUTS = {
    "Raw inputs, SGD": FaultAndControl(WINE.replace(normalize=False), WINE),
    "Raw inputs, Adam": FaultAndControl(WINE_WITH_ADAM.replace(normalize=False), WINE_WITH_ADAM),
}
LARGE_STEPS = {
    "A rate of 0.1": FaultAndControl(HEALTHY.replace(lr=0.1), HEALTHY),
    "A rate of 0.3": FaultAndControl(HEALTHY.replace(lr=0.3), HEALTHY),
}
TO_RESCUE = ("A bias of −1", "A bias of −3", *RAW_INPUTS, "A rate of 0.1")
RECTIFIERS = ("relu", "leaky_relu", "swish")  # ReLU, and the two that may rescue it
NO_FAULT = "ReLU without the fault"


def clearly_more(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether the first values are larger on every seed, and by a margin in the median."""
    return bool((values > others).all()) and median(values) > median(others) + MARGIN


def bad_start() -> ClaimResult:
    setup = describe_setup(HEALTHY, "Without the fault: He weights and no bias.")
    return _count_deaths(BAD_STARTS, setup)


def unscaled() -> ClaimResult:
    setup = describe_setup(WINE, "Without the fault: standardised inputs.")
    return _count_deaths(RAW_INPUTS, setup)


def large_steps() -> ClaimResult:
    setup = describe_setup(HEALTHY, f"Adam; without the fault, at {HEALTHY.lr}.")
    return _count_deaths(LARGE_STEPS, setup)


def _count_deaths(faults: Mapping[str, FaultAndControl], setup: str) -> ClaimResult:
    """Compare the share of dead units with each fault and without it."""
    # An experiment is its own key, so a control that several faults share is trained once.
    runs = train_on_seeds({variant: variant for pair in faults.values() for variant in pair})
    checks = []
    dead = {}
    for name, (faulty, control) in faults.items():
        dead["ReLU", name] = with_fault = shares(runs[faulty], "dead")
        dead[NO_FAULT, name] = without_fault = shares(runs[control], "dead")
        measured = (
            f"{median(with_fault):.0%} end up dead, against {median(without_fault):.0%} "
            f"without it. Accuracy: {median(final_scores(runs[faulty])):.0%} against "
            f"{median(final_scores(runs[control])):.0%}."
        )
        more_die = clearly_more(with_fault, without_fault)
        checks.append(check(f"{name}: more units die", more_die, measured))
    return ClaimResult(
        checks=checks,
        setup=f"{setup} {CLEARLY}",
        plot=EvidencePlot(question="How many units end up dead?", points=plot_points(dead)),
        experiments=lab_settings({name: pair.faulty for name, pair in faults.items()}),
    )


def rescue() -> ClaimResult:
    """Keep each fault, and see whether another rectifier scores better than ReLU does."""
    faults = BAD_STARTS | RAW_INPUTS | LARGE_STEPS
    variants = {}
    for name in TO_RESCUE:
        for label, experiment in each_activation(faults[name].faulty, RECTIFIERS).items():
            variants[label, name] = experiment
        variants[NO_FAULT, name] = faults[name].control
    runs = train_on_seeds(variants)
    scores = {key: final_scores(seed_runs) for key, seed_runs in runs.items()}
    worst_control = min(median(scores[NO_FAULT, name]) for name in TO_RESCUE)

    first_fault = TO_RESCUE[0]
    rescued = {}
    for label in map(activations.label, RECTIFIERS[1:]):
        rescued[f"{label}, {first_fault.lower()}"] = variants[label, first_fault]
    return ClaimResult(
        checks=[_check_rescue(name, runs) for name in TO_RESCUE],
        aside=f"Keeping ReLU and removing the fault gives {worst_control:.0%} or more in every "
        "case.",
        setup=f"Set-ups from the three claims above. Medians of {SEEDS} seeds; one that "
        f"blows up counts as 0. {CLEARLY}",
        plot=EvidencePlot(
            question="How many unseen rows does it get right?", points=plot_points(scores)
        ),
        experiments=lab_settings(rescued),
    )


def _check_rescue(fault: str, runs: Mapping[tuple[str, str], list[Run]]) -> Check:
    relu, *rescuers = map(activations.label, RECTIFIERS)
    relu_scores = final_scores(runs[relu, fault])
    helping = [
        label for label in rescuers if clearly_more(final_scores(runs[label, fault]), relu_scores)
    ]
    if not helping:
        answer = "Neither clearly does"
    elif len(helping) == 1:
        answer = f"{helping[0]} does"
    else:
        answer = "Both do"
    figures = ", ".join(_score_in_words(label, runs[label, fault]) for label in (relu, *rescuers))
    return check(f"{fault}: one of them helps", bool(helping), f"{answer}. {figures}.")


def _score_in_words(label: str, runs: Sequence[Run]) -> str:
    text = f"{label} {median(final_scores(runs)):.0%}"
    diverged = sum(run.status == "diverged" for run in runs)
    if diverged:
        text += f" ({diverged} of {SEEDS} seeds blew up)"
    return text
