"""Keeps the watcher's own computations from touching the user's training."""

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes


def unheard(function: Callable, *args: Any) -> Any:
    """Call it where no mode hears its operations: selective checkpointing counts those it does."""
    with torch._C.DisableTorchFunction():
        if not torch._C._len_torch_dispatch_stack():
            return function(*args)
        with _disable_current_modes():
            return function(*args)


@contextmanager
def own_graph() -> Iterator[None]:
    """For taking slopes, clear of autocast and of checkpointing, which counts saved tensors."""
    with torch._C._DisableAutocast(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Run a module, and put back its buffers, its attributes and every random generator."""
    originals = [(module, dict(vars(module))) for module in model.modules()]
    generators = random.getstate(), np.random.get_state()
    devices = {p.device for p in model.parameters() if p.device.type != "cpu"}
    kind = next(iter(devices)).type if devices else "cpu"
    try:
        for module, attributes in originals:
            vars(module).update({name: _stand_in(value) for name, value in attributes.items()})
            module._buffers = {name: _stand_in(value) for name, value in module._buffers.items()}
        with torch.random.fork_rng(list(devices), device_type=kind):
            yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return copy.deepcopy(value)
    return value.copy() if type(value) in (list, dict, set, OrderedDict, deque) else value
