"""A replay buffer of recent batches, so that the last frame can be taken on the final weights.

Nobody announces the last step of a loop. So for some batches, the calls that the loop made from
input to loss are recorded, the model's among them, with copies of the inputs and targets.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actlab.capture.passes import Call
from actlab.capture.tensors import TensorMap, map_nested, tensors_in
from actlab.private_torch import no_autocast
from actlab.probe.losses import LOSSES, LossRecord

MAX_CALLS = 2000
FORWARD_CALLS = 32  # of the model, that are kept where the way to the loss is not
KEPT_EXAMPLES = 2048  # as many as the engine takes a frame on
KEPT_BATCHES = range(4, 129)
KEPT_BYTES = 64 << 20
POWERS = {"mul": 1, "rmul": 1, "imul": 1, "div": -1, "truediv": -1, "itruediv": -1, "idiv": -1}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor that an earlier call returned."""

    call: int
    position: int


@dataclass(eq=False)
class RecordedCall:
    """A call whose tensors have been replaced by copies and slots."""

    name: str
    func: Callable
    arguments: tuple[tuple, dict]
    needs: list[int]
    autocast: dict[str, Any]
    size: int  # bytes copied
    whole: bool  # false if an argument came out of a computation that is not recorded


class CallGraph:
    """The calls that a step has made outside the model, the model's own calls among them."""

    def __init__(self) -> None:
        self.calls: dict[int, RecordedCall] = {}
        self.size = 0  # in bytes
        self._slots: TensorMap[Slot] = TensorMap()
        self._end: Slot | None = None

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that came from elsewhere: batches and their targets, in order of use."""
        found = tensors_in([call.arguments for call in self.calls.values()])
        return [tensor.detach() for tensor in found if not isinstance(tensor, nn.Parameter)]

    @property
    def targets(self) -> list[Tensor]:
        """The inputs that the loss uses, and not the model."""
        calls = [call.arguments for call in self.calls.values() if call.name != "module"]
        return [own for own in tensors_in(calls) if not own.requires_grad]

    @property
    def parameters(self) -> list[Tensor]:
        """Those that are used outside the model."""
        found = tensors_in([call.arguments for call in self.calls.values()])
        return [tensor for tensor in found if isinstance(tensor, nn.Parameter)]

    @property
    def reaches_loss(self) -> bool:
        return self._end is not None

    def with_calls(self, change: Callable[[RecordedCall], RecordedCall]) -> "CallGraph":
        other = CallGraph()
        other.calls = {index: change(call) for index, call in self.calls.items()}
        other._end = self._end
        return other

    def unscaled(self) -> "CallGraph":
        """Without GradScaler's factor, the one tensor of one number that multiplies a loss last."""
        if self._end and (last := self.calls[self._end.call]).name == "mul":
            loss, factor = last.arguments[0][:2]
            scales = type(factor) is Tensor and factor.numel() == 1 and not factor.requires_grad
            if scales and isinstance(loss, Slot) and math.frexp(factor)[0] == 0.5:
                return self._part(loss)
        return self

    def add(self, made: Call, *, usable: bool = True) -> None:
        """A call is not `usable` if it overwrote its input, before that could be copied."""
        name, func, args, kwargs, result = made
        if not (outputs := tensors_in(result)):
            return
        if len(self.calls) >= MAX_CALLS or (self.size > KEPT_BYTES and name == "module"):
            self.calls, self.size, self._slots = {}, 0, TensorMap()
        device = outputs[0].device.type
        autocast = {
            "device_type": device,
            "enabled": torch.is_autocast_enabled(device),
            "dtype": torch.get_autocast_dtype(device),
        }
        call = RecordedCall(name, func, ((), {}), [], autocast, 0, usable)

        def keep(tensor: Tensor) -> Tensor | Slot:
            if slot := self._slots.get(tensor):
                call.needs.append(slot.call)
                return slot
            if isinstance(tensor, nn.Parameter):
                return tensor
            call.whole &= tensor.grad_fn is None or name == "module"
            call.size += tensor.numel() * tensor.element_size()
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        call.arguments = map_nested((args, kwargs), Tensor, keep)
        for position, tensor in enumerate(outputs):
            self._slots[tensor] = Slot(len(self.calls), position)
        self.calls[len(self.calls)] = call
        self.size += call.size

    def leading_to(self, total: Tensor | None) -> "CallGraph":
        """The part that makes `total`. If that cannot be played, the model's latest calls."""
        return self._part(None if total is None else self._slots.get(total))

    def leading_to_loss(self) -> "CallGraph":
        """The same, for the latest call of a loss function."""
        found = (Slot(i, 0) for i, call in reversed(self.calls.items()) if call.name in LOSSES)
        return self._part(next(found, None))

    def _part(self, end: Slot | None) -> "CallGraph":
        part = CallGraph()
        part._end = end
        needed = {part._end.call} if part._end else set()
        for index in reversed(self.calls):
            if index in needed:
                needed.update(self.calls[index].needs)
        if not (needed and all(self.calls[index].whole for index in needed)):
            alone = (i for i, c in self.calls.items() if c.name == "module" and not c.needs)
            needed, part._end = {*[i for i in alone if self.calls[i].whole][-FORWARD_CALLS:]}, None
        part.calls = {index: call for index, call in self.calls.items() if index in needed}
        part.size = sum(call.size for call in part.calls.values())
        return part

    def factor(self, total: Tensor) -> float:
        """What the loop multiplied its loss by, for accumulation and GradScaler, to get `total`."""
        factor, slot = 1.0, self._slots.get(total)
        while slot and (call := self.calls[slot.call]).name in POWERS and len(call.needs) == 1:
            slot, number = sorted(call.arguments[0][:2], key=lambda x: not isinstance(x, Slot))
            if isinstance(number, Tensor) and number.numel() > 1:
                break
            if "div" in call.name and self._is_sum(call.needs[0]):
                break  # a mean, written out
            factor *= float(number) ** POWERS[call.name] if number else math.nan
        return factor

    def _is_sum(self, index: int) -> bool:
        call = self.calls[index]
        return self._is_sum(call.needs[0]) if call.name == "neg" else call.name == "sum"

    def play(self) -> Tensor | None:
        """Returns the loss, if the graph reaches it."""
        results: dict[int, list[Tensor]] = {}
        for index, call in self.calls.items():
            args, kwargs = map_nested(call.arguments, Slot, lambda s: results[s.call][s.position])
            with torch.autocast(**call.autocast) if call.autocast["enabled"] else no_autocast():
                result = call.func(*args, **kwargs)
            results[index] = tensors_in(args[0] if call.name == "setitem" else result)
        return results[self._end.call][self._end.position] if self._end else None


@dataclass(eq=False)
class Batch:
    """What one backward pass trained on."""

    step: int
    graph: CallGraph
    loss: LossRecord | None
    examples: int

    @property
    def x(self) -> Tensor | None:
        """The model's first input."""
        for x in self.graph.inputs[:1]:
            if x.ndim and x.numel() and not (x.is_sparse or x.is_complex()):
                return x
        return None


class ReplayBuffer(deque[Batch]):
    """The latest batches, oldest first: enough examples for a frame, within a budget of memory."""

    def keep(self, batch: Batch) -> None:
        self.append(batch)
        while len(self) > 1:
            enough = sum(other.examples for other in self) - self[0].examples >= KEPT_EXAMPLES
            spare = len(self) > KEPT_BATCHES[-1] or (enough and len(self) > KEPT_BATCHES[0])
            if not spare and sum(other.graph.size for other in self) <= KEPT_BYTES:
                break
            self.popleft()
