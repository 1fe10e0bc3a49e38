"""Sets PyTorch's thread count temporarily, and safely from any number of Python threads.

A new Python thread inherits whichever count was set last. If it starts while another thread has
lowered the count, a plain save-and-restore would make the lower count permanent. So the count from
before the first change is kept in one place, and every thread restores that.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
# One entry for each open `threads` block. All hold the count from before the first block.
_original_counts: list[int] = []
# Its `count` is what the innermost `threads` block of this Python thread has set.
_this_thread = threading.local()


def allowed_threads() -> int:
    """Return the caller's thread count, ignoring temporary changes by other Python threads."""
    return getattr(_this_thread, "count", None) or _original_count()


def _original_count() -> int:
    """Return the count that holds outside every `threads` block."""
    with _lock:
        current_count = torch.get_num_threads()
        return _original_counts[0] if _original_counts else current_count


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Make PyTorch use `count` threads inside the block, and as many as before after it."""
    enclosing_count = getattr(_this_thread, "count", None)
    with _lock:
        # Always make this call: a thread's first one takes up the count that it inherited.
        current_count = torch.get_num_threads()
        _original_counts.append(_original_counts[0] if _original_counts else current_count)
        torch.set_num_threads(count)
    _this_thread.count = count
    try:
        yield
    finally:
        _this_thread.count = enclosing_count
        with _lock:
            original_count = _original_counts.pop()
            torch.set_num_threads(enclosing_count or original_count)
