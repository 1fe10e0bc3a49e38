"""The optimizers, with torch.optim's defaults, on one flat (members, size) buffer.

Each gives the step that it would take at a learning rate of 1. The population scales that by each
member's own rate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, optim

from actlab.engine.kernels import Call
from actlab.private_torch import fused_adamw


@dataclass(frozen=True)
class Optimizer:
    """One optimizer's state and kernels."""

    pytorch: partial  # with all but the parameters, rate and decay
    slots: int  # buffers of state; the first holds the step, and with none the gradient does
    calls: Callable[..., list[Call]]  # of the gradient, the count of steps and the slots
    decoupled_decay: bool = False

    def options(self, lr: float, decay: float) -> dict[str, float]:
        """For `pytorch`. AdamW decays unless it is told not to."""
        return {"lr": lr} | ({"weight_decay": decay} if decay or self.decoupled_decay else {})

    def code(self, **options: float | str) -> str:
        """The line that makes it in a script. Text stands for a variable."""
        given = (self.pytorch.keywords | options).items()
        named = "".join(f", {k}={v:{'' if isinstance(v, str) else 'g'}}" for k, v in given)
        return f"optimizer = torch.optim.{self.pytorch.func.__name__}(model.parameters(){named})"


def _momentum(grads: Tensor, count: Tensor, velocity: Tensor) -> list[Call]:
    return [partial(torch.add, grads, velocity, alpha=0.9, out=velocity)]


def _rmsprop(grads: Tensor, count: Tensor, step: Tensor, square: Tensor) -> list[Call]:
    return [
        partial(square.mul_, 0.99),
        partial(square.addcmul_, grads, grads, value=0.01),
        partial(torch.sqrt, square, out=step),
        partial(step.add_, 1e-8),
        partial(torch.div, grads, step, out=step),
    ]


def _adam(grads: Tensor, count: Tensor, step: Tensor, mean: Tensor, square: Tensor) -> list[Call]:
    # At a rate and decay of −1, it multiplies the last step by 0 and then adds the new one.
    fused = partial(
        fused_adamw, [step], [grads], [mean], [square], [], [count],
        lr=-1.0, beta1=0.9, beta2=0.999, weight_decay=-1.0, eps=1e-8, amsgrad=False, maximize=False,
    )  # fmt: skip
    return [partial(count.add_, torch.ones_like(count)), fused]


OPTIMIZERS = {
    "sgd": Optimizer(partial(optim.SGD), 0, lambda grads, count: []),
    "momentum": Optimizer(partial(optim.SGD, momentum=0.9), 1, _momentum),
    "rmsprop": Optimizer(partial(optim.RMSprop), 2, _rmsprop),
    "adam": Optimizer(partial(optim.Adam), 3, _adam),
    "adamw": Optimizer(partial(optim.AdamW), 3, _adam, decoupled_decay=True),
}
