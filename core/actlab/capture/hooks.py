"""Tells a tracer of the modules and torch functions that are called, and leaves no mark on them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from actlab import private_torch
from actlab.private_torch import compiler
from actlab.private_torch.compiler import CompilerListener, compiler_listeners
from actlab.private_torch.hooks import ModuleListener, module_listeners


class CallListener(ModuleListener, CompilerListener, Protocol):
    """Hears of modules, compiled code and torch functions."""

    def call_function(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Make the call, and return its result."""


class _ModeOnThread(threading.local):
    """Each thread has its own stack of function modes."""

    is_on_stack = False
    open_calls = 0  # during a call, PyTorch holds the mode off its stack, and then puts it back


class CallHooks(TorchFunctionMode):
    """While open, it reports every module call. Torch functions are reported only on request,
    because a function mode slows every operation and switches off PyTorch's fused fast paths."""

    def __init__(self, listener: CallListener) -> None:
        self.is_open = False
        self._listener = listener
        self._hears_compiler = False
        self._thread = _ModeOnThread()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not self.is_open:
            return func(*args, **kwargs or {})
        self._thread.open_calls += 1
        try:
            return self._listener.call_function(func, args, kwargs or {})
        finally:
            self._thread.open_calls -= 1

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            module_listeners.add(self._listener)
        self.listen_to_compiler()

    def listen_to_compiler(self) -> bool:
        """Start to hear of compiled calls, if the compiler has been imported by now.

        Returns whether some code has already been compiled without being reported.
        """
        if self._hears_compiler or not (self.is_open and compiler.is_imported()):
            return False
        compiler_listeners.add(self._listener)
        self._hears_compiler = True
        return compiler.has_compiled_anything()

    def close(self) -> None:
        self.trace_functions(False)
        if self.is_open:
            self.is_open = False
            self._hears_compiler = False
            module_listeners.remove(self._listener)
            compiler_listeners.remove(self._listener)

    def trace_functions(self, wanted: bool) -> None:
        """Start or stop reporting the torch functions that this thread calls."""
        if (wanted or self._thread.is_on_stack) and not self._thread.open_calls:
            private_torch.set_mode(self, wanted)
            self._thread.is_on_stack = wanted


@contextmanager
def own_graph() -> Iterator[None]:
    """Build an autograd graph of our own inside the user's pass, to take a slope.

    Their autocast must not round it, and their checkpointing must not count its saved tensors.
    """
    with private_torch.no_autocast(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield
