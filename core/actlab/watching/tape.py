"""The way from one batch to its loss, kept so that the last frame can be taken on final weights.

Nobody announces the last step of a loop. A tape holds the calls that the user's loop made, the
model's among them, with copies of the inputs and targets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actlab.watching.tensors import Notes, mapped, tensors_in

MAX_CALLS = 2000
POWERS = {"mul": 1, "rmul": 1, "imul": 1, "div": -1, "truediv": -1, "itruediv": -1, "idiv": -1}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor that an earlier call returned."""

    call: int
    position: int


@dataclass(eq=False)
class Call:
    name: str
    func: Callable
    arguments: tuple[tuple, dict]
    needs: list[int]
    autocast: dict[str, Any]
    size: int  # bytes copied
    whole: bool  # false if an argument came out of a computation that is not on the tape


class Tape:
    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.spoilt = False  # the model overwrote its input, before that could be copied
        self._slots: Notes[Slot] = Notes()
        self._end: Slot | None = None

    @property
    def size(self) -> int:
        return sum(call.size for call in self.calls.values())

    @property
    def first_input(self) -> Tensor | None:
        """The batch that the model was given, if that is made of numbers."""
        for x in tensors_in([call.arguments for call in self.calls.values()][:1])[:1]:
            if x.is_floating_point() and x.ndim and x.numel() and not x.is_sparse:
                return x.detach()
        return None

    def add(self, name: str, func: Callable, arguments: tuple[tuple, dict], result: Any) -> None:
        outputs = tensors_in(result)
        if not outputs or len(self.calls) >= MAX_CALLS:
            return
        device = outputs[0].device.type
        autocast = {
            "device_type": device,
            "enabled": torch.is_autocast_enabled(device),
            "dtype": torch.get_autocast_dtype(device),
        }
        call = Call(name, func, ((), {}), [], autocast, 0, True)

        def keep(tensor: Tensor) -> Tensor | Slot:
            if slot := self._slots.get(tensor):
                call.needs.append(slot.call)
                return slot
            if isinstance(tensor, nn.Parameter):
                return tensor
            call.whole &= tensor.grad_fn is None or isinstance(func, nn.Module)
            call.size += tensor.numel() * tensor.element_size()
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        call.arguments = mapped(arguments, Tensor, keep)
        for position, tensor in enumerate(outputs):
            self._slots[tensor] = Slot(len(self.calls), position)
        self.calls[len(self.calls)] = call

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

    def finish(self, total: Tensor) -> bool:
        """Keep only what leads to `total`. Returns whether that can be played again."""
        self._end = self._slots.get(total)
        needed = {self._end.call} if self._end else set()
        for index in reversed(self.calls):
            if index in needed:
                needed.update(self.calls[index].needs)
        self.calls = {index: call for index, call in self.calls.items() if index in needed}
        self._slots = Notes()
        return bool(needed) and not self.spoilt and all(call.whole for call in self.calls.values())

    def play(self) -> Tensor:
        assert self._end is not None
        results: dict[int, list[Tensor]] = {}
        for index, call in self.calls.items():
            args, kwargs = mapped(call.arguments, Slot, lambda s: results[s.call][s.position])
            with torch.autocast(**call.autocast):
                result = call.func(*args, **kwargs)
            results[index] = tensors_in(args[0] if call.name == "setitem" else result)
        return results[self._end.call][self._end.position]
