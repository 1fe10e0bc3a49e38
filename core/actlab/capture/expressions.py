"""Follows tensors that are a function of one other, number by number.

An activation may be written as several operations, such as `relu(x).square()`. It is whole only
when something else consumes it, so it is measured then: as the next layer reads it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from actlab.capture import sites
from actlab.capture.provenance import Origin, PreActivation, Provenance
from actlab.capture.tensors import map_nested, tensors_in
from actlab.measure.curve import Function

CASTS = frozenset({"to", "float", "half", "bfloat16", "double", "type", "contiguous", "clone"})
AFFINE = CASTS | {
    "mul", "rmul", "imul", "multiply", "div", "truediv", "itruediv", "add", "radd", "iadd", "sub",
    "rsub", "isub", "neg", "detach", "zeros_like", "ones_like", "full_like",
}  # fmt: skip
CURVED = sites.FUNCTIONS | sites.AMBIGUOUS | {
    "pow", "rpow", "square", "sqrt", "rsqrt", "reciprocal", "rdiv", "rtruediv", "exp", "expm1",
    "log", "log1p", "erf", "cos", "atan", "round", "floor", "where", "masked_fill", "maximum",
    "minimum", "max", "min", "gt", "ge", "lt", "le", "heaviside", "invert", "and", "or",
}  # fmt: skip
ELEMENTWISE = AFFINE | CURVED


@dataclass(eq=False)
class Applied:
    """One call of a known activation, until it is measured or found to be part of a larger one."""

    pre: PreActivation
    result: Tensor
    settled: bool = False


@dataclass(eq=False)
class Root:
    """The tensor that some expressions are functions of."""

    values: Tensor
    origin: Origin
    members: list[Tensor] = field(default_factory=list)
    applied: list[Applied] = field(default_factory=list)
    bent: bool = False  # whether any of them is not affine


@dataclass(frozen=True, eq=False)
class Expression:
    """How one tensor follows from its root."""

    root: Root
    function: Function = lambda x: x
    key: Hashable = ()  # equal for equal functions
    bends: bool = False
    parts: tuple[Applied, ...] = ()  # the known activations in it
    plain: bool = False  # whether it is just the one of those, up to a factor and a shift
    path: str = ""  # of the module in which it was finished
    gate: tuple["Expression", Tensor, Origin] | None = (
        None  # of a product with another layer's output
    )


class Expressions:
    """Those of one pass. A root's tensors are held until it is released."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._known: dict[int, Expression] = {}
        self.roots: dict[Root, None] = {}

    def get(self, tensor: Tensor) -> Expression | None:
        return self._known.get(id(tensor))

    def note(self, tensor: Tensor, expression: Expression) -> None:
        expression.root.members.append(tensor)
        expression.root.bent |= expression.bends
        self.roots[expression.root] = None
        self._known[id(tensor)] = expression

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def release(self, root: Root) -> None:
        for tensor in root.members:
            if (expression := self.get(tensor)) and expression.root is root:
                self.forget(tensor)
        self.roots.pop(root, None)

    def of(self, tensor: Tensor, *, any_signal: bool) -> Expression | None:
        """Its expression. A signal that has none becomes a root, unless it has been activated."""
        if known := self.get(tensor):
            return known
        origin = self._provenance.get(tensor)
        if not (origin and origin.order and tensor.ndim and tensor.is_floating_point()):
            return None
        if origin.sites and not any_signal:
            return None
        self.note(tensor, expression := Expression(Root(tensor.detach(), origin)))
        return expression

    def extended(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Expression | None:
        """The result of an elementwise call, if its arguments are of one root or constant."""
        given = tensors_in((args, kwargs))
        operands = given[:1] if name in CASTS else [own for own in given if not self._constant(own)]
        if not operands:
            return None
        known = [expression for own in operands if (expression := self.get(own))]
        if not known and all(own is operands[0] for own in operands):
            first = self.of(operands[0], any_signal=name in sites.FUNCTIONS)
            known = [first] * len(operands) if first else []
        if len(known) < len(operands) or any(own.root is not known[0].root for own in known):
            return None
        affine = name in AFFINE and len(known) == 1
        if any(own.gate for own in known) and not affine:
            return None
        if name in CASTS:
            return known[0]
        by_id = dict(zip(map(id, operands), known, strict=True))
        call = map_nested((args, kwargs), Tensor, lambda own: by_id.get(id(own)) or _number(own))
        key = name, repr(map_nested(call, Expression, lambda own: own.key))
        function = partial(_replay, func, call)
        if affine:
            return replace(known[0], function=function, key=key)
        parts = tuple(dict.fromkeys(part for own in known for part in own.parts))
        return Expression(known[0].root, function, key, True, parts)

    def _constant(self, tensor: Tensor) -> bool:
        origin = self._provenance.get(tensor)
        return tensor.numel() == 1 and not (origin and origin.order)


def _number(tensor: Tensor) -> Tensor:
    """A learnt constant is rounded, so that its curve need not be derived again at every step."""
    value = tensor.detach().cpu().float().reshape(())
    return value.round(decimals=2) if tensor.requires_grad else value


def _replay(func: Callable, call: Any, x: Tensor) -> Tensor:
    def value(expression: Expression) -> Tensor:
        return expression.function(x).clone()  # the call may work in place

    args, kwargs = map_nested(call, Expression, value)
    return func(*args, **kwargs)
