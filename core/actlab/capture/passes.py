"""What one forward pass showed, and the gradients that came back to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from actlab.capture import sites
from actlab.capture.hooks import own_graph
from actlab.capture.meter import Meter, Readings
from actlab.capture.modules import ModuleIndex
from actlab.capture.padding import Padding
from actlab.capture.provenance import Origin, PreActivation, Provenance
from actlab.capture.sites import Site
from actlab.capture.tensors import as_rows, as_stack, subsample, tensors_in
from actlab.capture.wiring import Wires
from actlab.measure.curve import slope
from actlab.measure.device import largest_size
from actlab.measure.heads import HeadStats
from actlab.measure.layer import GradientStats, LayerStats
from actlab.measure.task import mean_cosine
from actlab.private_torch import hooked_kwargs

COSINE_ENTRIES = 1 << 16

Guard = Callable[[Callable], Callable]  # wraps each hook, to keep it untraced and catch its faults


@dataclass(frozen=True)
class Detail:
    """What to measure. A frame needs gradients and ranks of one pass only."""

    gradients: bool = False
    rank: bool = False
    layers: bool = True  # without it, only what goes into the model and comes out is followed
    skipped: frozenset[Site] = frozenset()  # that have had rows enough


class Call(NamedTuple):
    """One call of a module or a torch function that has returned."""

    name: str
    func: Callable
    args: tuple
    kwargs: dict
    result: Any


class ForwardPass:
    """One batch's way through the model. A subclass can follow more of it through `on_*`."""

    def __init__(self, first: nn.Module, index: ModuleIndex, detail: Detail, guard: Guard) -> None:
        self.first, self.detail, self.guard = first, detail, guard
        self.provenance = Provenance(index.name_of)
        self.padding, self.wires = Padding(index.mask), Wires(self.provenance)
        self.meter = Meter(histograms=detail.gradients or detail.rank, rank=detail.rank)
        self.examples = self.first_examples = 0  # the second is known before the model returns
        self.unobserved: list[str] = []
        self.left_out: set[Site] = set()  # by the user's filter
        self.ended = False  # whether the whole model has returned
        self.output: Tensor | None = None  # of the latest layer
        self.output_weight, self._output_axis = "", -1
        self.output_cosine = math.nan
        self.output_peak = math.nan
        self.fed: set[Site] = set()  # sites that another layer reads
        self.final: set[Site] = set()  # sites that reach the output
        self.gates: set[Site] = set()  # sites that scale another signal
        self.tentative: set[Site] = set()  # that are layers only if another reads them
        self.ranked: dict[int, bool] = {}  # orders that went into a selection, and if directly
        self._sites: dict[Site, None] = {}  # in the order in which they ran

    @cached_property
    def _readings(self) -> Readings:
        return self.meter.read()

    @cached_property
    def layers(self) -> dict[Site, LayerStats]:
        """The hidden ones, once the pass and its gradients are over."""
        found = self._readings
        layers = {
            s: found.layers[s] for s in self._sites if s in found.layers and self.is_hidden(s)
        }
        for site, stats in layers.items():
            stats.gradient = found.gradients[site]
        return layers

    @property
    def heads(self) -> dict[str, HeadStats]:
        return self._readings.heads

    @property
    def output_gradient(self) -> GradientStats:
        return self._readings.gradients[None]

    def is_hidden(self, site: Site) -> bool:
        return site in self.fed or not (site in self.final or site in self.tentative)

    def count_features(self) -> None:
        """Take rectifiers on the output for hidden layers, as in a backbone without its head."""
        self.final -= {site for site, own in self._readings.layers.items() if own.curve.rectifier}

    def enlist(self, site: Site, origin: Origin | None, *, outside: bool) -> None:
        self._sites[site] = None
        if origin:
            self.provenance.sites[site] = origin
        if outside:  # the caller's own, unless a layer goes on to read it
            self.final.add(site)

    def supersede(self, inner: frozenset[Site], whole: Site) -> None:
        """Some activations turn out to be parts of a larger one."""
        self.tentative |= {*inner, whole}
        self.provenance.residual |= {whole} if inner & self.provenance.residual else set()

    def on_enter(self, args: tuple) -> None:
        """The model, or a part of it, is called from outside."""
        self.ended = False
        given_first = (len(own) for own in tensors_in((args, hooked_kwargs())) if own.ndim)
        self.first_examples = self.first_examples or next(given_first, 0)
        for given in filter(self.provenance.is_untracked, tensors_in(args)):
            self.provenance.start(given, "", -1, pre_activation=False)

    def on_return(self, call: Call) -> None:
        """That call has returned."""
        if not self.examples:
            given = tensors_in((call.args, call.kwargs))
            self.examples = next((len(tensor) for tensor in given if tensor.ndim), 1)
        for output in tensors_in(call.result) if self.ended else ():
            self.reach_output(output)
            self.wires.returned(output)

    def on_layer(self, weight: str, output: Tensor, axis: int) -> None:
        """A linear layer, a convolution or the like has been applied."""
        self.output, self.output_weight, self._output_axis = output, weight, axis

    def on_function(self, call: Call, *, inside_model: bool) -> None:
        """A torch function has been applied to tensors of this pass."""

    def on_backward(self) -> None:
        """Gradients that a penalty or an attack took with `autograd.grad` are not the loss's."""
        self.measure_output()
        self.meter.clear_gradients()

    def measure(
        self, pre: PreActivation, activated: Tensor, output: Tensor, code: bool = False
    ) -> None:
        """`output` is what the next layer reads, which after a gate is not what was `activated`.
        Of a `code` only the output is known."""
        mask, real = self.padding.mask, 1.0
        if mask and (rows := mask.rows(output, pre.axis)) is not None:
            x, out = (as_rows(own, pre.axis)[rows][None, ..., None] for own in (pre.values, output))
            real = out.numel() / output.numel()
        else:
            x, out = as_stack(pre.values, pre.axis), as_stack(output, pre.axis)
            if x.shape != out.shape:  # they lie differently in memory
                x, out = (as_rows(own, pre.axis)[None, ..., None] for own in (pre.values, output))
        if not real:
            return
        exact_zeros = code or output is not activated
        self.meter.add(pre.site, out.abs() if code else x, out, pre.activation.curve, exact_zeros)
        if self.detail.gradients and activated.requires_grad:
            add = partial(self.meter.add_gradient, pre.site, axis=pre.axis, real=real)
            self._await_gradient(pre, activated, add)

    def reach_output(self, tensor: Tensor) -> None:
        if origin := self.provenance.get(tensor):
            self.final |= origin.sites

    def measure_output(self) -> None:
        """Lets go of the latest layer's output, which would keep the whole graph alive."""
        output, self.output = self.output, None
        if output is not None and output.numel():
            self.output_peak = float(largest_size(output.detach()))
            if (
                self.detail.gradients
                and output.ndim > 1
                and min(len(output), output[0].numel()) > 3
            ):
                self.output_cosine = mean_cosine(subsample(output, COSINE_ENTRIES, least=4))
            if self.detail.gradients and output.requires_grad:
                add = partial(self.meter.add_gradient, None, axis=self._output_axis)
                output.register_hook(self.guard(add))

    def _await_gradient(self, pre: PreActivation, result: Tensor, add: Callable) -> None:
        """A hook on the input would be lost to work in place, and would see other readers too."""
        node = result.grad_fn
        if pre.activation is sites.identity():
            result.register_hook(self.guard(add))
        elif node and pre.node and _is_only_link(node, pre):
            node.register_hook(self.guard(lambda inward, _: add(inward[0])))
        else:
            with own_graph():
                _, slopes = slope(pre.activation.function, pre.values)
            result.register_hook(
                self.guard(lambda grad: None if grad is None else add(grad.detach() * slopes))
            )


def _is_only_link(node: object, pre: PreActivation) -> bool:
    """Whether one node of the graph is the whole activation. PReLU's also leads to its slopes."""
    links = [link for link, _ in node.next_functions]  # type: ignore[attr-defined]
    return links[0] is pre.node and (len(links) == 1 or pre.activation.name == "prelu")
