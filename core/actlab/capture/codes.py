"""Finds sparse codes: layers in which top-k or a threshold keeps some units, and zeroes the rest.

    values, chosen = encoder(x).topk(8)                     # a selection
    code = torch.zeros(n, units).scatter(-1, chosen, values)
    decoder(code)                                           # the code is read, and so measured

There are many ways to write this, so the steps between are not followed. Any tensor counts that
comes from a selection, has one entry for each unit, and is read as a layer's output.
"""

from dataclasses import replace

from torch import Tensor

from actlab.capture import sites
from actlab.capture.operations import Operation, operation_named
from actlab.capture.origin import Origin
from actlab.capture.site_recorder import Place, SiteRecorder
from actlab.recording import THRESHOLDED, TOP_K

ROUTER_MOST_UNITS = 256  # a top-k among no more than this is more likely a router's than a code


class CodeFinder:
    """Finds and measures the sparse codes of one pass."""

    def __init__(self, recorder: SiteRecorder) -> None:
        self._recorder = recorder
        # By the order of each layer that went into a selection: whether its units were then still
        # one row of its weights each, or had been through an activation.
        self._selected_directly: dict[int, bool] = {}
        self._unmeasured: set[str] = set()  # weights whose top-k has not been seen as a code yet

    def note_selection(self, operation: Operation, tensor: Tensor, origin: Origin) -> None:
        """Note that an operation selects among the units of a signal."""
        self._selected_directly[origin.order] = origin.direct or bool(origin.sites)
        is_large = origin.units > ROUTER_MOST_UNITS
        if operation.name == "topk" and is_large and tensor.shape[-1] == origin.units:
            self._unmeasured.add(origin.weight)

    def measure_if_code(self, tensor: Tensor, place: Place) -> None:
        """Measure a tensor that is read as a layer's output, if it is a sparse code."""
        recorder = self._recorder
        origin = recorder.current.provenance.get(tensor) or Origin()
        selection = operation_named(origin.inline_operation)
        if not selection.selects:
            return
        if tensor.ndim < 2 or tensor.shape[origin.axis_in(tensor)] != origin.units:
            return

        # The code stands in for its own pre-activation. With ReLU's curve on its magnitudes, a unit
        # is off where it is zero. The function's slope is 1 for chosen units, and 0 for the rest.
        activation = replace(
            sites.named("relu"),
            name=TOP_K if selection.selects_by_rank else THRESHOLDED,
            function=lambda x: x * (x != 0),
        )
        pre = recorder.pre_activation(activation, tensor, Place(place.path))
        if pre is None:
            return
        pre.site = pre.site._replace(module=recorder.index.owner_of(origin.weight))
        pre.node = None
        self._unmeasured.discard(origin.weight)

        # A ReLU before or after the selection is a part of the code, and no layer of its own.
        parts = frozenset(site for site in origin.sites if site.weight == origin.weight)
        recorder.current.merge_sites(parts, pre.site)
        recorder.claim(pre, tensor, place, replacing=parts)
        feed = origin._replace(direct=self._selected_directly.get(origin.order, False))
        recorder.measure(pre, activated=tensor, output=tensor, feeds=(feed,), is_code=True)

    def finish(self) -> None:
        """Report the codes that were only ever held as indices and values."""
        for weight in self._unmeasured:
            layer = self._recorder.index.layer_of(weight)
            self._recorder.current.unobserved.append(
                f"The top-k code after {layer} is never laid out unit by unit."
            )
        self._unmeasured = set()
