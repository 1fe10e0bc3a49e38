"""The places where a study's chunks can be trained, and the loop that keeps those places busy."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.shared_memory import ShareableList
from typing import Any

import loky

from actlab.errors import InputError
from actlab.isolation.sending import UnloadableError
from actlab.settings.task import AnySettings
from actlab.studies.helpers import Helper
from actlab.studies.train import cancelled, check_cancelled

POLL_SECONDS = 0.2  # between checks for the deadline and for cancellation
DASK_CONNECT_SECONDS = 10
DASK_CHUNKS_PER_THREAD = 2  # in flight, so that a worker's next chunk is there when it needs one

# What is trained in one go: MLPs of one spec, or one task. Keys are positions in the whole study.
Chunk = dict[int, AnySettings]
Work = Callable[[Chunk], Any]


@dataclass(eq=False)
class Pool:
    """Somewhere to train chunks."""

    submit: Callable[[Chunk], Future]
    capacity: Callable[[], int] = lambda: 1  # how many chunks it should have in flight now
    started: Future | None = None  # it gets no chunk until this is done
    # Whether it gets no more chunks after its process has died. Otherwise the process is replaced.
    expendable: bool = False

    @property
    def is_starting(self) -> bool:
        return self.started is not None and not self.started.done()


class Dispatcher:
    """Keeps each pool just busy, so that memory stays flat however many chunks there are.

    A chunk whose process dies is trained again. If that happens twice, its result is that of
    `on_crash`. `fallback` takes over from the pools if they cannot load a task.
    """

    def __init__(
        self, pools: list[Pool], chunks: Iterator[Chunk], on_crash: Work, fallback: Pool | None
    ) -> None:
        self._pools = list(pools)
        self._chunks = chunks
        self._on_crash = on_crash
        self._fallback = fallback
        self._in_flight: dict[Future, tuple[Pool, Chunk]] = {}
        self._waiting: deque[Chunk] = deque()  # go before the rest of `chunks`
        self._crashed: list[Chunk] = []

    def results(self, deadline: float) -> Iterator[Any]:
        """Yields each chunk's result as it finishes, until `time.monotonic` reaches `deadline`."""
        while time.monotonic() < deadline:
            starting = [pool.started for pool in self._pools if pool.started and pool.is_starting]
            self._fill_pools()
            if not self._in_flight and not self._has_chunk():
                return
            done, _ = wait([*self._in_flight, *starting], POLL_SECONDS, FIRST_COMPLETED)
            check_cancelled()
            for future in [future for future in self._in_flight if future in done]:
                yield from self._collect(future)

    def _has_chunk(self) -> bool:
        if not self._waiting:
            chunk = next(self._chunks, None)
            if chunk is not None:
                self._waiting.append(chunk)
        return bool(self._waiting)

    def _fill_pools(self) -> None:
        for pool in self._pools:
            if pool.is_starting:
                continue
            busy = sum(owner is pool for owner, _ in self._in_flight.values())
            for _ in range(pool.capacity() - busy):
                if not self._has_chunk():
                    return
                chunk = self._waiting.popleft()
                self._in_flight[pool.submit(chunk)] = pool, chunk

    def _collect(self, future: Future) -> Iterator[Any]:
        """Yields the chunk's result, unless it has to be trained again."""
        pool, chunk = self._in_flight.pop(future)
        error = future.exception()
        died = isinstance(error, loky.BrokenProcessPool)
        unloadable = isinstance(error, UnloadableError)
        if (died or unloadable) and pool.expendable:
            self._pools = [other for other in self._pools if other is not pool]
            self._waiting.append(chunk)
        elif unloadable and self._fallback:
            self._pools = [self._fallback]
            self._waiting.append(chunk)
        elif not died:
            yield future.result()
        elif any(chunk is other for other in self._crashed):
            yield self._on_crash(chunk)
        else:
            self._crashed.append(chunk)
            self._waiting.append(chunk)


def callers_thread(work: Work) -> Pool:
    """Trains each chunk as it is submitted, so nothing else of the caller's runs meanwhile."""

    def submit(chunk: Chunk) -> Future:
        future: Future = Future()
        future.set_result(work(chunk))
        return future

    return Pool(submit)


@contextmanager
def background_thread(work: Work) -> Iterator[Pool]:
    """A thread of this process, so that a short study never waits for helpers to import torch."""
    stop = threading.Event()
    with ThreadPoolExecutor(1, initializer=cancelled.set, initargs=(stop.is_set,)) as thread:
        try:
            yield Pool(lambda chunk: thread.submit(work, chunk))
        finally:
            stop.set()


@contextmanager
def helper_pools(
    work: Work, helpers: list[Helper], *, expendable: bool, enter_scratch: bool = True
) -> Iterator[list[Pool]]:
    """One pool for each helper. On leaving, a flag in shared memory stops what they still train."""
    stop = ShareableList([False])

    def submit(helper: Helper, chunk: Chunk) -> Future:
        job = partial(_work_until_stopped, stop.shm.name, work, chunk)
        return helper.submit(job, enter_scratch=enter_scratch)

    with closing(stop.shm):
        try:
            yield [
                Pool(partial(submit, helper), started=helper.start(), expendable=expendable)
                for helper in helpers
            ]
        finally:
            stop[0] = True
            stop.shm.unlink()


def _work_until_stopped(flag_name: str, work: Work, chunk: Chunk) -> Any:
    stop: ShareableList[bool] = ShareableList(name=flag_name)
    with closing(stop.shm):
        cancelled.set(lambda: stop[0])
        return work(chunk)


@contextmanager
def dask_cluster(work: Work, scheduler: str) -> Iterator[Pool]:
    """Dask itself runs a lost worker's chunks again."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('scheduler: needs Dask; run pip install "dask[distributed]"') from None
    try:
        client = Client(scheduler, timeout=DASK_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler: cannot reach {scheduler} ({error})") from None

    def capacity() -> int:
        return DASK_CHUNKS_PER_THREAD * max(1, sum(client.nthreads().values()))

    with client:
        yield Pool(partial(client.get_executor(pure=False).submit, work), capacity)
