"""The one way to train many runs: in cache-sized populations, on every core or on Dask."""

import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from multiprocessing.shared_memory import ShareableList
from typing import Any, TypeVar

import loky
import psutil
from loky.process_executor import ShutdownExecutorError

from actlab import data
from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.machine import shared_memory_left
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.settings.task import AnySettings
from actlab.studies.train import cancelled, check_cancelled, train_together
from actlab.tasks.task import Task
from actlab.threads import threads

WORKER_BYTES = 1 << 30  # set aside for each process: torch itself takes a third of this
ANY = 1 << 30  # members
IDLE_SECONDS = 120  # after which a helper process leaves
LOST = (loky.BrokenProcessPool, ShutdownExecutorError)  # a helper was killed, or its pool replaced

T = TypeVar("T")
Numbered = tuple[int, AnySettings]
Chunk = dict[int, AnySettings]  # of one spec, or one task; by position in the whole job


def cores() -> int:
    return max(1, min(loky.cpu_count(), shared_memory_left() // WORKER_BYTES))


def train_many(
    numbered: Iterable[Numbered],
    summarise: Callable[[Run], Any] | None = None,
    *,
    most: int = ANY,
    first: int = ANY,
    helpers: bool = True,
    scheduler: str | None = None,
    train: Callable[[list[Any]], list[Any]] = train_together,
    deadline: float = math.inf,
) -> Generator[dict[int, Any], None, None]:
    """Runs or their summaries by number, as they finish. Closing the iterator cancels the rest,
    and so does reaching `deadline`, a time of `time.monotonic`.

    Up to `most` train together. All see one version of a data file, or else it is refused.
    """
    work = partial(_train_chunk, summarise, train, versions := dict[str, str]())
    return parallel_map(
        work,
        chunks(_pinning(numbered, versions), most, first),
        helpers=helpers,
        scheduler=scheduler,
        deadline=deadline,
    )


def _pinning(numbered: Iterable[Numbered], versions: dict[str, str]) -> Iterator[Numbered]:
    """Notes what each data file holds when it is first met."""
    for index, experiment in numbered:
        for name in {*(located := experiment.located()).files} - versions.keys():
            versions[name] = data.version(name)
        yield index, located


def _train_chunk(
    summarise: Callable[[Run], Any] | None, train: Any, versions: dict[str, str], chunk: Chunk
) -> Any:
    def check_data() -> None:
        for name in {name for experiment in chunk.values() for name in experiment.files}:
            if data.version(name) != versions[name]:
                raise InputError(f"{name} has changed since this study began. Start it again.")

    check_data()
    runs = train(list(chunk.values()))
    check_data()
    return dict(zip(chunk, map(summarise, runs) if summarise else runs, strict=True))


def chunks(numbered: Iterable[Numbered], most: int = ANY, first: int = ANY) -> Iterator[Chunk]:
    """Populations that fit the cache, of at most `most` members, made as they are needed. A small
    `first` one gives an early result."""
    waiting: dict[PopulationSpec, Chunk] = defaultdict(dict)
    for index, experiment in numbered:
        if not isinstance(experiment, Experiment):
            yield {index: experiment}
            continue
        spec = PopulationSpec.of(experiment)
        waiting[spec][index] = experiment
        if len(waiting[spec]) >= min(most, first, spec.members_in_cache):
            first = most
            yield waiting.pop(spec)
    yield from waiting.values()


@dataclass(eq=False)
class Pool:
    """Somewhere to train chunks."""

    submit: Callable[[Chunk], Future]
    size: Callable[[], int]  # how many it should have in flight now
    starting: Sequence[Future] = ()  # its size grows when one of these is done


def parallel_map(
    work: Callable[[Chunk], T],
    jobs: Iterable[Chunk],
    *,
    helpers: bool = True,
    scheduler: str | None = None,
    deadline: float = math.inf,
) -> Generator[T, None, None]:
    """The result of `work` on each chunk, as they finish."""
    jobs = iter(jobs)
    first = list(islice(jobs, 2))
    members = [own for chunk in first for own in chunk.values()]
    count = cores() - 1 if helpers and len(first) > 1 and all(map(_can_share, members)) else 0
    if count or scheduler:  # other processes have the other cores
        work = partial(_on_one_thread, work)
    with ExitStack() as stack:
        pools = [stack.enter_context(_dask(work, scheduler) if scheduler else _this_process(work))]
        if count and not scheduler:
            pools.append(stack.enter_context(_helpers(work, count)))
        yield from _window(pools, chain(first, jobs), deadline)


def _can_share(experiment: AnySettings) -> bool:
    """Whether other processes on this computer can help with it."""
    if isinstance(experiment, Task):
        return experiment.place.type == "cpu" and experiment.source.packed is not None
    return experiment.device == "cpu"


def _on_one_thread(work: Callable[[Chunk], T], chunk: Chunk) -> T:
    with threads(1):
        return work(chunk)


def _window(pools: list[Pool], jobs: Iterator[Chunk], deadline: float) -> Iterator[Any]:
    """Keeps each pool just busy, so that memory stays flat however many chunks there are."""
    flying: dict[Future, tuple[Pool, Chunk]] = {}
    again: deque[Chunk] = deque()  # those of a pool that was lost
    while time.monotonic() < deadline:
        starting = [future for pool in pools for future in pool.starting if not future.done()]
        for pool in pools:
            for _ in range(pool.size() - sum(own is pool for own, _ in flying.values())):
                if chunk := again.popleft() if again else next(jobs, None):
                    flying[pool.submit(chunk)] = pool, chunk
        if not flying:
            return
        done, _ = wait([*flying, *starting], timeout=0.2, return_when=FIRST_COMPLETED)
        check_cancelled()
        for future in [future for future in flying if future in done]:
            pool, chunk = flying.pop(future)
            if isinstance(future.exception(), LOST):
                pools = [other for other in pools if other is not pool]
                again.append(chunk)
            else:
                yield future.result()


@contextmanager
def _this_process(work: Callable[[Chunk], Any]) -> Iterator[Pool]:
    """It works too, so a short job never waits for helpers to import torch."""
    stop = threading.Event()
    with ThreadPoolExecutor(1, initializer=cancelled.set, initargs=(stop.is_set,)) as thread:
        try:
            yield Pool(lambda chunk: thread.submit(work, chunk), lambda: 1)
        finally:
            stop.set()


@contextmanager
def _helpers(work: Callable[[Chunk], Any], count: int) -> Iterator[Pool]:
    """Other jobs share these processes, so they are told to stop, and never killed."""
    executor = loky.get_reusable_executor(
        count,
        timeout=IDLE_SECONDS,
        initializer=_leave_with,
        initargs=(os.getpid(),),
        # By default loky takes 300 MB for a leak, warns and restarts. A task's data is that much.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": str(2 * WORKER_BYTES)},
    )

    def submit(*call: Any) -> Future:
        try:
            return executor.submit(*call)
        except RuntimeError:
            lost: Future = Future()
            lost.set_exception(ShutdownExecutorError())
            return lost

    started = [submit(os.getpid) for _ in range(count)]
    stop = ShareableList([False])
    with closing(stop.shm):
        try:
            task = partial(submit, _until_stopped, stop.shm.name, work)
            yield Pool(task, lambda: sum(future.done() for future in started), started)
        finally:
            stop[0] = True
            stop.shm.unlink()


def _until_stopped(flag: str, work: Callable[[Chunk], T], chunk: Chunk) -> T:
    stop: ShareableList[bool] = ShareableList(name=flag)
    with closing(stop.shm):
        cancelled.set(lambda: stop[0])
        return work(chunk)


def _leave_with(parent: int) -> None:
    def wait_and_leave() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                threading.Event().wait(0.5)
        os._exit(0)

    threading.Thread(target=wait_and_leave, daemon=True).start()


@contextmanager
def _dask(work: Callable[[Chunk], Any], scheduler: str) -> Iterator[Pool]:
    """Dask itself runs a lost worker's chunks again."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('scheduler: needs Dask; run pip install "dask[distributed]"') from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler: cannot reach {scheduler} ({error})") from None
    with client:
        submit = partial(client.get_executor(pure=False).submit, work)
        yield Pool(submit, lambda: 2 * max(1, sum(client.nthreads().values())))
