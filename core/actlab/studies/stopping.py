"""Lets whoever started a job end it in the middle of a long training."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

unwanted: ContextVar[Callable[[], bool]] = ContextVar("unwanted", default=lambda: False)


def check() -> None:
    if unwanted.get()():
        raise CancelledError
