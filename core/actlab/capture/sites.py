"""Recognises activations, whether they are torch functions or the user's own modules."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from actlab.capture.hooks import own_graph
from actlab.capture.operations import POSSIBLE_ACTIVATION_NAMES
from actlab.capture.tensors import tensors_in
from actlab.isolation.confinement import confined
from actlab.isolation.copies import model_copy
from actlab.measure.curve import Function, derive
from actlab.private_torch.hooks import hide_from_global_hooks
from actlab.recording import CURVE_X, Curve

# An activation that is written out takes the name of any of these that it equals.
USUAL_ACTIVATIONS: dict[str, Function] = {
    "relu": functional.relu,
    "relu²": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "swish": functional.silu,
    "mish": functional.mish,
    "hardswish": functional.hardswish,
}
SAME_CURVE_TOLERANCE = 0.025  # in output; x·sigmoid(1.702x), an approximate GELU, is 0.02 off
CACHED_CURVES = 256  # deriving a curve takes milliseconds, and a model has only a few

_named_expressions: dict[Hashable, tuple[str, Curve] | None] = {}


class Site(NamedTuple):
    """A place where an activation is applied. Each site of a pass becomes one layer of a frame.

    A loop that applies the same weights again and again stays one site.
    """

    module: str  # the path of the module that applies the activation
    activation: str
    weight: str  # the name of the weights that feed it, if that is known
    units: int
    dedicated: bool  # whether the module does nothing else, as `nn.ReLU` does
    first_row: int = -1  # of those weights, if the site takes only a part of their outputs
    label: str = ""  # names a gate inside a fused recurrent layer, such as "l0.forget"


@dataclass(frozen=True)
class ObservedActivation:
    """An elementwise function that was met in a model, with its curve."""

    name: str
    function: Function
    curve: Curve


def of_function(name: str, func: Callable, args: tuple, kwargs: dict) -> ObservedActivation | None:
    """Return the activation that a call of a torch function applies, with its other arguments.

    Return None if another argument is a tensor (except for PReLU's slopes), or if the call changes
    nothing, as a wide clamp does.
    """
    other_tensors = tensors_in((args[1:], kwargs))
    if name == "prelu":  # its slopes are learnt, so the curve is that of their mean
        mean_slope = other_tensors[0].detach().mean().nan_to_num(0, 0, 0)  # it may have diverged
        return _with_arguments(name, functional.leaky_relu, (round(float(mean_slope), 2),), ())
    if name == "rrelu":  # calling it would draw random numbers
        return _with_arguments(name, functional.leaky_relu, (_mean_leak(*args[1:3], **kwargs),), ())
    if other_tensors:
        return None
    our_name = "swish" if name == "silu" else name
    activation = _with_arguments(our_name, func, args[1:], tuple(kwargs.items()))
    return None if activation.curve.linear and name in POSSIBLE_ACTIVATION_NAMES else activation


def _mean_leak(lower: float = 1 / 8, upper: float = 1 / 3, **others: object) -> float:
    """The mean slope below zero of `torch.rrelu`, which has these arguments and defaults."""
    return (lower + upper) / 2


def of_expression(function: Function, key: Hashable) -> ObservedActivation | None:
    """Return an activation that is written as several operations. Equal ones have equal keys."""
    if key not in _named_expressions:
        if len(_named_expressions) > CACHED_CURVES:
            _named_expressions.clear()
        _named_expressions[key] = _name_and_curve(function)
    name_and_curve = _named_expressions.get(key)
    if name_and_curve is None:
        return None
    name, curve = name_and_curve
    return ObservedActivation(name, function, curve)


def _name_and_curve(function: Function) -> tuple[str, Curve] | None:
    try:
        with own_graph():
            curve = derive(lambda x: function(x).double())
    except Exception:  # it is not defined everywhere, or it wants a certain type
        return None
    if curve.linear:
        return None
    x, values = torch.from_numpy(CURVE_X), torch.tensor(curve.values)
    for name, usual in USUAL_ACTIVATIONS.items():
        if (usual(x) - values).abs().max() < SAME_CURVE_TOLERANCE:
            return name, curve
    return "inline", curve


def named(name: str) -> ObservedActivation:
    """Return the activation `torch.NAME`."""
    return _with_arguments(name, getattr(torch, name), (), ())


def identity() -> ObservedActivation:
    """Return the "activation" between two linear layers that have none."""
    return _with_arguments("linear", torch.clone, (), ())


@lru_cache(maxsize=CACHED_CURVES)
def _with_arguments(name: str, func: Callable, args: tuple, kwargs: tuple) -> ObservedActivation:
    def function(x: Tensor) -> Tensor:
        return func(x, *args, **dict(kwargs))

    with own_graph():
        return ObservedActivation(name, function, derive(function))


def is_plain(module: nn.Module) -> bool:
    """Whether this is one of PyTorch's activation modules, each of which calls a function."""
    return type(module).__module__ == nn.ReLU.__module__


def of_module(module: nn.Module) -> ObservedActivation | None:
    """Return the activation that a hand-written module is, if it acts on each number by itself.

    That is found out by calling private copies of the module on test values.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if type(module).__module__.startswith("torch.") or any(t.numel() > 1 for t in tensors):
        return None

    def function(x: Tensor) -> Tensor:
        copied = model_copy(module)  # a new one each time, since its slope may be learnt
        hide_from_global_hooks(copied)
        with confined(copied):
            output = copied.forward(x.to(tensors[0].device if tensors else x.device))
        return output.to(x.device)

    try:
        with own_graph():
            curve = derive(function) if _is_elementwise(function) else None
    except Exception:  # it wants a certain shape or type, or it cannot be called safely
        return None
    if curve is None or curve.linear:
        return None
    return ObservedActivation(type(module).__name__, function, curve)


def _is_elementwise(function: Function) -> bool:
    """Whether each number gives the same output in a matrix as in a shorter, reversed vector."""
    x = torch.linspace(-4, 4, 24, dtype=torch.float64)
    of_matrix = function(x.view(4, 6).clone())
    of_vector = function(x[5:].flip(0))
    return of_matrix.shape == (4, 6) and torch.allclose(of_matrix.flatten()[5:].flip(0), of_vector)
