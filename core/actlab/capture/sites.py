"""Recognises activations, as torch functions or as the user's own modules."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from actlab.capture.hooks import own_graph, state_restored
from actlab.capture.tensors import tensors_in
from actlab.measure.curve import Function, derive
from actlab.recording import CURVE_X, Curve

# By torch's name for the function, less the underscore of its in-place form.
FUNCTIONS = frozenset({
    "relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish",
    "sigmoid", "log_sigmoid", "tanh", "softplus", "softsign", "hardtanh", "hardsigmoid",
    "hardswish", "hardshrink", "softshrink", "tanhshrink", "threshold",
})  # fmt: skip
# These have other uses, and count only when applied straight to a layer's output.
AMBIGUOUS = frozenset({"clamp", "clip", "clamp_min", "abs", "sin", "sign"})
USUAL: dict[str, Function] = {
    "relu": functional.relu,
    "relu²": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "swish": functional.silu,
    "mish": functional.mish,
    "hardswish": functional.hardswish,
}

_expressions: dict[Hashable, tuple[str, Curve] | None] = {}


class Site(NamedTuple):
    """A place where an activation is applied. A loop over the same weights stays one site."""

    module: str  # the path of the module that applies it
    activation: str
    weight: str  # the name of the weights that feed it, if that is known
    units: int
    dedicated: bool  # whether the module does nothing else
    first_row: int = -1  # of those weights, if it takes only a part of their outputs
    label: str = ""  # of a gate in a fused layer


@dataclass(frozen=True)
class Activation:
    """An elementwise function that was met in a model, with its curve."""

    name: str
    function: Function
    curve: Curve


def of_function(name: str, func: Callable, args: tuple, kwargs: dict) -> Activation | None:
    """The activation in a call of one of FUNCTIONS or AMBIGUOUS, with the call's settings."""
    if name == "prelu":  # its slopes are learnt, so the curve is of their mean
        slopes = tensors_in((args[1:], kwargs))[0].detach()
        leak = round(float(slopes.mean().nan_to_num(0, 0, 0)), 2)  # they may have diverged
        return _bound(name, functional.leaky_relu, (leak,), ())
    if name == "rrelu":  # it would draw random numbers
        leak = (kwargs.get("lower", 1 / 8) + kwargs.get("upper", 1 / 3)) / 2
        return _bound(name, functional.leaky_relu, (leak,), ())
    if tensors_in((args[1:], kwargs)):
        return None
    found = _bound("swish" if name == "silu" else name, func, args[1:], tuple(kwargs.items()))
    return None if found.curve.linear and name in AMBIGUOUS else found


def of_expression(function: Function, key: Hashable) -> Activation | None:
    """One written as several operations. It takes the name of any usual one that it equals."""
    if key not in _expressions:
        if len(_expressions) > 256:
            _expressions.clear()
        _expressions[key] = _described(function)
    found = _expressions[key]
    return found and Activation(found[0], function, found[1])


def _described(function: Function) -> tuple[str, Curve] | None:
    try:
        with own_graph():
            curve = derive(lambda x: function(x).double())
    except Exception:  # it is not defined everywhere, or wants a certain type
        return None
    x, values = torch.from_numpy(CURVE_X), torch.tensor(curve.values)
    same = (name for name, usual in USUAL.items() if (usual(x) - values).abs().max() < 0.025)
    return None if curve.linear else (next(same, "inline"), curve)


def named(name: str) -> Activation:
    return _bound(name, getattr(torch, name), (), ())


def identity() -> Activation:
    return _bound("linear", torch.clone, (), ())


@lru_cache(maxsize=256)
def _bound(name: str, func: Callable, args: tuple, kwargs: tuple) -> Activation:
    def function(x: Tensor) -> Tensor:
        return func(x, *args, **dict(kwargs))

    with own_graph():
        return Activation(name, function, derive(function))


def is_plain(module: nn.Module) -> bool:
    """Whether it is one of torch's activation modules, each of which calls one of FUNCTIONS."""
    return type(module).__module__ == nn.ReLU.__module__


def of_module(module: nn.Module) -> Activation | None:
    """A hand-written module is one activation if it acts on each number by itself."""
    if type(module).__module__.startswith("torch.") or any(
        tensor.numel() > 1 for tensor in (*module.parameters(), *module.buffers())
    ):
        return None
    device = next((tensor.device for tensor in module.state_dict().values()), None)

    def function(x: Tensor) -> Any:
        with state_restored(module):
            return module.forward(x.to(device or x.device)).to(x.device)

    x = torch.linspace(-4, 4, 24, dtype=torch.float64)
    try:
        with own_graph():
            whole, part = function(x.view(4, 6).clone()), function(x[5:].flip(0))
            if whole.shape != (4, 6) or not torch.allclose(whole.flatten()[5:].flip(0), part):
                return None
            curve = derive(function)
    except Exception:  # it wants a certain shape or type, so it is something else
        return None
    return None if curve.linear else Activation(type(module).__name__, function, curve)
