"""Sets the validation data aside, then fills gaps and scales by the training data's statistics."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actlab.data.limits import MAX_VALUE

VALIDATION_SHARE = 0.2
GROUP_VALUES = 2**17  # values that are worked on at once: 1 MB of float64, to stay in the cache
MIN_BAND_FEATURES = 16  # float32 values in one cache line


@dataclass(frozen=True, eq=False)
class Split:
    """Data as a network sees it, with the examples in random order.

    Inputs are finite float32 (examples, features). Targets are int64 (examples,) for classes.
    For numbers they are float32 (examples, 1), and `classes` is empty.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray
    classes: tuple[str, ...]
    target: str = ""  # the name of the column that is predicted, if the data is from a file

    @property
    def inputs(self) -> int:
        """How many inputs a network needs for this data."""
        return self.x_train.shape[1]

    @property
    def outputs(self) -> int:
        """How many outputs a network needs for this data."""
        return len(self.classes) or 1

    @cached_property
    def checksum(self) -> int:
        """The CRC-32 of the examples. Saved runs keep it, to tell if their file has changed."""
        checksum = 0
        for array in self._arrays():
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.x_train, self.y_train, self.x_val, self.y_val


def make_split(
    blocks: Sequence[np.ndarray],
    y: np.ndarray,
    classes: tuple[str, ...],
    *,
    normalize: bool,
    seed: int,
    rows: np.ndarray | None = None,
) -> Split:
    """Shuffle and split the examples whose indices are in `rows`, or all of them by default.

    The inputs are the `blocks` side by side. Each is (examples, features), with NaN where missing.
    """
    order = np.random.default_rng(seed).permutation(len(y) if rows is None else rows)
    val_count = max(1, round(VALIDATION_SHARE * len(order)))
    x = _prepare_features(blocks, order, val_count, normalize)
    if classes:
        y = y[order].astype(np.int64)
    else:
        y = _prepare_features([y[:, None]], order, val_count, normalize)
    return Split(
        x_train=x[val_count:],
        y_train=y[val_count:],
        x_val=x[:val_count],
        y_val=y[:val_count],
        classes=classes,
    )


def _prepare_features(
    blocks: Sequence[np.ndarray], order: np.ndarray, val_count: int, normalize: bool
) -> np.ndarray:
    """Return the examples in `order` as float32, filled and scaled. Validation data comes first.

    No float64 copy of the whole is made. Features are worked on in groups that fit the processor's
    cache, and groups are gathered into bands so that the result is written in runs, not by cell.
    """
    features = [feature for block in blocks for feature in block.T]
    prepared = np.empty((len(order), len(features)), np.float32)
    group_size = max(1, GROUP_VALUES // len(order))
    band_size = min(max(MIN_BAND_FEATURES, group_size), len(features))
    band = np.empty((band_size, len(order)), np.float32)
    for band_start in range(0, len(features), band_size):
        band_features = features[band_start : band_start + band_size]
        for group_start in range(0, len(band_features), group_size):
            group = np.array(band_features[group_start : group_start + group_size])
            values = group.take(order, axis=1).astype(np.float64, copy=False)
            _fill_missing(values, val_count)
            if normalize:
                _standardise(values, val_count)
            band[group_start : group_start + len(values)] = values
        filled_band = band[: len(band_features)]
        prepared[:, band_start : band_start + len(band_features)] = filled_band.T
    return prepared


# Saved runs hold a checksum of what the next two functions make, so its bits must not change.
# scikit-learn's imputer and scaler round differently wherever a value is missing.


def _fill_missing(values: np.ndarray, val_count: int) -> None:
    """Replace NaN by the mean of the training data, in place on (features, examples)."""
    features_with_gaps = np.flatnonzero(np.isnan(values.sum(axis=1)))
    for feature in features_with_gaps:
        missing = np.isnan(values[feature])
        known = values[feature, val_count:][~missing[val_count:]]
        if len(known):
            # Taken from one of the values, the mean of a constant feature is exactly that constant.
            values[feature, missing] = known[0] + (known - known[0]).mean()
        else:
            values[feature] = 0  # Nothing can be learnt about this feature.


def _standardise(values: np.ndarray, val_count: int) -> None:
    """Give the training data mean 0 and deviation 1, in place on (features, examples)."""
    train = values[:, val_count:]  # Both are views, which follow the changes to `values`.
    validation = values[:, :val_count]
    # Measured from one of its own values, a constant feature is exactly zero, and a large offset
    # is gone before anything is summed.
    values -= train[:, :1].copy()
    values -= train.mean(axis=1, keepdims=True)
    std = np.sqrt(np.einsum("ij,ij->i", train, train) / train.shape[1])
    values /= np.where(std > 0, std, 1)[:, None]
    # An outlier in the validation data, divided by a tiny deviation, may be beyond float32.
    np.clip(validation, -MAX_VALUE, MAX_VALUE, out=validation)
