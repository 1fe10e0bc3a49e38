"""Copies of a user's model and optimizer, which share nothing with them that training changes."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from actlab.capture.tensors import tensors_in
from actlab.errors import InputError

SHARED = (DataLoader, Dataset, Optimizer)  # that a module may hold, and that are no part of it
SHUFFLED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase)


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


def for_training(model: nn.Module) -> nn.Module:
    """A part that was put in eval mode on purpose, as a frozen backbone is, stays there."""
    return model if model.training else model.train()


def _tensor_copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    """One that a pass has left on a module is cut from its graph."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return copy.deepcopy(tensor)
    values = tensor.detach().to(device, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf)


@torch.no_grad()
def reshuffle(model: nn.Module) -> None:
    """Another draw from an initialisation that we cannot run: each layer's weights change places
    among its inputs. That keeps their distribution, each unit's length and any orthogonality."""
    layers = (module for module in model.modules() if isinstance(module, SHUFFLED))
    for weight in dict.fromkeys(own for layer in layers for own in layer.parameters(False)):
        if weight.ndim > 1 and weight.requires_grad:
            rows = weight.flatten(1)
            weight.copy_(rows[:, torch.randperm(rows.shape[1])].view(weight.shape))


@dataclass(frozen=True)
class OptimizerCopy:
    """An optimizer's class and settings, without its state. It is called as its class would be."""

    kind: type[Optimizer]
    defaults: dict[str, Any]
    groups: list[tuple[list[int] | None, dict[str, Any]]]  # by place among the parameters, or all

    @classmethod
    def of(cls, optimizer: Optimizer, model: nn.Module | None) -> Self:
        """Without a model, it is for whichever is built."""
        places = {id(own): place for place, own in enumerate(model.parameters() if model else ())}
        if model is None and len(optimizer.param_groups) > 1:
            raise InputError(
                "optimizer: its groups belong to one model. Pass that model, or a function of "
                "the parameters"
            )
        groups: list[tuple[list[int] | None, dict[str, Any]]] = []
        for group in optimizer.param_groups:
            if model is not None and any(id(own) not in places for own in group["params"]):
                raise InputError(
                    "optimizer: it holds parameters that are not the model's. Put everything that "
                    "it trains into one module"
                )
            settings = {name: group[name] for name in optimizer.defaults if name in group}
            settings |= {"lr": float(group["lr"])} if group.get("lr") is not None else {}
            held = None if model is None else [places[id(own)] for own in group["params"]]
            groups.append((held, copy.deepcopy(settings)))
        accepted = inspect.signature(type(optimizer)).parameters
        defaults = {name: own for name, own in optimizer.defaults.items() if name in accepted}
        return cls(type(optimizer), defaults, groups)

    def __call__(self, parameters: Iterable[Tensor]) -> Optimizer:
        listed = list(parameters)
        groups = [
            {**settings, "params": listed if held is None else [listed[place] for place in held]}
            for held, settings in self.groups
        ]
        return self.kind(groups, **self.defaults)
