"""Global module hooks and a torch function mode. Neither leaves a mark on the model."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


class _Eager:
    """Compiled code runs eagerly while anything is tapped; hooks would split its graph."""

    def __init__(self) -> None:
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        self._users += 1
        if self._users == 1 and "torch._dynamo" in sys.modules:
            stance = torch.compiler.set_stance("force_eager")  # takes effect when it is made
            self._undo.push(stance)
            warnings.filterwarnings("ignore", COMPILE_WARNING)
            self._undo.callback(_drop_filter, warnings.filters[0])

    def __exit__(self, *error: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()


_eager = _Eager()


def _drop_filter(entry: Any) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


class Taps(TorchFunctionMode):
    """Reports modules while open, and torch functions too while listening."""

    def __init__(self, enter: Callable, leave: Callable, call: Callable) -> None:
        self._enter, self._leave, self._call = enter, leave, call
        self._undo: ExitStack | None = None
        self._listening = False
        self._calls = 0  # during one, torch holds the mode off its stack, and then puts it back

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self._calls -= 1

    def open(self) -> None:
        if self._undo is None:
            self._undo = undo = ExitStack()
            undo.enter_context(_eager)
            undo.enter_context(modules.register_module_forward_pre_hook(self._enter))
            handle = undo.enter_context(
                modules.register_module_forward_hook(
                    self._leave, with_kwargs=True, always_call=True
                )
            )
            # The handle forgets this entry, and torch would then believe that a hook remains.
            undo.callback(modules._global_forward_hooks_with_kwargs.pop, handle.id, None)

    def close(self) -> None:
        self.listen(False)
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def listen(self, wanted: bool) -> None:
        """The mode goes under the user's own, whose `with` blocks pop the top of the stack."""
        if (wanted or self._listening) and not self._calls:
            stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
            stack = [mode for mode in stack if mode is not self]
            if wanted:
                # Only the mode of `set_default_device` has this, and it insists on the bottom.
                stack.insert(sum(hasattr(mode, "old_device") for mode in stack[:1]), self)
            for mode in stack:
                _push_mode(mode)
            self._listening = wanted
