"""Softmax of a handful of scores, quick enough to follow a slider."""

from collections.abc import Sequence

import numpy as np


def probabilities(logits: Sequence[float] | np.ndarray) -> np.ndarray:
    """Softmax along the last axis. The largest logit is subtracted so that none overflows."""
    exponentials = np.exp(logits - np.max(logits, axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def slopes(logits: Sequence[float] | np.ndarray) -> np.ndarray:
    """How fast each probability moves with its own logit."""
    shares = probabilities(logits)
    return shares * (1 - shares)
