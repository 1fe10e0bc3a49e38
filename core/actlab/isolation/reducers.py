"""How to pickle some things that pickle would refuse or spoil, for copying and sending alike.

A *reducer* returns what `__reduce__` returns: a function that makes the object, its arguments, and
perhaps the object's state, its items and a function that sets the state.
"""

import pickle
import weakref
from typing import Any

from torch import Tensor, nn

Reduced = tuple[Any, ...]


def identity(value: Any) -> Any:
    return value


def empty_instance(kind: type) -> Any:
    return object.__new__(kind)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def reduce_weak_reference(reference: Any) -> Reduced | None:
    """A weak reference or proxy to a part of the model is to point at the copy of that part."""
    if type(reference) is weakref.ref:
        target = reference()
        return (weakref.ref, (target,)) if isinstance(target, nn.Module | Tensor) else None
    if not isinstance(reference, nn.Module):
        return None
    bound_method: Any = reference.train  # the only way to get at a proxy's target
    return weakref.proxy, (bound_method.__self__,)


def reduce_as_usual(value: Any) -> Reduced | str:
    """Reduce an object as pickle would, but set its attributes directly.

    Pickle would ask the empty object for `__setstate__`, which upsets many a `__getattr__`.
    """
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except (
        pickle.PicklingError
    ):  # it refuses on principle, as Accelerate's wrapper of `forward` does
        return empty_instance, (type(value),), vars(value), None, None, set_attributes
    if isinstance(reduced, str) or hasattr(type(value), "__setstate__"):
        return reduced
    has_attributes = len(reduced) == 5 and isinstance(reduced[2], dict)
    return (*reduced, set_attributes) if has_attributes else reduced
