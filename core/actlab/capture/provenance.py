"""Follows tensors through a forward pass: which weights made them, and where their units lie."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from torch import Tensor, strided

from actlab.capture.sites import Activation, Site
from actlab.capture.tensors import TensorMap

# Operations by torch's names for them, less leading and trailing underscores.
LAYERS = frozenset({
    "linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "embedding", "embedding_bag", "multi_head_attention_forward", "grouped_mm",
    "grouped_mm_fallback",
})  # fmt: skip
CHANNEL_NORMS = frozenset({"batch_norm", "group_norm", "instance_norm"})
NORMS = CHANNEL_NORMS | {"layer_norm", "rms_norm"}
# After these the units are still along their axis, but there may be another number of them.
REGROUPS = CHANNEL_NORMS | {"cat", "concat", "pixel_shuffle", "pixel_unshuffle"}
LOOKUPS = frozenset({"getitem", "index_select", "index_add"})
UNSTACKS = LOOKUPS | {"unbind"}
DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})
TRANSPOSES = frozenset({"permute", "transpose", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"})
SPLITS = frozenset(
    {"getitem", "chunk", "unsafe_chunk", "split", "tensor_split", "unbind", "narrow"}
)
VIEWS = TRANSPOSES | SPLITS | {
    "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous",
    "clone", "to", "float",
}  # fmt: skip
# After these, a layer's output is still a pre-activation.
KEEP_PRE_ACTIVATION = NORMS | VIEWS | DROPOUTS | {"add", "iadd", "radd", "neg"}
# A signal that has been through one of these may be a sparse code, with only some units kept.
SELECTIONS = frozenset({"topk", "kthvalue", "gt", "ge", "lt", "le", "heaviside"})
# Applied to a pre-activation, these are pieces of an activation.
INLINE_PARTS = frozenset({
    "where", "maximum", "minimum", "max", "min", "clamp", "clip", "pow", "square", "exp", "cos",
    "atan", "round", "floor",
})  # fmt: skip
PRODUCTS = frozenset({"mul", "imul", "rmul", "multiply"})
JOINS = frozenset({"add", "iadd", "radd", "cat", "concat"})  # where a skip connection ends
STEPS = frozenset({"gt", "ge", "lt", "le", "heaviside", "round", "floor", "ceil", "long", "int"})
COMPARISONS = frozenset({
    "matmul", "mm", "bmm", "baddbmm", "einsum", "cosine_similarity", "cdist", "pairwise_distance",
    "triplet_margin_loss", "triplet_margin_with_distance_loss", "cosine_embedding_loss",
})  # fmt: skip
TELLING = COMPARISONS | {"gather", "normalize"}  # they show what kind of objective a loss serves


class Origin(NamedTuple):
    """Where one tensor came from."""

    weight: str = ""  # the latest weights that the tensor has been through
    order: int = 0  # of those weights in the pass; 0 for a tensor made of parameters alone
    axis: int = -1  # where the units lie, counted from the end
    units: int = 0
    pre_activation: bool = False  # whether it is still a pre-activation
    sites: frozenset[Site] = frozenset()  # the activations since those weights
    inline: str = ""  # the operation of SELECTIONS or INLINE_PARTS since those weights
    squashed: bool = False  # whether it is still in the range of an activation or a softmax
    ancestors: int = 0  # a bit for the `order` of all the weights that it has been through
    made_by: frozenset[str] = frozenset()  # which of TELLING were applied since those weights
    first_row: int = -1  # of those weights, if it is only a part of their outputs
    direct: bool = False  # whether each unit is still just one row of those weights
    norm: str = ""  # the gain of a norm since those weights

    def axis_in(self, tensor: Tensor) -> int:
        """After a reshape, the axis that still has one entry per unit."""
        axes = [a for a in (self.axis, -1, 1 - tensor.ndim) if -tensor.ndim <= a < 0]
        return next((axis for axis in axes if tensor.shape[axis] == self.units), axes[0])


@dataclass(eq=False)
class PreActivation:
    """An activation's input, taken before it can be overwritten in place."""

    site: Site
    activation: Activation
    origin: Origin
    axis: int
    values: Tensor
    node: object  # its place in autograd's graph


class Provenance(TensorMap[Origin]):
    """The origin of each tensor of one forward pass."""

    def __init__(self, name_of: Callable[[Tensor], str]) -> None:
        super().__init__()
        self._name_of = name_of  # a parameter
        self._ancestors = [0]  # by order
        self.site_origins: dict[Site, Origin] = {}  # of each activation's output
        self.residual: set[Site] = set()  # those that a skip connection goes round
        self.stepped = False  # whether an operation with no slope, one of STEPS, was applied

    def origin(self, tensor: Tensor) -> Origin | None:
        name = self._name_of(tensor)
        return Origin(name) if name else self.get(tensor)

    def is_untracked(self, tensor: Tensor) -> bool:
        """Whether it was computed from weights, in a way that was not traced."""
        return tensor.grad_fn is not None and self.get(tensor) is None

    def weight_among(self, inputs: list[Tensor]) -> tuple[str, Tensor] | None:
        """The last matrix made of parameters alone: of attention's two, the one at its output."""
        for tensor in reversed(inputs):
            if tensor.ndim > 1 and (origin := self.origin(tensor)) and not origin.order:
                return origin.weight, tensor
        return None

    def ancestors_of(self, order: int) -> int:
        """Of the output of the layer with this order."""
        return self._ancestors[order]

    def ends(self, sites: Collection[Site]) -> dict[Site, list[Site]]:
        """For each site that no skip goes round, the last such sites of the paths through it."""
        main = {
            s: self.site_origins[s]
            for s in sites
            if s in self.site_origins and s not in self.residual
        }
        inner = reduce(or_, (own.ancestors & ~(1 << own.order) for own in main.values()), 0)
        last = [site for site, own in main.items() if not inner >> own.order & 1]
        return {
            site: [end for end in last if main[end].ancestors >> own.order & 1]
            for site, own in main.items()
        }

    def start(
        self,
        output: Tensor,
        weight: str,
        axis: int,
        *,
        pre_activation: bool = True,
        inputs: Iterable[Tensor] = (),
    ) -> None:
        """Note the output of a layer."""
        order = len(self._ancestors)
        axis = max(axis, -output.ndim)
        units = output.shape[axis] if output.ndim else 0
        ancestors = _ancestors(filter(None, map(self.get, inputs))) | 1 << order
        self._ancestors.append(ancestors)
        self[output] = Origin(
            weight, order, axis, units, pre_activation, ancestors=ancestors, direct=pre_activation
        )

    def carry(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Pass origins on through any other operation."""
        known = [(origin, tensor) for tensor in inputs if (origin := self.origin(tensor))]
        if known and name in LOOKUPS and inputs[0].is_floating_point():
            origin = self.origin(inputs[0])
            if not origin or origin.order:  # a router chooses rows, and makes none of their numbers
                known = [pair for pair in known if pair[1].is_floating_point()]
        if not known or (name in UNSTACKS and self._from_stack(inputs[0], outputs)):
            return
        latest, source = max(known, key=lambda pair: (pair[0].order, pair[1].numel()))
        signals = [origin for origin, _ in known if origin.order]
        # Parameters meet the model's input, and not just a buffer of spectral norm or pruning.
        grows = name == "getitem" or outputs[0].numel() > source.numel()
        if not signals and len(known) < len(inputs) and grows:
            for output in outputs:
                self.start(output, latest.weight, -1, pre_activation=False)
            return
        pre_activation = name in KEEP_PRE_ACTIVATION and all(
            origin.pre_activation for origin in signals
        )
        pooled = "pool" in name or name in ("mean", "sum")
        sites = frozenset(() if pooled else (s for origin in signals for s in origin.sites))
        # A bias in attention, or a factor for each row, does nothing to a unit by itself.
        shape = None if "attention" in name else outputs[0].shape
        alike = (o for o, own in known if o.order == latest.order or own.shape == shape)
        inline = next((origin.inline for origin in alike if origin.inline), "")
        if name == "erf" or (latest.pre_activation and name in INLINE_PARTS):
            inline = inline or name
        if name in SELECTIONS and signals and not latest.made_by:
            inline = name
        direct = latest.direct and len(signals) == 1 and name in VIEWS | NORMS | DROPOUTS
        gains = (origin.weight for origin, _ in known if not origin.order and name in NORMS)
        norm = next(gains, latest.norm)
        squashed = name == "softmax" or (latest.squashed and name in VIEWS)
        ancestors, made_by = _ancestors(signals), latest.made_by
        if name not in LAYERS or len(signals) > 1 or "normalize" in made_by:  # not a graph's edges
            made_by |= TELLING & {name}
        shared = reduce(and_, (own.ancestors for own in signals)) if len(signals) > 1 else 0
        # A signal that is scaled by a function of itself goes round that function too.
        scaled = name in PRODUCTS and any(own.ancestors == shared for own in signals)
        if shared and (name in JOINS or scaled):
            branches = ancestors & ~shared
            self.residual |= {
                site for site, own in self.site_origins.items() if branches >> own.order & 1
            }
        self.stepped |= name in STEPS
        scores = name in ("matmul", "bmm") and len(signals) > 1 and _is_transposed(inputs[-1])
        for output in outputs:
            axis, units = latest.axis, 0 if scores else latest.units
            if name in CHANNEL_NORMS:
                axis = 1 - output.ndim
            elif name in TRANSPOSES and source.ndim and output.ndim == source.ndim:
                axis = _moved(source, latest.axis_in(source), output)
            elif output.ndim != source.ndim and not _still_units(latest, output):
                axis = 1 - output.ndim if output.ndim > 3 else -1
            if name in REGROUPS and -axis <= output.ndim == source.ndim:
                axis = axis if name in CHANNEL_NORMS else latest.axis_in(source)
                units = output.shape[axis]
            whole = output.numel() == source.numel()  # a statistic of a layer is no activation
            origin = Origin(
                latest.weight, latest.order, axis, units, pre_activation, sites,
                inline * (whole or inline in SELECTIONS), squashed, ancestors, made_by,
                latest.first_row if pre_activation or not sites else -1,
                direct and units == latest.units, norm,
            )  # fmt: skip
            self[output] = _part(origin, source, output) if name in SPLITS else origin

    def _from_stack(self, stack: Tensor, parts: list[Tensor]) -> bool:
        """Matrices that are taken from one parameter, as experts' are, go by their place in it."""
        origin = self.origin(stack)
        if not origin or origin.order or stack.ndim != 3 or parts[0].shape[-2:] != stack.shape[1:]:
            return False
        for part in parts:
            place = (part.storage_offset() - stack.storage_offset()) // (stack.stride(0) or 1)
            self[part] = Origin(origin.weight + f"[{place}]" * (part.ndim == 2 and len(stack) > 1))
        return True


def _is_transposed(tensor: Tensor) -> bool:
    """As the keys of attention are, and its values are not."""
    return tensor.ndim > 1 and tensor.layout == strided and tensor.stride(-1) > tensor.stride(-2)


def _ancestors(origins: Iterable[Origin]) -> int:
    return reduce(or_, (origin.ancestors for origin in origins), 0)


def _part(origin: Origin, whole: Tensor, part: Tensor) -> Origin:
    """One matrix may feed several activations, as in an LSTM. Each is told by its place."""
    if not (
        origin.pre_activation
        and -origin.axis <= part.ndim
        and part.shape[origin.axis] < origin.units
    ):
        return origin
    stride = part.stride(origin.axis) or 1
    start = (part.storage_offset() - whole.storage_offset()) // stride % origin.units
    evenly = part.ndim == whole.ndim and stride == whole.stride(origin.axis)
    first_row, direct = max(origin.first_row, 0) + start, origin.direct and evenly
    return origin._replace(units=part.shape[origin.axis], first_row=first_row, direct=direct)


def _still_units(origin: Origin, reshaped: Tensor) -> bool:
    """Whether the axis of the units survived a reshape. The first of a matrix is the batch."""
    within = -origin.axis <= reshaped.ndim - (reshaped.ndim == 2)
    return within and reshaped.shape[origin.axis] == origin.units


def _moved(source: Tensor, axis: int, view: Tensor) -> int:
    layouts = list(zip(view.shape, view.stride(), strict=True))
    layout = source.shape[axis], source.stride(axis)
    return layouts.index(layout) - view.ndim if layout in layouts else axis
