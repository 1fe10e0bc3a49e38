"""A cache that is limited by memory, so that it holds many small things or one large one."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, Protocol, TypeVar

MAX_ENTRIES = 256


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class Cache(Generic[Value]):
    """Keeps the latest value whatever its size, and earlier ones within `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: dict[Hashable, tuple[Value, int]] = {}  # least recently used first
        self._lock = Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._entries:
                self._entries[key] = self._entries.pop(key)
                return self._entries[key][0]
            self._trim(keep=0)  # an oversized value goes before its successor is built
        value = make()  # unlocked: one user's large file must not hold up the others
        with self._lock:
            self._entries[key] = value, value.nbytes
            self._trim(keep=1)
        return value

    def _trim(self, keep: int) -> None:
        while len(self._entries) > keep and (
            len(self._entries) > MAX_ENTRIES
            or sum(size for _, size in self._entries.values()) > self._budget
        ):
            del self._entries[next(iter(self._entries))]
