"""Reads the parameters and settings of an optimizer."""

import torch
from torch import Tensor


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def sentinel_of(optimizer: torch.optim.Optimizer | None) -> Tensor | None:
    """A small parameter near the input, whose gradient a NaN from anywhere reaches. It is read at
    every step, so only on the CPU: an accelerator would have to be waited for."""
    dense = [
        parameter
        for parameter in (parameters_of(optimizer) if optimizer else ())
        if parameter.is_cpu and type(parameter.grad) is Tensor and not parameter.grad.is_sparse
    ]
    return min(dense[:3], key=Tensor.numel, default=None)


def highest(optimizer: torch.optim.Optimizer, name: str) -> float:
    """Of a setting, in any group of parameters."""
    return max(float(group.get(name) or 0) for group in optimizer.param_groups)
