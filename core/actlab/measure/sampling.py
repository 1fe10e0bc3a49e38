"""The one way in which a sample is chosen: at random, with a fixed seed.

Every n-th row would be simpler, but a stride can fall in step with the data. In a batch of 8
sequences of 48 tokens, every 48th row is token 0, which is unlike all other tokens. The same goes
for the rows of an image, and for classes that take turns.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


@lru_cache(maxsize=128)
def sample_indices(length: int, count: int, seed: int = 0) -> np.ndarray:
    """Choose `count` different indices below `length`, or all of them, in ascending order.

    The same arguments give the same indices, so two tensors of one length keep their pairs. No
    global generator is touched. The array is shared between callers, so do not write to it.
    """
    if count >= length:
        return np.arange(length)
    generator = np.random.default_rng(seed)
    return np.sort(generator.choice(length, count, replace=False, shuffle=False))


def indices_on(device: torch.device, indices: np.ndarray) -> Tensor:
    """Send indices to a device without waiting for the work that is queued on it."""
    return torch.from_numpy(indices).to(device, non_blocking=True)


def sample_along(tensor: Tensor, axis: int, count: int, seed: int = 0) -> Tensor:
    """Return `count` slices along an axis as a copy, or the tensor itself if it has no more."""
    length = tensor.shape[axis]
    if count >= length:
        return tensor
    indices = sample_indices(length, count, seed)
    return tensor.index_select(axis, indices_on(tensor.device, indices))


def sample_stack_rows(stack: Tensor, count: int) -> Tensor:
    """Sample rows of a (layers, outer, units, inner) stack, as (layers, at most count, units)."""
    _, outer, _, inner = stack.shape
    if inner == 1:
        return sample_along(stack[..., 0], 1, count)
    rows = indices_on(stack.device, sample_indices(outer * inner, count))
    return stack[:, rows // inner, :, rows % inner].transpose(0, 1)


class RowReservoir:
    """A sample of at most `capacity` rows from several tensors that arrive one after another.

    A layer inside a loop runs once for each time step. Every row of every step has the same chance
    to be in `rows`, although the earlier steps are long gone.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows_met = 0
        self.rows = torch.empty(0)  # (rows, units)

    def add(self, sample: Tensor, population: int) -> None:
        """Take in a sample of `capacity` rows out of `population` new ones, or all of them."""
        earlier = self._rows_met
        self._rows_met += population
        if not earlier:
            self.rows = sample.clone()
            return
        size = min(self._capacity, self._rows_met)
        from_new = int(np.random.default_rng(earlier).hypergeometric(population, earlier, size))
        kept = sample_along(self.rows, 0, size - from_new, seed=earlier)
        added = sample_along(sample, 0, from_new, seed=earlier)
        self.rows = torch.cat([kept, added.to(kept.device)])
