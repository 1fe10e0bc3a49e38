"""Copies of a user's model and optimizer, which share nothing with them that training changes."""

import copy
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from actlab.capture.tensors import tensors_in
from actlab.errors import InputError

SHARED = (DataLoader, Dataset, Optimizer)  # that a module may hold, and that are no part of it


def model_copy(model: nn.Module, device: torch.device | None = None) -> nn.Module:
    """On `device`, without ever being whole on another."""
    memo: dict[int, Any] = {}
    own = {*map(id, model.modules()), *map(id, model.parameters())}
    closures: list[CellType] = []
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, SHARED):
                memo[id(value)] = value
            elif isinstance(value, FunctionType) and value.__closure__ and id(value) not in memo:
                memo[id(value)] = _rebound(value, own, closures)
        for tensor in tensors_in(list(vars(module).values())):
            if id(tensor) not in memo and not nn.parameter.is_lazy(tensor):
                memo[id(tensor)] = _tensor_copy(tensor, device)
    try:
        made = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"model: it cannot be copied ({error}); give a Task a function that builds it"
        ) from None
    for cell in closures:
        cell.cell_contents = memo[id(cell.cell_contents)]
    return made


def _rebound(function: FunctionType, own: set[int], cells: list[CellType]) -> FunctionType:
    """`deepcopy` would leave a lambda such as `lambda x: self.fc(x)` calling the original. This one
    has new `cells` for the objects whose ids are in `own`."""
    closure = list(function.__closure__ or ())
    for place, cell in enumerate(closure):
        if cell != CellType() and id(cell.cell_contents) in own:
            closure[place] = CellType(cell.cell_contents)
            cells.append(closure[place])
    made = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(closure)
    )
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _tensor_copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    """One that a pass has left on a module is cut from its graph."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return copy.deepcopy(tensor)
    values = tensor.detach().to(device, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf)
