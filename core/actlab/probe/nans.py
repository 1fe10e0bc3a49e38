"""Traces numbers that are not finite to where they first appeared."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from actlab.capture import ModuleIndex
from actlab.capture.hooks import state_restored
from actlab.capture.tensors import local, tensors_in
from actlab.measure.device import largest_size, read
from actlab.private_torch import traced
from actlab.probe.replay import Batch
from actlab.recording import Observation

HUGE = 1e12  # values that large have blown up, whichever operation then overflows
HAZARDS = ("log", "sqrt", "acos", "div", "truediv", "exp", "pow", "norm", "std", "rsqrt")


class FirstNaN(TorchFunctionMode):
    """Finds the first operation of a forward pass that makes a NaN, or failing that an infinity."""

    def __init__(self, index: ModuleIndex) -> None:
        self._index, self._layers = index, [""]
        self._found: dict[bool, tuple[str, int]] = {}  # by whether it made a NaN
        self.largest = 0.0

    @property
    def origin(self) -> tuple[str, str, bool]:
        """The operation, the layer before it, and whether no layer comes after."""
        name, place = self._found.get(True) or self._found.get(False) or ("", 0)
        return name, self._layers[place], place == len(self._layers) - 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        names = (self._index.parameters.get(id(tensor)) for tensor in tensors_in(args))
        made = [own for own in tensors_in(result) if own.is_floating_point() and own.numel()]
        if made and (weight := next(filter(None, names), None)):
            self._layers.append(self._index.layer_of(weight))
        name = getattr(func, "__name__", "").strip("_")
        for tensor in made[:1]:
            if not tensor.isfinite().all():
                self._found.setdefault(bool(tensor.isnan().any()), (name, len(self._layers) - 1))
            if self._found.get(True) is None and name in ("linear", "conv1d", "conv2d", "conv3d"):
                self.largest = max(self.largest, float(tensor.abs().amax().nan_to_num(HUGE, HUGE)))
        return result


def trace(
    index: ModuleIndex, call: tuple[tuple, dict] | None, recent: Sequence[Batch], step: int
) -> Observation | None:
    """Before the update of a step whose gradients are not finite, or whose loss is not. `call` is
    what the model was last given. Returns nothing for a plain overflow, or if it cannot tell."""

    def seen(what: str, *names: str) -> Observation:
        return Observation(what=what, step=step, names=names)

    if in_inputs(call):
        return seen("nan_inputs")
    losses = [batch.loss for batch in recent if batch.loss]
    if not all_finite([loss.targets for loss in losses if loss.targets is not None]):
        return seen("nan_targets")
    given = recent[-1].graph.targets if recent and recent[-1].step == step else []
    if any(own.is_floating_point() and own.to_dense().isnan().any() for own in given):
        return seen("nan_targets")
    weights = list(index.weights.values())
    if not all_finite(weights):
        half = step <= 2 and any(weight.dtype == torch.float16 for weight in weights)
        return seen("nan_in_update") if half else None
    if call is None:
        return None
    outputs: list[Tensor] = []
    with (
        suppress(Exception),
        state_restored(index.model),
        traced(),
        torch.no_grad(),
        FirstNaN(index) as first,
    ):
        outputs = tensors_in(index.model(*call[0], **call[1]))
    if not outputs or first.largest >= HUGE:
        return None
    if not all_finite(outputs):
        operation, layer, last = first.origin
        what = "nan_in_preparation" if not layer else "nan_in_output" if last else "nan_in_layer"
        return seen(what, operation, layer)
    gradients = [(name, w.grad) for name, w in index.weights.items() if w.grad is not None]
    broken = [name for name, gradient in gradients if not all_finite([gradient.to_dense()])]
    if broken and len(broken) < len(gradients) and broken[-1] != gradients[-1][0]:
        return seen("nan_in_gradient", index.layer_of(broken[-1].replace(".bias", ".weight")))
    calls = recent[-1].graph.calls.values() if recent else ()
    hazards = [name for name in HAZARDS if any(call.name == name for call in calls)]
    if hazards or (losses and losses[-1].spec.name == "custom"):
        return seen("nan_in_loss", *hazards[:1])
    # PyTorch's own losses turn finite outputs and targets into finite gradients.
    return seen("nan_targets") if losses and first.largest < HUGE**0.5 else None


def in_inputs(call: tuple[tuple, dict] | None) -> bool:
    """A mask beside the first input may hold minus infinity."""
    given = tensors_in(call)
    masks = [own.clamp(min=0) for own in given[1:] if own.is_floating_point()]
    return not all_finite(given[:1] + masks)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    floats = (local(own) for own in tensors if own.is_floating_point() and not own.is_sparse)
    sizes = read([largest_size(own).float() for own in floats if own.numel()])
    return bool(np.isfinite(sizes).all())
