"""Whether the top fix cures a user's own sick model: on a new seed, and on rows that no trial saw.

python -m benchmarks.accuracy.cures tuning|held_out [--watch] [NAME ...]
"""

import argparse
import importlib
import math
import os
import tempfile
import time
from collections import Counter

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


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", choices=["tuning", "held_out"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--watch", action="store_true", help="start from a watched run")
    options = parser.parse_intermixed_args()
    os.environ["ACTLAB_HOME"] = tempfile.mkdtemp()
    torch.set_num_threads(1)
    counts, cases = (
        Counter[str](),
        importlib.import_module(f"benchmarks.cases.sick_models.{options.cases}"),
    )
    for case in (c for c in cases.CASES if c.name in (options.names or [c.name])):
        run, began = sick_run(case, options.watch), time.perf_counter()
        fixes = actlab.try_fixes(run, progress=lambda done, total: None)
        seconds, best, setup = time.perf_counter() - began, fixes[0], case.make(NEW_SEED, True)
        score = setup.test(actlab.train(task_of(setup).replace(**best.changes)).model())
        cured, by_hand = score >= case.cured_at, pasted(case, best.code)
        counts.update([case.build, "cases"] + [f"{case.build} cured", "cured"] * cured)
        counts.update(["claimed"] * best.works + ["claimed cured"] * (best.works and cured))
        if by_hand is not None:
            counts.update(["pasted"] + ["pasted cured"] * (by_hand >= case.cured_at))
        print(
            f"{'cured ' if cured else 'MISSED'} {case.name}: {case.fault} → {run.verdict} → "
            f"{best.label}{'' if best.works else ' (not proven)'}; {score:.2f} for "
            f"{case.cured_at}, pasted {by_hand and round(by_hand, 2)}, {seconds:.0f} s",
            flush=True,
        )
        for fix in fixes if options.names else ():
            print(f"    {fix.val_score:.3f} {fix.works} {fix.verdict} {fix.label} {fix.note}")
    for group in [name for name in counts if "cured" not in name]:
        print(f"{group}: {counts[f'{group} cured'.removeprefix('cases ')]} of {counts[group]}")


if __name__ == "__main__":
    main()
