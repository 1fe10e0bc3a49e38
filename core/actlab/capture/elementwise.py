"""Finds activations among elementwise calls, and measures each one when it turns out to be whole.

`expressions.py` explains why that has to wait. There are three outcomes:

    out(relu(a))            # a plain activation is measured as itself
    out(a * sigmoid(a))     # an inline one is measured as one curve, in place of its parts
    out(silu(a) * b)        # a gated one is measured as the product, which is what `out` reads
"""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from actlab.capture import sites
from actlab.capture.expressions import (
    ActivationCall,
    Expression,
    ExpressionRoot,
    Expressions,
    GatedProduct,
)
from actlab.capture.operations import Operation
from actlab.capture.passes import Call
from actlab.capture.provenance import PreActivation
from actlab.capture.site_recorder import Place, SiteRecorder


class ElementwiseStep(NamedTuple):
    """What is known of an elementwise call before it is made, while its input is still intact."""

    expression: Expression  # that its result will have
    pre: PreActivation | None  # its input, if the call is a known activation
    input_is_nonlinear: bool  # whether that input is itself a nonlinear expression


class ActivationTracker:
    """Holds the activations of one pass that have run, until each is measured."""

    def __init__(self, recorder: SiteRecorder) -> None:
        self._recorder = recorder
        self._pass = recorder.current
        self._provenance = recorder.current.provenance
        self.expressions = Expressions(self._provenance)

    def describe_activation(
        self, operation: Operation, call: Call, tensor: Tensor, place: Place, *, in_place: bool
    ) -> PreActivation | None:
        """Describe `tensor`, a call's first argument, if the call is a known activation."""
        origin = self._provenance.get(tensor)
        if origin is None or not origin.is_signal:
            return None
        if not (operation.is_activation or (operation.may_be_activation and origin.pre_activation)):
            return None
        activation = sites.of_function(call.name, call.func, call.args, call.kwargs)
        if activation is None:
            return None
        pre = self._recorder.pre_activation(activation, tensor, place, copy=in_place)
        if pre and call.name == "prelu":
            return _with_slopes(pre, call.argument(1, "weight"))
        return pre

    def before_overwrite(self, tensor: Tensor, *, by_nonlinear_call: bool) -> None:
        """Save what will still be needed of a tensor that a call is about to change in place."""
        expression = self.expressions.get(tensor)
        if expression is None:
            return
        for call in expression.activation_calls:  # their results may be this very tensor
            self._measure_alone(call)
        # A linear expression may share its memory with the root. The root's values matter only
        # if there is an activation of them, or is about to be.
        root = expression.root
        if not expression.is_nonlinear and (by_nonlinear_call or root.has_nonlinear_member):
            for call in root.activation_calls:
                call.pre.values = call.pre.values.clone()
            root.values = root.values.clone()

    def add_result(self, result: Tensor, step: ElementwiseStep, place: Place) -> None:
        """Give the result of an elementwise call its expression."""
        expression = replace(step.expression, path=place.path or "")
        if step.pre:
            call = ActivationCall(step.pre, result)
            expression.root.activation_calls.append(call)
            expression = replace(
                expression,
                is_nonlinear=True,
                activation_calls=(*expression.activation_calls, call),
                is_plain=not step.input_is_nonlinear,
            )
            self._recorder.claim(step.pre, result, place)
        self.expressions.add(result, expression)

    def gated_product(self, factors: list[Tensor]) -> Expression | None:
        """Return the expression of a product, if it is an activation times a pre-activation."""
        if len(factors) != 2 or factors[0].shape != factors[1].shape:
            return None
        for gate_output, other in (factors, reversed(factors)):
            gate, other_origin = self.expressions.get(gate_output), self._provenance.get(other)
            if gate is None or not gate.is_nonlinear or gate.product:
                continue
            if other_origin and other_origin.pre_activation:
                product = GatedProduct(gate, gate_output, other_origin)
                return replace(gate, is_plain=False, product=product)
        return None

    def measure_consumed(
        self, operation: Operation, tensor: Tensor, place: Place, *, is_read: bool
    ) -> bool:
        """Measure the activation that made a tensor, now that `operation` consumes it.

        `is_read` says that the operation takes it as a layer's finished output. The result says
        whether the tensor is now the output of some site.
        """
        expression = self.expressions.get(tensor)
        if expression is None or not expression.is_nonlinear:
            return False
        # A product that is added to something, like an LSTM's `f * c`, is not a layer's output.
        if expression.product and is_read and not operation.joins:
            return self._measure_product(expression, expression.product, tensor, place)

        activation, activated = expression, tensor
        if expression.product:
            activation, activated = expression.product.gate, expression.product.gate_output
        if activation.is_plain:
            if operation.multiplies or expression.product:
                self._mark_gates(expression)
            consumed = None if expression.product else tensor
            self._measure_alone(activation.activation_calls[0], consumed)
            return True

        pre = self._describe_inline(activation, activated) if is_read else None
        if pre is None:
            return False
        self._replace_parts(expression, pre, tensor, place)
        self._recorder.measure(
            pre, activated=activated, output=activated, feeds=(pre.origin,), consumed=tensor
        )
        return True

    def release_consumed(self, tensor: Tensor, *, only_for_statistic: bool) -> None:
        """Stop following a consumed tensor's root, unless an activation of it may yet grow."""
        expression = self.expressions.get(tensor)
        if expression is None:
            return
        if expression.is_nonlinear:
            # After a statistic, such as `relu(a).mean()`, the model may go on to square `relu(a)`.
            may_grow = only_for_statistic and bool(expression.activation_calls)
        else:
            # The pre-activation is used elsewhere, while its activation has yet to be consumed.
            may_grow = expression.root.has_nonlinear_member
        if not may_grow:
            self._release(expression.root)

    def finish(self) -> None:
        """Measure the activations that nothing has consumed."""
        for root in list(self.expressions.roots):
            self._release(root)

    def _release(self, root: ExpressionRoot) -> None:
        for call in root.activation_calls:
            self._measure_alone(call)
        self.expressions.release(root)

    def _measure_alone(self, call: ActivationCall, consumed: Tensor | None = None) -> None:
        """Measure a known activation as a layer by itself, unless it has been dealt with."""
        if call.settled:
            return
        call.settled = True
        self._recorder.measure(
            call.pre,
            activated=call.result,
            output=call.result,
            feeds=(call.pre.origin,),
            consumed=consumed,
        )

    def _measure_product(
        self, expression: Expression, product: GatedProduct, tensor: Tensor, place: Place
    ) -> bool:
        """Measure a gated product as one layer. The result is as in `measure_consumed`."""
        pre: PreActivation | None
        if product.gate.is_plain:
            call = product.gate.activation_calls[0]
            pre, activated = call.pre, call.result
        else:
            activated = product.gate_output
            pre = self._describe_inline(product.gate, activated)
        if pre is None:
            return False
        pre = replace(pre, site=pre.site._replace(activation=f"gated {pre.site.activation}"))
        self._replace_parts(expression, pre, tensor, place)
        feeds = (pre.origin, product.other_origin)
        self._recorder.measure(pre, activated=activated, output=tensor, feeds=feeds)
        return True

    def _describe_inline(self, expression: Expression, result: Tensor) -> PreActivation | None:
        """Describe an expression's root as the input of one activation, if it amounts to one."""
        if not result.is_floating_point():  # such as `a > 0`
            return None
        activation = sites.of_expression(expression.function, expression.key)
        if activation is None:
            return None
        root = expression.root
        place = Place(expression.path)
        return self._recorder.pre_activation(activation, root.values, place, origin=root.origin)

    def _replace_parts(
        self, expression: Expression, whole: PreActivation, tensor: Tensor, place: Place
    ) -> None:
        """Let one site stand for the known activations inside an expression."""
        for call in expression.activation_calls:
            call.settled = True
        parts = frozenset(call.pre.site for call in expression.activation_calls)
        self._pass.merge_sites(parts, whole.site)
        self._recorder.claim(whole, tensor, place, replacing=parts)

    def _mark_gates(self, expression: Expression) -> None:
        """Note that an expression scales another signal. Its bounded activations are then gates."""
        for call in expression.activation_calls:
            if call.pre.activation.curve.high < math.inf:
                self._pass.gates.add(call.pre.site)


def _with_slopes(pre: PreActivation, weight: Tensor) -> PreActivation:
    """Give a PReLU its true slopes. Its curve is that of their mean, and is only for drawing."""
    slopes = weight.detach().flatten()
    if pre.values.ndim > 2:  # there is one slope for each place along axis 1, or one for all
        slopes = slopes.view(-1, *[1] * (pre.values.ndim - 2))
    activation = replace(pre.activation, function=lambda x: x.where(x > 0, x * slopes))
    return replace(pre, activation=activation, slopes=slopes)
