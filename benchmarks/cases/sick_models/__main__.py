"""Train each sick model of a set and its twin, print the scores and check `cured_at`."""

import argparse
import sys
import time
import warnings
from importlib import import_module

import torch

from . import Case, plain_train

SEEDS = (0, 1, 2)
MARGIN = 0.05


def scores(case: Case, sick: bool) -> list[float]:
    setups = (case.make(seed, sick) for seed in SEEDS)
    return [setup.test(plain_train(setup)) for setup in setups]


def check(case: Case) -> bool:
    """Print the case's row, and return whether it is valid and its figure follows the rule."""
    chance = case.make(0, False).test.chance
    start = time.process_time()
    sick, twin = scores(case, True), scores(case, False)
    seconds = (time.process_time() - start) / (2 * len(SEEDS))
    rule = round(chance + 0.9 * (min(twin) - chance), 2)
    valid = max(sick) + MARGIN <= case.cured_at < min(twin)
    follows = abs(rule - case.cured_at) < 0.015  # other hardware may round the other way
    sick_text, twin_text = (" ".join(f"{score:5.2f}" for score in row) for row in (sick, twin))
    print(
        f"{case.name:24} sick {sick_text}  twin {twin_text}  chance {chance:5.2f}  "
        f"rule {rule:.2f}  cured_at {case.cured_at:.2f}  {seconds:.2f} s"
        f"{'' if valid else '  INVALID'}{'' if follows else '  OFF THE RULE'}",
        flush=True,
    )
    return valid and follows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["tuning", "held_out"])
    parser.add_argument("names", nargs="*", help="the cases to train (default: all)")
    args = parser.parse_args()
    cases = {case.name: case for case in import_module(f".{args.set}", __package__).CASES}
    if unknown := sorted(set(args.names) - set(cases)):
        parser.error(f"no such case: {', '.join(unknown)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using a target size")  # the broadcast is the fault
    passed = [check(cases[name]) for name in args.names or cases]
    print(f"{sum(passed)} of {len(passed)} cases pass")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
