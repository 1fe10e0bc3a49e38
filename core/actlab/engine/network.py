"""The batched network: its forward and backward passes, as lists of calls on fixed buffers.

A step of a small network is mostly overhead: building the graph, allocating, dispatching. Binding
every kernel to its buffers once leaves about a microsecond a call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from actlab.engine.kernels import Call, bind, bind_elementwise, buffer, buffers
from actlab.engine.modules import activation_module
from actlab.engine.spec import PopulationSpec
from actlab.measure.curve import slope
from actlab.settings.activations import ACTIVATIONS

NORM_EPSILON = 1e-5  # torch.nn's

Kind = tuple[str, float]  # one member's activation in one layer, and its leak


@dataclass
class Hidden:
    """A hidden layer's buffers, each (members, rows, units). Some are the same buffer."""

    linear: Tensor  # the linear layer's output, which a norm standardises in place
    pre: Tensor
    out: Tensor
    passed: Tensor  # after dropout and the skip
    mask: Tensor | None
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor
    # Gradients are shared by layers of one width, so they hold only until the next layer's turn.
    d_passed: Tensor
    d_pre: Tensor
    scratch: Tensor


class Network:
    """One pass over a fixed number of rows, for the members in `params`: (members, size).

    With `statistics`, batch norm uses that network's last statistics instead of its own rows'.
    A `transient` one only goes forward, and a layer's results last only until the next one's turn:
    layers of one width share their buffers, which then stay in the cache.
    """

    def __init__(
        self,
        spec: PopulationSpec,
        params: Tensor,
        rows: int,
        *,
        dropout: bool = False,
        statistics: "Network | None" = None,
        transient: bool = False,
    ) -> None:
        self.spec, self.rows = spec, rows
        self.params = spec.views(params)
        self._borrowed = statistics if spec.norm == "batch" else None
        self._axis = 1 if spec.norm == "batch" else 2
        new = partial(buffer, params)
        self.x = new(rows, spec.inputs)
        # Outputs are (members, outputs, rows): softmax along a short last axis is slow.
        self.y, self.logits, self.d_logits = (new(spec.outputs, rows) for _ in range(3))
        self.prediction = self.logits if spec.output == "linear" else new(spec.outputs, rows)
        self.masks = new(rows * sum(spec.widths) * dropout)
        masks = self.masks.split([rows * width * dropout for width in spec.widths], dim=1)
        shared = {width: [new(rows, width) for _ in range(3)] for width in set(spec.widths)}
        self.hidden: list[Hidden] = []
        # Neighbouring layers of one width lie in one block, so that they can be measured together.
        runs = [(len(list(own)), width) for width, own in groupby(spec.widths) if not transient]
        self.stacks = [[buffers(params, n, rows, width) for _ in range(2)] for n, width in runs]
        pairs = (pair for stack in self.stacks for pair in zip(*stack, strict=True))
        for layer, width in enumerate(spec.widths):
            if transient:  # `scratch` is free whenever `out` is needed
                pre, passed, scratch = shared[width]
                linear, out = pre, scratch if spec.skips(layer) else passed
            else:
                pre, out = next(pairs)
                linear = pre if spec.norm == "none" else new(rows, width)
                passed = new(rows, width) if dropout or spec.skips(layer) else out
            mask = masks[layer].unflatten(1, (rows, width)) if dropout else None
            reduced = {"batch": (1, width), "layer": (rows, 1), "none": (0,)}[spec.norm]
            moments = (new(*reduced) for _ in range(3))
            self.hidden.append(Hidden(linear, pre, out, passed, mask, *moments, *shared[width]))

    def forward(self, kinds: Sequence[Sequence[Kind]]) -> list[list[Call]]:
        """The calls of each layer, the output layer last. `kinds` is [layer][member]."""
        return [*map(self._forward_hidden, range(len(kinds)), kinds), self._forward_output()]

    def backward(self, kinds: Sequence[Sequence[Kind]], grads: Tensor) -> list[list[Call]]:
        """The calls that fill `grads` for the mean loss, by layer; run them last layer first."""
        views = self.spec.views(grads)
        hidden = map(self._backward_hidden, range(len(kinds)), kinds, views)
        return [*hidden, self._backward_output(views[-1])]

    def _input(self, layer: int) -> Tensor:
        return self.hidden[layer - 1].passed if layer else self.x

    def _forward_hidden(self, layer: int, kinds: Sequence[Kind]) -> list[Call]:
        h, own, x = self.hidden[layer], self.params[layer], self._input(layer)
        calls = bind(torch.baddbmm, h.linear, own["bias"], x, own["weight"].mT)
        if self.spec.norm != "none":
            calls += self._standardise(layer)
            calls += [
                partial(torch.mul, h.linear, own["gain"], out=h.pre),
                partial(h.pre.add_, own["shift"]),
            ]
        calls += _activate("forward", kinds, h.pre, h.out)
        if h.mask is not None:
            calls.append(partial(torch.mul, h.out, h.mask, out=h.passed))
        if self.spec.skips(layer):
            calls.append(partial(torch.add, h.out if h.mask is None else h.passed, x, out=h.passed))
        return calls

    def _standardise(self, layer: int) -> list[Call]:
        h = self.hidden[layer]
        if self._borrowed:
            other = self._borrowed.hidden[layer]
            return [partial(h.linear.sub_, other.mean), partial(h.linear.mul_, other.inverse_std)]
        return [
            *self._mean(h.mean, h.linear),
            partial(h.linear.sub_, h.mean),
            partial(torch.mul, h.linear, h.linear, out=h.scratch),
            *self._mean(h.variance, h.scratch),
            partial(torch.add, h.variance, NORM_EPSILON, out=h.inverse_std),
            h.inverse_std.sqrt_,
            h.inverse_std.reciprocal_,
            partial(h.linear.mul_, h.inverse_std),
        ]

    def _mean(self, out: Tensor, values: Tensor) -> list[Call]:
        return bind(torch.mean, out, values, dim=self._axis, keepdim=True)

    def _forward_output(self) -> list[Call]:
        own, x = self.params[-1], self.hidden[-1].passed
        calls = bind(torch.baddbmm, self.logits, own["bias"].mT, own["weight"], x.mT)
        if self.spec.output == "softmax":
            calls += bind(torch.softmax, self.prediction, self.logits, dim=1)
        elif self.spec.output != "linear":
            calls += _activate("forward", self._output_kinds(), self.logits, self.prediction)
        return calls

    def _output_kinds(self) -> list[Kind]:
        return [(self.spec.output, 0.0)] * len(self.x)

    def _backward_output(self, grads: dict[str, Tensor]) -> list[Call]:
        d, p, last = self.d_logits, self.prediction, self.hidden[-1]
        calls: list[Call]
        if self.spec.loss == "cross_entropy":
            calls = [*bind(torch.softmax, d, p, dim=1), partial(d.sub_, self.y)]
            scale = 1 / self.rows
        else:
            calls = [partial(torch.sub, p, self.y, out=d)]
            scale = 2 / (self.rows * self.spec.outputs)
        calls.append(partial(d.mul_, d.new_full((), scale)))
        if self.spec.output == "softmax":  # d ← p · (d − Σ d·p)
            product, total = buffer(d, *d.shape[1:]), buffer(d, 1, self.rows)
            calls.append(partial(torch.mul, d, p, out=product))
            calls += bind(torch.sum, total, product, dim=1, keepdim=True)
            calls += [partial(d.sub_, total), partial(d.mul_, p)]
        elif self.spec.output != "linear":
            calls += _activate("backward", self._output_kinds(), d, self.logits, p, d)
        return [
            *calls,
            *bind(torch.bmm, grads["weight"], d, last.passed),
            *bind(torch.sum, grads["bias"][:, 0], d, dim=2),
            *bind(torch.bmm, last.d_passed, d.mT, self.params[-1]["weight"]),
        ]

    def _backward_hidden(
        self, layer: int, kinds: Sequence[Kind], grads: dict[str, Tensor]
    ) -> list[Call]:
        h, weight = self.hidden[layer], self.params[layer]["weight"]
        calls: list[Call] = []
        d_out, d_linear = h.d_passed, h.d_pre
        if h.mask is not None:
            d_out = h.scratch
            calls.append(partial(torch.mul, h.d_passed, h.mask, out=d_out))
        calls += _activate("backward", kinds, d_out, h.pre, h.out, h.d_pre)
        if self.spec.norm != "none":
            calls += self._backward_norm(layer, grads)
            d_linear = h.scratch
        calls += bind(torch.bmm, grads["weight"], d_linear.mT, self._input(layer))
        calls += bind(torch.sum, grads["bias"][:, 0], d_linear, dim=1)
        if layer and self.spec.skips(layer):  # the layer below shares d_passed, so add to it
            calls += bind(torch.bmm, h.pre, d_linear, weight)
            calls.append(partial(h.d_passed.add_, h.pre))
        elif layer:
            calls += bind(torch.bmm, self.hidden[layer - 1].d_passed, d_linear, weight)
        return calls

    def _backward_norm(self, layer: int, grads: dict[str, Tensor]) -> list[Call]:
        """scratch ← (g − mean g − x̂ · mean(g·x̂)) / std, with g = d_pre · gain. Spends `pre`."""
        h, total = self.hidden[layer], buffer(self.x, *self.hidden[layer].mean.shape[1:])
        g, product = h.scratch, h.pre
        return [
            partial(torch.mul, h.d_pre, h.linear, out=product),
            *bind(torch.sum, grads["gain"][:, 0], product, dim=1),
            *bind(torch.sum, grads["shift"][:, 0], h.d_pre, dim=1),
            partial(torch.mul, h.d_pre, self.params[layer]["gain"], out=g),
            partial(torch.mul, g, h.linear, out=product),
            *self._mean(total, product),
            partial(torch.mul, h.linear, total, out=product),
            *self._mean(total, g),
            partial(g.sub_, total),
            partial(g.sub_, product),
            partial(g.mul_, h.inverse_std),
        ]


def _activate(direction: str, kinds: Sequence[Kind], *tensors: Tensor) -> list[Call]:
    """Calls of each member's activation kernel. Neighbours with the same one share a call."""
    calls: list[Call] = []
    start = 0
    for (name, leak), group in groupby(kinds):
        stop = start + len(list(group))
        kernel = getattr(ACTIVATIONS.get(name), direction, None) or _by_autograd(name, direction)
        calls += bind_elementwise(kernel, *(tensor[start:stop] for tensor in tensors), leak=leak)
        start = stop
    return calls


def _by_autograd(name: str, direction: str) -> Callable[..., Any]:
    module = activation_module(name)
    if direction == "forward":
        return lambda k, x, y, leak: y.copy_(module(x))
    return lambda k, g, x, y, d, leak: torch.mul(g, slope(module, x)[1], out=d)
