"""An experiment's network as plain torch.nn modules."""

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

NORMS: dict[str, type[nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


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

    One with an exponential overflows long before its value does, as x / (1 + exp(-x)) shows. It is
    worked out in float64, and where a tail has become a straight line, that line is continued.
    """

    def __init__(self, text: str) -> None:
        super().__init__()
        self.formula = formula.parse(text)
        self.tails = _tails(text) if self.formula.exponential else None

    def forward(self, x: Tensor) -> Tensor:
        return with_tails(self.formula, x, *self.tails) if self.tails else self.formula(x)

    def extra_repr(self) -> str:
        return repr(self.formula.text)


def with_tails(
    function: Any, x: Tensor, low: float, high: float, below: float, above: float
) -> Tensor:
    """The function from `low` to `high`, continued with the slopes `below` and `above`."""
    wide = x.double()
    inside = wide.clamp(low, high)
    beyond = wide - inside
    return (function(inside) + beyond * torch.where(beyond < 0, below, above)).to(x.dtype)


@lru_cache(maxsize=256)
def _tails(text: str) -> tuple[float, float, float, float]:
    """The arguments of `with_tails`. A tail that is not straight is left to the formula."""
    ends, slopes = [-1e300, 1e300], [0.0, 0.0]
    for side, sign in enumerate((-1, 1)):
        for end in (64.0, 32.0, 16.0, 8.0):
            points = sign * end * torch.tensor([0.75, 1], dtype=torch.float64, device="cpu")
            values, (inner, outer) = slope(formula.parse(text), points)
            if values.isfinite().all() and abs(inner - outer) < 1e-7:
                ends[side], slopes[side] = sign * end, round(float(outer), 7)
                break
    return ends[0], ends[1], slopes[0], slopes[1]


def activation_module(activation: str, leak: float = 0.01) -> nn.Module:
    if activation not in ACTIVATIONS:
        return Typed(activation)
    name = ACTIVATIONS[activation].module
    if name == "LeakyReLU":
        return nn.LeakyReLU(leak)
    return (globals().get(name) or getattr(nn, name))()


@lru_cache(maxsize=256)
def curve_of(activation: str, leak: float = 0.01) -> Curve:
    try:
        with no_function_modes():
            return derive(activation_module(activation, leak))
    except InputError as error:
        raise InputError(f"activation: cannot use {activation!r}, as {error}") from None


def plain_network(experiment: Experiment, spec: PopulationSpec) -> nn.Sequential:
    """One block per hidden layer, then the output layer. Classes come out as logits."""
    modules: list[nn.Module] = []
    for layer, activation in enumerate(experiment.activations):
        block: list[nn.Module] = [nn.Linear(*spec.fans[layer])]
        if spec.norm != "none":
            block.append(NORMS[spec.norm](spec.widths[layer]))
        block.append(activation_module(activation, experiment.leak))
        if spec.dropout:
            block.append(nn.Dropout(experiment.dropout))
        modules.append(Residual(*block) if spec.skips(layer) else nn.Sequential(*block))
    modules.append(nn.Linear(*spec.fans[-1]))
    if spec.output == "softmax" and not spec.classes:
        modules.append(nn.Softmax(dim=1))
    elif spec.output not in ("softmax", "linear"):
        modules.append(activation_module(spec.output))
    return nn.Sequential(*modules)


def trained_network(
    experiment: Experiment, classes: int, weights: dict[str, np.ndarray] | None
) -> nn.Sequential:
    """Needs no data file: the weights give the number of inputs."""
    if not weights:
        raise InputError("this run has no saved weights")
    try:
        spec = PopulationSpec.given(experiment, weights["0.0.weight"].shape[1], classes)
        with torch.device("meta"):  # draws no random numbers, and allocates nothing
            network = plain_network(experiment, spec)
        state = {name: torch.tensor(values, device="cpu") for name, values in weights.items()}
        network.load_state_dict(state, assign=True)
    except (KeyError, IndexError, RuntimeError):
        raise InputError("this run's weights do not fit its experiment") from None
    return network.eval()
