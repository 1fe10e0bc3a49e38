"""The optimizers, with torch.optim's defaults, working on flat (members, size) buffers.

Each one computes a *direction*: what it would subtract from the weights at a learning rate of 1.
The population multiplies that by each member's own learning rate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, optim

from actlab.engine.kernels import BoundCall
from actlab.private_torch import fused_adamw

MOMENTUM = 0.9


@dataclass(frozen=True)
class OptimizerRecipe:
    """One optimizer, both as the engine's kernels and as its equivalent in torch.optim."""

    # The class in torch.optim. It still needs the parameters, and what `options` returns.
    pytorch: partial
    # How many (members, size) buffers it keeps. The first is the direction. If there are none, the
    # gradient is the direction.
    state_buffers: int
    # Takes the gradients, a counter of updates, and the state buffers. It returns the calls that
    # bring the state up to date.
    bind: Callable[..., list[BoundCall]]
    # Whether weight decay is added to the direction, as in AdamW, and not to the gradient.
    decoupled_decay: bool = False

    def options(self, lr: float, decay: float) -> dict[str, float]:
        """Return the keyword arguments for `pytorch`."""
        options = {"lr": lr}
        if decay or self.decoupled_decay:  # AdamW decays by default, so it must be told a zero
            options["weight_decay"] = decay
        return options

    def code(self, **options: float | str) -> str:
        """Return the line of Python that makes this optimizer. A string is pasted in as code."""
        arguments = ["model.parameters()"]
        for name, value in (self.pytorch.keywords | options).items():
            source = value if isinstance(value, str) else f"{value:g}"
            arguments.append(f"{name}={source}")
        return f"optimizer = torch.optim.{self.pytorch.func.__name__}({', '.join(arguments)})"


def _bind_sgd(grads: Tensor, update_count: Tensor) -> list[BoundCall]:
    return []


def _bind_momentum(grads: Tensor, update_count: Tensor, velocity: Tensor) -> list[BoundCall]:
    return [partial(torch.add, grads, velocity, alpha=MOMENTUM, out=velocity)]


def _bind_rmsprop(
    grads: Tensor, update_count: Tensor, direction: Tensor, mean_square: Tensor
) -> list[BoundCall]:
    return [
        # mean_square = 0.99 · mean_square + 0.01 · grads²
        partial(mean_square.mul_, 0.99),
        partial(mean_square.addcmul_, grads, grads, value=0.01),
        # direction = grads / (√mean_square + 1e-8)
        partial(torch.sqrt, mean_square, out=direction),
        partial(direction.add_, 1e-8),
        partial(torch.div, grads, direction, out=direction),
    ]


def _bind_adam(
    grads: Tensor, update_count: Tensor, direction: Tensor, mean: Tensor, mean_square: Tensor
) -> list[BoundCall]:
    # PyTorch's fused kernel computes  param = param · (1 − lr · weight_decay) − lr · adam_step.
    # With both set to −1 and `direction` as the parameter, that is  direction = adam_step.
    compute_direction = partial(
        fused_adamw,
        [direction],
        [grads],
        [mean],
        [mean_square],
        [],  # the running maxima, which only AMSGrad has
        [update_count],
        lr=-1.0,
        weight_decay=-1.0,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
    count_update = partial(update_count.add_, torch.ones_like(update_count))
    return [count_update, compute_direction]


OPTIMIZERS = {
    "sgd": OptimizerRecipe(partial(optim.SGD), state_buffers=0, bind=_bind_sgd),
    "momentum": OptimizerRecipe(
        partial(optim.SGD, momentum=MOMENTUM), state_buffers=1, bind=_bind_momentum
    ),
    "rmsprop": OptimizerRecipe(partial(optim.RMSprop), state_buffers=2, bind=_bind_rmsprop),
    "adam": OptimizerRecipe(partial(optim.Adam), state_buffers=3, bind=_bind_adam),
    "adamw": OptimizerRecipe(
        partial(optim.AdamW), state_buffers=3, bind=_bind_adam, decoupled_decay=True
    ),
}
