"""Random networks with sensible settings, for a family to make sick or alarming."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from testbed.plain import Settings

# Data sets. A name that is listed twice is drawn twice as often, here and below.
TABLES = ("digits", "wine", "breast_cancer")
CLASSES = (*TABLES, "digits", "circles", "moons", "spirals", "xor", "blobs")
CURVES = ("abs", "sine")
NUMBERS = ("diabetes", *CURVES)
DATASETS = CLASSES + NUMBERS
NONLINEAR = ("circles", "spirals", "xor", *CURVES)
HARD = ("spirals", "sine")

# Activations.
SMOOTH = ("gelu", "swish", "mish")
RECTIFIERS = ("relu", "relu", "leaky_relu", "elu", *SMOOTH)
UNBOUNDED = (*RECTIFIERS, "selu")
CENTRED = ("tanh", "tanh", "softsign")
SQUASHING = (*CENTRED, "sigmoid")
USUAL = (*UNBOUNDED, *CENTRED, "relu6")

# Optimizers, and the learning rates that suit each.
DESCENT = ("sgd", "sgd", "momentum")
ADAPTIVE = ("adam", "adam", "adamw", "rmsprop")
RATES = {
    "sgd": (0.02, 0.05, 0.1),
    "momentum": (0.005, 0.01, 0.02),
    "adam": (0.001, 0.002, 0.003, 0.005),
    "adamw": (0.001, 0.002, 0.003, 0.005),
    "rmsprop": (0.001, 0.002),
}

# Optional features of a network.
EXTRAS = ("norm", "dropout", "residual", "widths", "mixed")
UNAIDED = ("dropout", "widths", "mixed")  # without the two that change how a signal travels


@dataclass(frozen=True)
class Networks:
    """What to draw from. Each of `extras` is used one time in five; `also` lists further fields."""

    datasets: Sequence[str] = DATASETS
    activations: Sequence[str] = USUAL
    optimizers: Sequence[str] = DESCENT + ADAPTIVE
    depths: tuple[int, int] = (2, 6)
    widths: Sequence[int] = (16, 24, 32, 48, 64)
    extras: Sequence[str] = EXTRAS
    also: dict[str, Sequence[Any]] | None = None

    def draw(self, random: Random, dataset: str) -> Settings:
        activation, optimizer = random.choice(self.activations), random.choice(self.optimizers)
        effort = 2 if dataset in HARD else 1
        settings = {
            "dataset": dataset,
            "depth": random.randint(*self.depths),
            "width": random.choice(self.widths),
            "activation": activation,
            "init": random.choice(_inits(activation)),
            "optimizer": optimizer,
            "lr": random.choice(RATES[optimizer]) * effort,
            "steps": random.choice((300, 400, 500)) + 200 * (effort - 1),
        }
        if dataset == "diabetes":  # 354 noisy rows: more than this overfits them
            settings |= {"steps": settings["steps"] - 150, "lr": RATES[optimizer][0]}
        if random.random() < 0.2:
            settings["batch_size"] = random.choice((32, 128))
        if optimizer == "adamw":
            settings["weight_decay"] = random.choice((0.01, 0.1))
        for extra in self.extras:
            if random.random() < 0.2:
                settings |= self._extra(random, extra, settings["depth"])
        return settings | pick(random, self.also or {})

    def _extra(self, random: Random, extra: str, depth: int) -> Settings:
        return {
            "norm": {"norm": random.choice(("batch", "layer"))},
            "dropout": {"dropout": random.choice((0.05, 0.1, 0.2))},
            "residual": {"residual": True},
            "widths": {"width": random.choices(self.widths, k=depth)},
            "mixed": {"activation": random.choices(self.activations, k=depth)},
        }[extra]


def pick(random: Random, options: dict[str, Sequence[Any]]) -> Settings:
    return {field: random.choice(values) for field, values in options.items()}


def _inits(activation: str) -> tuple[str, ...]:
    if activation in SQUASHING:
        return ("xavier", "xavier", "xavier_uniform", "lecun")
    if activation in ("selu", "linear"):
        return ("lecun",)
    return ("he", "he", "he_uniform")
