"""A run, or just its verdict, for every combination of some settings."""

import hashlib
import json
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import closing, suppress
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
from actlab.settings.stress import ACTIVATIONS, SEEDS, StressGrid
from actlab.settings.task import AnySettings
from actlab.store import format, home
from actlab.studies import parallel
from actlab.studies.train import check_possible, train_for_verdicts
from actlab.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

RESUMABLE_SECONDS = 30 * 24 * 3600

Rows = dict[int, dict[str, Any]]  # outcomes, by their cell's position in the grid


def compare(experiment: AnySettings, *, own_init: bool = False, **axes: Iterable[Any]) -> list[Run]:
    """One run for each combination of the given settings, the last varying fastest.

    Runs with the same seed see the same batches. With `own_init`, each activation gets the
    initialisation that suits it.
    """
    grid = Grid(experiment, axes, most=MAX_COMPARED, own_init=own_init)
    runs: dict[int, Run] = {}
    for done in parallel.train_many(enumerate(grid), most=_share(grid)):
        runs |= done
    return [runs[index] for index in range(len(grid))]


def sweep(
    experiment: AnySettings,
    *,
    scheduler: str | None = None,
    progress: Callable[[int, int], object] | None = None,
    **axes: Iterable[Any],
) -> "pd.DataFrame":
    """One row for each combination of the given settings, the last varying fastest.

    `scheduler` is the address of a Dask scheduler; without it, every local core is used.
    `progress` is called with the number of cells done and their total. If it is interrupted, the
    same call resumes it.
    """
    grid = Grid(_scored(experiment), axes)
    return grid.table(_finished(grid, scheduler, progress))


def stress(
    experiment: AnySettings | None = None,
    activations: Iterable[str] = ACTIVATIONS,
    *,
    seeds: int = SEEDS,
    scheduler: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Stress:
    """Train each activation as the experiment says, and then deep, with large steps, large weights
    or a negative bias, and on unscaled data. The other arguments are those of `sweep`."""
    grid = StressGrid(_scored(experiment or Experiment()), activations, seeds)
    for name in grid.axes["activation"]:  # only the conditions may be impossible
        check_possible(grid.base.replace(activation=name))
    return Stress(grid, _finished(grid, scheduler, progress))


def _scored(experiment: AnySettings) -> AnySettings:
    """Every cell is to have a held-out score."""
    return experiment.sampled() if isinstance(experiment, Task) else experiment


def _finished(
    grid: Grid, scheduler: str | None, progress: Callable[[int, int], object] | None
) -> Rows:
    rows: Rows = {}
    with closing(outcomes(grid, scheduler)) as finishing:
        for done in finishing:
            rows |= done
            if progress:
                progress(len(rows), len(grid))
    return rows


def possible(
    grid: Grid, refused: Rows, skip: Container[int] = ()
) -> Iterator[tuple[int, AnySettings]]:
    """A grid's experiments by position. A lenient one's impossible cells go into `refused`."""
    for index, cell in enumerate(grid.cells()):
        if index not in skip:
            try:
                experiment = grid.experiment(cell)
                yield index, check_possible(experiment) if grid.lenient else experiment
            except InputError as error:
                if not grid.lenient:
                    raise
                refused[index] = refusal(error)


def outcomes(grid: Grid, scheduler: str | None = None) -> Generator[Rows, None, None]:
    """Cells as they finish, starting with those that an interrupted attempt left."""
    checkpoint, refused = _checkpoint(grid), Rows()
    resumed = dict(_read(checkpoint))
    yield resumed
    left = possible(grid, refused, skip=resumed)
    finishing = parallel.train_many(
        left, outcome, most=_share(grid), first=SEEDS, scheduler=scheduler, train=train_for_verdicts
    )
    with checkpoint.open("a") as file, closing(finishing):
        for rows in finishing:
            file.write("\n" + json.dumps(list(rows.items())))  # a torn line spoils only itself
            file.flush()
            yield rows | refused
            refused.clear()
    checkpoint.unlink(missing_ok=True)
    if refused:
        yield refused


def _share(grid: Grid) -> int:
    """The most runs in a population that still leaves one for every core."""
    return -(-len(grid) // parallel.cores())


def _checkpoint(grid: Grid) -> Path:
    """Named after everything that decides the results, a data file's contents included."""
    contents = [data.version(name) for name in grid.datasets]
    contents += [grid.base.source.token] if isinstance(grid.base, Task) else []
    identity = repr(
        (version("actlab"), format.VERSION, grid.base, grid.axes, grid.own_init, contents)
    )
    folder = home.home() / "sweeps"
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.jsonl"):
        with suppress(OSError):  # another sweep may have just removed it
            if old.stat().st_mtime < time.time() - RESUMABLE_SECONDS:
                old.unlink()
    return folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.jsonl"


def _read(checkpoint: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line in checkpoint.read_text().splitlines() if checkpoint.exists() else ():
        with suppress(ValueError):
            yield from json.loads(line)
