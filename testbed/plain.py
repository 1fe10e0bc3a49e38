"""An experiment in plain torch.nn and torch.optim: the reference that actlab is judged against.

Only the data comes from actlab. Settings are a dict of `Experiment` fields, any of which may be
left out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actlab.data import load

Settings = dict[str, Any]
Around = Callable[[nn.Module, torch.optim.Optimizer], AbstractContextManager[Any]]

DEFAULTS: Settings = {
    "dataset": "digits",
    "normalize": True,
    "depth": 6,
    "width": 64,
    "activation": "relu",
    "leak": 0.01,
    "output": "auto",
    "loss": "auto",
    "init": "he",
    "init_scale": 1.0,
    "bias": 0.0,
    "norm": "none",
    "dropout": 0.0,
    "residual": False,
    "optimizer": "adam",
    "lr": 0.001,
    "weight_decay": 0.0,
    "clip": 0.0,
    "warmup": 0,
    "batch_size": 64,
    "steps": 500,
}


class Step(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0).to(x.dtype)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "leaky_relu": nn.LeakyReLU,
    "swish": nn.SiLU,
    "step": Step,
    "linear": nn.Identity,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "mish": nn.Mish,
    "relu6": nn.ReLU6,
}
NORMS: dict[str, type[nn.BatchNorm1d | nn.LayerNorm]] = {
    "batch": nn.BatchNorm1d,
    "layer": nn.LayerNorm,
}
INITS: dict[str, Callable[[Tensor], Tensor]] = {
    "he": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "xavier": nn.init.xavier_normal_,
    "lecun": partial(nn.init.kaiming_normal_, nonlinearity="linear"),
    "he_uniform": partial(nn.init.kaiming_uniform_, nonlinearity="relu"),
    "xavier_uniform": nn.init.xavier_uniform_,
    "torch_default": partial(nn.init.kaiming_uniform_, a=math.sqrt(5)),
    "normal": nn.init.normal_,
    "uniform": partial(nn.init.uniform_, a=-1.0, b=1.0),
    "constant": nn.init.ones_,
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adamw": torch.optim.AdamW,
}


@dataclass(frozen=True)
class Trained:
    model: nn.Sequential
    score: float
    diverged: bool


def network(settings: Settings, inputs: int, outputs: int) -> nn.Sequential:
    """An initialised network, drawn from torch's global generator. One output means a number."""
    settings = DEFAULTS | settings
    modules: list[nn.Module] = []
    for width, activation in _layers(settings):
        layer = _hidden(settings, inputs, width, activation)
        modules += [Residual(*layer)] if settings["residual"] and inputs == width else layer
        inputs = width
    return nn.Sequential(*modules, _linear(settings, inputs, outputs), *_output(settings, outputs))


def optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    settings = DEFAULTS | settings
    return OPTIMIZERS[settings["optimizer"]](
        model.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"]
    )


def loss(settings: Settings, output: Tensor, target: Tensor) -> Tensor:
    """The mean loss of the network's output, for integer classes or a column of numbers."""
    if target.is_floating_point():
        return F.mse_loss(output, target)
    if settings.get("loss") == "mse":
        return F.mse_loss(output, F.one_hot(target, output.shape[1]).to(output.dtype))
    return F.cross_entropy(output, target)


def score(output: Tensor, target: Tensor) -> float:
    """Accuracy for classes, R² for numbers."""
    if target.is_floating_point():
        return 1 - (F.mse_loss(output.double(), target.double()) / target.var(correction=0)).item()
    return (output.argmax(dim=1) == target).double().mean().item()


def rows(settings: Settings, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x_train, y_train, x_val, y_val."""
    settings = DEFAULTS | settings
    data = load(settings["dataset"], normalize=settings["normalize"], seed=seed)
    return (
        torch.tensor(data.x_train),
        torch.tensor(data.y_train),
        torch.tensor(data.x_val),
        torch.tensor(data.y_val),
    )


def untrained(settings: Settings, seed: int) -> nn.Sequential:
    """The network that `fit` starts from. Seeds torch's global generator."""
    x, y, _, _ = rows(settings, seed)
    torch.manual_seed(seed)
    return network(settings, x.shape[1], 1 if y.is_floating_point() else int(y.max()) + 1)


def fit(settings: Settings, seed: int = 0, around: Around | None = None) -> Trained:
    """Train a network, inside `around(model, optimizer)` if given. A diverged run scores 0."""
    settings = DEFAULTS | settings
    x, y, x_val, y_val = rows(settings, seed)
    model = untrained(settings, seed)
    optim = optimizer(settings, model)
    order = batches(len(x), settings["batch_size"])
    with around(model, optim) if around else nullcontext():
        for step in range(1, settings["steps"] + 1):
            batch = next(order)
            error = loss(settings, model(x[batch]), y[batch])
            optim.zero_grad()
            error.backward()
            if settings["clip"]:
                nn.utils.clip_grad_norm_(model.parameters(), settings["clip"])
            if settings["warmup"]:
                optim.param_groups[0]["lr"] = settings["lr"] * min(1, step / settings["warmup"])
            optim.step()
            if not math.isfinite(error.item()):
                return Trained(model, 0.0, diverged=True)
    model.eval()
    with torch.no_grad():
        output = model(x_val)
    if not output.isfinite().all():
        return Trained(model, 0.0, diverged=True)
    return Trained(model, score(output, y_val), diverged=False)


def train(settings: Settings, seed: int = 0, around: Around | None = None) -> float:
    """The validation score of `fit`."""
    return fit(settings, seed, around).score


def _layers(settings: Settings) -> Iterator[tuple[int, str]]:
    """Each hidden layer's width and activation. A list of either sets the depth."""
    fields = settings["width"], settings["activation"]
    lists = [field for field in fields if isinstance(field, list | tuple)]
    depth = len(lists[0]) if lists else settings["depth"]
    return zip(*(field if field in lists else [field] * depth for field in fields), strict=True)


def _linear(settings: Settings, inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    with torch.no_grad():
        INITS[settings["init"]](linear.weight).mul_(settings["init_scale"])
        linear.bias.zero_()
    return linear


def _hidden(settings: Settings, inputs: int, width: int, activation: str) -> list[nn.Module]:
    layer: list[Any] = [_linear(settings, inputs, width)]
    if settings["norm"] != "none":
        layer.append(NORMS[settings["norm"]](width))
    nn.init.constant_(layer[-1].bias, settings["bias"])
    arguments = [settings["leak"]] if activation == "leaky_relu" else []
    layer.append(ACTIVATIONS[activation](*arguments))
    if settings["dropout"]:
        layer.append(nn.Dropout(settings["dropout"]))
    return layer


def _output(settings: Settings, outputs: int) -> list[nn.Module]:
    name, classes = settings["output"], outputs > 1
    if name == "auto":
        name = "softmax" if classes else "linear"
    if name == "softmax":
        inside_the_loss = classes and settings["loss"] != "mse"
        return [] if inside_the_loss else [nn.Softmax(dim=1)]
    return [] if name == "linear" else [ACTIVATIONS[name]()]


def batches(count: int, size: int) -> Iterator[Tensor]:
    """Row numbers, reshuffled every epoch. A short last batch is dropped."""
    size = min(size, count)
    while True:
        yield from torch.randperm(count)[: count - count % size].split(size)
