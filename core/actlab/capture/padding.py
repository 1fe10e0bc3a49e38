"""Which positions of a batch of sequences are real, and which are padding."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from actlab import private_torch

# The usual arguments, and whether each is true at real positions. A decoder's own come first.
MASKS = {
    "decoder_attention_mask": True,
    "tgt_key_padding_mask": False,
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}
OTHER_SEQUENCE = ("encoder_hidden_states", "memory")

MaskOf = Callable[..., Tensor | None]  # of the model's arguments: true at real positions


@dataclass(eq=False)
class Mask:
    """True at the real positions of (examples, positions)."""

    real: Tensor
    time_first: bool = False  # settles it where there are as many examples as positions

    @cached_property
    def _rows(self) -> Tensor:
        return self.real.flatten().nonzero().flatten()

    @cached_property
    def _rows_by_time(self) -> Tensor:
        return self.real.T.flatten().nonzero().flatten()

    def rows(self, tensor: Tensor, axis: int) -> Tensor | None:
        """The real rows of a tensor with units along `axis`. None if all are, or it is no fit."""
        shape, own = tuple(tensor.movedim(axis, -1).shape[:-1]), tuple(self.real.shape)
        if len(own) == 2 and shape == own[::-1] and (self.time_first or shape != own):
            rows = self._rows_by_time
        elif shape in (own, (self.real.numel(),)):
            rows = self._rows
        else:
            return None
        return rows.to(tensor.device) if len(rows) < self.real.numel() else None


class Padding:
    """The mask in force in each module that is running. One holds for all that its module calls."""

    def __init__(self, chosen: MaskOf | None) -> None:
        self._chosen = chosen
        self._scopes: list[Mask | None] = []
        self._known: dict[int, tuple[Tensor, Mask]] = {}  # each is read from its device only once

    @property
    def mask(self) -> Mask | None:
        return self._scopes[-1] if self._scopes else None

    def enter(self, module: nn.Module, args: tuple, depth: int) -> None:
        """From inside the hook that reports a module, which has `depth` others around it."""
        del self._scopes[depth:]
        mask = self.mask
        if self._chosen and not depth:
            real = self._chosen(*args, **private_torch.hooked_kwargs())
            mask = None if real is None else Mask(real.bool())
        elif not self._chosen and ((names := _arguments_of(module)) or not depth):
            given = dict(zip(names, args, strict=False)) | private_torch.hooked_kwargs()
            mask = self._given(module, given | _packed(args))
            if isinstance(module, nn.MultiheadAttention) and depth:
                attends_to_itself = given.get("query") is given.get("key")
                mask = self._scopes[-1] = mask if attends_to_itself else self.mask
        if mask and isinstance(module, nn.MultiheadAttention):
            mask.time_first = not module.batch_first
        self._scopes.append(mask)

    def leave(self, depth: int) -> None:
        del self._scopes[depth:]

    def _given(self, module: nn.Module, given: dict[str, Any]) -> Mask | None:
        name = next((name for name in MASKS if isinstance(given.get(name), Tensor)), None)
        if name is None:  # a decoder without a mask of its own does not take the encoder's
            return None if any(given.get(n) is not None for n in OTHER_SEQUENCE) else self.mask
        if (mask := given[name]).ndim != 2:  # already spread over pairs of positions
            return self.mask
        if id(mask) not in self._known:
            self._known[id(mask)] = mask, Mask(mask > 0 if MASKS[name] else mask == 0)
        return self._known[id(mask)][1]


def _arguments_of(module: nn.Module) -> tuple[str, ...]:
    return () if isinstance(module, ScriptModule) else _arguments(type(module).forward)


@lru_cache(maxsize=1024)
def _arguments(forward: Callable) -> tuple[str, ...]:
    """Their names, if one of them is a mask."""
    names = tuple(inspect.signature(forward).parameters)[1:]
    return names if MASKS.keys() & set(names) else ()


def _packed(args: tuple) -> dict[str, Any]:
    """A batch that is given as one dict."""
    return dict(args[0]) if len(args) == 1 and hasattr(args[0], "keys") else {}
