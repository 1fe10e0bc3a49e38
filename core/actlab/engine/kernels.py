"""Binds PyTorch's kernels to a population's buffers, so that each member gets the same bits as it
would get if it trained alone.

Rounding depends on where a value lies in memory: vector instructions treat the tail of an array
differently, and BLAS picks its kernel by alignment and batch size. So every member's block starts
on a multiple of ALIGNMENT, and members share a call only where that changes no result.

In every tensor here, the first axis runs over the members.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from actlab.engine import onednn
from actlab.private_torch import no_function_modes
from actlab.threads import threads

ALIGNMENT = 64  # elements: a multiple of two vector registers on every CPU
RESULTS_TO_COMPARE = 1024  # values that must agree before members may share a call

Kernel = Callable[..., Any]
# A kernel with all its arguments filled in. Calling it overwrites its output buffer.
BoundCall = Callable[[], Any]
ShapeAndStrides = tuple[torch.Size, tuple[int, ...]]


def aligned_length(length: int) -> int:
    """Round up to a multiple of ALIGNMENT."""
    return math.ceil(length / ALIGNMENT) * ALIGNMENT


def new_buffer(like: Tensor, *shape: int) -> Tensor:
    """Return zeros of (members, *shape), with the members, dtype and device of `like`."""
    return new_buffer_stack(like, 1, *shape)[0]


def new_buffer_stack(like: Tensor, count: int, *shape: int) -> Tensor:
    """Return zeros of (count, members, *shape), padded so that each member's block is aligned."""
    length = math.prod(shape)
    padded = like.new_zeros(count, len(like), aligned_length(length))
    return padded[..., :length].unflatten(2, shape)


def run_calls(calls: Iterable[BoundCall]) -> None:
    for call in calls:
        call()


def bind(kernel: Kernel, out: Tensor, *inputs: Tensor, **options: Any) -> list[BoundCall]:
    """Return the calls that compute `kernel(*inputs, **options, out=out)`.

    This is for kernels that add values up, such as a product, a sum or a softmax. There is one call
    for all members if that gives each its own bits, and otherwise one call for each member.
    """
    if kernel in (torch.bmm, torch.baddbmm) and onednn.is_faster(out, *inputs):
        return _bind_each_member(onednn.product, out, inputs, options)
    if kernel is torch.bmm and not out.is_contiguous() and _has_no_padding(out):
        # BLAS takes a whole batch in one call only if it can write to one contiguous block.
        contiguous_out = out.new_empty(out.shape)
        return [*bind(kernel, contiguous_out, *inputs), partial(out.copy_, contiguous_out)]

    shared_call = partial(kernel, *inputs, **options, out=out)
    if len(out) == 1 or not out.is_cpu:
        return [shared_call]
    layouts = tuple((tensor.shape, tensor.stride()) for tensor in (out, *inputs))
    if _shared_call_is_exact(kernel, layouts, out.dtype, **options):
        return [shared_call]
    return _bind_each_member(kernel, out, inputs, options)


def bind_elementwise(kernel: Kernel, *tensors: Tensor, leak: float) -> list[BoundCall]:
    """Return the calls of an activation's kernel, as `settings.activations.Activation` defines it.

    Blocks without padding have no tail, so their members can share one call.
    """
    if not tensors[0].is_cpu or _has_no_padding(tensors[0]):
        return [partial(kernel, torch.ops.aten, *tensors, leak)]
    return [partial(kernel, torch.ops.aten, *member, leak) for member in _split_by_member(tensors)]


def _has_no_padding(tensor: Tensor) -> bool:
    return tensor[0].numel() % ALIGNMENT == 0


def _split_by_member(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """For each member, yield its slice of every tensor. The slices keep a first axis of 1."""
    return zip(*(tensor.split(1) for tensor in tensors), strict=True)


def _bind_each_member(
    kernel: Kernel, out: Tensor, inputs: Sequence[Tensor], options: dict[str, Any]
) -> list[BoundCall]:
    return [
        partial(kernel, *member_inputs, **options, out=member_out)
        for member_out, *member_inputs in _split_by_member([out, *inputs])
    ]


@lru_cache(maxsize=4096)
def _shared_call_is_exact(
    kernel: Kernel, layouts: tuple[ShapeAndStrides, ...], dtype: torch.dtype, **options: Any
) -> bool:
    """Return whether one call for all members gives the same bits as one call for each.

    The answer depends on the CPU and the BLAS library, so both ways are tried on random numbers.
    `layouts` describes the output, and then each input.
    """
    out, *inputs = (torch.empty_strided(shape, strides, dtype=dtype) for shape, strides in layouts)
    separate_calls = _bind_each_member(kernel, out, inputs, options)
    generator = torch.Generator().manual_seed(0)
    for _ in range(math.ceil(RESULTS_TO_COMPARE / out.numel())):
        for tensor in inputs:
            tensor.uniform_(-1, 1, generator=generator)
        run_calls(separate_calls)
        expected = out.clone()
        kernel(*inputs, **options, out=out)
        if not torch.equal(out, expected):
            return False
    return True


@contextmanager
def one_thread() -> Iterator[None]:
    """Enter the state that all of the engine's kernels run in: one thread, in inference mode.

    Several threads would split sums differently, and so round differently. The caller's autocast
    and default device are switched off too, so that they cannot change a result.
    """
    no_autocast = torch.autocast("cpu", enabled=False)
    with threads(1), torch.inference_mode(), no_autocast, no_function_modes():
        yield


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Make this thread treat denormal numbers as zero.

    A dead unit's optimizer state decays into denormals, which many CPUs handle slowly.
    """
    was_flushing = sys.float_info.min / 2 == 0  # PyTorch has no getter for this setting
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
