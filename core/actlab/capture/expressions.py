"""Follows tensors that are a function of one other tensor, number by number.

An activation may be written as several operations:

    a = fc(x)               # the root
    s = torch.sigmoid(a)    # the expression sigmoid(a)
    h = a * s               # the expression a * sigmoid(a), which is Swish
    y = out(h)              # not elementwise, so it consumes h

An *expression* is the function that leads from such a *root* to one tensor. When the sigmoid runs,
nobody knows yet whether it is the whole activation. That is clear only once an operation that is
not elementwise *consumes* a tensor, so an activation is measured then.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from actlab.capture.operations import Operation
from actlab.capture.origin import Origin
from actlab.capture.provenance import PreActivation, Provenance
from actlab.capture.tensors import map_nested, tensors_in
from actlab.measure.curve import Function


@dataclass(eq=False)
class ActivationCall:
    """One call of a known activation, such as `torch.sigmoid`, that waits to be measured."""

    pre: PreActivation
    result: Tensor
    settled: bool = False  # whether it has been measured, alone or as a part of a larger one


@dataclass(eq=False)
class ExpressionRoot:
    """The tensor that some expressions are functions of. It is usually a layer's output."""

    values: Tensor
    origin: Origin
    members: list[Tensor] = field(default_factory=list)  # the tensors that have those expressions
    activation_calls: list[ActivationCall] = field(default_factory=list)  # in any of them
    has_nonlinear_member: bool = False


@dataclass(frozen=True, eq=False)
class GatedProduct:
    """The factors of an activation's output times another layer's, as in `silu(a) * b`."""

    gate: "Expression"  # silu(a)
    gate_output: Tensor
    other_origin: Origin  # of b


@dataclass(frozen=True, eq=False)
class Expression:
    """How one tensor follows from its root. By default, it is the root itself."""

    root: ExpressionRoot
    function: Function = lambda x: x  # replays the operations, so that a curve can be derived
    key: Hashable = ()  # equal for equal functions, so that the curve can be cached
    is_nonlinear: bool = False
    activation_calls: tuple[ActivationCall, ...] = ()  # the known activations in it
    is_plain: bool = False  # whether it is just one of those, up to a factor and a shift
    path: str = ""  # of the module in which its last operation ran
    product: GatedProduct | None = None  # if the tensor is gated, the other fields are the gate's


class Expressions:
    """The expression of each tensor of one pass that has one.

    A root keeps its tensors alive until it is released, which also keeps their `id`s valid.
    """

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._by_tensor_id: dict[int, Expression] = {}
        self.roots: dict[ExpressionRoot, None] = {}  # an ordered set of those not yet released

    def get(self, tensor: Tensor) -> Expression | None:
        return self._by_tensor_id.get(id(tensor))

    def add(self, tensor: Tensor, expression: Expression) -> None:
        expression.root.members.append(tensor)
        expression.root.has_nonlinear_member |= expression.is_nonlinear
        self.roots[expression.root] = None
        self._by_tensor_id[id(tensor)] = expression

    def forget(self, tensor: Tensor) -> None:
        self._by_tensor_id.pop(id(tensor), None)

    def release(self, root: ExpressionRoot) -> None:
        """Forget all expressions of a root, so that their tensors can be freed."""
        for tensor in root.members:
            expression = self.get(tensor)
            if expression and expression.root is root:  # work in place may have changed its root
                self.forget(tensor)
        self.roots.pop(root, None)

    def get_or_start(self, tensor: Tensor, *, even_if_activated: bool) -> Expression | None:
        """Return a tensor's expression. A signal of real numbers that has none becomes a root.

        One that has been through an activation does so only with `even_if_activated`.
        """
        expression = self.get(tensor)
        if expression:
            return expression
        origin = self._provenance.get(tensor)
        if not (origin and origin.is_signal and tensor.ndim and tensor.is_floating_point()):
            return None
        if origin.sites and not even_if_activated:
            return None
        expression = Expression(ExpressionRoot(tensor.detach(), origin))
        self.add(tensor, expression)
        return expression

    def of_result(
        self, operation: Operation, func: Callable, args: tuple, kwargs: dict
    ) -> Expression | None:
        """Return the expression that the result of an elementwise call will have.

        It has one only if each argument is a constant, or an expression of one and the same root.
        """
        tensors = tensors_in((args, kwargs))
        if operation.is_cast:  # in `x.to(other)`, the other tensor gives only the type
            operands = tensors[:1]
        else:
            operands = [tensor for tensor in tensors if not self._is_constant(tensor)]
        expressions = self._of_operands(operands, operation)
        if not expressions:
            return None
        first = expressions[0]
        if operation.is_cast:
            return first

        is_affine = operation.is_affine and len(expressions) == 1  # `x * x` is not
        if not is_affine and any(expression.product for expression in expressions):
            return None
        by_tensor_id = dict(zip(map(id, operands), expressions, strict=True))
        function, key = _compose(operation.name, func, (args, kwargs), by_tensor_id)
        if is_affine:
            return replace(first, function=function, key=key)
        calls = [call for expression in expressions for call in expression.activation_calls]
        return Expression(
            root=first.root,
            function=function,
            key=key,
            is_nonlinear=True,
            activation_calls=tuple(dict.fromkeys(calls)),
        )

    def _of_operands(self, operands: list[Tensor], operation: Operation) -> list[Expression]:
        """Return each operand's expression if they all have the same root, or else nothing."""
        if not operands:
            return []
        if all(operand is operands[0] for operand in operands):
            only = self.get_or_start(operands[0], even_if_activated=operation.is_activation)
            return [only] * len(operands) if only else []
        expressions: list[Expression] = []
        for operand in operands:
            expression = self.get(operand)
            if expression is None or (expressions and expression.root is not expressions[0].root):
                return []
            expressions.append(expression)
        return expressions

    def _is_constant(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is one number that no layer made, such as a learnt slope."""
        origin = self._provenance.get(tensor)
        return tensor.numel() == 1 and not (origin and origin.is_signal)


def _compose(
    name: str, func: Callable, arguments: tuple[tuple, dict], by_tensor_id: dict[int, Expression]
) -> tuple[Function, Hashable]:
    """Return the function of the root that a call amounts to, and its key.

    In a template of the arguments, each tensor is replaced with its expression or its constant.
    """

    def stand_in(tensor: Tensor) -> Expression | Tensor:
        return by_tensor_id.get(id(tensor)) or _frozen_constant(tensor)

    template = map_nested(arguments, Tensor, stand_in)
    key = name, repr(map_nested(template, Expression, lambda expression: expression.key))
    return partial(_replay, func, template), key


def _frozen_constant(tensor: Tensor) -> Tensor:
    """A learnt constant is rounded, so that its curve need not be derived again at every step."""
    value = tensor.detach().cpu().float().reshape(())
    return value.round(decimals=2) if tensor.requires_grad else value


def _replay(func: Callable, template: Any, x: Tensor) -> Tensor:
    """Make a recorded call again, with `x` in the place of the root."""

    def evaluate(expression: Expression) -> Tensor:
        return expression.function(x).clone()  # the call may work in place

    args, kwargs = map_nested(template, Expression, evaluate)
    return func(*args, **kwargs)
