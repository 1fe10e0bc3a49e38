"""An experiment's network as plain torch.nn modules, for use outside the engine.

The script in an exported zip contains the source of `Step`, `Residual` and `with_tails`, so those
may refer only to torch.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.measure.curve import derive, slope
from actlab.private_torch import no_function_modes
from actlab.recording import Curve
from actlab.settings import formula
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment

# The distances from zero at which a formula's tail is tested for being straight, farthest first.
TAIL_STARTS = (64.0, 32.0, 16.0, 8.0)
# A tail is straight if its slope is the same to so many decimals at two points.
TAIL_SLOPE_DECIMALS = 7
# The start of a tail that is not straight. No float32 input reaches it.
NO_TAIL = 1e300


class Step(nn.Module):
    """1 where the input is at least 0, and otherwise 0."""

    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0).to(x.dtype) + 0 * x.nan_to_num()  # keeps the graph, with slope zero


class Residual(nn.Sequential):
    """A block whose input is added to its output."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Typed(nn.Module):
    """An activation that the user typed as a formula.

    A formula with an exponential, such as x / (1 + exp(-x)), overflows inside long before its value
    does. So it is computed in float64, and a tail that has become a straight line is continued as
    that line.
    """

    def __init__(self, text: str) -> None:
        super().__init__()
        self.formula = formula.parse(text)
        self.tails = _find_tails(text) if self.formula.exponential else None

    def forward(self, x: Tensor) -> Tensor:
        if self.tails:
            return with_tails(self.formula, x, *self.tails)
        return self.formula(x)

    def extra_repr(self) -> str:
        return repr(self.formula.text)


# The activations that torch.nn lacks, by the `module` of their row in ACTIVATIONS.
EXTRA_MODULES: dict[str, type[nn.Module]] = {"Step": Step}
NORMS: dict[str, type[nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


def with_tails(
    function: Any, x: Tensor, low: float, high: float, below: float, above: float
) -> Tensor:
    """The function from `low` to `high`, continued with the slopes `below` and `above`."""
    wide = x.double()
    inside = wide.clamp(low, high)
    beyond = wide - inside
    return (function(inside) + beyond * torch.where(beyond < 0, below, above)).to(x.dtype)


@lru_cache(maxsize=256)
def _find_tails(text: str) -> tuple[float, float, float, float]:
    """Return the last four arguments of `with_tails` for a formula."""
    low, slope_below = _find_tail(text, sign=-1)
    high, slope_above = _find_tail(text, sign=1)
    return low, high, slope_below, slope_above


def _find_tail(text: str, sign: int) -> tuple[float, float]:
    """Return where a formula's negative or positive tail starts, and its slope."""
    for distance in TAIL_STARTS:
        start = sign * distance
        points = torch.tensor([0.75 * start, start], dtype=torch.float64, device="cpu")
        values, (inner_slope, outer_slope) = slope(formula.parse(text), points)
        is_straight = abs(inner_slope - outer_slope) < 10**-TAIL_SLOPE_DECIMALS
        if values.isfinite().all() and is_straight:
            return start, round(float(outer_slope), TAIL_SLOPE_DECIMALS)
    return sign * NO_TAIL, 0.0


def activation_module(activation: str, leak: float = 0.01) -> nn.Module:
    """Return a new module for an activation's name or formula."""
    if activation not in ACTIVATIONS:
        return Typed(activation)
    class_name = ACTIVATIONS[activation].module
    if class_name == "LeakyReLU":
        return nn.LeakyReLU(leak)
    if class_name in EXTRA_MODULES:
        return EXTRA_MODULES[class_name]()
    return getattr(nn, class_name)()


@lru_cache(maxsize=256)
def curve_of(activation: str, leak: float = 0.01) -> Curve:
    """Return an activation's range and flat regions. Raise InputError if it cannot be used."""
    try:
        with no_function_modes():
            return derive(activation_module(activation, leak))
    except InputError as error:
        raise InputError(f"activation: cannot use {activation!r}, as {error}") from None


def plain_network(experiment: Experiment, spec: PopulationSpec) -> nn.Sequential:
    """Return one block for each hidden layer, then the output layer. Classes come out as logits."""
    modules: list[nn.Module] = []
    for layer, activation in enumerate(experiment.activations):
        fan_in, units = spec.layer_sizes[layer]
        block: list[nn.Module] = [nn.Linear(fan_in, units)]
        if spec.norm != "none":
            block.append(NORMS[spec.norm](units))
        block.append(activation_module(activation, experiment.leak))
        if spec.has_dropout:
            block.append(nn.Dropout(experiment.dropout))
        modules.append(Residual(*block) if spec.has_skip(layer) else nn.Sequential(*block))

    modules.append(nn.Linear(spec.widths[-1], spec.outputs))
    if spec.output_activation == "softmax" and not spec.is_classifier:
        modules.append(nn.Softmax(dim=1))
    elif spec.output_activation not in ("softmax", "linear"):
        modules.append(activation_module(spec.output_activation))
    return nn.Sequential(*modules)


def trained_network(
    experiment: Experiment, classes: int, weights: dict[str, np.ndarray] | None
) -> nn.Sequential:
    """Return the plain network with these weights, in eval mode.

    The data file is not needed, since the weights give the number of inputs.
    """
    if not weights:
        raise InputError("this run has no saved weights")
    try:
        inputs = weights["0.0.weight"].shape[1]
        spec = PopulationSpec.from_sizes(experiment, inputs=inputs, classes=classes, examples=1)
        with torch.device("meta"):  # draws no random numbers, and allocates nothing
            network = plain_network(experiment, spec)
        state = {name: torch.tensor(values, device="cpu") for name, values in weights.items()}
        network.load_state_dict(state, assign=True)
    except (KeyError, IndexError, RuntimeError):
        raise InputError("this run's weights do not fit its experiment") from None
    return network.eval()
