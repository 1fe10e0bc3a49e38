"""Runs a user's code with random numbers of its own, and turns its errors into messages."""

import random
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actlab.errors import InputError
from actlab.isolation.code import LIBRARY_FOLDERS

PASTED_LINES = "<pasted lines>"  # the file name under which the lines of a change are run
# How the names of files start that are not the user's.
LIBRARIES = (*LIBRARY_FOLDERS, PASTED_LINES)
LONGEST_MESSAGE = 400  # characters of the user's error that are quoted

# A model draws from the global generators, and is measured through global hooks. So the tasks of
# one process take turns.
_turn = threading.RLock()


@dataclass(frozen=True)
class GeneratorStates:
    """The state of every random generator that a user's code may draw from."""

    python: Any
    numpy: Any
    generators: list[Tensor]  # PyTorch's default one, and then those of the loaders
    accelerator: Tensor | None


class RandomStream:
    """A stream of random numbers that stands in for every global one while it is `active`.

    It goes on from one activation to the next, so a training can be paused while others run.
    `generators` are others that the code draws from, as a DataLoader may.
    """

    def __init__(
        self, seed: int, device: torch.device, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self._seed = seed
        self._accelerator = None if device.type in ("cpu", "meta") else device
        self._generators = [torch.default_generator, *generators]
        self._paused_at: GeneratorStates | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Wait for this task's turn. Gradients are on inside, whatever the caller's mode is."""
        with _turn, torch.inference_mode(False), torch.enable_grad():
            callers_states = self._read_states()
            self._write_states(self._paused_at or self._seeded_states())
            try:
                yield
            finally:
                self._paused_at = self._read_states()
                self._write_states(callers_states)

    def _seeded_states(self) -> GeneratorStates:
        def seeded(device: torch.device) -> Tensor:
            return torch.Generator(device).manual_seed(self._seed).get_state()

        return GeneratorStates(
            python=random.Random(self._seed).getstate(),
            numpy=np.random.RandomState(self._seed).get_state(),
            generators=[seeded(generator.device) for generator in self._generators],
            accelerator=seeded(self._accelerator) if self._accelerator else None,
        )

    def _read_states(self) -> GeneratorStates:
        device = self._accelerator
        return GeneratorStates(
            python=random.getstate(),
            numpy=np.random.get_state(),
            generators=[generator.get_state() for generator in self._generators],
            accelerator=torch.get_device_module(device).get_rng_state(device) if device else None,
        )

    def _write_states(self, states: GeneratorStates) -> None:
        random.setstate(states.python)
        np.random.set_state(states.numpy)
        for generator, state in zip(self._generators, states.generators, strict=True):
            generator.set_state(state)
        if self._accelerator:
            device_module = torch.get_device_module(self._accelerator)
            device_module.set_rng_state(states.accelerator, self._accelerator)


@contextmanager
def errors_located() -> Iterator[None]:
    """Turn whatever is raised, even an exit, into an `InputError` that names the user's line."""
    try:
        yield
    except (InputError, CancelledError):
        raise
    except SyntaxError as error:
        place = f"{Path(error.filename or '').name}, line {error.lineno}"
        raise InputError(f"{place}: {error.msg}, in `{(error.text or '').strip()}`") from error
    except (Exception, SystemExit) as error:
        raise InputError(_describe(error)) from error


def _describe(error: BaseException) -> str:
    """The error, with the innermost line of the user's own code that led to it."""
    message = f"{type(error).__name__}: {str(error)[:LONGEST_MESSAGE]}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    users_frames = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    if not users_frames:
        return message
    frame = users_frames[-1]
    message = f"{Path(frame.filename).name}, line {frame.lineno}: {message}"
    if frame.line:
        message += f", in `{frame.line}`"
    return message
