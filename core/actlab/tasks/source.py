"""A task as its user wrote it, and how it reaches other processes."""

import io
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from actlab.capture import ModuleIndex
from actlab.capture.pretrained import looks_trained
from actlab.errors import InputError
from actlab.isolation.copies import model_copy
from actlab.tasks import batches, copies, sampling
from actlab.tasks.batches import Batch, Data
from actlab.tasks.isolation import OwnRandom, errors_located

T = TypeVar("T")
Step = Callable[[nn.Module, Batch], Tensor]

PROBE_ROWS = 2048  # examples that frames and baselines rest on, at most
VAL_ROWS = 10_000

_known: WeakValueDictionary[str, "Source"] = WeakValueDictionary()
_latest: list["Source"] = []  # that this process was sent; it keeps what has been worked out


@dataclass(frozen=True)
class Supervised:
    """The step of a task whose batches are inputs and targets."""

    loss: Callable[[Any, Any], Tensor]

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.loss(model(batch[0]), batch[1])


@dataclass(eq=False)
class Parts:
    """One copy, ready to train."""

    model: nn.Module
    optimizer: Optimizer
    step: Step


@dataclass(eq=False)
class Source:
    """All that no change alters. Tasks that differ only in their changes share one."""

    model: nn.Module | Callable[[], nn.Module]
    data: Data
    step: Step
    optimizer: Callable[[list[Tensor]], Optimizer]
    paired: bool  # whether a batch starts with the model's one input and its target
    device: torch.device | None  # None until a function that builds the model has shown it
    val_data: Data | None = None
    score: Callable[[Any, Any], Any] | None = None
    is_sample: bool = False
    scores_training_data: bool = False  # if nothing could be held out of a sample
    scheduled: bool = False  # whether the watched loop changed its rate as it went
    accumulated: int = 1  # batches in a step
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        self._found: dict[Any, Any] = {}
        _known[self.token] = self

    @property
    def place(self) -> torch.device:
        return self.device or torch.device("cpu")

    def once(self, key: Any, work_out: Callable[[], T]) -> T:
        if key not in self._found:
            self._found[key] = work_out()
        return self._found[key]

    def random(self, seed: int = 0, device: torch.device | None = None) -> OwnRandom:
        return OwnRandom(seed, device or self.place, batches.generators(self.data, self.val_data))

    def parts(self, seed: int = 0, device: torch.device | None = None) -> Parts:
        """With random numbers active. A module's own weights are those of seed 0."""
        if isinstance(self.model, nn.Module):
            model = model_copy(self.model, device or self.device)
            if seed and not looks_trained(model):
                copies.reshuffle(model)
        else:
            model = copies.for_training(model_copy(ModuleIndex(self.model()).model, device))
        if any(map(nn.parameter.is_lazy, model.parameters())):
            self.step(model, batches.moved(self.probes()[0], device or self.place))
        optimizer = self.optimizer(list(model.parameters()))
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer: it made a {type(optimizer).__name__}, not an optimizer")
        return Parts(model, optimizer, self.step)

    def probes(self, size: int | None = None) -> list[Batch]:
        """The training batches that frames are taken on."""
        return self.once(("probes", size), lambda: self._some(self.data, PROBE_ROWS, size))

    @cached_property
    def held_out(self) -> list[Batch]:
        return [] if self.val_data is None else self._some(self.val_data, VAL_ROWS)

    def sample(self, steps: int) -> "Source":
        """For a study of so many steps."""

        def take() -> "Source":
            with self.random().active(), errors_located():
                data, held = sampling.sample(self.data, self.val_data, steps * self.accumulated)
                scored = held or batches.some(data, sampling.HELD_ROWS)
            return replace(
                self, data=data, val_data=scored, is_sample=True, scores_training_data=not held,
                token=f"{self.token}-{steps}",
            )  # fmt: skip

        return self if self.is_sample else self.once(("sample", steps), take)

    @cached_property
    def packed(self) -> bytes | None:
        """For our own helper processes, or None if it holds what cannot be sent, such as a lock."""
        out = io.BytesIO()
        try:
            torch.save(
                {own.name: getattr(self, own.name) for own in fields(self)}, out, cloudpickle
            )
        except Exception:
            return None
        return out.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.token, self.packed, sys.path)

    def _some(self, data: Data, most: int, size: int | None = None) -> list[Batch]:
        with self.random().active(), errors_located():
            found = batches.some(data, most, size)
        pairs = all(isinstance(own, list | tuple) and len(own) == 2 for own in found)
        if isinstance(self.step, Supervised) and not pairs:
            raise InputError(
                "data: with `loss`, each batch is a pair of inputs and targets. For other batches, "
                "pass step=lambda model, batch: ..."
            )
        return found


def _unpacked(token: str, packed: bytes | None, path: list[str]) -> Source:
    if (source := _known.get(token)) is None:
        if packed is None:
            raise InputError("this task holds something that cannot be sent to another process")
        sys.path += [folder for folder in path if folder not in sys.path]
        source = Source(**torch.load(io.BytesIO(packed), weights_only=False))
        source.packed, _latest[:] = packed, [source]
    return source
