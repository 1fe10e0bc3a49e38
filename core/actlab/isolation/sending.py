"""Turns a user's model, data and functions into bytes that another process can load.

Whatever the script itself defines goes by value, with the globals that it uses. Whatever an
importable module defines goes by name, and the other process imports that module.
"""

import csv
import inspect
import io
import linecache
import marshal
import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

from actlab.errors import InputError
from actlab.isolation.reducers import (
    Reduced,
    empty_instance,
    identity,
    reduce_as_usual,
    reduce_weak_reference,
)

LOCK = type(threading.Lock())
REENTRANT_LOCK = type(threading.RLock())
CSV_WRITER = type(csv.writer(io.StringIO()))


def to_bytes(parts: Mapping[str, Any]) -> bytes:
    """Raises an `InputError` that names the object, if there is one that cannot be sent."""
    visited: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        """Notes each object that it meets, and swaps those that belong to this process."""

        def reducer_override(self, value: Any) -> Any:
            visited.append(value)
            replacement = _reduce_resource(value) or _reduce_code(value)
            return replacement or super().reducer_override(value)

    # Unlike `pickle`, `torch.save` writes a storage only once, however many tensors view it.
    pickle_module = ModuleType(__name__)
    vars(pickle_module)["Pickler"] = Pickler
    buffer = io.BytesIO()
    try:
        torch.save((dict(parts), _NotebookCells(visited)), buffer, pickle_module)
    except Exception as error:
        raise InputError(
            f"this task cannot be sent to another process, as it holds {_describe_last(visited)} "
            f"({error}). Keep that out of its model, data, loss and score"
        ) from None
    finally:
        visited.clear()  # the class above is part of a reference cycle
    return buffer.getvalue()


def from_bytes(content: bytes) -> dict[str, Any]:
    """The inverse of `to_bytes`. It runs code, so the bytes must be our own."""
    try:
        parts, cells = torch.load(io.BytesIO(content), weights_only=False)
    except (Exception, SystemExit) as error:
        raise UnloadableError(
            f"this task cannot be loaded in another process ({type(error).__name__}: {error})"
        ) from error
    linecache.cache.update(cells)
    return parts


class UnloadableError(InputError):
    """A task was sent, but cannot be loaded, as when one of its modules cannot be imported."""


class _NotebookCells:
    """Is loaded as the source lines of the functions that have no file, for messages to quote.

    It is pickled last, by when all the functions have been visited.
    """

    def __init__(self, visited: list[Any]) -> None:
        self._visited = visited

    def __reduce__(self) -> Reduced:
        cells = {}
        for value in self._visited:
            if isinstance(value, FunctionType):
                file = value.__code__.co_filename
                entry: tuple = linecache.cache.get(file, ())  # size, time of change, lines, name
                if len(entry) == 4 and entry[1] is None:
                    cells[file] = entry
        return dict, (cells,)


def _reduce_code(value: Any) -> Reduced | str | None:
    """For the code, modules and wrappers that cloudpickle refuses or spoils."""
    kind = type(value)
    if kind is weakref.ref or kind in weakref.ProxyTypes:
        return reduce_weak_reference(value)
    if kind is CodeType:  # cloudpickle would drop the name of its file, which messages need
        return marshal.loads, (marshal.dumps(value),)
    if kind is FunctionType and hasattr(value, "get_compiler_config"):  # from `torch.compile`
        return identity, (value.__wrapped__,)
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)
    if issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
        # Its class was made on the fly, so it refuses to be pickled. cloudpickle can send a class.
        original: Any = parametrize.type_before_parametrizations(value)
        return empty_instance, (kind,), original.__getstate__(value)
    is_instance = not isinstance(value, type | ModuleType | nn.Module | torch.Tensor)
    has_own_rules = hasattr(kind, "__getattr__") or kind.__getstate__ is not object.__getstate__
    if is_instance and has_own_rules and not hasattr(kind, "__setstate__"):
        return reduce_as_usual(value)
    return None


def _reduce_resource(value: Any) -> Reduced | None:
    """A lock is replaced by a new one, and a file that can be written by a sink."""
    kind = type(value)
    if kind is LOCK or kind is REENTRANT_LOCK:
        return _new_lock, (kind is REENTRANT_LOCK,)
    if kind is CSV_WRITER:
        return _csv_sink, ()
    if not issubclass(kind, io.IOBase) or kind in (io.BytesIO, io.StringIO):
        return None
    if value.closed or value.writable():
        return _sink, (isinstance(value, io.TextIOBase),)
    return None


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _sink(is_text: bool) -> IO[Any]:
    if is_text:
        return open(os.devnull, "w+", encoding="utf-8")  # noqa: PTH123
    return open(os.devnull, "wb+")  # noqa: PTH123


def _csv_sink() -> Any:
    return csv.writer(_sink(is_text=True))


def _describe_last(visited: list[Any]) -> str:
    """Such as "a socket, `Net.client.connection`": the object at which pickling stopped."""
    if not visited:
        return "something that cannot be pickled"
    culprit = visited[-1]
    names: list[str] = []
    child = culprit
    for owner in reversed(visited[:-1]):
        for name, value in _variables(owner).items():
            if value is child:
                names.insert(0, name)
                child = owner
                break
        if child is owner and isinstance(owner, FunctionType):
            return f"a {type(culprit).__name__}, `{'.'.join(names)}` in {owner.__qualname__}"
    if names:
        return f"a {type(culprit).__name__}, `{type(child).__name__}.{'.'.join(names)}`"
    return f"a {type(culprit).__name__}"


def _variables(owner: Any) -> Mapping[str, Any]:
    """An object's attributes, or the outer variables that a function uses."""
    with suppress(TypeError, ValueError):  # it has no attributes, or a variable is not yet set
        if isinstance(owner, FunctionType):
            outer = inspect.getclosurevars(owner)
            return {**outer.globals, **outer.nonlocals}
        return vars(owner)
    return {}
