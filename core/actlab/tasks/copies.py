"""Copies of a user's model and optimizer, which share nothing with them that training changes."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from actlab.errors import InputError

SHUFFLED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase)


def for_training(model: nn.Module) -> nn.Module:
    """A part that was put in eval mode on purpose, as a frozen backbone is, stays there."""
    return model if model.training else model.train()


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
