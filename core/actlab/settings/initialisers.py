"""The table of initialisations. Each draws one layer's weights (units, fan-in) and biases."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

Draw = Callable[[Generator, int, int], tuple[np.ndarray, np.ndarray]]  # random, fan-in, units


@dataclass(frozen=True)
class Initialiser:
    """One way to draw starting weights."""

    label: str
    draw: Draw
    function: str  # the same thing in torch.nn.init
    options: dict[str, object] = field(default_factory=dict)
    then: str = ""  # what that function leaves to be done
    first_layer: Draw | None = None
    unit_variance: bool = False  # afterwards, rescale each layer on a batch of data

    @property
    def pytorch(self) -> str:
        """As a line of code, for a weight `w`."""
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"nn.init.{self.function}(w{options})" + f"  # then {self.then}" * bool(self.then)


def _normal(variance: Callable[[int, int], float]) -> Draw:
    return lambda random, fan_in, units: (
        random.normal(0, np.sqrt(variance(fan_in, units)), (units, fan_in)),
        np.zeros(units),
    )


def _uniform(variance: Callable[[int, int], float]) -> Draw:
    return lambda random, fan_in, units: (
        random.uniform(-1, 1, (units, fan_in)) * np.sqrt(3 * variance(fan_in, units)),
        np.zeros(units),
    )


def _he(fan_in: int, units: int) -> float:
    return 2 / fan_in


def _xavier(fan_in: int, units: int) -> float:
    return 2 / (fan_in + units)


def _torch_default(random: Generator, fan_in: int, units: int) -> tuple[np.ndarray, np.ndarray]:
    both = random.uniform(-1, 1, (units, fan_in + 1)) / np.sqrt(fan_in)
    return both[:, :-1], both[:, -1]


def _orthogonal(random: Generator, fan_in: int, units: int) -> tuple[np.ndarray, np.ndarray]:
    q, r = np.linalg.qr(random.normal(size=(max(fan_in, units), min(fan_in, units))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over rotations
    return (q if units >= fan_in else q.T), np.zeros(units)


def _asymmetric(random: Generator, fan_in: int, units: int) -> tuple[np.ndarray, np.ndarray]:
    """Lu, Shin, Su and Karniadakis (2019): one positive entry per unit keeps it alive at birth."""
    both = random.normal(0, 0.6007 / np.sqrt(fan_in), (units, fan_in + 1))
    both[np.arange(units), random.integers(fan_in + 1, size=units)] = random.beta(2, 1, units)
    return both[:, :-1], both[:, -1]


INITIALISERS = {
    "he": Initialiser("He", _normal(_he), "kaiming_normal_"),
    "xavier": Initialiser("Xavier", _normal(_xavier), "xavier_normal_"),
    "lecun": Initialiser(
        "LeCun", _normal(lambda fan_in, units: 1 / fan_in),
        "kaiming_normal_", {"nonlinearity": "linear"},
    ),
    "he_uniform": Initialiser("He, uniform", _uniform(_he), "kaiming_uniform_"),
    "xavier_uniform": Initialiser("Xavier, uniform", _uniform(_xavier), "xavier_uniform_"),
    "torch_default": Initialiser(
        "PyTorch's default", _torch_default, "kaiming_uniform_", {"a": 2.236}
    ),
    "orthogonal": Initialiser("Orthogonal", _orthogonal, "orthogonal_"),
    "lsuv": Initialiser(
        "LSUV", _orthogonal, "orthogonal_",
        then="divide by the std of the layer's output on a batch", unit_variance=True,
    ),
    "asymmetric": Initialiser(
        "Asymmetric", _asymmetric, "kaiming_normal_", {"nonlinearity": "linear"},
        then="multiply by 0.6007, and draw one entry per unit from Beta(2, 1)",
        first_layer=_normal(_he),
    ),
    "normal": Initialiser("Normal, std 1", _normal(lambda *_: 1), "normal_"),
    "uniform": Initialiser(
        "Uniform, ±1", _uniform(lambda *_: 1 / 3), "uniform_", {"a": -1, "b": 1}
    ),
    "constant": Initialiser(
        "Constant",
        lambda random, fan_in, units: (np.ones((units, fan_in)), np.zeros(units)), "ones_",
    ),
}  # fmt: skip
