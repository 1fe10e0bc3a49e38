"""Keeps our passes from using up the user's random numbers."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


class RandomState:
    """The state of every global generator that a model on these devices can draw from."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in set(devices)
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)


def devices_of(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


@contextmanager
def random_state_kept(model: nn.Module) -> Iterator[None]:
    """Put every global generator back as it was, when the block ends."""
    state = RandomState(devices_of(model))
    try:
        yield
    finally:
        state.restore()
