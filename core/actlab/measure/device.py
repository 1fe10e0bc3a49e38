"""Working with tensors wherever they are: an accelerator is slow to read, and may lack float64."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

SMALL = 1 << 15  # entries, of which a float64 copy costs less than avoiding one


def read(tensors: Sequence[Tensor], *, widen: bool = True) -> list[np.ndarray]:
    """As float64 arrays, in one transfer from each device. Without `widen`, each has its tensor's
    precision, and may share its memory."""
    arrays: dict[int, np.ndarray] = {}
    waiting: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            arrays[index] = tensor.numpy()
        else:
            waiting[tensor.device].append(index)
    for indices in waiting.values():
        flat = torch.cat(
            [at_least_single(tensors[index]).reshape(-1) for index in indices]
        ).detach()
        parts = flat.cpu().split([tensors[index].numel() for index in indices])
        arrays |= {
            i: own.view(tensors[i].shape).numpy() for i, own in zip(indices, parts, strict=True)
        }
    ordered = [arrays[index] for index in range(len(tensors))]
    return [own.astype(np.float64) for own in ordered] if widen else ordered


def read_nested(nested: Any, *, widen: bool = True) -> Any:
    """As `read`, of tensors anywhere in lists, tuples and dicts."""
    tensors: list[Tensor] = []
    _mapped(tensors.append, nested)
    arrays = iter(read(tensors, widen=widen))
    return _mapped(lambda _: next(arrays), nested)


def _mapped(change: Callable[[Tensor], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _mapped(change, own) for key, own in nested.items()}
    if isinstance(nested, list | tuple):
        return [_mapped(change, own) for own in nested]
    return change(nested)


def on_host(tensor: Tensor) -> Tensor:
    """On the CPU, in float64."""
    return tensor.detach().cpu().double()


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def unit_scale(largest: Tensor) -> Tensor:
    """The power of two that brings this size near 1. In float32, squares vanish at 1e-23 and
    overflow at 1e19; a product with a power of two is exact."""
    return largest.log2().floor_().clamp_(-120, 120).neg_().exp2_()


def largest_size(values: Tensor) -> Tensor:
    least, most = torch.aminmax(values)
    return torch.maximum(most, -least)


def norm_of(values: Tensor) -> Tensor:
    """The L2 norm, on the same device. It is right for entries of 1e-25 and of 1e20."""
    flat = values.detach().reshape(-1)
    if not len(flat) or (flat.is_cpu and len(flat) <= SMALL):
        flat = flat.cpu().double()
        return torch.dot(flat, flat).sqrt_()
    scale = unit_scale(at_least_single(largest_size(flat)))
    flat = flat * scale[None]  # with an axis, it sets the precision
    return flat.square_().sum().sqrt_() / scale


def norms(tensors: Iterable[Tensor]) -> list[float]:
    """NaN where any entry is not finite."""
    sizes = map(float, read([norm_of(tensor) for tensor in tensors]))
    return [size if math.isfinite(size) else math.nan for size in sizes]
