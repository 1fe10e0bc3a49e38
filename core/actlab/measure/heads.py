"""Statistics of attention heads, whose softmax saturates as a sigmoid does."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

MASKED_LOGIT = -9999.0  # models bar a key with -1e4, -1e9 or -inf, so all up to this are barred


@dataclass(eq=False)
class HeadStats:
    """Sums over some queries of one attention layer. Each array has one entry per head."""

    queries: np.ndarray  # how many were counted: those that are real and have a choice of keys
    entropy: np.ndarray  # in nats
    relative_entropy: np.ndarray  # each query's, over the most that its number of keys allows
    max_logit: np.ndarray

    @classmethod
    def empty(cls, heads: int) -> Self:
        """Stand in for a layer that did not run. Its metrics come out as missing."""
        return cls(
            queries=np.zeros(heads),
            entropy=np.zeros(heads),
            relative_entropy=np.zeros(heads),
            max_logit=np.full(heads, np.nan),
        )

    def merge(self, later: Self) -> None:
        self.queries = self.queries + later.queries
        self.entropy = self.entropy + later.entropy
        self.relative_entropy = self.relative_entropy + later.relative_entropy
        self.max_logit = np.maximum(self.max_logit, later.max_logit)

    def metrics(self) -> dict[str, np.ndarray]:
        """Return the columns of `run.attention`, which are NaN where no query was counted."""
        with np.errstate(all="ignore"):
            return {
                "entropy": self.entropy / self.queries,
                "relative_entropy": self.relative_entropy / self.queries,
                "max_logit": np.where(self.queries > 0, self.max_logit, np.nan),
            }


def reduce_heads(logits: Tensor, real: Tensor | None) -> Tensor:
    """Reduce logits of shape (examples, heads, queries, keys) to the fields of `HeadStats`.

    `real` says which of the (examples, queries) are not padding. The result is (4, heads).
    """
    # These three are (examples, heads, queries). A logit that is NaN counts as an open key.
    open_keys = logits.le(MASKED_LOGIT).logical_not_().sum(-1).float()
    counted = open_keys > 1
    if real is not None:
        counted &= real[:, None]
    entropy = torch.where(counted, torch.special.entr(logits.softmax(-1)).sum(-1), 0)

    relative_entropy = entropy / open_keys.clamp(min=2).log()
    max_logit = torch.where(counted, logits.amax(-1), -torch.inf).amax((0, 2))
    sums = [per_query.sum((0, 2)) for per_query in (counted.float(), entropy, relative_entropy)]
    return torch.stack([*sums, max_logit])
