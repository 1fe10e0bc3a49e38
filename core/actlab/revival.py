"""`revive`: recycles the lost units of a user's own model, as ReDo does (Sokar et al. 2023)."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from actlab.capture import ModuleIndex
from actlab.errors import InputError
from actlab.recording import UNIT_STATES, Layer, Recording

KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORM_START = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}


class Recorded(Protocol):
    """Anything that holds frames of a model: a run, or a training that is under way."""

    recording: Recording


class Change(NamedTuple):
    """Some slices of a parameter or buffer, and their new value. None draws them at random."""

    tensor: Tensor
    axis: int
    places: np.ndarray
    value: float | None


def revive(
    model: nn.Module,
    run: Recorded,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    layers: str | Sequence[str] | None = None,
) -> dict[str, list[int]]:
    """Give fresh weights to the units that are dead or dormant in a run's last frame, in place.

    The weights that read them become zero, so the model's answers hardly change, and the optimizer
    forgets them. `layers` keeps to some names, which may hold `*`. Returns the units, by layer.
    """
    index, recording = ModuleIndex(model), run.recording
    if not (recording.setup.watched and recording.frames):
        raise InputError("run: expected one of this model, from `watch` or `inspect`, with a frame")
    patterns = [layers] if isinstance(layers, str) else layers or ["*"]
    revived, refused, changes = {}, [], list[Change]()
    for position, layer in enumerate(recording.setup.layers):
        units = _lost(layer, recording.frames[-1].units["state"][recording.unit_range(position)])
        if len(units) and any(layer.name == p or fnmatchcase(str(layer.name), p) for p in patterns):
            try:
                changes += list(_changes(index, layer, units))
                revived[str(layer.name)] = units.tolist()
            except InputError as error:
                refused.append(f"{layer.name}, as {error}")
    if refused:
        more = f"; and {len(refused) - 3} more" * (len(refused) > 3)
        refusal = f"cannot tell which weights belong to the units of {'; '.join(refused[:3])}{more}"
        if layers or not revived:
            raise InputError(refusal)
        warnings.warn(f"Some layers were left as they are: {refusal}", stacklevel=2)
    optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer] * bool(optimizer)
    _apply(changes, optimizers, seed=_seed(changes, f"{recording.frames[-1].step} {revived}"))
    return revived


def _lost(layer: Layer, states: np.ndarray) -> np.ndarray:
    """A unit that is stuck on a tail still has an output, on which the next layer may rely."""
    lost = ["dead", "dormant", *["stuck"] * (layer.curve.rectifier and layer.curve.low > -0.5)]
    return np.flatnonzero(np.isin(states, [UNIT_STATES.index(state) for state in lost]))


def _changes(index: ModuleIndex, layer: Layer, units: np.ndarray) -> Iterator[Change]:
    wiring = layer.wiring
    if wiring.tangled or not wiring.read_by:
        raise InputError(wiring.tangled or "the run does not say what reads them")
    for name, first in zip(wiring.fed_by, wiring.first_rows, strict=True):
        module = _module(index, name)
        if len(module.weight) < first + layer.units:
            raise InputError(f"{name} has fewer rows than the run's layer has units")
        yield Change(module.weight, 0, first + units, None)
        if module.bias is not None:
            yield Change(module.bias, 0, first + units, 0)
    norm = _owner(index, wiring.norm) if wiring.norm else None
    for name, value in NORM_START.items():
        if (tensor := getattr(norm, name, None)) is not None:
            if tensor.shape != (layer.units,):
                raise InputError(f"{wiring.norm} does not have one entry for each")
            yield Change(tensor, 0, units, value)
    for name in wiring.read_by:
        weight = _module(index, name).weight
        each, rest = divmod(weight.shape[1], layer.units)  # positions, after a flattening
        if rest or not each:
            raise InputError(f"{name} does not have a column for each")
        yield Change(weight, 1, (units[:, None] * each + np.arange(each)).ravel(), 0)


def _owner(index: ModuleIndex, name: str) -> nn.Module:
    if name not in index.weights:
        raise InputError(f"this model has no parameter {name}")
    owners = [m for m in index.paths if any(p is index.weights[name] for p in m.parameters(False))]
    if len(owners) > 1 or index.sharded:
        raise InputError(f"{name} is tied to another layer, or sharded")
    return owners[0]


def _module(index: ModuleIndex, name: str) -> nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d:
    module = _owner(index, name)
    plain = isinstance(module, KINDS) and module.weight is index.weights[name]
    if not (isinstance(module, KINDS) and plain and getattr(module, "groups", 1) == 1):
        raise InputError(f"{name} is not of a plain linear layer or convolution")
    if not module.weight.requires_grad:
        raise InputError(f"{name} is frozen")
    return module


def _seed(changes: list[Change], occasion: str) -> int:
    digest = hashlib.sha256(occasion.encode())
    for change in changes:
        if isinstance(change.tensor, nn.Parameter):
            digest.update(change.tensor.detach().cpu().float().numpy().tobytes())
    return int.from_bytes(digest.digest()[:4])


@torch.no_grad()
def _apply(changes: list[Change], optimizers: Sequence, seed: int) -> None:
    """Fresh weights come last: with zeros between revived units, a dead stack would stay dead."""
    generator = torch.Generator().manual_seed(seed)  # the loop's own random numbers stay its own
    for tensor, axis, rows, value in sorted(changes, key=lambda own: own.value is None):
        places = torch.from_numpy(rows).to(tensor.device)
        if value is None:
            fresh = torch.randn(len(rows), *tensor.shape[1:], generator=generator, device="cpu")
            tensor[places] = (fresh * math.sqrt(2 / tensor[0].numel())).to(tensor)
        else:
            tensor.index_fill_(axis, places, value)
        states = [own for o in optimizers for own in o.state.get(tensor, {}).values()]
        for state in (tensor.grad, *states):
            if isinstance(state, Tensor) and state.shape == tensor.shape:
                state.index_fill_(axis, places, 0)
