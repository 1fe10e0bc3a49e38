"""Binding kernels to a population's buffers, so that each member gets the bits it gets alone.

Rounding depends on where a value lies: vector units treat the tail of an array differently, and
BLAS picks its kernel by alignment and batch size. So every member's block starts on a multiple of
ALIGN, and members share a call only where that changes nothing.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from actlab.private_torch import no_function_modes
from actlab.threads import threads

ALIGN = 64  # elements: a multiple of two vector registers on every CPU
EVIDENCE = 1024  # results to compare before trusting a shared call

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
    if kernel is torch.bmm and not out.is_contiguous() and out[0].numel() % ALIGN == 0:
        staged = out.new_empty(out.shape)  # BLAS takes a whole batch only into one block
        return [*bind(kernel, staged, *inputs), partial(out.copy_, staged)]
    layouts = tuple((tensor.shape, tensor.stride()) for tensor in (out, *inputs))
    if len(out) == 1 or not out.is_cpu or _shareable(kernel, layouts, out.dtype, **options):
        return [partial(kernel, *inputs, **options, out=out)]
    return _one_each(kernel, out, inputs, options)


def bind_elementwise(kernel: Callable[..., Any], *tensors: Tensor, leak: float) -> list[Call]:
    """Calls of an activation's kernel. Blocks without padding have no tail, and can share."""
    whole = not tensors[0].is_cpu or tensors[0][0].numel() % ALIGN == 0
    groups = [tensors] if whole else zip(*(tensor.split(1) for tensor in tensors), strict=True)
    return [partial(kernel, torch.ops.aten, *group, leak) for group in groups]


def _one_each(
    kernel: Callable[..., Any], out: Tensor, inputs: Iterable[Tensor], options: dict[str, Any]
) -> list[Call]:
    members = zip(out.split(1), *(tensor.split(1) for tensor in inputs), strict=True)
    return [partial(kernel, *own, **options, out=result) for result, *own in members]


@lru_cache(maxsize=4096)
def _shareable(
    kernel: Callable[..., Any], layouts: tuple, dtype: torch.dtype, **options: Any
) -> bool:
    """Try it on random numbers: the answer depends on the CPU and the BLAS library."""
    generator = torch.Generator().manual_seed(0)
    out, *inputs = (torch.empty_strided(*layout, dtype=dtype) for layout in layouts)
    for _ in range(-(-EVIDENCE // out.numel())):
        for tensor in inputs:
            tensor.uniform_(-1, 1, generator=generator)
        run(_one_each(kernel, out, inputs, options))
        alone = out.clone()
        kernel(*inputs, **options, out=out)
        if not torch.equal(out, alone):
            return False
    return True


@contextmanager
def one_thread() -> Iterator[None]:
    """Threads split sums differently, and on busy cores they are several times slower. Nor may the
    caller's autocast or default device reach the engine."""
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
