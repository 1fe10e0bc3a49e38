"""What a private copy of a model holds in place of the things that cannot be copied."""

import io
import logging
import queue
import socket
import threading
from typing import Any, NoReturn, Self

from actlab.errors import InputError

# Things through which a model reports or synchronises, and from which it takes no numbers.
OUTLETS = (
    io.IOBase,
    logging.Logger,
    logging.LoggerAdapter,
    queue.Queue,
    queue.SimpleQueue,
    socket.socket,
    threading.Thread,
    threading.Condition,
    type(threading.Lock()),
    type(threading.RLock()),
)


def is_outlet(value: object) -> bool:
    """TensorBoard's writer is told by its name, so that TensorBoard need not be imported."""
    is_writer = any(kind.__name__ == "SummaryWriter" for kind in type(value).__mro__)
    return is_writer or isinstance(value, OUTLETS)


class Sink:
    """Stands in for a file, a logger, a queue or a lock. It ignores whatever is done to it."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None


class Uncopied:
    """Stands in for any other object that cannot be copied. It is harmless until it is used."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"model: it uses a {self.kind}, which cannot be copied")

    __iter__ = __next__ = __getitem__ = __len__ = __call__
