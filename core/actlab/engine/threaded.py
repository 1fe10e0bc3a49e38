"""Running one large kernel on several threads, where that is faster and changes no bit.

PyTorch's threads wait for each other by spinning. With one core busy elsewhere, a training on all
of them took 25 times as long as on one. So each call is timed, and threads rest after a slow one.
"""

from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any, ClassVar

import torch

REST = 30  # times what a call lost, which keeps all such losses to about 3%

# How many threads a kernel may take. Everything else in the engine runs on one.
kernel_threads = ContextVar("kernel_threads", default=1)


class Threaded:
    """A bound kernel. `exact` says whether it gives the same bits on so many threads as on one."""

    resting_until: ClassVar[float] = 0  # for all of them: busy cores are the computer's

    def __init__(self, call: Callable[[], Any], exact: Callable[[int], bool]) -> None:
        self._call, self._exact = call, exact
        self._alone = 0.0  # seconds that it last took on one thread
        self._timed = 0  # how often; the first time includes setting the kernel up

    def __call__(self) -> None:
        count = kernel_threads.get()
        ready = count > 1 and self._timed > 1 and perf_counter() > Threaded.resting_until
        if not (ready and self._exact(count)):
            self._alone, self._timed = self._seconds(1), self._timed + 1
        elif (lost := self._seconds(count) - self._alone) > 0:
            Threaded.resting_until = perf_counter() + REST * lost

    def _seconds(self, count: int) -> float:
        began = perf_counter()
        on_threads(count, self._call)
        return perf_counter() - began


def on_threads(count: int, call: Callable[[], Any]) -> None:
    """For use inside `kernels.one_thread`, which it goes back to."""
    if count == 1:
        call()
        return
    torch.set_num_threads(count)
    try:
        call()
    finally:
        torch.set_num_threads(1)
