"""Holding rows out, then filling and scaling with the training rows' statistics."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from actlab.data.limits import MAX_VALUE

HELD_OUT = 0.2
CACHED = 2**17  # values worked on at once: 1 MB of float64
BAND = 16  # float32 values in a cache line


@dataclass(frozen=True, eq=False)
class Split:
    """Data as a network sees it, with the rows in random order.

    Inputs are finite float32 (rows, features). Targets are int64 (rows,) for classes and float32
    (rows, 1) for numbers, where `classes` is empty.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray
    classes: tuple[str, ...]
    target: str = ""  # the column of a file that is predicted

    @property
    def inputs(self) -> int:
        return self.x_train.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @cached_property
    def checksum(self) -> int:
        """CRC-32 of the rows. Saved runs keep it, to tell whether their data file has changed."""
        parts = self.x_train, self.y_train, self.x_val, self.y_val
        return reduce(lambda crc, part: zlib.crc32(np.ascontiguousarray(part).data, crc), parts, 0)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.x_train, self.y_train, self.x_val, self.y_val))


def split(
    blocks: Sequence[np.ndarray],
    y: np.ndarray,
    classes: tuple[str, ...],
    *,
    normalize: bool,
    seed: int,
    rows: np.ndarray | None = None,
) -> Split:
    """Splits `rows`, by default all. The inputs are `blocks` side by side, NaN where missing."""
    order = np.random.default_rng(seed).permutation(len(y) if rows is None else rows)
    held = max(1, round(HELD_OUT * len(order)))
    x = _prepared(blocks, order, held, normalize)
    y = y[order].astype(np.int64) if classes else _prepared([y[:, None]], order, held, normalize)
    return Split(x[held:], y[held:], x[:held], y[:held], classes)


def _prepared(
    blocks: Sequence[np.ndarray], order: np.ndarray, held: int, normalize: bool
) -> np.ndarray:
    """The rows in `order` as float32, filled and scaled by those after the first `held`."""
    features = [feature for block in blocks for feature in block.T]
    out = np.empty((len(order), len(features)), np.float32)
    # A band of features at a time: no float64 copy of the whole is made, each feature is
    # worked on while it is in the processor's cache, and `out` is written in runs, not cells.
    together = max(1, CACHED // len(order))
    band = np.empty((min(max(BAND, together), len(features)), len(order)), np.float32)
    for start in range(0, len(features), len(band)):
        members = features[start : start + len(band)]
        for first in range(0, len(members), together):
            group = np.array(members[first : first + together])
            values = group.take(order, axis=1).astype(np.float64, copy=False)
            _fill_and_scale(values, held, normalize)
            band[first : first + len(values)] = values
        out[:, start : start + len(members)] = band[: len(members)].T
    return out


def _fill_and_scale(values: np.ndarray, held: int, normalize: bool) -> None:
    """In place, on (features, rows). Saved runs hold a checksum of the result, so its bits must
    not change. scikit-learn's imputer and scaler round differently wherever a value is missing."""
    train = values[:, held:]
    for feature in np.flatnonzero(np.isnan(values.sum(axis=1))):
        missing = np.isnan(values[feature])
        known = train[feature][~missing[held:]]
        if len(known):
            values[feature, missing] = known[0] + (known - known[0]).mean()
        else:
            values[feature] = 0  # nothing can be learnt about it
    if normalize:
        # Measured from one of its own values, a constant feature is exactly zero, and a large
        # offset is gone before anything is summed.
        values -= train[:, :1].copy()
        values -= train.mean(axis=1, keepdims=True)
        std = np.sqrt(np.einsum("ij,ij->i", train, train) / train.shape[1])
        values /= np.where(std > 0, std, 1)[:, None]
        np.clip(values[:, :held], -MAX_VALUE, MAX_VALUE, out=values[:, :held])
