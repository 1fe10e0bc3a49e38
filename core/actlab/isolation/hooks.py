"""Tells the hooks that are part of a model from those that only observe it.

A private copy has to compute what the model computes, so it needs the hook behind `weight_norm`,
or one that standardises the inputs. It must not have the hook that logs to TensorBoard.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actlab.isolation import code

PLAIN_VALUES = (
    Tensor,
    np.ndarray,
    nn.Module,
    int,
    float,
    str,
    slice,
    type(None),
    torch.dtype,
    torch.device,
)
ARITHMETIC_PACKAGES = ("torch", "numpy", "math")


class HookFilter:
    """Says which hooks a copy of one model keeps."""

    def __init__(self, model: nn.Module) -> None:
        self._packages = {_package_of(type(module)) for module in model.modules()} | {"torch"}
        # The ids of the global lists and dicts that the model's methods read. A hook that fills one
        # is passing features on to `forward`.
        self.globals_read_by_forward = _containers_read_by(model)
        self._attribute_ids = set(self.globals_read_by_forward)
        for module in model.modules():
            for value in list(vars(module).values()):
                self._attribute_ids.add(id(value))
                if type(value) in (list, tuple):
                    self._attribute_ids.update(map(id, value))

    def keeps(self, hook: Callable) -> bool:
        """Keep a hook that came with the model's library, that changes a value, or that can
        reach nothing but the model. Any other is there to look, and is left out."""
        function, bound_values = _unwrapped(hook)
        if not isinstance(function, FunctionType):
            return False
        if code.is_library_code(function.__code__) and _package_of(function) in self._packages:
            return True
        if _returns_a_value(function) or _overwrites_a_tensor(function):
            return True
        return all(self._stays_inside(value, set()) for value in [function, *bound_values])

    def _stays_inside(self, value: Any, visited: set[int]) -> bool:
        """Whether using this value can change nothing but the model and its tensors."""
        if id(value) in visited or id(value) in self._attribute_ids:
            return True
        visited.add(id(value))
        if isinstance(value, PLAIN_VALUES):
            return True
        if isinstance(value, ModuleType | type) or _package_of(value) in ARITHMETIC_PACKAGES:
            return _package_of(value) in ARITHMETIC_PACKAGES
        if isinstance(value, tuple):
            return all(self._stays_inside(part, visited) for part in value)
        if not isinstance(value, FunctionType) or _writes_output_or_variables(value):
            return False
        return all(self._stays_inside(part, visited) for part in _values_used_by(value))


def _containers_read_by(model: nn.Module) -> set[int]:
    kinds = {base for module in model.modules() for base in code.users_classes(type(module))}
    ids: set[int] = set()
    for method in (method for kind in kinds for method in code.users_methods(kind)):
        only_read = code.global_names(method.__code__) - code.changed_variables(method.__code__)
        values = [method.__globals__.get(name) for name in only_read]
        ids.update(id(value) for value in values if isinstance(value, list | dict))
    return ids


def _unwrapped(hook: Any) -> tuple[Any, list[Any]]:
    """Return the function behind a hook, and the values that are bound to it."""
    if isinstance(hook, partial):
        function, bound_values = _unwrapped(hook.func)
        return function, [*bound_values, *hook.args, *hook.keywords.values()]
    if isinstance(hook, MethodType):
        return hook.__func__, [hook.__self__]
    if isinstance(hook, FunctionType):
        return hook, []
    return type(hook).__call__, [hook]


def _returns_a_value(function: FunctionType) -> bool:
    """A lambda returns whatever its last call returns. So that call has to be looked at."""
    is_lambda = function.__name__ == "<lambda>"
    name = code.variable_behind_returned_call(function.__code__) if is_lambda else None
    if name is None or name in function.__code__.co_varnames:  # as in `output.clamp(limit)`
        return code.returns_a_value(function.__code__)
    called = (function.__globals__ | code.closure_of(function)).get(name)
    if isinstance(called, FunctionType):
        return code.returns_a_value(called.__code__)
    is_arithmetic = isinstance(called, nn.Module) or _package_of(called) in ARITHMETIC_PACKAGES
    return is_arithmetic and code.OUTPUT_FUNCTIONS.isdisjoint(function.__code__.co_names)


def _overwrites_a_tensor(function: FunctionType) -> bool:
    """Whether a hook changes one of its last two arguments in place: its inputs or its output."""
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    arguments = function.__code__.co_varnames[:required]
    return not code.changed_variables(function.__code__).isdisjoint(arguments[1:][-2:])


def _package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _writes_output_or_variables(function: FunctionType) -> bool:
    parts = list(code.with_nested_code(function.__code__))
    if any(code.OUTPUT_FUNCTIONS.intersection(part.co_names) for part in parts):
        return True
    # A changed container or module is judged as a value. Here, only counters are looked for.
    variables = function.__globals__ | code.closure_of(function)
    changed = code.changed_outer_variables(function.__code__)
    return any(isinstance(variables.get(name), int | float | str | None) for name in changed)


def _values_used_by(function: FunctionType) -> list[Any]:
    names = code.global_names(function.__code__) & function.__globals__.keys()
    return [
        *(function.__globals__[name] for name in names),
        *code.closure_of(function).values(),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
