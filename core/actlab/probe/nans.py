"""Traces numbers that are not finite back to where they first appeared."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from actlab.capture import ModuleIndex, Tracer
from actlab.capture.passes import Detail, ForwardPass
from actlab.capture.tensors import local_part, tensors_in
from actlab.isolation.confinement import UnsafePassError, unconfined
from actlab.measure.device import largest_magnitude, read
from actlab.private_torch import traced
from actlab.probe.probe import Probe
from actlab.probe.replay import Batch
from actlab.recording import Observation

BLOWN_UP = 1e12  # after a layer's output is this large, it hardly matters which operation overflows
HALF_PRECISION_STEPS = 2  # Adam on float16 weights divides by zero within so many steps
LAYER_OPERATIONS = ("linear", "conv1d", "conv2d", "conv3d")
# Operations in a loss that can turn finite numbers into NaN, the likeliest first.
HAZARDS = ("log", "sqrt", "acos", "div", "truediv", "exp", "pow", "norm", "std", "rsqrt")

ModelArguments = tuple[tuple, dict]


class Suspect(NamedTuple):
    """Where a NaN came from: a key of `diagnose.direct.SEEN`, and the names for its sentence."""

    kind: str
    names: tuple[str, ...] = ()


class FirstNaN(TorchFunctionMode):
    """Finds the first operation of a forward pass that makes a NaN, or failing that an infinity."""

    def __init__(self, index: ModuleIndex) -> None:
        self.largest = 0.0  # of any layer's outputs, before the first NaN
        self._index = index
        self._layers = [""]  # those that have run so far; the empty name is before the first
        # Each is an operation's name, and the position in `_layers` of the layer before it.
        self._first_nan: tuple[str, int] | None = None
        self._first_infinity: tuple[str, int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        unconfined(self._note_call)(getattr(func, "__name__", "").strip("_"), args, result)
        return result

    def _note_call(self, name: str, args: tuple, result: Any) -> None:
        outputs = [t for t in tensors_in(result) if t.is_floating_point() and t.numel()]
        if not outputs:
            return
        output = outputs[0]
        weights = [self._index.parameters.get(id(tensor)) for tensor in tensors_in(args)]
        if weight := next(filter(None, weights), None):
            self._layers.append(self._index.layer_of(weight))
        place = name, len(self._layers) - 1
        if output.isnan().any():
            self._first_nan = self._first_nan or place
        elif output.isinf().any():
            self._first_infinity = self._first_infinity or place
        if self._first_nan is None and name in LAYER_OPERATIONS:
            size = output.abs().amax().nan_to_num(BLOWN_UP, BLOWN_UP)
            self.largest = max(self.largest, float(size))

    def suspect(self) -> Suspect:
        operation, position = self._first_nan or self._first_infinity or ("", 0)
        layer = self._layers[position]
        if not layer:
            return Suspect("nan_in_preparation", (operation, layer))
        if position == len(self._layers) - 1:
            return Suspect("nan_in_output", (operation, layer))
        return Suspect("nan_in_layer", (operation, layer))


def trace(
    index: ModuleIndex, arguments: ModelArguments | None, recent: Sequence[Batch], step: int
) -> Observation | None:
    """Say where the NaN of this step came from. Call it before the update, which would spread it.

    `arguments` are what the model was last given. There is no answer for a plain overflow, which
    the diagnosis sees for itself, or if the source cannot be told.
    """
    suspect = _in_data(arguments, recent, step)
    weights = list(index.weights.values())
    if suspect is None and not all_finite(weights):
        in_half_precision = any(weight.dtype == torch.float16 for weight in weights)
        if in_half_precision and step <= HALF_PRECISION_STEPS:
            suspect = Suspect("nan_in_update")
    elif suspect is None and arguments is not None:
        with suppress(UnsafePassError):
            suspect = _in_model_or_loss(index, arguments, recent)
    return Observation(kind=suspect.kind, step=step, names=suspect.names) if suspect else None


def _in_data(
    arguments: ModelArguments | None, recent: Sequence[Batch], step: int
) -> Suspect | None:
    if in_inputs(arguments):
        return Suspect("nan_inputs")
    scored_targets = [batch.loss.targets for batch in recent if batch.loss]
    if not all_finite(targets for targets in scored_targets if targets is not None):
        return Suspect("nan_targets")
    if recent and recent[-1].step == step:  # a loss that is written out has no scored targets
        for targets in recent[-1].graph.targets:
            if targets.is_floating_point() and targets.to_dense().isnan().any():
                return Suspect("nan_targets")
    return None


def _in_model_or_loss(
    index: ModuleIndex, arguments: ModelArguments, recent: Sequence[Batch]
) -> Suspect | None:
    """Run the batch again, on a copy of the model, and follow it operation by operation."""
    probe = Probe(index)
    with probe.unrequested_copy(arguments) as (args, kwargs), traced(), torch.no_grad():
        keeps_it_eager = Tracer[ForwardPass](probe.index)
        with closing(keeps_it_eager), FirstNaN(probe.index) as first_nan:
            keeps_it_eager.open(Detail(layers=False))
            outputs = tensors_in(probe.model(*args, **kwargs))
    if not outputs or first_nan.largest >= BLOWN_UP:
        return None
    if not all_finite(outputs):
        return first_nan.suspect()
    return _in_gradient(index) or _in_loss(recent, first_nan.largest)


def _in_gradient(index: ModuleIndex) -> Suspect | None:
    """If the last layer's gradient is finite, the NaN arose on the way back through the model."""
    gradients = {name: w.grad for name, w in index.weights.items() if w.grad is not None}
    broken = [name for name, gradient in gradients.items() if not all_finite([gradient.to_dense()])]
    if not broken or broken[-1] == list(gradients)[-1]:
        return None
    return Suspect("nan_in_gradient", (index.layer_of(broken[-1].replace(".bias", ".weight")),))


def _in_loss(recent: Sequence[Batch], largest_output: float) -> Suspect | None:
    operations = {call.name for call in recent[-1].graph.calls.values()} if recent else set()
    for hazard in HAZARDS:
        if hazard in operations:
            return Suspect("nan_in_loss", (hazard,))
    losses = [batch.loss for batch in recent if batch.loss]
    if not losses:
        return None
    if losses[-1].spec.name == "custom":
        return Suspect("nan_in_loss")
    # PyTorch's own losses turn finite outputs and targets into finite gradients, unless the
    # outputs are so large that their squares overflow. So it must have been the targets.
    return Suspect("nan_targets") if largest_output**2 < BLOWN_UP else None


def in_inputs(arguments: ModelArguments | None) -> bool:
    """Whether the model was given numbers that are not finite."""
    inputs = tensors_in(arguments)
    # Any input after the first may be a mask, which rightly holds minus infinity.
    later = [tensor.clamp(min=0) for tensor in inputs[1:] if tensor.is_floating_point()]
    return not all_finite(inputs[:1] + later)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether every number is finite. It reads from each device only once."""
    floats = [local_part(t) for t in tensors if t.is_floating_point() and not t.is_sparse]
    sizes = read([largest_magnitude(tensor).float() for tensor in floats if tensor.numel()])
    return bool(np.isfinite(sizes).all())
