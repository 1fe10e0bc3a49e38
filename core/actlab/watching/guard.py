"""Stands between the user's loop and every piece of our code that runs inside it."""

import os
from collections.abc import Callable
from typing import Any

import torch

from actlab.private_torch import untraced


class FaultGuard:
    """Wraps our hooks, so that a fault in one of them ends the watching and never the training.

    A wrapped hook does nothing after a fault, in a forked process such as a DataLoader's worker, or
    while a CUDA graph is being captured: measuring would become part of the graph, or break it.
    """

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.has_failed = False
        self.saw_cuda_graph = False
        self._on_fault = on_fault
        self._process = os.getpid()

    def __call__(self, function: Callable) -> Callable:
        """Wrap a hook. Its own torch operations are hidden from all modes, ours and the user's."""

        def guarded(*args: Any) -> Any:
            return self.run(untraced, function, *args)

        return guarded

    @property
    def in_watching_process(self) -> bool:
        return os.getpid() == self._process

    def run(self, function: Callable, *args: Any) -> Any:
        """Call a function now. If it is not called, or if it fails, the result is None."""
        if self.has_failed or not self.in_watching_process:
            return None
        try:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self.saw_cuda_graph = True
                return None
            return function(*args)
        except Exception as error:
            self.has_failed = True
            self._on_fault(error)
            return None
