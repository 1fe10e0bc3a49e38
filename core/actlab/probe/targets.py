"""Says what kind of targets go with a model's outputs. This is the only place that decides it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from actlab.capture.tensors import as_rows
from actlab.measure.baselines import is_binary

# PyTorch's loss functions, by their names in `torch.nn.functional`.
CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
REGRESSION_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})

DEFAULT_IGNORE_INDEX = -100  # PyTorch's
SUM_TOLERANCE = 1e-4  # how far from 1 a row of class probabilities may sum, for rounding


class TargetKind(Enum):
    """What the targets stand for."""

    CLASS_INDICES = auto()  # one whole number for each row of class scores
    ONE_HOT = auto()  # one row of class probabilities for each: usually a 1 among zeros
    BINARY = auto()  # a 0 or a 1 for each output
    NUMBERS = auto()  # a real number for each output


@dataclass(frozen=True)
class TargetLayout:
    """The kind of some targets, and how the outputs line up with them."""

    kind: TargetKind
    axis: int  # of the outputs, counted from 0: where their classes or features lie


def classify(
    output_shape: Sequence[int],
    target: Tensor,
    loss: str = "",
    *,
    ignore_index: int = DEFAULT_IGNORE_INDEX,
) -> TargetLayout | None:
    """Return the layout of a target for outputs of this shape, or None if they do not fit.

    `loss` names the function of `torch.nn.functional` that compares the two, if that is known. Name
    one of CLASS_LOSSES only if it was given outputs of exactly this shape, since those functions
    fix the class axis. A target with as many entries as the outputs is read in the outputs' shape.
    """
    shape = tuple(output_shape)
    if loss in CLASS_LOSSES:
        kind = TargetKind.ONE_HOT if target.is_floating_point() else TargetKind.CLASS_INDICES
        return TargetLayout(kind, axis=1 if len(shape) > 1 else 0)
    if not shape or not target.numel():
        return None
    if target.numel() == math.prod(shape):
        kind = kind_of_rows(feature_rows(target.reshape(shape)), loss)
        return TargetLayout(kind, feature_axis(len(shape)))
    axis = _class_axis(shape, target, ignore_index)
    return None if axis is None else TargetLayout(TargetKind.CLASS_INDICES, axis)


def kind_of_rows(rows: Tensor, loss: str = "") -> TargetKind:
    """Classify targets that have one entry for each output, given as (rows, outputs)."""
    has_columns = rows.shape[1] > 1
    if is_binary(rows):
        if has_columns and rows.sum(1).eq(1).all():
            return TargetKind.ONE_HOT
        return TargetKind.NUMBERS if loss in REGRESSION_LOSSES else TargetKind.BINARY
    # Under a loss that compares entry by entry, shares that add up to 1 are just numbers.
    entry_by_entry = loss in BINARY_LOSSES or loss in REGRESSION_LOSSES
    if has_columns and not entry_by_entry and _are_probabilities(rows):
        return TargetKind.ONE_HOT
    return TargetKind.NUMBERS


def feature_axis(ndim: int) -> int:
    """Return where features lie: channels first in images (N, C, H, W), and otherwise last."""
    return 1 if ndim > 3 else ndim - 1


def feature_rows(tensor: Tensor) -> Tensor:
    """Reshape outputs or targets to floats of shape (rows, features).

    Each pixel of an image and each position of a sequence is a row. A vector is one column.
    """
    if tensor.ndim < 2:
        return tensor.detach().reshape(-1, 1).float()
    return as_rows(tensor, feature_axis(tensor.ndim)).float()


def _are_probabilities(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < SUM_TOLERANCE).all())


def _class_axis(shape: tuple[int, ...], target: Tensor, ignore_index: int) -> int | None:
    """Find the axis of the outputs that the target could index, if there is one."""
    if target.is_complex() or (target.is_floating_point() and (target % 1).any()):
        return None
    indices = target.long()
    indices = indices[indices != ignore_index]
    largest_index = int(indices.max()) if len(indices) else 0

    # Sequence models give (N, T, classes), and convolutions give (N, classes, H, W).
    if target.numel() == math.prod(shape[:-1]) and largest_index < shape[-1]:
        return len(shape) - 1
    fits_channels = len(shape) > 2 and target.shape == (shape[0], *shape[2:])
    if fits_channels and largest_index < shape[1]:
        return 1
    return None
