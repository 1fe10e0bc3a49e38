"""Works out which weights feed each layer's units and read them, and whether anything else does.

A unit can be given fresh weights only if it is one row of one matrix, and is read only by columns
of other matrices. To check the second half, a layer's output is followed as a *lane*: a tensor
that still holds that layer's units, unmixed.

    h = relu(fc1(x))    # a lane starts
    d = dropout(h)      # it goes on through views, dropout and pooling
    y = fc2(d)          # fc2 reads it, unit by unit
    z = h + x           # anything else *tangles* the layer, and the reason is kept for the user
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from torch import Tensor

from actlab.capture.operations import Operation
from actlab.capture.origin import Origin
from actlab.capture.provenance import Provenance
from actlab.capture.sites import Site
from actlab.capture.tensors import TensorMap
from actlab.recording import Wiring


class Lane(NamedTuple):
    """The mark of a tensor that holds one site's units, unmixed."""

    site: Site
    # Whether the units are along axis 1. Flattening then leaves each unit's positions side by side.
    channels_first: bool


class Wires:
    """Tracks which weights feed and read each layer, during one pass."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self.uses: Counter[str] = Counter()  # how often each layer's weights were applied
        self._lanes: TensorMap[Lane] = TensorMap()
        self._calls: Counter[Site] = Counter()  # how often each site was reached
        self._feeds: dict[Site, tuple[Origin, ...]] = {}  # a gated layer has two
        self._readers: dict[Site, Counter[str]] = defaultdict(Counter)  # weights, and how often
        self._tangled: dict[Site, str] = {}  # why a site cannot be revived; the first reason stays
        self._shared_orders: set[int] = set()  # layers whose pre-activations go elsewhere too
        self._normalised_orders: set[int] = set()  # layers that are normalised across their units

    def note_use(self, weight: str) -> None:
        """Note that a layer's weights were applied once more."""
        self.uses[weight] += 1

    def start(
        self, site: Site, outputs: tuple[Tensor, ...], axis: int, feeds: tuple[Origin, ...]
    ) -> None:
        """Start a lane at a site's outputs. `feeds` are the origins of its pre-activations."""
        self._feeds[site] = feeds
        self._calls[site] += 1
        for output in outputs:
            self._lanes[output] = Lane(site, channels_first=output.ndim + axis == 1)

    def follow(
        self, operation: Operation, inputs: list[Tensor], outputs: list[Tensor], *, pools: bool
    ) -> None:
        """Follow lanes through a call that has no weights, and is no part of an activation."""
        for tensor in inputs:
            origin = self._provenance.get(tensor)
            if origin and origin.pre_activation:
                if operation.joins:
                    self._shared_orders.add(origin.order)
                if operation.shares_statistics:
                    self._normalised_orders.add(origin.order)
            lane = self._lanes.get(tensor)
            if lane is None:
                continue
            if pools or operation.is_view or operation.is_dropout:
                channels_first = lane.channels_first and not operation.transposes
                for output in outputs:
                    self._lanes[output] = Lane(lane.site, channels_first)
            elif outputs[0].ndim:  # a single number is only a statistic
                reason = f"its outputs go through {operation.name}, and not only to a layer"
                self._tangle(lane.site, reason)

    def note_read(self, tensor: Tensor, weight: str, axis: int) -> None:
        """Note that a layer takes the entries of `tensor` along `axis` as its inputs."""
        origin = self._provenance.get(tensor)
        if origin is None:
            return
        if origin.pre_activation:
            self._shared_orders.add(origin.order)
        lane = self._lanes.get(tensor)
        if lane and -axis <= tensor.ndim:
            self._readers[lane.site][weight] += 1
            if not _reads_unit_by_unit(lane, origin, tensor, axis):
                self._tangle(lane.site, f"{weight} does not read it unit by unit")

    def note_returned(self, tensor: Tensor) -> None:
        lane = self._lanes.get(tensor)
        if lane:
            self._tangle(lane.site, "the model returns its outputs")

    def wiring(self, site: Site) -> Wiring:
        """Describe a site's wiring, once the pass is over."""
        feeds = self._feeds.get(site, ())
        return Wiring(
            fed_by=tuple(feed.weight for feed in feeds) or (site.weight,),
            first_rows=tuple(max(feed.first_row, 0) for feed in feeds),
            norm=feeds[0].norm if feeds else "",
            read_by=tuple(self._readers[site]),
            unrevivable_reason=self._tangled.get(site) or self._reason_from_whole_pass(site, feeds),
        )

    def _tangle(self, site: Site, reason: str) -> None:
        self._tangled.setdefault(site, reason)

    def _reason_from_whole_pass(self, site: Site, feeds: tuple[Origin, ...]) -> str:
        """Return why a site is tangled although its lane is not, or "" if it is not tangled."""
        if not feeds or not all(feed.direct and feed.units == site.units for feed in feeds):
            return "each unit is not fed by one row of one matrix"
        orders = {feed.order for feed in feeds}
        if orders & self._shared_orders:
            return "its pre-activations are used elsewhere too"
        if orders & self._normalised_orders:
            return "its units share the statistics of a norm"
        uses_for_site = {feed.weight: self._calls[site] for feed in feeds} | self._readers[site]
        for weight, count in uses_for_site.items():
            if self.uses[weight] > count:
                return f"{weight} is applied to something else too"
        if not self._readers[site]:
            return "no layer was seen to read it"
        return ""


def _reads_unit_by_unit(lane: Lane, origin: Origin, tensor: Tensor, axis: int) -> bool:
    """Tell whether each unit has its own column of the reader's weights, or a block of them."""
    size, units = tensor.shape[axis], lane.site.units
    if tensor.ndim != 2:
        return size == units and origin.axis_in(tensor) == axis
    is_flattened_image = lane.channels_first and size % units == 0
    return size == units or is_flattened_image
