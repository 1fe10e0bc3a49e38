"""Work that may wait: it is done in batches, and on another thread if there is a core for one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Backlog(Generic[Job, Result]):
    """Results come in the order of their jobs, and `work` never runs twice at once. It gets a
    batch. At most about `most` jobs are held."""

    def __init__(
        self,
        work: Callable[[list[Job]], Sequence[Result]],
        *,
        batch: int,
        most: int,
        background: bool,
    ) -> None:
        self._work, self._batch, self._most = work, batch, most
        self._thread = ThreadPoolExecutor(1, "actlab-frames") if background else None
        self._waiting: list[Job] = []
        self._sent: deque[tuple[Future[Sequence[Result]], list[Job]]] = deque()

    def add(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yields the results that are ready."""
        self._waiting += jobs
        if len(self._waiting) >= self._batch:
            if self._thread is None:
                yield from self.finish()
                return
            batch, self._waiting = self._waiting, []
            self._sent.append((self._thread.submit(self._work, batch), batch))
        while self._sent and (self._sent[0][0].done() or self._held() > self._most):
            yield from self._sent.popleft()[0].result()

    def finish(self, jobs: Sequence[Job] = ()) -> Iterator[Result]:
        """Yields all results. What the other thread has not begun is done on this one."""
        self._waiting += jobs
        while self._sent and self._sent[-1][0].cancel():
            self._waiting[:0] = self._sent.pop()[1]
        while self._sent:
            yield from self._sent.popleft()[0].result()
        batch, self._waiting = self._waiting, []
        yield from self._work(batch) if batch else ()

    def _held(self) -> int:
        return sum(len(batch) for _, batch in self._sent)
