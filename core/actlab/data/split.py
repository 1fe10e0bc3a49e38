"""Holding rows out, and scaling with the training rows' statistics."""

from dataclasses import dataclass

import numpy as np

HELD_OUT = 0.2


@dataclass(frozen=True, eq=False)
class Split:
    """Data as a network sees it, with the rows in random order.

    Inputs are float32 (rows, features). Targets are int64 (rows,) for classes and float32
    (rows, 1) for numbers, where `classes` is empty.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray
    classes: tuple[str, ...]

    @property
    def inputs(self) -> int:
        return self.x_train.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1


def split(
    x: np.ndarray, y: np.ndarray, classes: tuple[str, ...], *, normalize: bool, seed: int
) -> Split:
    order = np.random.default_rng(seed).permutation(len(x))
    val, train = np.split(order, [max(1, round(HELD_OUT * len(x)))])
    x_train, x_val = _scaled(x[train], x[val], normalize)
    if classes:
        return Split(x_train, y[train].astype(np.int64), x_val, y[val].astype(np.int64), classes)
    y_train, y_val = _scaled(y[train, None], y[val, None], normalize)
    return Split(x_train, y_train, x_val, y_val, classes)


def _scaled(train: np.ndarray, val: np.ndarray, normalize: bool) -> tuple[np.ndarray, np.ndarray]:
    if normalize:
        mean, std = train.mean(axis=0), train.std(axis=0)
        std[std == 0] = 1
        train, val = (train - mean) / std, (val - mean) / std
    return train.astype(np.float32), val.astype(np.float32)
