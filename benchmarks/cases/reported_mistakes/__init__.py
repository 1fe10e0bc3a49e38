"""Forty-eight publicly reported mistakes, each rebuilt broken and with its fix.

Seed torch, then call `case.build(fixed)` for `(model, optimizer, train)`. `train()` runs the loop
and returns accuracy or R². An overfitting case's `train` takes `log`, and calls it with validation
figures.

Each case's docstring cites its report, some of which concern other frameworks. The data and sizes
are stand-ins, chosen so that the mistake shows, and the labels are model-labelled.
"""

from benchmarks.cases.reported_mistakes import (
    architecture,
    data,
    initialisation,
    learning_rates,
    loops,
    losses,
    regularisation,
)

CASES = (
    *data.CASES,
    *losses.CASES,
    *loops.CASES,
    *regularisation.CASES,
    *architecture.CASES,
    *initialisation.CASES,
    *learning_rates.CASES,
)
