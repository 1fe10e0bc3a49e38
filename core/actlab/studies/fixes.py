"""Fixes that are proven by training them, on three seeds, beside the unchanged run."""

import math
from collections.abc import Callable, Generator
from contextlib import closing

from rich.console import Console
from rich.progress import Progress

from actlab.errors import InputError
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store.format import Fix
from actlab.studies.search import ExperimentSearch, Search
from actlab.studies.task_search import TaskSearch


def try_fixes(
    run: Run,
    *,
    seconds: float | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> list[Fix]:
    """Train small changes to a run, and return them best first, failures included.

    After about `seconds` it returns what it has. `progress` is called with the number of trainings
    done and the number planned so far; without it, a terminal or a notebook shows a bar.
    """
    search, fixes = _search(run, seconds), list[Fix]()
    with Progress(console=Console(stderr=True), transient=True, disable=bool(progress)) as bar:
        line = bar.add_task("Trying fixes", total=None)
        for fixes in _rankings(run, search):  # noqa: B007
            bar.update(line, completed=search.done, total=search.planned)
            if progress:
                progress(search.done, search.planned)
    return fixes


def trials(run: Run) -> Generator[list[Fix], None, None]:
    """The ranking so far, whenever a training has finished. Closing it cancels the rest.

    The last ranking is kept with the run.
    """
    return _rankings(run, _search(run, None))


def _search(run: Run, seconds: float | None) -> Search:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise InputError(f"seconds: should be a positive number (got {seconds!r:.40})")
    if isinstance(run.experiment, Experiment):
        return ExperimentSearch(run, run.experiment, seconds or math.inf)
    return TaskSearch(run, run.task(), seconds or math.inf)


def _rankings(run: Run, search: Search) -> Generator[list[Fix], None, None]:
    with closing(search.rounds()) as rounds:
        for _ in rounds:
            if fixes := search.ranking():
                yield fixes
    run.keep_fixes(fixes := search.ranking(final=True))
    yield fixes
