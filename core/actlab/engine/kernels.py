"""Binding kernels to a population's buffers, so that each member gets the bits it gets alone.

Rounding depends on where a value lies: vector units treat the tail of an array differently, and
BLAS picks its kernel by alignment and batch size. So every member's block starts on a multiple of
ALIGN, and members share a call only where that changes nothing.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from actlab.private_torch import no_function_modes, onednn_linear
from actlab.threads import threads

ALIGN = 64  # elements: a multiple of two vector registers on every CPU
EVIDENCE = 1024  # results to compare before trusting a shared call
FOR_ONEDNN = 1 << 21  # multiplications in one product, above which it repays a call to oneDNN

Call = Callable[[], Any]


def padded(length: int) -> int:
    return -(-length // ALIGN) * ALIGN


def buffers(like: Tensor, count: int, *dims: int) -> Tensor:
    """Zeros of (count, members, *dims) for the members of `like`, each member's block aligned."""
    length = math.prod(dims)
    return like.new_zeros(count, len(like), padded(length))[..., :length].unflatten(2, dims)


def buffer(like: Tensor, *dims: int) -> Tensor:
    return buffers(like, 1, *dims)[0]


def run(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def bind(kernel: Callable[..., Any], out: Tensor, *inputs: Tensor, **options: Any) -> list[Call]:
    """Calls of a product, sum or softmax: one for all members, or one each."""
    if kernel in (torch.bmm, torch.baddbmm) and out.is_cpu and _suits_onednn(out, *inputs):
        return _one_each(_onednn_product, out, inputs, {})
    if kernel is torch.bmm and not out.is_contiguous() and out[0].numel() % ALIGN == 0:
        staged = out.new_empty(out.shape)  # BLAS takes a whole batch only into one block
        return [*bind(kernel, staged, *inputs), partial(out.copy_, staged)]
    layouts = _layouts(out, *inputs)
    if len(out) == 1 or not out.is_cpu or _shareable(kernel, layouts, out.dtype, **options):
        return [partial(kernel, *inputs, **options, out=out)]
    return _one_each(kernel, out, inputs, options)


def bind_elementwise(kernel: Callable[..., Any], *tensors: Tensor, leak: float) -> list[Call]:
    """Calls of an activation's kernel. Blocks without padding have no tail, and can share."""
    whole = not tensors[0].is_cpu or tensors[0][0].numel() % ALIGN == 0
    groups = [tensors] if whole else zip(*(tensor.split(1) for tensor in tensors), strict=True)
    return [partial(kernel, torch.ops.aten, *group, leak) for group in groups]


def _suits_onednn(out: Tensor, *inputs: Tensor) -> bool:
    """On AMD's CPUs MKL leaves AVX-512 unused, and a large product takes up to twice as long."""
    *bias, x, _ = inputs
    sizes = (*out.shape[1:], x.shape[2])
    large = math.prod(sizes) > FOR_ONEDNN and min(sizes) >= 32
    plain = out.dtype == torch.float32 and not (bias and bias[0].shape[1] > 1)
    return large and plain and _amd_with_avx512()


@cache
def _amd_with_avx512() -> bool:
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    found = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    return found and torch.backends.mkldnn.is_available()


def _onednn_product(*inputs: Tensor, out: Tensor) -> None:
    """`torch.bmm` or `torch.baddbmm`, for one member."""
    *bias, x, y = inputs
    out.copy_(onednn_linear(x, y[0].T, bias[0][0, 0] if bias else None))


def _one_each(
    kernel: Callable[..., Any], out: Tensor, inputs: Iterable[Tensor], options: dict[str, Any]
) -> list[Call]:
    members = zip(out.split(1), *(tensor.split(1) for tensor in inputs), strict=True)
    return [partial(kernel, *own, **options, out=result) for result, *own in members]


def _layouts(*tensors: Tensor) -> tuple:
    return tuple((tensor.shape, tensor.stride()) for tensor in tensors)


@lru_cache(maxsize=4096)
def _shareable(
    kernel: Callable[..., Any], layouts: tuple, dtype: torch.dtype, **options: Any
) -> bool:
    out, *inputs = (torch.empty_strided(*layout, dtype=dtype) for layout in layouts)
    alone = partial(run, _one_each(kernel, out, inputs, options))
    return _agree(alone, partial(kernel, *inputs, **options, out=out), out, inputs)


def _agree(one: Call, other: Call, out: Tensor, inputs: list[Tensor]) -> bool:
    """Try both on random numbers: the answer depends on the CPU and the BLAS library."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(-(-EVIDENCE // out.numel())):
        for tensor in inputs:
            tensor.uniform_(-1, 1, generator=generator)
        one()
        expected = out.clone()
        other()
        if not torch.equal(out, expected):
            return False
    return True


@contextmanager
def one_thread() -> Iterator[None]:
    """Threads split sums differently. Nor may the caller's autocast or default device reach the
    engine."""
    no_autocast = torch.autocast("cpu", enabled=False)
    with threads(1), torch.inference_mode(), no_autocast, no_function_modes():
        yield


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """A dead unit's optimizer state decays into denormals, which many CPUs handle slowly."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
