"""Prepares a copy of a user's model for one run: its mode, its seed's weights, its optimizer."""

import copy
import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer

from actlab.errors import InputError

# Their weights have the shape (units, inputs, ...). Other layers' may lie either way round.
STANDARD_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# What the two kinds of `weight_norm` call the length of each unit's weight vector.
WEIGHT_NORM_LENGTHS = ("_g", "original0")


def for_training(model: nn.Module) -> nn.Module:
    """Put a model in training mode, unless it is there already.

    If it is, a part in eval mode was put there on purpose, as a frozen backbone is, and stays.
    """
    return model if model.training else model.train()


@torch.no_grad()
def reshuffle(model: nn.Module) -> None:
    """Give a model other starting weights, in place, with the global random generator.

    A user who passes a module has initialised it in a way that we cannot run again. So each
    layer's weights change places among its inputs. That keeps their distribution, the length of
    each unit's weight vector and any orthogonality.
    """
    modules = list(model.modules())
    standard = [module for module in modules if isinstance(module, STANDARD_LAYERS)]
    others = [module for module in modules if not isinstance(module, STANDARD_LAYERS)]
    shuffled: set[Tensor] = set()  # tied weights are shuffled once
    for module in standard + others:
        if _is_orthogonal(module) and _shuffle_orthogonal(module):
            shuffled.update(module.parameters())
        for name, weight in module.named_parameters(recurse=False):
            if _is_trainable(weight) and weight.ndim > 1 and weight not in shuffled:
                shuffled.add(weight)
                _shuffle_matrix(module, name, weight)
    if not shuffled:
        # Elsewhere a vector is a bias or a gain. Here the vectors are all the weights there are.
        for vector in filter(_is_trainable, model.parameters()):
            vector.copy_(vector.flatten()[torch.randperm(vector.numel())].view_as(vector))


def _is_trainable(weight: Tensor) -> bool:
    is_dense = not nn.parameter.is_lazy(weight) and weight.layout == torch.strided
    return is_dense and weight.requires_grad


def _shuffle_matrix(module: nn.Module, name: str, weight: Tensor) -> None:
    """Reorder a weight's inputs, and keep pruning and spectral norm true to it."""
    mask = None
    if name.endswith("_orig"):  # as `prune` renames it
        mask = getattr(module, name.removesuffix("_orig") + "_mask", None)
    if isinstance(module, TRANSPOSED_CONVOLUTIONS):  # (inputs, units, ...)
        weight = weight.transpose(0, 1)
        mask = None if mask is None else mask.transpose(0, 1)
    rows = weight.flatten(1)  # (units, inputs)
    if mask is not None:
        weight.copy_(_shuffled_where(rows, mask.flatten(1) != 0).view(weight.shape))
        return
    is_standard = isinstance(module, STANDARD_LAYERS)
    if rows.shape[1] == 1 and not is_standard and not name.endswith(WEIGHT_NORM_LENGTHS):
        weight.copy_(weight[torch.randperm(len(weight))])  # one unit, used as `x @ weight`
        return
    order = torch.randperm(rows.shape[1])
    weight.copy_(rows[:, order].view(weight.shape))
    for vector in _singular_vectors(module, name):
        if len(vector) == len(order):
            vector.copy_(vector[order])


def _shuffled_where(rows: Tensor, kept: Tensor) -> Tensor:
    """Shuffle each row's unpruned weights among themselves, so the same ones stay in use."""
    places = (~kept).int().argsort(dim=1, stable=True)  # the kept ones first
    random_keys = torch.rand(rows.shape).to(rows.device)
    sources = torch.where(kept, random_keys, 1.0).argsort(dim=1, stable=True)
    return rows.scatter(1, places, rows.gather(1, sources))


def _singular_vectors(module: nn.Module, name: str) -> list[Tensor]:
    """Spectral norm's estimate of the weight's singular vector, which has an entry per input."""
    if isinstance(module, ParametrizationList):
        return [buffer for path, buffer in module.named_buffers() if path.endswith("._v")]
    wanted = name.removesuffix("_orig") + "_v"
    return [buffer for path, buffer in module.named_buffers(recurse=False) if path == wanted]


def _is_orthogonal(module: nn.Module) -> bool:
    """Whether it holds a weight under `parametrizations.orthogonal`."""
    if not (isinstance(module, ParametrizationList) and len(module) == 1):
        return False
    return hasattr(module[0], "orthogonal_map") and all(map(_is_trainable, module.parameters()))


def _shuffle_orthogonal(parametrization: nn.Module) -> bool:
    """Its parameter only encodes the weight, so the weight is shuffled and encoded again.

    Returns False if this encoding cannot be inverted. Any parameter is then a valid one.
    """
    assert isinstance(parametrization, ParametrizationList)
    weight = parametrization()
    with suppress(NotImplementedError):
        parametrization.right_inverse(weight[..., torch.randperm(weight.shape[-1])])
        return True
    return False


@dataclass(frozen=True)
class GroupCopy:
    """One of an optimizer's groups of parameters, apart from any model."""

    positions: list[int] | None  # in `model.parameters()`; None stands for all of them
    settings: dict[str, Any]


@dataclass(frozen=True)
class OptimizerCopy:
    """An optimizer's class and settings, without its state.

    Call it with the parameters of a copy of the model, to get such an optimizer for that copy.
    """

    optimizer_class: type[Optimizer]
    defaults: dict[str, Any]  # those that its constructor takes
    groups: list[GroupCopy]

    @classmethod
    def of(cls, optimizer: Optimizer, model: nn.Module | None) -> Self:
        """Without a model, the copy is for all the parameters of whichever model is built."""
        if model is None and len(optimizer.param_groups) > 1:
            raise InputError(
                "optimizer: its groups belong to one model. Pass that model, or a function of "
                "the parameters"
            )
        groups = []
        for group in optimizer.param_groups:
            positions = None if model is None else _positions_in(model, group["params"])
            settings = {name: group[name] for name in optimizer.defaults if name in group}
            if group.get("lr") is not None:
                settings["lr"] = float(group["lr"])  # it may be a tensor
            groups.append(GroupCopy(positions=positions, settings=copy.deepcopy(settings)))
        accepted = inspect.signature(type(optimizer)).parameters
        defaults = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        return cls(optimizer_class=type(optimizer), defaults=defaults, groups=groups)

    def __call__(self, parameters: Iterable[Tensor]) -> Optimizer:
        all_parameters = list(parameters)
        groups = []
        for group in self.groups:
            members = all_parameters
            if group.positions is not None:
                members = [all_parameters[position] for position in group.positions]
            groups.append({**group.settings, "params": members})
        return self.optimizer_class(groups, **self.defaults)


def _positions_in(model: nn.Module, parameters: list[Tensor]) -> list[int]:
    positions = {id(parameter): index for index, parameter in enumerate(model.parameters())}
    if any(id(parameter) not in positions for parameter in parameters):
        raise InputError(
            "optimizer: it holds parameters that are not the model's. Put everything that "
            "it trains into one module"
        )
    return [positions[id(parameter)] for parameter in parameters]
