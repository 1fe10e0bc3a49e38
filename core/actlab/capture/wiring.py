"""Works out which weights feed each layer's units and read them, and whether nothing else does."""

from collections import Counter, defaultdict
from typing import NamedTuple

from torch import Tensor

from actlab.capture.provenance import DROPOUTS, JOINS, NORMS, TRANSPOSES, VIEWS, Origin, Provenance
from actlab.capture.sites import Site
from actlab.capture.tensors import TensorMap
from actlab.recording import Wiring

ACROSS_UNITS = NORMS - {"batch_norm", "instance_norm"}


class Lane(NamedTuple):
    """A tensor that holds one site's units, unmixed."""

    site: Site
    in_blocks: bool  # whether, flattened, it has each unit's positions side by side


class Wires:
    """Of one pass."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._lanes: TensorMap[Lane] = TensorMap()
        self._feeds: dict[Site, tuple[Origin, ...]] = {}
        self._readers: dict[Site, Counter[str]] = defaultdict(Counter)
        self._runs: Counter[Site] = Counter()
        self.uses: Counter[str] = Counter()  # how often each layer's weights were applied
        self._tangled: dict[Site, str] = {}
        self._shared: set[int] = set()  # the orders of pre-activations that go elsewhere too
        self._normed: set[int] = set()  # and of those that are normalised across their units

    def start(
        self, site: Site, outputs: tuple[Tensor, ...], axis: int, feeds: tuple[Origin, ...]
    ) -> None:
        self._feeds[site] = feeds
        self._runs[site] += 1
        for output in outputs:
            self._lanes[output] = Lane(site, output.ndim + axis == 1)

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor], pools: bool) -> None:
        """Through an operation that has no weights, and is no part of an activation."""
        for tensor in inputs:
            origin = self._provenance.get(tensor)
            if origin and origin.pre_activation and name in JOINS:
                self._shared.add(origin.order)
            if origin and origin.pre_activation and name in ACROSS_UNITS:
                self._normed.add(origin.order)
            if not (lane := self._lanes.get(tensor)):
                continue
            if pools or name in VIEWS | DROPOUTS:
                for output in outputs:
                    self._lanes[output] = Lane(lane.site, lane.in_blocks and name not in TRANSPOSES)
            elif outputs[0].ndim:  # and not a mere statistic
                self.tangle(lane.site, f"its outputs go through {name}, and not only to a layer")

    def read(self, tensor: Tensor, weight: str, axis: int) -> None:
        """A layer takes the entries along `axis` as its inputs."""
        origin = self._provenance.get(tensor)
        if origin and origin.pre_activation:
            self._shared.add(origin.order)
        if origin and (lane := self._lanes.get(tensor)) and -axis <= tensor.ndim:
            self._readers[lane.site][weight] += 1
            size, units = tensor.shape[axis], lane.site.units
            aligned = size == units and (tensor.ndim == 2 or origin.axis_in(tensor) == axis)
            if not (aligned or (tensor.ndim == 2 and lane.in_blocks and size % units == 0)):
                self.tangle(lane.site, f"{weight} does not read it unit by unit")

    def note_returned(self, tensor: Tensor) -> None:
        if lane := self._lanes.get(tensor):
            self.tangle(lane.site, "the model returns its outputs")

    def tangle(self, site: Site, why: str) -> None:
        self._tangled.setdefault(site, why)

    def wiring(self, site: Site) -> Wiring:
        feeds, readers = self._feeds.get(site, ()), tuple(self._readers[site])
        uses = {own.weight: self._runs[site] for own in feeds} | self._readers[site]
        if not feeds or not all(own.direct and own.units == site.units for own in feeds):
            self.tangle(site, "each unit is not fed by one row of one matrix")
        elif any(own.order in self._shared for own in feeds):
            self.tangle(site, "its pre-activations are used elsewhere too")
        elif any(own.order in self._normed for own in feeds):
            self.tangle(site, "its units share the statistics of a norm")
        elif reused := [name for name, count in uses.items() if self.uses[name] > count]:
            self.tangle(site, f"{reused[0]} is applied to something else too")
        elif not readers:
            self.tangle(site, "no layer was seen to read it")
        return Wiring(
            fed_by=tuple(own.weight for own in feeds) or (site.weight,),
            first_rows=tuple(max(own.first_row, 0) for own in feeds),
            norm=feeds[0].norm if feeds else "",
            read_by=readers,
            tangled=self._tangled.get(site, ""),
        )
