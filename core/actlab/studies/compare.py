"""Runs that differ in a few settings, trained together."""

from collections.abc import Iterable
from typing import Any

from actlab.experiment import Experiment
from actlab.runs.run import Run
from actlab.studies.grid import MAX_COMPARED, Grid
from actlab.studies.spread import Chunk, chunks, cores, spread
from actlab.studies.train import train_together


def compare(experiment: Experiment, *, own_init: bool = False, **axes: Iterable[Any]) -> list[Run]:
    """One run for each combination of the given settings, the last varying fastest.

    Runs with the same seed see the same batches. With `own_init`, each activation gets the
    initialisation that suits it.
    """
    grid = Grid(experiment, axes, most=MAX_COMPARED, own_init=own_init)
    runs: dict[int, Run] = {}
    for done in spread(_train, chunks(enumerate(grid), most=-(-len(grid) // cores()))):
        runs |= done
    return [runs[index] for index in range(len(grid))]


def _train(chunk: Chunk) -> dict[int, Run]:
    return dict(zip(chunk, train_together(list(chunk.values())), strict=True))
