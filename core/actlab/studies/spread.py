"""Cutting many experiments into cache-sized populations, and running them on every core."""

import os
import queue
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import loky
import psutil
from loky.process_executor import ShutdownExecutorError

from actlab.engine.shape import Shape
from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.studies import stopping
from actlab.studies.train import located

WORKER_BYTES = 1 << 30  # set aside for each process: torch itself takes a third of this
IDLE_SECONDS = 120  # after which a worker process leaves

T = TypeVar("T")
Chunk = dict[int, Experiment]  # experiments of one shape, by their position in the whole job


def cores() -> int:
    return max(1, min(loky.cpu_count(), psutil.virtual_memory().available // WORKER_BYTES))


def chunks(numbered: Iterable[tuple[int, Experiment]], most: int = 1 << 30) -> Iterator[Chunk]:
    """Populations that fit the cache, of at most `most` members, made as they are needed."""
    waiting: dict[Shape, Chunk] = defaultdict(dict)
    for index, experiment in numbered:
        shape = Shape.of(experiment)
        waiting[shape][index] = located(experiment)
        if len(waiting[shape]) >= min(most, shape.members_in_cache):
            yield waiting.pop(shape)
    yield from waiting.values()


def spread(
    work: Callable[[Chunk], T], jobs: Iterable[Chunk], scheduler: str | None = None
) -> Generator[T, None, None]:
    """The result of `work` on each chunk, as they finish. Closing the iterator cancels the rest."""
    jobs = iter(jobs)
    if scheduler:
        return _on_dask(work, jobs, scheduler)
    first = list(islice(jobs, 2))
    on_gpu = any(e.device != "cpu" for chunk in first for e in chunk.values())
    helpers = 0 if len(first) < 2 or on_gpu else cores() - 1
    return _locally(work, chain(first, jobs), helpers)


def _locally(
    work: Callable[[Chunk], T], jobs: Iterator[Chunk], helpers: int
) -> Generator[T, None, None]:
    """This process works too, and a helper gets a chunk only once it has started. So a short job
    never waits for helpers to import torch."""
    results: queue.SimpleQueue[Callable[[], T]] = queue.SimpleQueue()  # to be called here
    lock, owed = threading.Lock(), 0  # results that helpers have yet to hand over

    def take(for_helper: bool) -> Chunk | None:
        nonlocal owed
        with lock:
            owed += for_helper  # before it can fail, so that the failure is waited for
            chunk = next(jobs, None)
            owed -= for_helper and chunk is None
            return chunk

    def feed(pool: Any, task: Callable[[Chunk], T]) -> None:
        try:
            pool.submit(os.getpid).result()
        except RuntimeError:  # the pool broke, or Python is exiting; this process does the work
            return
        try:
            while chunk := take(for_helper=True):
                if not (future := _on_pool(pool, task, chunk)):
                    results.put(partial(work, chunk))
                    return
                results.put(future.result)
        except BaseException as error:
            failure: Future[T] = Future()
            failure.set_exception(error)
            results.put(failure.result)

    def claim(*, wait: bool) -> bool:
        nonlocal owed
        with lock:
            due = owed > 0 if wait else not results.empty()
            owed -= due
            return due

    def receive() -> T:
        while True:
            stopping.check()
            with suppress(queue.Empty):
                result = results.get(timeout=0.2)
                break
        return result()

    def hand_out_no_more() -> None:
        nonlocal jobs
        with lock:
            jobs = iter(())

    with ExitStack() as ending:
        ending.callback(hand_out_no_more)
        if helpers:
            wanted = ending.enter_context(tempfile.TemporaryDirectory(prefix="actlab-"))
            pool = loky.get_reusable_executor(
                helpers, timeout=IDLE_SECONDS, initializer=_start_helper, initargs=(os.getpid(),)
            )
            task = partial(_while_wanted, Path(wanted), work)
            for _ in range(helpers):
                threading.Thread(target=feed, args=(pool, task), daemon=True).start()
        while chunk := take(for_helper=False):
            yield work(chunk)
            while claim(wait=False):
                yield receive()
        while claim(wait=True):
            yield receive()


def _while_wanted(sign: Path, work: Callable[[Chunk], T], chunk: Chunk) -> T:
    """In a helper, which other jobs share and so is never killed: it stops once `sign` is gone."""
    stopping.unwanted.set(lambda: not sign.exists())
    return work(chunk)


def _on_pool(pool: Any, work: Callable[[Chunk], T], chunk: Chunk) -> "Future[T] | None":
    """The finished future, or nothing if a helper was killed or the pool has been replaced."""
    try:
        future = pool.submit(work, chunk)
    except RuntimeError:
        return None
    lost = isinstance(future.exception(), loky.BrokenProcessPool | ShutdownExecutorError)
    return None if lost else future


def _start_helper(parent: int) -> None:
    def leave_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                threading.Event().wait(0.5)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _on_dask(
    work: Callable[[Chunk], T], jobs: Iterator[Chunk], scheduler: str
) -> Generator[T, None, None]:
    """Dask runs a lost worker's chunks again. Only a few are in flight, so memory stays flat."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError('scheduler: needs Dask; run pip install "dask[distributed]"') from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler: cannot reach {scheduler} ({error})") from None
    with client:
        flying = as_completed(loop=client.loop)

        def top_up() -> None:
            room = 2 * max(1, sum(client.nthreads().values())) - flying.count()
            for chunk in islice(jobs, max(room, 0)):
                flying.add(client.submit(work, chunk, pure=False))

        top_up()
        for future in flying:
            top_up()
            yield future.result()
