"""Lets a task's code run on an accelerator as it would on the CPU.

Two things differ there. A few arguments must lie on a particular device, wherever the batch went.
And a few kernels check their input with an assert on the device, after which CUDA is unusable for
the rest of the process. On the CPU the same input merely raises an error.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actlab.capture.tensors import tensors_in
from actlab.isolation.copies import model_copy
from actlab.tasks.batches import map_tensors
from actlab.tasks.calls import name_of
from actlab.tasks.source import Step, Supervised

PACKING = "pack_padded_sequence"  # its lengths must be on the CPU
LOSS_SUFFIXES = ("_loss", "cross_entropy", "_with_logits")  # of PyTorch's loss functions


def _check_binary_cross_entropy(tensors: list[Tensor]) -> None:
    for name, tensor in zip(("input", "target"), tensors, strict=False):
        if not _is_probability(tensor):
            raise RuntimeError(f"all elements of {name} should be between 0 and 1")


def _check_bernoulli(tensors: list[Tensor]) -> None:
    if not _is_probability(tensors[-1]):
        raise RuntimeError("the probabilities of bernoulli should be between 0 and 1")


def _check_multinomial(tensors: list[Tensor]) -> None:
    weights = tensors[0]
    if not (weights.isfinite() & (weights >= 0)).all():
        raise RuntimeError(
            "expected the weights of multinomial to satisfy the constraint 0 <= weight < inf"
        )


def _is_probability(tensor: Tensor) -> bool:
    """A NaN fails both comparisons, as it fails the kernel's assert."""
    return bool(((tensor >= 0) & (tensor <= 1)).all())


# The functions that assert on the device, each with a check that raises in its place. The
# evaluator's `is_overflow` knows these messages, and ends a run that meets one as diverged.
INPUT_CHECKS: dict[str, Callable[[list[Tensor]], None]] = {
    "binary_cross_entropy": _check_binary_cross_entropy,
    "bernoulli": _check_bernoulli,
    "multinomial": _check_multinomial,
}


class DeviceGuard(TorchFunctionMode):
    """While it is open, arguments go where they are needed, and asserts are checked beforehand.

    It slows every operation down, and each check waits for the device. So it is only opened for
    code in which `needs_guard` has found a reason.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        if name == PACKING:
            padded, lengths, *options = args
            args = (padded, lengths.cpu(), *options)
        elif name.endswith(LOSS_SUFFIXES) and "ctc" not in name:  # CTC's lengths may be anywhere
            device = tensors_in((args, kwargs))[0].device  # that of the predictions
            args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(device))
        if name in INPUT_CHECKS:
            tensors = tensors_in((args, kwargs))
            fills_its_input = func.__name__ == "bernoulli_" and len(tensors) == 1
            if not (tensors[0].is_cpu or fills_its_input):
                INPUT_CHECKS[name](tensors)
        return func(*args, **kwargs)


def needs_guard(name: str, tensors: list[Tensor]) -> bool:
    """Whether a call of this function, with these tensors, may need a `DeviceGuard`."""
    if name.endswith(LOSS_SUFFIXES):
        has_weights = len(tensors) > 2  # besides the predictions and the targets
        if has_weights or len({tensor.device for tensor in tensors}) > 1:
            return True
    return name == PACKING or name in INPUT_CHECKS


def guard_on(*devices: torch.device) -> AbstractContextManager[object]:
    """A `DeviceGuard`, unless these devices are all the CPU."""
    if all(device.type == "cpu" for device in devices):
        return nullcontext()
    return DeviceGuard()


def step_on(step: Step, device: torch.device) -> Step:
    """A task's step for this device. A loss that is a module may hold class weights."""
    if isinstance(step, Supervised):
        return Supervised(_function_on(step.loss, device))
    return _function_on(step, device)


def _function_on(function: Callable, device: torch.device) -> Callable:
    """A module with tensors elsewhere is copied, since the task's other runs share it."""
    if not isinstance(function, nn.Module):
        return function
    attributes = [list(vars(module).values()) for module in function.modules()]
    if all(tensor.device == device for tensor in tensors_in(attributes)):
        return function
    return model_copy(function, device)
