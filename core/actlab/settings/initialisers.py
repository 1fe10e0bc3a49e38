"""The table of initialisations, which are the ways to draw a layer's starting weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.random import Generator

WeightsAndBiases = tuple[np.ndarray, np.ndarray]  # (units, fan_in) and (units,)
DrawLayer = Callable[[Generator, int, int], WeightsAndBiases]  # from random, fan_in and units
WeightVariance = Callable[[int, int], float]  # from fan_in and units

ASYMMETRIC_STD = 0.6007  # over the root of the fan-in, for the method of Lu et al. below


@dataclass(frozen=True, kw_only=True)
class Initialiser:
    """One row of `INITIALISERS`.

    It gives the method twice. The engine uses `draw`, with NumPy. Tasks, and the code that a fix
    offers for pasting, use the nearest function in `torch.nn.init`.
    """

    label: str  # the name on pages and in charts
    draw: DrawLayer
    function: str  # its name in torch.nn.init
    options: dict[str, object] = field(default_factory=dict)  # keywords for that function
    then: str = ""  # in words, what that function leaves undone. Tasks refuse a row that has this.
    first_layer: DrawLayer | None = None  # if the first layer is drawn in another way
    unit_variance: bool = False  # whether each layer is then rescaled on a batch of data

    @property
    def pytorch(self) -> str:
        """The method as a line of code, for a weight `w`."""
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        line = f"nn.init.{self.function}(w{options})"
        return f"{line}  # then {self.then}" if self.then else line


def _he_variance(fan_in: int, units: int) -> float:
    return 2 / fan_in


def _xavier_variance(fan_in: int, units: int) -> float:
    return 2 / (fan_in + units)


def _lecun_variance(fan_in: int, units: int) -> float:
    return 1 / fan_in


def _draw_normal(
    random: Generator, fan_in: int, units: int, *, variance: WeightVariance
) -> WeightsAndBiases:
    std = np.sqrt(variance(fan_in, units))
    return random.normal(0, std, (units, fan_in)), np.zeros(units)


def _draw_uniform(
    random: Generator, fan_in: int, units: int, *, variance: WeightVariance
) -> WeightsAndBiases:
    bound = np.sqrt(3 * variance(fan_in, units))  # A draw within ±bound has variance bound² / 3.
    return random.uniform(-1, 1, (units, fan_in)) * bound, np.zeros(units)


def _draw_torch_default(random: Generator, fan_in: int, units: int) -> WeightsAndBiases:
    """Draw as `nn.Linear` does, with weights and biases alike within ±1 / √fan_in."""
    parameters = random.uniform(-1, 1, (units, fan_in + 1)) / np.sqrt(fan_in)
    return parameters[:, :-1], parameters[:, -1]


def _draw_orthogonal(random: Generator, fan_in: int, units: int) -> WeightsAndBiases:
    tall_matrix = random.normal(size=(max(fan_in, units), min(fan_in, units)))
    q, r = np.linalg.qr(tall_matrix)
    q *= np.sign(np.diag(r))  # This makes the draw uniform over rotations.
    weights = q if units >= fan_in else q.T
    return weights, np.zeros(units)


def _draw_asymmetric(random: Generator, fan_in: int, units: int) -> WeightsAndBiases:
    """Give each unit one positive weight or bias, which keeps it alive at birth.

    The method is that of Lu, Shin, Su and Karniadakis (2019).
    """
    parameters = random.normal(0, ASYMMETRIC_STD / np.sqrt(fan_in), (units, fan_in + 1))
    positive_values = random.beta(2, 1, units)
    positions = random.integers(fan_in + 1, size=units)
    parameters[np.arange(units), positions] = positive_values
    return parameters[:, :-1], parameters[:, -1]


def _draw_ones(random: Generator, fan_in: int, units: int) -> WeightsAndBiases:
    return np.ones((units, fan_in)), np.zeros(units)


# To add an initialisation, add a row. Its key is what users type. The row needs a label, a `draw`
# that takes its random numbers only from the generator that it is given, and the `function` of
# torch.nn.init that does the same. The `init_scale` and `bias` settings are applied afterwards.
INITIALISERS = {
    "he": Initialiser(
        label="He",
        draw=partial(_draw_normal, variance=_he_variance),
        function="kaiming_normal_",
    ),
    "xavier": Initialiser(
        label="Xavier",
        draw=partial(_draw_normal, variance=_xavier_variance),
        function="xavier_normal_",
    ),
    "lecun": Initialiser(
        label="LeCun",
        draw=partial(_draw_normal, variance=_lecun_variance),
        function="kaiming_normal_",
        options={"nonlinearity": "linear"},
    ),
    "he_uniform": Initialiser(
        label="He, uniform",
        draw=partial(_draw_uniform, variance=_he_variance),
        function="kaiming_uniform_",
    ),
    "xavier_uniform": Initialiser(
        label="Xavier, uniform",
        draw=partial(_draw_uniform, variance=_xavier_variance),
        function="xavier_uniform_",
    ),
    "torch_default": Initialiser(
        label="PyTorch's default",
        draw=_draw_torch_default,
        function="kaiming_uniform_",
        options={"a": 2.236},  # √5, as in nn.Linear
    ),
    "orthogonal": Initialiser(
        label="Orthogonal",
        draw=_draw_orthogonal,
        function="orthogonal_",
    ),
    "lsuv": Initialiser(
        label="LSUV",
        draw=_draw_orthogonal,
        function="orthogonal_",
        then="divide by the std of the layer's output on a batch",
        unit_variance=True,
    ),
    "asymmetric": Initialiser(
        label="Asymmetric",
        draw=_draw_asymmetric,
        function="kaiming_normal_",
        options={"nonlinearity": "linear"},
        then=f"multiply by {ASYMMETRIC_STD}, and draw one entry per unit from Beta(2, 1)",
        first_layer=partial(_draw_normal, variance=_he_variance),
    ),
    "normal": Initialiser(
        label="Normal, std 1",
        draw=partial(_draw_normal, variance=lambda fan_in, units: 1),
        function="normal_",
    ),
    "uniform": Initialiser(
        label="Uniform, ±1",
        draw=partial(_draw_uniform, variance=lambda fan_in, units: 1 / 3),
        function="uniform_",
        options={"a": -1, "b": 1},
    ),
    "constant": Initialiser(
        label="Constant",
        draw=_draw_ones,
        function="ones_",
    ),
}
