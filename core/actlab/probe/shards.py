"""Norms of tensors that are split over several processes, as FSDP2 splits its weights.

Asking PyTorch for the whole tensor would be a collective call, which hangs unless every process
makes it. So each process measures its own shard, and the norms are added up when windows merge.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class ShardedNorm:
    """The L2 norm of a tensor, as far as its shards have been measured."""

    shard_count: int  # 1 for an ordinary tensor
    by_shard: dict[tuple[int, ...], float]  # each measured shard's norm, by its place in the mesh

    @classmethod
    def of(cls, tensor: Tensor, local_norm: float) -> "ShardedNorm":
        """Label the norm of this process's part of `tensor` with the shard that it belongs to."""
        distributed: Any = tensor
        if not hasattr(distributed, "placements"):
            return cls(shard_count=1, by_shard={(): local_norm})
        mesh, placements = distributed.device_mesh, distributed.placements
        coordinate = mesh.get_coordinate()
        # The parts of a partial tensor are terms of a sum, and their norms do not give its norm.
        if coordinate is None or any(placement.is_partial() for placement in placements):
            return cls(shard_count=1, by_shard={})
        split_axes = [axis for axis in range(mesh.ndim) if not placements[axis].is_replicate()]
        place = tuple(coordinate[axis] for axis in split_axes)
        shard_count = math.prod(mesh.size(axis) for axis in split_axes)
        return cls(shard_count=shard_count, by_shard={place: local_norm})

    @property
    def total(self) -> float:
        """The norm of the whole tensor, or NaN while any shard is missing."""
        if len(self.by_shard) < self.shard_count:
            return math.nan
        return math.hypot(*self.by_shard.values())

    def merged(self, other: "ShardedNorm") -> "ShardedNorm":
        """Add the shards that only `other` has. A shard that has replicas counts once."""
        return ShardedNorm(self.shard_count, other.by_shard | self.by_shard)


@dataclass(frozen=True)
class UpdateSize:
    """How far one update moved a weight tensor."""

    change: ShardedNorm  # of the weights after the update, less those before
    weights: ShardedNorm  # of the weights after the update

    @property
    def ratio(self) -> float:
        """The `update_ratio`. It is NaN for weights that are all zero."""
        return self.change.total / (self.weights.total or math.nan)

    def merged(self, other: "UpdateSize") -> "UpdateSize":
        return UpdateSize(self.change.merged(other.change), self.weights.merged(other.weights))
