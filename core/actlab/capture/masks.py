"""Reads a padding mask: works out which of its two values marks the real positions.

Conventions differ, and an argument's name does not settle it. `padding_mask` is true at padding in
some models and at real positions in others. `attention_mask` may hold ones and zeros, or be added
to the logits. So the mask and the batch are asked for evidence, and a mask that stays in doubt is
reported as unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# The arguments that hold a mask, and whether each is usually nonzero at the real positions. None
# means that neither way is usual. A decoder's masks come first, as it may get the encoder's too.
MASK_ARGUMENTS: dict[str, bool | None] = {
    "decoder_attention_mask": True,
    "tgt_key_padding_mask": False,
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": None,
}

# Each sign adds its weight to one reading of the mask. A strong sign wins against one weak sign,
# and two weak signs that agree are enough by themselves.
STRONG_SIGN = 3
WEAK_SIGN = 1
DECISIVE_LEAD = 2

BARRING_SIZE = 100  # adding or subtracting this much takes a key out of a softmax


@dataclass(eq=False)
class Mask:
    """The real positions of a batch of sequences."""

    real: Tensor  # (examples, positions), true where there is no padding
    time_first: bool = False  # whether the latest attention that it held in was time-first
    doubt: str = ""  # if the mask could not be read, a sentence for the user; `real` is all true

    def fits(self, tensor: Tensor, axis: int) -> bool:
        """Tell whether a tensor with its units along `axis` has one row for each position."""
        shape = tuple(self.real.shape)
        return _row_shape(tensor, axis) in (shape, shape[::-1], (self.real.numel(),))

    def real_rows(self, tensor: Tensor, axis: int, *, time_first: bool) -> Tensor | None:
        """List the real rows of a tensor, numbered as by `as_rows`.

        The result is None if all rows are real, or if the mask does not fit the tensor.
        `time_first` gives the order of the rows where their shape does not show it.
        """
        if not self.fits(tensor, axis):
            return None
        row_shape, shape = _row_shape(tensor, axis), tuple(self.real.shape)
        if len(row_shape) > 1 and shape != shape[::-1]:
            time_first = row_shape != shape
        rows = self._rows_time_first if time_first else self._rows_batch_first
        return rows.to(tensor.device) if len(rows) < self.real.numel() else None

    # `nonzero` waits for the device, so all layers share its result.
    @cached_property
    def _rows_batch_first(self) -> Tensor:
        return self.real.flatten().nonzero().flatten()

    @cached_property
    def _rows_time_first(self) -> Tensor:
        return self.real.transpose(0, -1).flatten().nonzero().flatten()


def _row_shape(tensor: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(tensor.movedim(axis, -1).shape[:-1])


def per_position(mask: Tensor) -> Tensor | None:
    """Return a mask as (examples, positions), even if it is spread out for attention's logits."""
    if hasattr(mask, "variant"):  # from `causal_lower_right` or its like, and without values
        return None
    if mask.ndim == 2:
        return mask
    if mask.ndim not in (3, 4):
        return None
    pairs = mask[:, 0] if mask.ndim == 4 else mask  # (examples, queries, keys)
    if pairs.shape[1] == 1:
        return pairs[:, 0]
    if pairs.shape[1] == pairs.shape[2]:  # a real position may attend to itself, causal or not
        return pairs.diagonal(dim1=1, dim2=2)
    return None


def read_mask(name: str, values: Tensor, inputs: Sequence[Tensor]) -> Mask:
    """Read an (examples, positions) mask from the argument `name`, given the other `inputs`."""
    values = values.detach().cpu()
    is_nonzero = values != 0
    all_real = torch.ones_like(is_nonzero)
    if values.unique().numel() <= 1:  # no batch is all padding
        return Mask(all_real)
    if is_nonzero.all():
        return Mask(all_real, doubt=_doubt(name))

    # Each sign is true if it says that nonzero is real, false if zero is, and None if it is silent.
    strong_signs = [_sign_of_full_examples(is_nonzero), _sign_of_filler(is_nonzero, inputs)]
    weak_signs = [_sign_of_trailing_padding(is_nonzero)]
    if _is_additive(values):
        strong_signs.append(False)
    elif values.is_floating_point() and (values[is_nonzero] != 1).any():  # weights, or a bias
        return Mask(all_real, doubt=_doubt(name))
    else:
        weak_signs.append(MASK_ARGUMENTS[name])

    lead = STRONG_SIGN * _balance(strong_signs) + WEAK_SIGN * _balance(weak_signs)
    if abs(lead) < DECISIVE_LEAD:
        return Mask(all_real, doubt=_doubt(name))
    return Mask(is_nonzero if lead > 0 else ~is_nonzero)


def _doubt(name: str) -> str:
    return (
        f"It is not clear which positions `{name}` marks as padding, so all were measured. "
        "Pass `mask=` to say which are real."
    )


def _balance(signs: list[bool | None]) -> int:
    return signs.count(True) - signs.count(False)


def _only_one(nonzero_is_real: bool, zero_is_real: bool) -> bool | None:
    """A sign that speaks for both readings, or for neither, is silent."""
    return nonzero_is_real if nonzero_is_real != zero_is_real else None


def _is_additive(values: Tensor) -> bool:
    """Tell whether the mask is 0 or huge, like one that is added to the logits."""
    if values.dtype in (torch.bool, torch.uint8):
        return False
    return bool((values[values != 0].double().abs() >= BARRING_SIZE).all())


def _sign_of_full_examples(is_nonzero: Tensor) -> bool | None:
    """An example that has one value throughout is the longest in its batch, and so all real."""
    return _only_one(bool(is_nonzero.all(1).any()), bool((~is_nonzero).all(1).any()))


def _sign_of_trailing_padding(is_nonzero: Tensor) -> bool | None:
    """Padding more often follows a sequence than goes before it."""
    is_padded = is_nonzero.any(1) & ~is_nonzero.all(1)
    starts_nonzero = is_nonzero[is_padded, 0]
    return _only_one(bool(starts_nonzero.all()), not starts_nonzero.any())


def _sign_of_filler(is_nonzero: Tensor, inputs: Sequence[Tensor]) -> bool | None:
    """Padding is filled with one token or one vector, and real positions differ."""
    for tensor in inputs:
        if tensor.shape[:2] == is_nonzero.shape:
            sequences = tensor.detach()
        elif tensor.shape[:2] == is_nonzero.shape[::-1]:
            sequences = tensor.detach().transpose(0, 1)
        else:
            continue
        selection = is_nonzero.to(tensor.device)
        at_nonzero, at_zero = sequences[selection], sequences[~selection]
        if min(len(at_nonzero), len(at_zero)) < 2:  # one position is always like itself
            return None
        return _only_one(_all_alike(at_zero), _all_alike(at_nonzero))
    return None


def _all_alike(positions: Tensor) -> bool:
    return bool((positions == positions[0]).all())
