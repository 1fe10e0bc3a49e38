"""Finds the layers of one pass among the torch functions that it calls."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from actlab.capture import attention, recurrent, sites
from actlab.capture.expressions import ELEMENTWISE, Applied, Expression, Expressions, Root
from actlab.capture.modules import ModuleIndex
from actlab.capture.passes import Call, ForwardPass
from actlab.capture.provenance import (
    DROPOUTS,
    JOINS,
    LAYERS,
    NORMS,
    PRODUCTS,
    SELECTIONS,
    VIEWS,
    Origin,
    PreActivation,
)
from actlab.capture.sites import Activation, Site
from actlab.recording import THRESHOLDED, TOP_K

READERS = LAYERS | VIEWS | DROPOUTS | NORMS | JOINS  # what an activation's output goes on to
LARGE_CODE = 256  # units; a choice among fewer is more likely a router's


class Place(NamedTuple):
    """Where in the model a call is made."""

    path: str | None  # of the module; None outside the model
    dedicated: bool = False  # whether that module does nothing else


class Step(NamedTuple):
    """An elementwise call, as it stood before it was made."""

    made: Expression
    pre: PreActivation | None  # if it is a known activation
    bent: bool  # whether its input had been through another


def pools_positions(call: Call, tensor: Tensor, result: Tensor, origin: Origin) -> bool:
    """Whether a call sums up the positions of a tensor, and keeps its units apart."""
    if tensor.ndim < 3 or not ("pool" in call.name or call.name in ("mean", "sum", "amax")):
        return False
    axis = origin.axis_in(tensor) + tensor.ndim
    if "pool" in call.name:
        return axis == 1
    dims = call.kwargs.get("dim", call.kwargs.get("axis", (*call.args[1:], axis)[0]))
    dims = dims if isinstance(dims, tuple | list) else [dims]
    whole = result.ndim > 1 and sum(size > 1 for size in result.shape) <= 2
    return whole and not {axis, axis - tensor.ndim} & {*dims} and tensor.shape[axis] == origin.units


class Finder:
    """Is told of each call, and has the pass measure what it finds."""

    def __init__(self, index: ModuleIndex, current: ForwardPass, nonlinear: bool) -> None:
        self._index, self._pass, self._provenance = index, current, current.provenance
        self._expressions = Expressions(current.provenance)
        self.nonlinear = nonlinear  # whether any activation has been met in this model
        self._codes: set[str] = set()  # weights of whose outputs only the largest are kept
        self._ranked: dict[int, bool] = {}
        self._stacks: set[str] = set()  # weights of several layers, which are applied at once

    def before(self, call: Call, place: Place, *, in_place: bool) -> Step | None:
        """What `after` needs of an elementwise call's input, or None for any other call."""
        name, func, args, kwargs, _ = call
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        target = args[0] if args and isinstance(args[0], Tensor) else None
        source = None if target is None else self._expressions.get(target)
        made = self._expressions.extended(name, func, args, kwargs) if name in ELEMENTWISE else None
        if in_place and target is not None:
            if made is None:
                self._consume(call, target, target, place)
            if held := self._expressions.get(target):
                self._keep_safe(held, bends=bool(made and made.bends))
        pre = None
        if target is not None and self._may_activate(name, target):
            found = sites.of_function(name, func, args, kwargs)
            pre = self.pre_activation(found, target, place, copy=in_place) if found else None
            made = made or self._expressions.of(target, any_signal=True) if pre else made
        return Step(made, pre, bool(source and source.bends)) if made else None

    def after(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        place: Place,
        step: Step | None,
    ) -> None:
        name = call.name
        if step and len(outputs) == 1 and outputs[0].shape == step.made.root.values.shape:
            self._provenance.carry(name, inputs, outputs)
            self._extend(outputs[0], step, place)
            return
        gated = self._gated(inputs) if name in PRODUCTS and place.path is not None else None
        for tensor in () if gated else inputs:
            if self._provenance.get(tensor):
                self._consume(call, tensor, outputs[0], place)
        for output in outputs:
            self._expressions.forget(output)
        if place.path is not None:
            self._look_inside(call, inputs, place.path)
        if name in LAYERS and (weight := self._provenance.weight_among(inputs)):
            self._layer(name, inputs, outputs[0], *weight, place)
            return
        if not gated:
            first = self._provenance.get(inputs[0]) if inputs else None
            pools = bool(first and pools_positions(call, inputs[0], outputs[0], first))
            self._pass.wires.follow(name, inputs, outputs, pools)
        self._provenance.carry(name, inputs, outputs)
        if gated:
            self._expressions.note(outputs[0], gated)
        elif name == "glu" and place.path is not None:
            self._glu(call, place)

    def applied(self, pre: PreActivation, given: Tensor, result: Tensor) -> None:
        """A module of the user's own, which is one activation."""
        origin = self._provenance.get(given) or Origin()
        self._provenance[result] = origin
        made = Expression(Root(pre.values, origin), pre.activation.function, pre.site)
        self._extend(result, Step(made, pre, False), Place(pre.site.module))

    def finish(self) -> None:
        """Measure whatever has not been consumed."""
        for root in list(self._expressions.roots):
            self._release(root)
        self._pass.unobserved += [
            f"The top-k code after {self._index.layer_of(weight)} is never laid out unit by unit."
            for weight in self._codes
        ]
        self._codes = set()

    def pre_activation(
        self,
        found: Activation,
        pre: Tensor,
        place: Place,
        *,
        copy: bool,
        origin: Origin | None = None,
    ) -> PreActivation | None:
        if not (pre.ndim and pre.numel() and pre.is_floating_point()):
            return None
        origin, path = origin or self._provenance.get(pre) or Origin(), place.path or ""
        axis = self._index.axis(path, origin.weight, pre.ndim) or origin.axis_in(pre)
        if pre.shape[axis] != origin.units and (origin.inline in SELECTIONS or origin.made_by):
            return None  # the values that top-k chose, or the scores of attention
        site = Site(
            path, found.name, origin.weight, pre.shape[axis], place.dedicated, origin.first_row
        )
        values = pre.detach().clone() if copy else pre.detach()
        return PreActivation(site, found, origin, axis, values, pre.grad_fn)

    def _may_activate(self, name: str, tensor: Tensor) -> bool:
        if not (origin := self._provenance.get(tensor)) or not origin.order:
            return False
        return name in sites.FUNCTIONS or (name in sites.AMBIGUOUS and origin.pre_activation)

    def _keep_safe(self, held: Expression, *, bends: bool) -> None:
        """A tensor is about to be overwritten."""
        root = held.root
        for part in held.parts:
            self._settle(part)
        if not held.bends and (bends or root.bent):
            for part in root.applied:
                part.pre.values = part.pre.values.clone()
            root.values = root.values.clone()

    def _extend(self, result: Tensor, step: Step, place: Place) -> None:
        made = replace(step.made, path=place.path or "")
        if pre := step.pre:
            made.root.applied.append(applied := Applied(pre, result))
            made = replace(made, bends=True, parts=(*made.parts, applied), plain=not step.bent)
            self._enlist(pre, result, place)
        self._expressions.note(result, made)

    def _enlist(
        self, pre: PreActivation, result: Tensor, place: Place, without: frozenset = frozenset()
    ) -> None:
        """From here on, the result counts as this site's."""
        origin, site = self._provenance.get(result) or pre.origin, pre.site
        self._provenance[result] = origin._replace(
            axis=pre.axis, pre_activation=False, inline="", squashed=True, direct=False,
            first_row=-1, sites=origin.sites - without | {site},
        )  # fmt: skip
        self._pass.add_site(site, pre.origin, outside_model=place.path is None)

    def _gated(self, factors: list[Tensor]) -> Expression | None:
        """The product of an activation's output with another layer's, as in SwiGLU."""
        if len(factors) == 2 and factors[0].shape == factors[1].shape:
            for gate, other in (factors, factors[::-1]):
                held, origin = self._expressions.get(gate), self._provenance.get(other)
                if held and held.bends and not held.gate and origin and origin.pre_activation:
                    return replace(held, plain=False, gate=(held, gate, origin))
        return None

    def _consume(self, call: Call, tensor: Tensor, result: Tensor, place: Place) -> None:
        """Something that is not elementwise takes this tensor."""
        held, origin = self._expressions.get(tensor), self._provenance.get(tensor) or Origin()
        pools = "pool" in call.name or pools_positions(call, tensor, result, origin)
        reads = place.path is not None and (pools or call.name in READERS)
        measured = False
        if held and held.bends:
            measured = self._measure_whole(call.name, held, tensor, place, reads)
        origin = self._provenance.get(tensor) or origin
        if reads and origin.inline in SELECTIONS and not measured:
            self._measure_code(tensor, origin, place)
        if pools:
            self._pass.read_by_layer |= (
                self._provenance.get(tensor) or origin
            ).sites & self._pass.hidden_only_if_read
        statistic = not reads and 4 * result.numel() < tensor.numel()
        if held and (not held.root.bent or (held.bends and not (statistic and held.parts))):
            self._release(held.root)

    def _measure_whole(
        self, name: str, held: Expression, tensor: Tensor, place: Place, reads: bool
    ) -> bool:
        """Returns whether the tensor is now some site's output."""
        gate, gate_output, partner = held.gate or (held, tensor, None)
        as_product = partner is not None and reads and name not in JOINS
        if name in PRODUCTS or (partner and not as_product):
            bounded = (own.pre for own in held.parts if own.pre.activation.curve.high < torch.inf)
            self._pass.gates |= {pre.site for pre in bounded if gate.plain}
        if gate.plain and not as_product:
            self._settle(gate.parts[0], tensor if partner is None else None)
            return True
        pre = gate.parts[0].pre if gate.plain else None
        if not pre and reads and gate_output.is_floating_point():
            found, root = sites.of_expression(gate.function, gate.key), held.root
            where, origin = Place(gate.path), root.origin
            pre = (
                self.pre_activation(found, root.values, where, copy=False, origin=origin)
                if found
                else None
            )
        if not pre:
            return False
        feeds = (pre.origin, partner) if partner and as_product else (pre.origin,)
        if as_product:
            pre = replace(pre, site=pre.site._replace(activation=f"gated {pre.site.activation}"))
        inner = frozenset(part.pre.site for part in held.parts)
        for part in held.parts:
            part.settled = True
        self._pass.merge_sites(inner, pre.site)
        self._enlist(pre, tensor, place, without=inner)
        activated = gate.parts[0].result if gate.plain else gate_output
        self._measure(pre, activated, tensor if as_product else activated, feeds, lane=tensor)
        return True

    def _measure_code(self, tensor: Tensor, origin: Origin, place: Place) -> None:
        """Only some units are kept in each row, by top-k or a threshold. The rest are zero."""
        if tensor.ndim < 2 or tensor.shape[origin.axis_in(tensor)] != origin.units:
            return
        kind = TOP_K if origin.inline in ("topk", "kthvalue") else THRESHOLDED
        found = replace(sites.named("relu"), name=kind, function=lambda x: x * (x != 0))
        if pre := self.pre_activation(found, tensor, Place(place.path), copy=False):
            pre.site = pre.site._replace(module=self._index.owner_of(origin.weight))
            pre.node = None
            self._codes.discard(origin.weight)
            inner = frozenset(site for site in origin.sites if site.weight == origin.weight)
            self._pass.merge_sites(inner, pre.site)
            self._enlist(pre, tensor, place, without=inner)
            feed = origin._replace(direct=self._ranked.get(origin.order, False))
            self._measure(pre, tensor, tensor, (feed,), code=True)

    def _settle(self, applied: Applied, lane: Tensor | None = None) -> None:
        if not applied.settled:
            applied.settled, pre = True, applied.pre
            self._measure(pre, applied.result, applied.result, (pre.origin,), lane=lane)

    def _release(self, root: Root) -> None:
        for applied in root.applied:
            self._settle(applied)
        self._expressions.release(root)

    def _measure(
        self, pre: PreActivation, activated: Tensor, output: Tensor, feeds: tuple[Origin, ...],
        lane: Tensor | None = None, code: bool = False,
    ) -> None:  # fmt: skip
        """`output` is what the next layer reads, which after a gate is not what was `activated`."""
        self.nonlinear = True
        lanes = output, output if lane is None else lane
        self._pass.wires.start(pre.site, lanes, pre.axis, feeds)
        if not self._index.wanted(pre.site):
            self._pass.left_out.add(pre.site)
        elif pre.site not in self._pass.detail.skipped:
            self._pass.measure(pre, activated, output, is_code=code)
            if pre.site.weight in self._stacks:
                self._pass.unobserved.append(
                    f"The experts in {pre.site.weight} run as one operation and are measured "
                    "together, so a unit that is dead in only some of them is missed."
                )

    def _glu(self, call: Call, place: Place) -> None:
        x, origin = call.args[0], self._provenance.get(call.args[0])
        axis = call.kwargs.get("dim", (*call.args[1:], -1)[0])
        if origin and origin.order:
            gate, half = x.chunk(2, axis)[1], origin._replace(units=x.shape[axis] // 2)
            found = replace(sites.named("sigmoid"), name="gated sigmoid")
            if pre := self.pre_activation(found, gate, Place(place.path), copy=False, origin=half):
                self._enlist(pre, call.result, place)
                feeds = half._replace(first_row=half.units), half
                self._measure(pre, call.result.detach(), call.result, feeds)

    def _look_inside(self, call: Call, inputs: list[Tensor], path: str) -> None:
        """Attention and recurrent layers."""
        current, name, first = (
            self._pass,
            call.name,
            self._provenance.get(inputs[0]) if inputs else None,
        )
        if name in SELECTIONS and first and first.order:
            self._ranked[first.order] = first.direct or bool(first.sites)
            if name == "topk" and first.units > LARGE_CODE and inputs[0].shape[-1] == first.units:
                self._codes.add(first.weight)
        if attention.is_attention(call, first) and self._index.wants(path):
            attention.measure_attention(current, call, path)
        elif name in recurrent.NAMES:
            self._read_by_layer(inputs, "", -1)
            self.nonlinear = True
            if any(site.module == path and site.label for site in current.detail.skipped):
                return
            with torch.no_grad():
                for gate in recurrent.gates(name, call.func, call.args, call.result):
                    self._measure_gate(gate, path)

    def _measure_gate(self, gate: recurrent.Gate, path: str) -> None:
        found, weight = (
            sites.named(gate.activation),
            self._provenance.origin(gate.weight) or Origin(),
        )
        site = Site(
            path, found.name, weight.weight, gate.pre.shape[-1], True, gate.first_row, gate.label
        )
        self._pass.add_site(site, None, outside_model=False)
        self._pass.gates |= {site} if found.name != "relu" else set()
        self._provenance.residual.add(site)
        out = found.function(gate.pre)
        self._measure(PreActivation(site, found, weight, -1, gate.pre, None), out, out, ())

    def _layer(
        self,
        name: str,
        inputs: list[Tensor],
        output: Tensor,
        weight: str,
        matrix: Tensor,
        place: Place,
    ) -> None:
        current, axis = self._pass, 1 - matrix.ndim if name.startswith("conv") else -1
        if name in ("matmul", "mm", "bmm") and matrix is inputs[0] and inputs[1].ndim > 1:
            axis = -2  # the weights come first, so each example is a column
        if matrix.shape[:-2].numel() > 1 and not name.startswith("conv") and name != "bilinear":
            self._stacks.add(weight)
        self._read_by_layer(inputs, weight, axis, place)
        untracked = any(map(self._provenance.is_untracked, inputs))
        if place.path is not None and current.output_weight and untracked:
            current.unobserved.append(
                f"The input of {self._index.layer_of(weight)} comes from code that cannot be "
                "followed, such as a TorchScript function."
            )
        self._provenance.start(output, weight, axis, inputs=inputs)
        current.wires.uses[weight] += 1
        current.on_layer(weight, output, axis)

    def _read_by_layer(
        self, inputs: list[Tensor], weight: str, axis: int, place: Place | None = None
    ) -> None:
        for tensor in inputs:
            origin = self._provenance.get(tensor)
            if not origin or not origin.order:
                continue
            self._pass.read_by_layer |= origin.sites
            self._pass.wires.read(tensor, weight, axis)
            if origin.inline and tensor.is_floating_point() and origin.inline not in SELECTIONS:
                self._pass.unobserved.append(
                    f"The activation after {self._index.layer_of(origin.weight)} is written with "
                    f"{origin.inline} and other tensors; put it in a module of its own to have "
                    "it measured."
                )
            elif origin.pre_activation and place and not self.nonlinear:
                self._measure_linear(tensor, Place(place.path))

    def _measure_linear(self, tensor: Tensor, place: Place) -> None:
        """Two layers in a row, which count only in a model without any activation."""
        if pre := self.pre_activation(sites.identity(), tensor, place, copy=False):
            self._pass.add_site(pre.site, pre.origin, outside_model=False)
            self._pass.read_by_layer.add(pre.site)
            if self._index.wanted(pre.site):
                self._pass.measure(pre, tensor, tensor)
