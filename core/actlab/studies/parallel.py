"""The one way to train many runs: cuts them into chunks, and decides where those are trained.

MLPs train in this process and in helpers. A task runs a user's code, which draws from the global
random generators and may print or write files, so it trains in confined helpers only.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import loky
import torch

from actlab import data
from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.machine import shared_memory_left
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.settings.task import AnySettings
from actlab.studies import pools
from actlab.studies.helpers import HELPER_BYTES, can_start_helpers, shared_helpers
from actlab.studies.pools import Chunk, Dispatcher, Pool, Work
from actlab.studies.train import train_together
from actlab.tasks.task import Task
from actlab.threads import allowed_threads, threads

UNLIMITED = 1 << 30  # members of a population
CRASHED = "the process that trained it died twice, as when it runs out of memory"

T = TypeVar("T")
Numbered = tuple[int, AnySettings]

# The dashboard's worker sets this. It is our own process, so it trains tasks itself as well, and
# its first result does not wait for a helper to start.
is_our_process = False


def cores() -> int:
    """How many processes may train at once, given the cores and the memory that is left."""
    return max(1, min(loky.cpu_count(), shared_memory_left() // HELPER_BYTES))


def train_many(
    numbered: Iterable[Numbered],
    summarise: Callable[[Run], Any] | None = None,
    *,
    most: int = UNLIMITED,
    first: int = UNLIMITED,
    helpers: bool = True,
    scheduler: str | None = None,
    train: Callable[[list[Any]], list[Any]] = train_together,
    deadline: float = math.inf,
    trials: bool = False,
) -> Generator[dict[int, Any], None, None]:
    """Yields runs or their summaries by number, as they finish.

    `most` and `first` are as for `chunks`, and the rest as for `parallel_map`. All runs see one
    version of a data file, or else the study is refused.
    """
    data_versions: dict[str, str] = {}
    return parallel_map(
        partial(_train_chunk, summarise, train, data_versions),
        chunks(_noting_data_versions(numbered, data_versions), most, first),
        helpers=helpers,
        scheduler=scheduler,
        deadline=deadline,
        trials=trials,
    )


def _noting_data_versions(
    numbered: Iterable[Numbered], data_versions: dict[str, str]
) -> Iterator[Numbered]:
    """Gives each data file its full path, and notes what it holds when it is first met."""
    for index, experiment in numbered:
        located = experiment.located()
        for file in located.files:
            if file not in data_versions:
                data_versions[file] = data.version(file)
        yield index, located


def _train_chunk(
    summarise: Callable[[Run], Any] | None,
    train: Callable[[list[Any]], list[Any]],
    data_versions: dict[str, str],
    chunk: Chunk,
) -> dict[int, Any]:
    _check_data_unchanged(chunk, data_versions)
    results = train(list(chunk.values()))
    _check_data_unchanged(chunk, data_versions)
    if summarise:
        results = [summarise(run) for run in results]
    return dict(zip(chunk, results, strict=True))


def _check_data_unchanged(chunk: Chunk, data_versions: dict[str, str]) -> None:
    for file in {file for experiment in chunk.values() for file in experiment.files}:
        if data.version(file) != data_versions[file]:
            raise InputError(f"{file} has changed since this study began. Start it again.")


def chunks(
    numbered: Iterable[Numbered], most: int = UNLIMITED, first: int = UNLIMITED
) -> Iterator[Chunk]:
    """Groups MLPs into populations that fit the cache, as they are needed. A task is alone.

    A population has up to `most` members. A small `first` one gives an early result.
    """
    unfilled: dict[PopulationSpec, Chunk] = defaultdict(dict)
    size = min(first, most)
    for index, experiment in numbered:
        if not isinstance(experiment, Experiment):
            yield {index: experiment}
            continue
        spec = PopulationSpec.of(experiment)
        unfilled[spec][index] = experiment
        if len(unfilled[spec]) >= min(size, spec.members_in_cache):
            size = most
            yield unfilled.pop(spec)
    yield from unfilled.values()


def parallel_map(
    work: Callable[[Chunk], T],
    jobs: Iterable[Chunk],
    *,
    helpers: bool = True,
    scheduler: str | None = None,
    deadline: float = math.inf,
    trials: bool = False,
) -> Generator[T, None, None]:
    """Yields the result of `work` on each chunk, as they finish.

    Closing the iterator cancels the rest, and so does reaching `deadline`, a time of
    `time.monotonic`. `scheduler` is the address of a Dask scheduler.

    A task that cannot be sent trains in the caller's own thread, unless these are `trials`, which
    never run in a user's process. A trial that kills its helper has an `InputError` as its result.
    """
    jobs = iter(jobs)
    first_jobs = list(islice(jobs, 2))
    if not first_jobs:
        return
    first_member = next(iter(first_jobs[0].values()))
    task = first_member if isinstance(first_member, Task) else None
    fallback = None
    with ExitStack() as stack:
        if scheduler:
            chosen = _dask(stack, work, scheduler, task)
        elif task is None or is_our_process:
            count = _helpers_beside_this_process(first_jobs) if helpers else 0
            chosen = _this_process_and_helpers(stack, work, count, task)
        elif trials or (helpers and _can_send(task)):
            first_jobs += islice(jobs, cores())  # no more helpers start than there are jobs
            chosen = _confined_helpers(stack, work, task, len(first_jobs))
            if not trials:  # a search keeps its helper from one round to the next
                fallback = pools.callers_thread(work)
                stack.callback(release_gpu, task)
        else:
            chosen = [pools.callers_thread(work)]
        on_crash = _crash_as_result if trials else _raise_crash
        dispatcher = Dispatcher(chosen, chain(first_jobs, jobs), on_crash, fallback)
        yield from dispatcher.results(deadline)


def start_helpers(subject: AnySettings, trainings: int) -> None:
    """Starts a task's helpers ahead of its study, since each takes seconds to import torch."""
    if isinstance(subject, Task) and not is_our_process and can_start_helpers():
        for helper in shared_helpers(_confined_helper_count(subject, trainings), confined=True):
            helper.start()


def check_trials_possible(task: Task) -> None:
    """Raises `InputError` if the task's trials would have to run in the user's process."""
    if is_our_process:
        return
    if not can_start_helpers():
        raise InputError("trials run in other processes, which a daemonic process cannot start")
    task.source.to_bytes()


def release_gpu(subject: AnySettings) -> None:
    """After a study on a GPU its helper exits, since an idle one would hold on to GPU memory."""
    if isinstance(subject, Task) and subject.place.type != "cpu" and not is_our_process:
        (helper,) = shared_helpers(1, confined=True)
        helper.close()


def _can_send(task: Task) -> bool:
    return can_start_helpers() and task.source.can_be_sent


def _can_share(member: AnySettings) -> bool:
    """Whether helpers can train it side by side with this process."""
    if isinstance(member, Task):
        return member.place.type == "cpu" and _can_send(member)
    return member.device == "cpu" and can_start_helpers()


def _helpers_beside_this_process(first_jobs: list[Chunk]) -> int:
    members = [member for chunk in first_jobs for member in chunk.values()]
    if len(first_jobs) > 1 and all(map(_can_share, members)):
        return cores() - 1
    return 0


def _confined_helper_count(task: Task, trainings: int) -> int:
    return min(cores(), trainings) if task.place.type == "cpu" else 1


def _dask(stack: ExitStack, work: Work, scheduler: str, task: Task | None) -> list[Pool]:
    if task is not None:
        task.source.to_bytes()  # raises if it cannot be sent, more clearly than Dask would
    return [stack.enter_context(pools.dask_cluster(partial(_on_threads, 1, work), scheduler))]


def _this_process_and_helpers(
    stack: ExitStack, work: Work, count: int, task: Task | None
) -> list[Pool]:
    if not count:
        return [stack.enter_context(pools.background_thread(work))]
    work = partial(_on_threads, 1, work)  # the other processes have the other cores
    this_process = stack.enter_context(pools.background_thread(work))
    if task is not None:
        work = partial(_with_default_dtype, task.source.default_dtype, work)
    helpers = shared_helpers(count, confined=task is not None)
    return [this_process, *stack.enter_context(pools.helper_pools(work, helpers, expendable=True))]


def _confined_helpers(stack: ExitStack, work: Work, task: Task, trainings: int) -> list[Pool]:
    helpers = shared_helpers(_confined_helper_count(task, trainings), confined=True)
    # The thread count changes how sums round, so it does not depend on the number of trainings.
    has_all_cores = _confined_helper_count(task, UNLIMITED) == 1
    work = partial(_on_threads, allowed_threads() if has_all_cores else 1, work)
    work = partial(_with_default_dtype, task.source.default_dtype, work)
    # A loader may read files by relative paths in compiled code, as OpenCV and HDF5 do.
    enter_scratch = task.source.is_in_memory
    helping = pools.helper_pools(work, helpers, expendable=False, enter_scratch=enter_scratch)
    return stack.enter_context(helping)


def _on_threads(count: int, work: Work, chunk: Chunk) -> Any:
    with threads(count):
        return work(chunk)


def _with_default_dtype(dtype: torch.dtype, work: Work, chunk: Chunk) -> Any:
    """Only for a helper, since the setting is that of the whole process."""
    torch.set_default_dtype(dtype)
    return work(chunk)


def _crash_as_result(chunk: Chunk) -> dict[int, InputError]:
    return dict.fromkeys(chunk, InputError(CRASHED))


def _raise_crash(chunk: Chunk) -> None:
    raise InputError(f"{next(iter(chunk.values())).describe()}: {CRASHED}")
