"""Finding, reshaping and labelling the tensors of someone else's model."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")

SEQUENCES, PLAIN = (list, tuple), frozenset({int, float, bool, str, type(None)})


class TensorMap(Generic[T]):
    """A value per tensor. Nothing is set on the tensor, and it is freed when it would have been."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def get(self, tensor: Tensor) -> T | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, SEQUENCES):
        found: list[Tensor] = []
        for part in value:
            if type(part) not in PLAIN:
                found += [part] if isinstance(part, Tensor) else tensors_in(part)
        return found
    if type(value) is dict:
        return tensors_in(list(value.values())) if value else []
    if type(value) in PLAIN or isinstance(value, type):
        return []
    if isinstance(value, Mapping):
        return tensors_in(list(value.values()))
    return tensors_in(vars(value)) if dataclasses.is_dataclass(value) else []


def map_nested(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts in which each `kind` is changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_nested(part, kind, change) for part in value)
    if type(value) is dict:
        return {key: map_nested(part, kind, change) for key, part in value.items()}
    return value


def subsample(tensor: Tensor, entries: int, least: int = 1) -> Tensor:
    """At least `least` evenly spaced slices along the first axis, of about `entries` in all."""
    if tensor.numel() <= entries:
        return tensor
    return tensor[:: max(1, min(-(-tensor.numel() // entries), len(tensor) // least))]


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """(rows, units). Every position along other axes is a row."""
    return tensor.detach().movedim(axis, -1).reshape(-1, tensor.shape[axis])


def as_stack(tensor: Tensor, axis: int) -> Tensor:
    """(1, outer, units, inner), without a copy if the units lie first or last in memory."""
    if tensor.movedim(axis, -1).is_contiguous() or not tensor.is_contiguous():
        return as_rows(tensor, axis)[None, ..., None]
    return tensor.detach().view(1, math.prod(tensor.shape[:axis]), tensor.shape[axis], -1)


def local(tensor: Tensor) -> Tensor:
    """Dense and detached. Of sharded weights it is this rank's part, which needs no other rank."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor.to_dense()
