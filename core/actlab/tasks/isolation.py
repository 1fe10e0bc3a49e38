"""Runs a user's code with random numbers of its own, and turns its errors into messages."""

import random
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actlab.errors import InputError

LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent)),
    "<frozen ",
)

# A model draws from the global generators, and is measured through global hooks.
_alone = threading.RLock()


class OwnRandom:
    """A stream of random numbers that stands in for every global one while it is `active`.
    `generators` are others that the code draws from, as a DataLoader may."""

    def __init__(
        self, seed: int, device: torch.device, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self._seed, self._device = seed, device
        self._generators = [torch.default_generator, *generators]
        self._state: list[Any] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with _alone, torch.inference_mode(False), torch.enable_grad():
            theirs = self._get()
            self._set(self._state or self._first())
            try:
                yield
            finally:
                self._state = self._get()
                self._set(theirs)

    def _first(self) -> list[Any]:
        devices = [own.device for own in self._generators] + [self._device] * self._accelerated
        return [
            random.Random(self._seed).getstate(),
            np.random.RandomState(self._seed).get_state(),
            *(torch.Generator(own).manual_seed(self._seed).get_state() for own in devices),
        ]

    @property
    def _accelerated(self) -> bool:
        return self._device.type not in ("cpu", "meta")

    def _get(self) -> list[Any]:
        states = [random.getstate(), np.random.get_state()]
        states += [own.get_state() for own in self._generators]
        if self._accelerated:
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states

    def _set(self, states: list[Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for generator, state in zip(self._generators, states[2:], strict=False):
            generator.set_state(state)
        if self._accelerated:
            torch.get_device_module(self._device).set_rng_state(states[-1], self._device)


@contextmanager
def errors_located() -> Iterator[None]:
    """Whatever is raised becomes an `InputError` that names the user's line. So does an exit."""
    try:
        yield
    except (InputError, CancelledError):
        raise
    except SyntaxError as error:
        place = f"{Path(error.filename or '').name}, line {error.lineno}"
        raise InputError(f"{place}: {error.msg}, in `{(error.text or '').strip()}`") from error
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {str(error)[:400]}".removesuffix(": ")
        frames = traceback.extract_tb(error.__traceback__)
        for frame in [own for own in frames if not own.filename.startswith(LIBRARIES)][-1:]:
            what = f"{Path(frame.filename).name}, line {frame.lineno}: {what}"
            what += f", in `{frame.line}`" * bool(frame.line)
        raise InputError(what) from error
