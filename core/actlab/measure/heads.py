"""Statistics of attention heads, whose softmax saturates as a sigmoid does."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

MASKED = -9999.0  # a logit below this stands for minus infinity


@dataclass(eq=False)
class HeadStats:
    """Of one attention layer on some queries. Each array has one entry per head."""

    queries: np.ndarray  # those with a choice of keys
    entropy: np.ndarray  # their total, in nats
    share: np.ndarray  # the same, each over the most that its number of keys allows
    largest: np.ndarray  # logit

    @classmethod
    def empty(cls, heads: int) -> Self:
        return cls(np.zeros(heads), np.zeros(heads), np.zeros(heads), np.full(heads, np.nan))

    def merge(self, later: Self) -> None:
        self.queries, self.entropy = self.queries + later.queries, self.entropy + later.entropy
        self.share, self.largest = self.share + later.share, np.maximum(self.largest, later.largest)

    def metrics(self) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            entropy, share = self.entropy / self.queries, self.share / self.queries
        largest = np.where(self.queries > 0, self.largest, np.nan)
        return {"entropy": entropy, "relative_entropy": share, "max_logit": largest}


def reduce_heads(logits: Tensor, real: Tensor | None) -> Tensor:
    """The fields of `HeadStats`, from (examples, heads, queries, keys). `real` says which of the
    (examples, queries) are not padding."""
    keys = logits.le(MASKED).logical_not_().sum(-1).float()
    counted = keys > 1 if real is None else (keys > 1) & real[:, None]
    entropy = torch.where(counted, torch.special.entr(logits.softmax(-1)).sum(-1), 0)
    largest = torch.where(counted, logits.amax(-1), -torch.inf).amax((0, 2))
    totals = (counted.float(), entropy, entropy / keys.clamp(min=2).log())
    return torch.stack([*(own.sum((0, 2)) for own in totals), largest])
