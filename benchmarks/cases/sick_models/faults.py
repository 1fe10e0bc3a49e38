"""Mistakes in initialisation and in the choice of trained layers, and hand-written losses.

`under` picks parameters by the start of their names; without it, the whole model is affected.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Init = Callable[[nn.Module], None]
Names = str | tuple[str, ...]

Momentum = partial(torch.optim.SGD, momentum=0.9)


def weights(fill: Callable[[Tensor], Tensor], under: Names = "") -> Init:
    def init(model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if name.startswith(under) and "weight" in name and parameter.dim() > 1:
                fill(parameter)

    return init


def normal(std: float, under: Names = "") -> Init:
    return weights(partial(nn.init.normal_, std=std), under)


def uniform(low: float, high: float, under: Names = "") -> Init:
    return weights(partial(nn.init.uniform_, a=low, b=high), under)


def biases(value: float, under: Names = "") -> Init:
    def init(model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if name.startswith(under) and "bias" in name:
                nn.init.constant_(parameter, value)

    return init


def constant(value: float, under: Names = "") -> Init:
    """Every weight gets `value` and every bias 0."""
    return both(weights(partial(nn.init.constant_, val=value), under), biases(0, under))


def both(first: Init, second: Init) -> Init:
    def init(model: nn.Module) -> None:
        first(model)
        second(model)

    return init


def frozen(*under: str) -> Init:
    def init(model: nn.Module) -> None:
        for parameter in only(*under)(model):
            parameter.requires_grad = False

    return init


def only(*under: str) -> Callable[[nn.Module], list[nn.Parameter]]:
    return lambda model: [p for name, p in model.named_parameters() if name.startswith(under)]


class HandCrossEntropy(nn.Module):
    """Takes the log of a softmax, which may be 0, unless `stable`."""

    def __init__(self, stable: bool = False) -> None:
        super().__init__()
        self.stable = stable

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        log_p = logits.log_softmax(1) if self.stable else torch.log(logits.softmax(1))
        return -(F.one_hot(target, logits.size(1)) * log_p).sum(1).mean()


class HandBCE(nn.Module):
    def forward(self, p: Tensor, target: Tensor) -> Tensor:
        return -(target * torch.log(p) + (1 - target) * torch.log(1 - p)).mean()


class TokenCrossEntropy(nn.Module):
    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.reshape(-1, logits.size(-1)), target.reshape(-1))
