"""Setting PyTorch's thread count for a while, from any number of Python threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_counting = threading.Lock()
_original: list[int] = []  # the count before the first of them, for each use that is open
_own = threading.local()  # `count` is what this Python thread's innermost use has set


def allowed_threads() -> int:
    """The caller's own count, whatever other Python threads have set for a while."""
    with _counting:
        return getattr(_own, "count", None) or [*_original, torch.get_num_threads()][0]


@contextmanager
def threads(count: int) -> Iterator[None]:
    """PyTorch uses `count` threads inside, and afterwards as many as before."""
    outer = getattr(_own, "count", None)
    with _counting:
        # A thread that starts while another trains inherits its count, and must not restore that.
        current = torch.get_num_threads()  # a thread's first call takes up the inherited count
        _original.append(_original[0] if _original else current)
        torch.set_num_threads(count)
    _own.count = count
    try:
        yield
    finally:
        _own.count = outer
        with _counting:
            original = _original.pop()
            torch.set_num_threads(outer or original)
