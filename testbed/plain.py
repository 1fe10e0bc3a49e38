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
# Given the model and the optimizer, it returns a context in which to train, such as a watch.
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
    """The step function, which passes no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0).to(x.dtype)


class Residual(nn.Sequential):
    """A block whose input is added to its output."""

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
    """The result of `fit`. `score` is on the validation data."""

    model: nn.Sequential
    score: float
    diverged: bool


def network(settings: Settings, inputs: int, outputs: int) -> nn.Sequential:
    """Return a new network, drawn from torch's global generator. One output means regression."""
    settings = DEFAULTS | settings
    modules: list[nn.Module] = []
    for width, activation in _layers(settings):
        layer = _hidden(settings, inputs, width, activation)
        if settings["residual"] and inputs == width:
            modules.append(Residual(*layer))
        else:
            modules += layer
        inputs = width
    return nn.Sequential(*modules, _linear(settings, inputs, outputs), *_output(settings, outputs))


def optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    settings = DEFAULTS | settings
    return OPTIMIZERS[settings["optimizer"]](
        model.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"]
    )


def loss(settings: Settings, output: Tensor, target: Tensor) -> Tensor:
    """Return the mean loss of the network's output, for integer classes or a column of numbers."""
    if target.is_floating_point():
        return F.mse_loss(output, target)
    if settings.get("loss") == "mse":
        return F.mse_loss(output, F.one_hot(target, output.shape[1]).to(output.dtype))
    return F.cross_entropy(output, target)


def score(output: Tensor, target: Tensor) -> float:
    """Return the accuracy for classes, and R² for numbers."""
    if target.is_floating_point():
        squared_error = F.mse_loss(output.double(), target.double())
        return 1 - (squared_error / target.var(correction=0)).item()
    return (output.argmax(dim=1) == target).double().mean().item()


def rows(settings: Settings, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x_train, y_train, x_val and y_val, as this seed splits the data."""
    settings = DEFAULTS | settings
    data = load(settings["dataset"], normalize=settings["normalize"], seed=seed)
    return (
        torch.tensor(data.x_train),
        torch.tensor(data.y_train),
        torch.tensor(data.x_val),
        torch.tensor(data.y_val),
    )


def untrained(settings: Settings, seed: int) -> nn.Sequential:
    """Return the network that `fit` starts from. This seeds torch's global generator."""
    x, y, _, _ = rows(settings, seed)
    torch.manual_seed(seed)
    outputs = 1 if y.is_floating_point() else int(y.max()) + 1
    return network(settings, x.shape[1], outputs)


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
            batch_loss = loss(settings, model(x[batch]), y[batch])
            optim.zero_grad()
            batch_loss.backward()
            if settings["clip"]:
                nn.utils.clip_grad_norm_(model.parameters(), settings["clip"])
            if settings["warmup"]:
                optim.param_groups[0]["lr"] = settings["lr"] * min(1, step / settings["warmup"])
            optim.step()
            if not math.isfinite(batch_loss.item()):
                return Trained(model, 0.0, diverged=True)
    model.eval()
    with torch.no_grad():
        output = model(x_val)
    if not output.isfinite().all():
        return Trained(model, 0.0, diverged=True)
    return Trained(model, score(output, y_val), diverged=False)


def train(settings: Settings, seed: int = 0, around: Around | None = None) -> float:
    """Return the validation score of `fit`."""
    return fit(settings, seed, around).score


def _layers(settings: Settings) -> Iterator[tuple[int, str]]:
    """Yield each hidden layer's width and activation. A list of either sets the depth."""
    widths = settings["width"]
    activations = settings["activation"]
    if not isinstance(widths, list | tuple):
        depth = len(activations) if isinstance(activations, list | tuple) else settings["depth"]
        widths = [widths] * depth
    if not isinstance(activations, list | tuple):
        activations = [activations] * len(widths)
    return zip(widths, activations, strict=True)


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
    nn.init.constant_(layer[-1].bias, settings["bias"])  # the norm's bias, if there is a norm
    arguments = [settings["leak"]] if activation == "leaky_relu" else []
    layer.append(ACTIVATIONS[activation](*arguments))
    if settings["dropout"]:
        layer.append(nn.Dropout(settings["dropout"]))
    return layer


def _output(settings: Settings, outputs: int) -> list[nn.Module]:
    """Return the output layer's activation, or nothing if it has none."""
    name = settings["output"]
    is_classifier = outputs > 1
    if name == "auto":
        name = "softmax" if is_classifier else "linear"
    if name == "softmax":
        inside_the_loss = is_classifier and settings["loss"] != "mse"
        return [] if inside_the_loss else [nn.Softmax(dim=1)]
    return [] if name == "linear" else [ACTIVATIONS[name]()]


def batches(count: int, size: int) -> Iterator[Tensor]:
    """Yield indices of examples for ever, reshuffled every epoch. A short last batch is dropped."""
    size = min(size, count)
    while True:
        shuffled = torch.randperm(count)
        yield from shuffled[: count - count % size].split(size)
