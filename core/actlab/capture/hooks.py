"""Hooks that leave no mark on the model, and ways to run it that leave none on its training."""

import copy
import random
import re
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from actlab import private_torch

COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"
COMPILE_FILTER = "ignore", re.compile(COMPILE_WARNING), Warning, None, 0


class _Eager:
    """Compiled code runs eagerly while anything is hooked; hooks would split its graph."""

    def __init__(self) -> None:
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        self._users += 1
        if self._users == 1 and private_torch.DYNAMO in sys.modules:
            stance = torch.compiler.set_stance("force_eager")  # takes effect when it is made
            self._undo.push(stance)
            # With `filterwarnings`, each of the script's own warnings would be shown again.
            warnings.filters.insert(0, COMPILE_FILTER)  # type: ignore[attr-defined]
            self._undo.callback(_drop_filter, COMPILE_FILTER)

    def __exit__(self, *error: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()


_eager = _Eager()


def _drop_filter(entry: Any) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


class Hooks(TorchFunctionMode):
    """Reports modules while open, and torch functions too while those are traced."""

    def __init__(self, enter: Callable, leave: Callable, call: Callable) -> None:
        self._enter, self._leave, self._call = enter, leave, call
        self._undo: ExitStack | None = None
        self._tracing = False
        self._calls = 0  # during one, torch holds the mode off its stack, and then puts it back

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self._calls -= 1

    @property
    def is_open(self) -> bool:
        return self._undo is not None

    def open(self) -> None:
        if self._undo is None:
            self._undo = undo = ExitStack()
            undo.enter_context(_eager)
            undo.enter_context(modules.register_module_forward_pre_hook(self._enter))
            undo.enter_context(private_torch.global_forward_hook(self._leave))

    def close(self) -> None:
        self.trace_functions(False)
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def trace_functions(self, wanted: bool) -> None:
        if (wanted or self._tracing) and not self._calls:
            private_torch.set_mode(self, wanted)
            self._tracing = wanted


@contextmanager
def own_graph() -> Iterator[None]:
    """For taking slopes, clear of autocast and of checkpointing, which counts saved tensors."""
    with private_torch.no_autocast(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Run a module, and put back its buffers, its attributes and every random generator."""
    originals = [(module, dict(vars(module))) for module in model.modules()]
    generators = random.getstate(), np.random.get_state()
    devices = {p.device for p in model.parameters() if p.device.type != "cpu"}
    kind = next(iter(devices)).type if devices else "cpu"
    try:
        for module, attributes in originals:
            vars(module).update({name: _stand_in(value) for name, value in attributes.items()})
            private_torch.replace_buffers(module, _stand_in)
        with torch.random.fork_rng(list(devices), device_type=kind):
            yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return copy.deepcopy(value)
    return value.copy() if type(value) in (list, dict, set, OrderedDict, deque) else value
