"""Sends large matrix products to oneDNN on AMD's CPUs.

PyTorch multiplies matrices with MKL, which leaves AVX-512 unused on those CPUs, so a large product
takes up to twice as long as it needs to. docs/benchmarks.md has the measured saving.

The inputs here are those of `torch.bmm`, (left, right), or of `torch.baddbmm`, (bias, left, right).
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from actlab.private_torch import onednn_linear

# Multiplications in one member's product. A smaller product does not repay the call to oneDNN.
MIN_MULTIPLICATIONS = 1 << 21
# Entries along each of the product's three dimensions. A thinner product stays with MKL.
MIN_DIMENSION = 32


def is_faster(out: Tensor, *inputs: Tensor) -> bool:
    """Return whether oneDNN can compute this batched product, and should."""
    if not out.is_cpu or out.dtype != torch.float32:
        return False
    *bias, left, _ = inputs
    if bias and bias[0].shape[1] > 1:  # oneDNN can only add the same bias to every row
        return False
    dimensions = (*out.shape[1:], left.shape[2])
    is_large = math.prod(dimensions) > MIN_MULTIPLICATIONS and min(dimensions) >= MIN_DIMENSION
    return is_large and suits_this_cpu()


@cache
def suits_this_cpu() -> bool:
    """Return whether this is an AMD CPU with AVX-512, and PyTorch was built with oneDNN."""
    if not hasattr(torch.cpu, "get_capabilities"):  # older releases of PyTorch cannot tell
        return False
    cpu: dict[str, Any] = dict(torch.cpu.get_capabilities())
    is_amd = "AMD" in cpu.get("cpu_name", "")
    return is_amd and cpu.get("avx512_f", False) and torch.backends.mkldnn.is_available()


def product(*inputs: Tensor, out: Tensor) -> None:
    """Do the work of `torch.bmm` or `torch.baddbmm`, for a batch of one member."""
    *bias, left, right = inputs
    bias_row = bias[0][0, 0] if bias else None
    out.copy_(onednn_linear(left, right[0].T, bias_row))
