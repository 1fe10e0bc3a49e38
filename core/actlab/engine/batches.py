"""The training batches of a population, in which each member has its own data and order."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine.spec import PopulationSpec

# Batches are gathered for many steps at once, up to so many values, which stay in the cache.
PREFETCH_VALUES = 1 << 17
MAX_PREFETCH_STEPS = 128
# Joined to the seed, so that the order of examples is independent of the draws in `weights`.
SHUFFLE_KEY = 1


class ShuffledExamples:
    """The training examples in the endless order that one seed gives: a new shuffle every epoch."""

    def __init__(self, split: Split, seed: int, device: torch.device) -> None:
        self._x = torch.from_numpy(split.x_train).to(device)
        self._y = torch.from_numpy(split.y_train).to(device)
        self._random = np.random.default_rng([seed, SHUFFLE_KEY])
        self._upcoming = np.empty(0, dtype=np.int64)  # the indices that come next

    def take(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of the next examples, which may span several epochs."""
        missing = count - len(self._upcoming)
        if missing > 0:
            epochs = math.ceil(missing / len(self._x))
            shuffles = [self._random.permutation(len(self._x)) for _ in range(epochs)]
            self._upcoming = np.concatenate([self._upcoming, *shuffles])
        indices = torch.from_numpy(self._upcoming[:count])
        self._upcoming = self._upcoming[count:]
        if self._x.is_cuda:  # a copy from ordinary memory would wait for the GPU
            indices = indices.pin_memory()
        indices = indices.to(self._x.device, non_blocking=True)
        return self._x.index_select(0, indices), self._y.index_select(0, indices)


class PopulationBatches:
    """Gives each step's x as (members, examples, inputs) and y as (members, outputs, examples).

    Members with the same data and seed see the same batches. If all members do, the first axis has
    length 1, and is left to broadcast.
    """

    def __init__(self, spec: PopulationSpec, splits: Sequence[Split], seeds: Sequence[int]) -> None:
        self._spec = spec
        device = torch.device(spec.device)
        keys = list(zip(splits, seeds, strict=True))
        streams = {
            (split, seed): ShuffledExamples(split, seed, device) for split, seed in set(keys)
        }
        if len(streams) == 1:
            self._streams = list(streams.values())
        else:
            self._streams = [streams[key] for key in keys]
        self._prefetched: list[tuple[Tensor, Tensor]] = []  # the next batch is the last

    def __next__(self) -> tuple[Tensor, Tensor]:
        if not self._prefetched:
            self._prefetch()
        return self._prefetched.pop()

    def keep(self, members: list[int]) -> None:
        """Drop all other members."""
        if len(self._streams) > 1:
            self._streams = [self._streams[member] for member in members]
            self._prefetched = [(x[members], y[members]) for x, y in self._prefetched]

    def _prefetch(self) -> None:
        spec = self._spec
        values_per_step = len(self._streams) * spec.batch_size * (spec.inputs + spec.outputs)
        steps = min(max(1, PREFETCH_VALUES // values_per_step), MAX_PREFETCH_STEPS)
        # A stream that several members share must advance only once.
        taken = {stream: stream.take(steps * spec.batch_size) for stream in set(self._streams)}
        inputs = []
        targets = []
        for stream in self._streams:
            x, y = taken[stream]
            inputs.append(x.view(steps, spec.batch_size, spec.inputs))
            targets.append(y.view(steps, spec.batch_size, 1))
        x = torch.stack(inputs, dim=1)  # (steps, members, examples, inputs)
        y = as_targets(torch.stack(targets, dim=1), spec)  # (steps, members, outputs, examples)
        self._prefetched = list(zip(x.unbind(), y.unbind(), strict=True))
        self._prefetched.reverse()


def as_targets(y: Tensor, spec: PopulationSpec) -> Tensor:
    """Turn (..., examples, 1) targets into (..., outputs, examples), with classes one-hot."""
    if not spec.is_classifier:
        return y.mT
    *leading, examples, _ = y.shape
    one_hot = torch.zeros(*leading, spec.outputs, examples, device=y.device)
    return one_hot.scatter_(-2, y.mT, 1.0)
