"""Trains every combination of some settings: `compare` keeps the runs, and `sweep` and `stress`
keep only their outcomes.

Each combination is a *cell* of a `Grid`. A sweep logs its finished cells in a checkpoint file, so
that the same call can resume it.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab import data
from actlab.errors import InputError
from actlab.report.outcomes import outcome, refusal
from actlab.report.stress import Stress
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.settings.grid import MAX_COMPARED, Grid
from actlab.settings.stress import DEFAULT_ACTIVATIONS, SEEDS, StressGrid
from actlab.settings.task import AnySettings
from actlab.store import format, home
from actlab.studies import parallel
from actlab.studies.train import check_possible, train_for_verdicts
from actlab.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

CHECKPOINT_SECONDS = 30 * 24 * 3600  # an interrupted sweep can be resumed for 30 days

Outcomes = dict[int, dict[str, Any]]  # cells' outcomes, by their position in the grid
ProgressCallback = Callable[[int, int], object]  # takes the cells done, and their total


def compare(experiment: AnySettings, *, own_init: bool = False, **axes: Iterable[Any]) -> list[Run]:
    """Return one run for each combination of the given settings, the last varying fastest.

    Runs with the same seed see the same batches. With `own_init`, each activation gets the
    initialisation that suits it.
    """
    grid = Grid(experiment, axes, most=MAX_COMPARED, own_init=own_init)
    runs: dict[int, Run] = {}
    for finished in parallel.train_many(enumerate(grid), _without_task, most=_cells_per_core(grid)):
        runs |= finished
    if isinstance(experiment, Task):
        for index, task in enumerate(grid):
            runs[index].experiment = task
    return [runs[index] for index in range(len(grid))]


def _without_task(run: Run) -> Run:
    """Keep a helper process from sending the task's model and data back with every run."""
    if isinstance(run.experiment, Task):
        run.experiment = None
    return run


def sweep(
    experiment: AnySettings,
    *,
    scheduler: str | None = None,
    progress: ProgressCallback | None = None,
    **axes: Iterable[Any],
) -> "pd.DataFrame":
    """Return one row for each combination of the given settings, the last varying fastest.

    `scheduler` is the address of a Dask scheduler; without it, every local core is used.
    `progress` is called with the number of cells done and their total. If a sweep is interrupted,
    the same call resumes it.
    """
    grid = Grid(_with_validation_data(experiment), axes)
    return grid.table(_all_outcomes(grid, scheduler, progress))


def stress(
    experiment: AnySettings | None = None,
    activations: Iterable[str] = DEFAULT_ACTIVATIONS,
    *,
    seeds: int = SEEDS,
    scheduler: str | None = None,
    progress: ProgressCallback | None = None,
) -> Stress:
    """Train each activation as the experiment says, and then under conditions that can break it.

    The conditions are more layers, a high learning rate, large weights, a negative bias and
    unscaled data. The other arguments are those of `sweep`.
    """
    grid = StressGrid(_with_validation_data(experiment or Experiment()), activations, seeds)
    # An impossible condition only refuses its own cells, but an impossible activation is an error.
    ordinary = [grid.base.replace(activation=name) for name in grid.axes["activation"]]
    if isinstance(grid.base, Task):  # checking a task runs its code, so helper processes do that
        list(parallel.train_many(enumerate(ordinary), train=_check_all, scheduler=scheduler))
    else:
        _check_all(ordinary)
    return Stress(grid, _all_outcomes(grid, scheduler, progress))


def _check_all(experiments: list[AnySettings]) -> list[None]:
    """Raise InputError for one that cannot be trained. `train_many` needs a result for each."""
    for experiment in experiments:
        check_possible(experiment)
    return [None for _ in experiments]


def _with_validation_data(experiment: AnySettings) -> AnySettings:
    """Make sure that every cell can get a validation score. An experiment's cells always can."""
    return experiment.sampled() if isinstance(experiment, Task) else experiment


def _all_outcomes(grid: Grid, scheduler: str | None, progress: ProgressCallback | None) -> Outcomes:
    rows: Outcomes = {}
    with closing(outcomes(grid, scheduler)) as arriving:
        for finished in arriving:
            rows |= finished
            if progress:
                progress(len(rows), len(grid))
    return rows


def possible_cells(
    grid: Grid, refused: Outcomes, skip: Container[int] = (), *, check: bool = True
) -> Iterator[tuple[int, AnySettings]]:
    """Yield the position and the experiment of each cell whose position is not in `skip`.

    If the grid is lenient, a cell that cannot be trained is left out, and its outcome is added to
    `refused` as the iteration reaches it. Otherwise such a cell raises InputError.
    Without `check`, only invalid settings are found here, and no user's code is run.
    """
    for index, cell in enumerate(grid.cells()):
        if index in skip:
            continue
        if not grid.lenient:
            yield index, grid.experiment(cell)
            continue
        try:
            experiment = grid.experiment(cell)
            if check:
                check_possible(experiment)
        except InputError as error:
            refused[index] = refusal(error)
        else:
            yield index, experiment


def outcomes(grid: Grid, scheduler: str | None = None) -> Generator[Outcomes, None, None]:
    """Yield the cells' outcomes as they finish, starting with those of an interrupted attempt."""
    checkpoint = _checkpoint_path(grid)
    resumed = _read_checkpoint(checkpoint)
    yield resumed

    refused: Outcomes = {}
    is_task = isinstance(grid.base, Task)  # a task is checked in the process that trains it
    arriving = parallel.train_many(
        possible_cells(grid, refused, skip=resumed, check=not is_task),
        most=_cells_per_core(grid),
        first=SEEDS,  # a small first population gives an early result
        scheduler=scheduler,
        train=partial(_train_for_outcomes, check=is_task and grid.lenient),
    )
    with checkpoint.open("a") as file, closing(arriving):
        for finished in arriving:
            # The newline comes first, so that a line cut off by a kill does not spoil the next.
            file.write("\n" + json.dumps(list(finished.items())))
            file.flush()
            yield finished | refused
            refused.clear()
    checkpoint.unlink(missing_ok=True)
    if refused:
        yield refused


def _train_for_outcomes(experiments: list[AnySettings], *, check: bool) -> list[dict[str, Any]]:
    """With `check`, a task that cannot be trained gets a refusal as its outcome."""
    if check:
        try:
            _check_all(experiments)
        except InputError as error:
            return [refusal(error) for _ in experiments]
    return [outcome(run) for run in train_for_verdicts(experiments)]


def _cells_per_core(grid: Grid) -> int:
    """Return the size of the largest population that still leaves one for every core."""
    return math.ceil(len(grid) / parallel.cores())


def _checkpoint_path(grid: Grid) -> Path:
    """Return a file name that follows from everything that decides the results, data included."""
    contents = [data.version(name) for name in grid.datasets]
    if isinstance(grid.base, Task):
        contents.append(grid.base.source.token)
    identity = (version("actlab"), format.VERSION, grid.base, grid.axes, grid.own_init, contents)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()

    folder = home.home() / "sweeps"
    folder.mkdir(parents=True, exist_ok=True)
    _delete_old_checkpoints(folder)
    return folder / f"{digest[:24]}.jsonl"


def _delete_old_checkpoints(folder: Path) -> None:
    for checkpoint in folder.glob("*.jsonl"):
        with suppress(OSError):  # another sweep may have just removed it
            if checkpoint.stat().st_mtime < time.time() - CHECKPOINT_SECONDS:
                checkpoint.unlink()


def _read_checkpoint(checkpoint: Path) -> Outcomes:
    """Return the outcomes in a checkpoint. Each line is a JSON list of [position, outcome]."""
    rows: Outcomes = {}
    if checkpoint.exists():
        for line in checkpoint.read_text().splitlines():
            with suppress(ValueError):  # the line is empty, or was cut off
                rows.update(json.loads(line))
    return rows
