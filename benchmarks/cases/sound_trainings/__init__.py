"""Fifty-two sound trainings, in which a diagnosis should find no problem.

Seed torch, then call `case.build()` for `(model, optimizer, train)`. `train()` returns whether the
training did what it should, by a plain measure of its own. The labels are model-labelled: the cases
were written without sight of any diagnosis, and kept by that measure alone, on seeds 0, 1 and 2.
"""

from benchmarks.cases.sound_trainings import (
    fine_tunes,
    generative,
    objectives,
    reinforcement,
    supervised,
)

CASES = (
    *fine_tunes.CASES,
    *reinforcement.CASES,
    *generative.CASES,
    *objectives.CASES,
    *supervised.CASES,
)
