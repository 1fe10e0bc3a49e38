"""A queue of work that may wait, so that it can be done in batches and on a second thread."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

JobT = TypeVar("JobT")
ResultT = TypeVar("ResultT")


class Backlog(Generic[JobT, ResultT]):
    """Collects jobs, and passes them to `work` once there are `batch_size` of them.

    With `background`, `work` runs on a second thread, and `add` blocks only while that thread is
    more than `max_submitted` jobs behind. Results come in the order of their jobs, and `work` never
    runs twice at once.

    `add` and `finish` are generators, so they do nothing until they are iterated.
    """

    def __init__(
        self,
        work: Callable[[list[JobT]], Sequence[ResultT]],
        *,
        batch_size: int,
        max_submitted: int,
        background: bool,
    ) -> None:
        self._work = work
        self._batch_size = batch_size
        self._max_submitted = max_submitted
        self._executor = ThreadPoolExecutor(1, "actlab-frames") if background else None
        self._waiting: list[JobT] = []
        # The batches that the second thread was given and whose results are not yet handed out.
        self._submitted: deque[tuple[Future[Sequence[ResultT]], list[JobT]]] = deque()

    def add(self, jobs: Sequence[JobT]) -> Iterator[ResultT]:
        """Queue these jobs, and yield whichever results are ready."""
        self._waiting += jobs
        if len(self._waiting) >= self._batch_size:
            batch = self._take_waiting()
            if self._executor is None:
                yield from self._work(batch)
            else:
                self._submitted.append((self._executor.submit(self._work, batch), batch))
        while self._should_collect_oldest():
            yield from self._collect_oldest()

    def finish(self, jobs: Sequence[JobT] = ()) -> Iterator[ResultT]:
        """Queue these jobs, and yield every outstanding result."""
        self._waiting += jobs
        self._take_back_unstarted()
        while self._submitted:
            yield from self._collect_oldest()
        if self._waiting:
            yield from self._work(self._take_waiting())

    def _take_waiting(self) -> list[JobT]:
        batch = self._waiting
        self._waiting = []
        return batch

    def _take_back_unstarted(self) -> None:
        """Cancel the batches that the second thread has not begun, and queue their jobs again."""
        while self._submitted:
            future, batch = self._submitted[-1]
            if not future.cancel():
                return
            self._submitted.pop()
            self._waiting = batch + self._waiting

    def _should_collect_oldest(self) -> bool:
        if not self._submitted:
            return False
        oldest, _ = self._submitted[0]
        job_count = sum(len(batch) for _, batch in self._submitted)
        return oldest.done() or job_count > self._max_submitted

    def _collect_oldest(self) -> Sequence[ResultT]:
        """Return the results of the oldest batch, waiting for them if necessary."""
        future, _ = self._submitted.popleft()
        return future.result()
