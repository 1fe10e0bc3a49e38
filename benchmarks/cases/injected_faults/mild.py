"""Write cases with mild faults, one JSON object a line.

    python -m benchmarks.cases.injected_faults.mild FOLDER/mild_tuning.jsonl --seed 1
    python -m benchmarks.cases.injected_faults.mild FOLDER/mild_held_out.jsonl --seed 2

FOLDER is this file's folder.

A case is a random network with one setting changed. It is kept if, on three seeds, the twin without
the fault learns well, while the sick one ends at least 10 points behind it, shows the mechanism
that its family names, and on average is clearly better than chance. The labels are model-labelled:
they come from this model-written script. Never tune rules on mild_held_out.jsonl.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

import torch

from benchmarks.cases.injected_faults import observe
from benchmarks.cases.injected_faults.blunt import CHANCE_AND_GOOD, SEEDS, Case
from benchmarks.cases.injected_faults.networks import (
    ADAPTIVE,
    CENTRED,
    CURVES,
    DESCENT,
    NONLINEAR,
    RECTIFIERS,
    SMOOTH,
    UNAIDED,
    UNBOUNDED,
    Networks,
)
from benchmarks.cases.injected_faults.observe import Observed
from testbed import plain

MIN_GAP = 0.1  # the least by which the sick network trails its twin, and beats chance
MIN_PROGRESS = 0.25  # of the way from chance to the twin, at least
ATTEMPTS = 30  # networks for one case before it is left out
LEVELS_TRIED = 4  # strengths of the fault to try on one network


@dataclass(frozen=True)
class Family:
    """One kind of mild fault. Its `networks.datasets` serve the rounds that are not on digits."""

    name: str
    verdicts: tuple[str, ...]
    networks: Networks
    field: str
    levels: Sequence[Any]  # from the mildest to the harshest
    confirm: Callable[[Observed], bool] = observe.finite
    relative: bool = False  # a level multiplies the twin's value
    digits: bool = True


def ladder(first: float, last: float, rungs: int = 24) -> list[float]:
    """Evenly spaced on a log scale, to two significant figures."""
    return [rounded(first * (last / first) ** (rung / (rungs - 1))) for rung in range(rungs)]


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def loud(run: Observed) -> bool:
    return run.born.loss > 25


def half_off(run: Observed) -> bool:
    return run.final.off >= 0.5 and run.final.loss < 10


def born_quiet(run: Observed) -> bool:
    """A layer starts almost silent and never recovers. On digits, odd rows wake most units once."""
    return run.born.on < 0.05 and (half_off(run) or run.final.on < 0.1)


def half_pinned(run: Observed) -> bool:
    return run.final.pinned >= 0.5


def pinned_and_growing(run: Observed) -> bool:
    """Both verdicts hold: units sit on their tails, and the gradient grows on its way back."""
    return run.final.pinned >= 0.3 and run.born.fading > 2


def fading(run: Observed) -> bool:
    return run.born.fading < 0.1


OTHER_DATASETS = (*NONLINEAR, "moons", "wine")
ADAM = ("adam", "adamw")
PLAIN_NETWORKS = Networks(OTHER_DATASETS, (*UNBOUNDED, "tanh"), depths=(2, 4), extras=UNAIDED)

FAMILIES = (
    Family(
        "loud start",
        ("exploding_gradients",),
        Networks(OTHER_DATASETS, ("relu", "leaky_relu", *SMOOTH), ADAM, (4, 7), extras=("widths",)),
        "init_scale",
        ladder(2, 12),
        loud,
    ),
    Family(
        "relu on the logits",
        ("output_activation",),
        Networks(("wine", "blobs"), RECTIFIERS, ADAM, (3, 7), also={"lr": (0.01, 0.02)}),
        "output",
        ("relu",),
    ),
    Family(
        "sigmoid a little too deep",
        ("vanishing_gradients",),
        Networks((*NONLINEAR, "wine", "blobs"), CENTRED, ADAPTIVE, (4, 6), extras=UNAIDED),
        "activation",
        ("sigmoid",),
        fading,
    ),
    Family(
        "steps a little small",
        ("slow_learning",),
        PLAIN_NETWORKS,
        "lr",
        ladder(0.2, 0.003),
        observe.sound,
        relative=True,
    ),
    Family(
        "steps kill most units",
        ("dying_units",),
        Networks(OTHER_DATASETS, ("relu",), ADAPTIVE, (2, 5), extras=("widths",)),
        "lr",
        ladder(0.03, 0.5),
        half_off,
    ),
    Family(
        "steps saturate",
        ("saturation",),
        Networks(OTHER_DATASETS, ("tanh",), ADAPTIVE, (3, 6), extras=("widths",)),
        "lr",
        ladder(0.03, 0.5),
        half_pinned,
    ),
    Family(
        "weights a little large",
        ("saturation", "exploding_gradients"),
        Networks(OTHER_DATASETS, ("tanh",), depths=(3, 6), extras=("widths",)),
        "init_scale",
        ladder(2.5, 14),
        pinned_and_growing,
    ),
    Family(
        "weights a little small",
        ("vanishing_gradients",),
        Networks(OTHER_DATASETS, (*CENTRED, *RECTIFIERS), DESCENT, (4, 6), extras=("widths",)),
        "init_scale",
        ladder(0.7, 0.15),
        fading,
    ),
    Family(
        "bias leaves many units off",
        ("dying_units",),
        Networks(OTHER_DATASETS, ("relu", "relu", "relu6"), depths=(2, 4), extras=("widths",)),
        "bias",
        ladder(-0.4, -4),
        born_quiet,
    ),
    Family(
        "too much dropout",
        ("over_regularised",),
        Networks(OTHER_DATASETS, (*UNBOUNDED, "tanh"), depths=(2, 5), extras=("widths", "mixed")),
        "dropout",
        (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95),
    ),
    Family(
        "too much weight decay",
        ("over_regularised",),
        Networks(OTHER_DATASETS, optimizers=(*DESCENT, "adam", "adam", "rmsprop"), depths=(2, 4)),
        "weight_decay",
        ladder(0.02, 0.8),
    ),
    Family(
        "a few steps only",
        ("slow_learning",),
        PLAIN_NETWORKS,
        "steps",
        (120, 100, 80, 60, 50, 40, 30, 25, 20, 15),
        observe.sound,
    ),
    Family(
        "clipping a little tight",
        ("slow_learning",),
        Networks(OTHER_DATASETS, (*UNBOUNDED, "tanh"), DESCENT, (2, 4), extras=UNAIDED),
        "clip",
        ladder(0.3, 0.003),
        observe.sound,
    ),
    Family(
        "raw data",
        ("unscaled_data",),
        Networks(("wine", "wine", "breast_cancer"), depths=(1, 4), extras=UNAIDED),
        "normalize",
        (False,),
        digits=False,
    ),
    Family(
        "squashing output",
        ("output_activation",),
        Networks(CURVES, optimizers=(*DESCENT, "adam"), depths=(2, 4), extras=UNAIDED),
        "output",
        ("tanh", "sigmoid"),
    ),
)


def label(family: Family, twin: plain.Settings, random: Random) -> Case | None:
    """A case on this network, from a search by halves for a level that is neither mild nor fatal.

    Each level is dropped at the first seed that disqualifies it.
    """
    chance, good = CHANCE_AND_GOOD[twin["dataset"]]
    twin_score = cache(partial(plain.train, twin))
    levels = family.levels
    for _ in range(LEVELS_TRIED):
        if not levels:
            break
        at = int(random.triangular(0, len(levels)))
        value = rounded(levels[at] * twin[family.field]) if family.relative else levels[at]
        settings = twin | {family.field: value}
        scores: list[float] = []
        for seed in SEEDS:
            if twin_score(seed) < good:
                return None
            sick = plain.fit(settings, seed)
            scores.append(sick.score)
            twin_mean = mean(map(twin_score, SEEDS[: len(scores)]))
            if sick.diverged or mean(scores) < chance + max(
                MIN_GAP, MIN_PROGRESS * (twin_mean - chance)
            ):
                levels = levels[:at]
                break
            behind = sick.score <= twin_score(seed) - MIN_GAP
            if not (behind and family.confirm(Observed(settings, seed, sick))):
                levels = levels[at + 1 :]
                break
        else:
            return {
                "family": family.name,
                "settings": settings,
                "fault": [family.field],
                "verdicts": family.verdicts,
                "score": round(mean(scores), 3),
                "twin_score": round(twin_mean, 3),
            }
    return None


def find_case(seed: int, number: int) -> Case | None:
    """One case of the family whose turn it is. It depends on the two arguments alone."""
    turn, index = divmod(number, len(FAMILIES))
    family = FAMILIES[index]
    random = Random(f"mild/{seed}/{number}")
    on_digits = family.digits and (turn + index) % 2 == 0
    for _ in range(ATTEMPTS):
        dataset = "digits" if on_digits else random.choice(family.networks.datasets)
        if case := label(family, family.networks.draw(random, dataset), random):
            return case
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Write labelled cases with mild faults.")
    parser.add_argument("path", type=Path, help="the .jsonl file to write")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=9, help="cases to look for in each family")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    families: Counter[str] = Counter()
    numbers = range(arguments.rounds * len(FAMILIES))
    with arguments.path.open("w", encoding="utf-8") as file:
        for case in filter(None, map(partial(find_case, arguments.seed), numbers)):
            print(json.dumps(case), file=file, flush=True)
            families[case["family"]] += 1
    print(f"{families.total()} cases: {dict(families)}")


if __name__ == "__main__":
    main()
