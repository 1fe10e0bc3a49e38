"""The buffers of one pass through a population's networks.

A step of a small network is mostly overhead: building the graph, allocating and dispatching. So
the engine uses no autograd. It allocates every buffer once, here, and `forward` and `backward`
bind kernels to those buffers once. That leaves about a microsecond of overhead a call.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from actlab.engine.kernels import new_buffer, new_buffer_stack
from actlab.engine.spec import PopulationSpec


@dataclass
class HiddenBuffers:
    """One hidden layer's buffers. Each is (members, examples, units) unless it says otherwise.

    Where a stage does nothing, the buffers on its two sides are the same tensor: `linear` is `pre`
    without a norm, and `out` is `block_out` without dropout or a skip connection.
    """

    linear: Tensor  # the linear layer's output, which a norm standardises in place
    pre: Tensor  # the activation's input
    out: Tensor  # the activation's output
    block_out: Tensor  # after dropout and the skip connection: the next layer's input
    dropout_mask: Tensor | None  # 0 or 1 / (1 - dropout)
    # The norm's statistics: (members, 1, units) for batch norm, (members, examples, 1) for layer.
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor
    # All layers of one width share these three, so each holds only until the next layer's turn.
    grad_block_out: Tensor
    grad_pre: Tensor
    scratch: Tensor


@dataclass
class LayerStack:
    """The buffers of neighbouring layers of one width, as (layers, members, examples, units).

    They lie in one block of memory, so that the layers can be measured together.
    """

    pre: Tensor
    out: Tensor


class Network:
    """Holds the buffers for a pass over a fixed number of examples.

    `params` is (members, size). The network keeps views of it, and so sees every later change.
    With `statistics_from`, batch norm uses the statistics of that network's last pass in place of
    its own examples' statistics, as it would use running statistics in eval mode.

    A `transient` network can only go forward, and a layer's results last only until the next
    layer's turn. Layers of one width then share all their buffers, which stay in the cache.
    """

    def __init__(
        self,
        spec: PopulationSpec,
        params: Tensor,
        examples: int,
        *,
        dropout: bool = False,
        statistics_from: "Network | None" = None,
        transient: bool = False,
    ) -> None:
        self.spec = spec
        self.examples = examples
        self.params = spec.views(params)
        self.statistics_from = statistics_from
        self.x = new_buffer(params, examples, spec.inputs)

        # These are (members, outputs, examples), since softmax along a short last axis is slow.
        self.y = self.new_buffer(spec.outputs, examples)
        self.logits = self.new_buffer(spec.outputs, examples)
        self.grad_logits = self.new_buffer(spec.outputs, examples)
        self.prediction = self.logits
        if spec.output_activation != "linear":
            self.prediction = self.new_buffer(spec.outputs, examples)

        # The masks of all layers lie side by side, so that a member draws them in one call.
        self.dropout_masks = self.new_buffer(examples * sum(spec.widths)) if dropout else None
        self._shared_by_width = {
            width: self._new_shared_buffers(width) for width in set(spec.widths)
        }
        self.stacks = [] if transient else self._new_stacks()
        self.hidden = list(self._transient_layers() if transient else self._lasting_layers())

    def new_buffer(self, *shape: int) -> Tensor:
        """Return aligned zeros of (members, *shape)."""
        return new_buffer(self.x, *shape)

    def input_of(self, layer: int) -> Tensor:
        """Return the buffer that a layer reads. The output layer follows the last hidden one."""
        return self.x if layer == 0 else self.hidden[layer - 1].block_out

    def _new_shared_buffers(self, width: int) -> list[Tensor]:
        return [self.new_buffer(self.examples, width) for _ in range(3)]

    def _new_stacks(self) -> list[LayerStack]:
        stacks = []
        for width, layers in groupby(self.spec.widths):
            shape = (len(list(layers)), self.examples, width)
            pre = new_buffer_stack(self.x, *shape)
            out = new_buffer_stack(self.x, *shape)
            stacks.append(LayerStack(pre=pre, out=out))
        return stacks

    def _lasting_layers(self) -> Iterator[HiddenBuffers]:
        """Yield layers that each keep their results, as the backward pass needs."""
        pres = [pre for stack in self.stacks for pre in stack.pre]
        outs = [out for stack in self.stacks for out in stack.out]
        for layer, width in enumerate(self.spec.widths):
            linear = pre = pres[layer]
            block_out = out = outs[layer]
            if self.spec.norm != "none":
                linear = self.new_buffer(self.examples, width)
            if self.dropout_masks is not None or self.spec.has_skip(layer):
                block_out = self.new_buffer(self.examples, width)
            yield self._new_layer(layer, linear=linear, pre=pre, out=out, block_out=block_out)

    def _transient_layers(self) -> Iterator[HiddenBuffers]:
        """Yield layers that work in the buffers which would otherwise hold gradients."""
        for layer, width in enumerate(self.spec.widths):
            pre, block_out, scratch = self._shared_by_width[width]
            # With a skip connection, `block_out` still holds the layer's input, which is yet to be
            # added. `scratch` is free by the time that the activation runs.
            out = scratch if self.spec.has_skip(layer) else block_out
            yield self._new_layer(layer, linear=pre, pre=pre, out=out, block_out=block_out)

    def _new_layer(
        self, layer: int, *, linear: Tensor, pre: Tensor, out: Tensor, block_out: Tensor
    ) -> HiddenBuffers:
        width = self.spec.widths[layer]
        statistics_shapes = {"batch": (1, width), "layer": (self.examples, 1), "none": (0,)}
        statistics_shape = statistics_shapes[self.spec.norm]
        grad_block_out, grad_pre, scratch = self._shared_by_width[width]
        return HiddenBuffers(
            linear=linear,
            pre=pre,
            out=out,
            block_out=block_out,
            dropout_mask=self._dropout_mask(layer),
            mean=self.new_buffer(*statistics_shape),
            variance=self.new_buffer(*statistics_shape),
            inverse_std=self.new_buffer(*statistics_shape),
            grad_block_out=grad_block_out,
            grad_pre=grad_pre,
            scratch=scratch,
        )

    def _dropout_mask(self, layer: int) -> Tensor | None:
        if self.dropout_masks is None:
            return None
        width = self.spec.widths[layer]
        start = self.examples * sum(self.spec.widths[:layer])
        mask = self.dropout_masks[:, start : start + self.examples * width]
        return mask.unflatten(1, (self.examples, width))
