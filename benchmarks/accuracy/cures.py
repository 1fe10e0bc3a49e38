"""Whether the top fix cures a user's own sick model: on a new seed, and on rows that no trial saw.

python -m benchmarks.accuracy.cures tuning|held_out [--watch] [NAME ...]
"""

import argparse
import importlib
import math
import os
import tempfile
import time
from collections import defaultdict

import torch
from torch import nn

import actlab
from benchmarks.cases.sick_models import Case, Setup, plain_train

NEW_SEED = 7  # the trials use 0, 1 and 2


def task_of(setup: Setup) -> actlab.Task:
    model, data, loss, step, optimizer, steps, _ = setup
    return actlab.Task(model, data, loss, optimizer, steps, step=step)


def sick_run(case: Case, watched: bool) -> actlab.Run:
    setup = case.make(0, True)
    if not watched:
        return actlab.train(task_of(setup))
    try:
        with actlab.watch(setup.model, quiet=True) as run:
            plain_train(setup)
    except RuntimeError:  # binary cross-entropy refuses a NaN
        pass
    return run


def pasted(case: Case, code: str) -> float | None:
    """The score of the plain loop with the fix's lines in it, unless they ask for an edit."""
    if "\n# In " in code or "# Train for" in code:
        return None
    setup = case.make(NEW_SEED, True)
    names = {"torch": torch, "nn": nn, "model": setup.model, "optimizer": setup.optimizer}
    try:
        exec(code, names)
        if "loss_fn" in names:
            setup = setup._replace(loss=names["loss_fn"], step=None)
        return setup.test(plain_train(setup._replace(optimizer=names["optimizer"])))
    except RuntimeError:
        return -math.inf


def examine(case: Case, *, watched: bool, list_fixes: bool) -> dict[str, bool]:
    """Tries fixes for one case and prints the result.

    Returns whether it was cured, under each of the groups that it counts in.
    """
    run = sick_run(case, watched)
    began = time.perf_counter()
    fixes = actlab.try_fixes(run, progress=lambda done, total: None)
    seconds = time.perf_counter() - began
    best = fixes[0]
    setup = case.make(NEW_SEED, True)
    score = setup.test(actlab.train(task_of(setup).replace(**best.changes)).model())
    cured = score >= case.cured_at
    pasted_score = pasted(case, best.code)
    print(
        f"{'cured ' if cured else 'MISSED'} {case.name}: {case.fault} → {run.verdict} → "
        f"{best.label}{'' if best.works else ' (not proven)'}; {score:.2f} for "
        f"{case.cured_at}, pasted {pasted_score and round(pasted_score, 2)}, {seconds:.0f} s",
        flush=True,
    )
    if list_fixes:
        for fix in fixes:
            print(f"    {fix.val_score:.3f} {fix.works} {fix.verdict} {fix.label} {fix.note}")

    cured_by_group = {case.build: cured, "cases": cured}
    if best.works:
        cured_by_group["claimed"] = cured
    if pasted_score is not None:
        cured_by_group["pasted"] = pasted_score >= case.cured_at
    return cured_by_group


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", choices=["tuning", "held_out"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--watch", action="store_true", help="start from a watched run")
    options = parser.parse_intermixed_args()
    os.environ["ACTLAB_HOME"] = tempfile.mkdtemp()
    torch.set_num_threads(1)
    cases = importlib.import_module(f"benchmarks.cases.sick_models.{options.cases}").CASES
    if options.names:
        cases = [case for case in cases if case.name in options.names]

    results_by_group = defaultdict(list)
    for case in cases:
        cured_by_group = examine(case, watched=options.watch, list_fixes=bool(options.names))
        for group, cured in cured_by_group.items():
            results_by_group[group].append(cured)
    for group, results in results_by_group.items():
        print(f"{group}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    main()
