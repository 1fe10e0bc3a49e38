"""Write cases with blunt faults, one JSON object a line.

    python -m benchmarks.cases.injected_faults.blunt FOLDER/held_out.jsonl --seed 1
    python -m benchmarks.cases.injected_faults.blunt FOLDER/tuning.jsonl --seed 2

FOLDER is this file's folder.

A sick case is a random network with one fault injected. It is kept if, on three seeds, the twin
without the fault learns and the sick one fails in the way that its family names. The labels
are model-labelled: they come from this model-written script. Never tune rules on held_out.jsonl.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

import torch

from benchmarks.cases.injected_faults.families import FAMILIES, Family
from benchmarks.cases.injected_faults.observe import Observed
from testbed import plain

Case = dict[str, Any]

SEEDS = (0, 1, 2)
ATTEMPTS = 24  # candidates for one case before it is left out
ATTEMPTS_PER_DATASET = 3  # so that hard sets are not crowded out by easy ones
FAILS_BELOW = 0.6  # of the way from chance to a good score
CURE_MARGIN = 0.05  # a cure may fall this far short of the twin

# For each data set, the score of a guess and that of a network that has learnt.
CHANCE_AND_GOOD = {
    "digits": (0.1, 0.88),
    "wine": (0.4, 0.88),
    "breast_cancer": (0.63, 0.92),
    "diabetes": (0.0, 0.25),
    "circles": (0.5, 0.93),
    "moons": (0.5, 0.93),
    "spirals": (0.5, 0.9),
    "xor": (0.5, 0.92),
    "blobs": (1 / 3, 0.93),
    "abs": (0.0, 0.9),
    "sine": (0.0, 0.85),
}


def label(family: Family, twin: plain.Settings, fault: plain.Settings) -> Case | None:
    """The case, or None from the first seed that disqualifies it."""
    chance, good = CHANCE_AND_GOOD[twin["dataset"]]
    settings = twin | fault
    scores, twin_scores = [], []
    for seed in SEEDS:
        if fault:
            sick = plain.fit(settings, seed)
            if sick.score >= chance + FAILS_BELOW * (good - chance):
                return None
            if not family.confirm(Observed(settings, seed, sick)):
                return None
            scores.append(max(0.0, sick.score))
        twin_scores.append(plain.train(twin, seed))
        if twin_scores[-1] < good:
            return None
    return {
        "family": family.name,
        "settings": settings,
        "fault": [field for field, value in fault.items() if twin.get(field) != value],
        "verdict": family.verdict,
        "score": round(mean(scores or twin_scores), 3),
        "twin_score": round(mean(twin_scores), 3),
        "cured_at": round(min(good, mean(twin_scores) - CURE_MARGIN), 3),
    }


def find_case(seed: int, number: int) -> Case | None:
    """One case of the family whose turn it is. It depends on the two arguments alone."""
    family = FAMILIES[number % len(FAMILIES)]
    random = Random(f"{seed}/{number}")
    for _ in range(ATTEMPTS // ATTEMPTS_PER_DATASET):
        dataset = random.choice(family.networks.datasets)
        for _ in range(ATTEMPTS_PER_DATASET):
            twin = family.networks.draw(random, dataset)
            if case := label(family, twin, family.fault(random, twin)):
                return case
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Write labelled diagnosis cases.")
    parser.add_argument("path", type=Path, help="the .jsonl file to write")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=6, help="cases to look for in each family")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    verdicts: Counter[str] = Counter()
    numbers = range(arguments.rounds * len(FAMILIES))
    with (
        ProcessPoolExecutor(
            arguments.workers, initializer=partial(torch.set_num_threads, 1)
        ) as pool,
        arguments.path.open("w", encoding="utf-8") as file,
    ):
        for case in filter(None, pool.map(partial(find_case, arguments.seed), numbers)):
            print(json.dumps(case), file=file, flush=True)
            verdicts[case["verdict"]] += 1
    print(f"{verdicts.total()} cases: {dict(verdicts)}")


if __name__ == "__main__":
    main()
