"""The families of cases: which networks, which fault, and the verdict that follows from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.cases.injected_faults import observe
from benchmarks.cases.injected_faults.networks import (
    ADAPTIVE,
    CENTRED,
    CLASSES,
    CURVES,
    DESCENT,
    NONLINEAR,
    NUMBERS,
    RECTIFIERS,
    SMOOTH,
    SQUASHING,
    TABLES,
    UNAIDED,
    UNBOUNDED,
    Networks,
    pick,
)
from testbed.plain import Settings

Fault = Callable[[Random, Settings], Settings]  # the fields to change in a healthy twin


def setting(**options: Sequence[Any]) -> Fault:
    return lambda random, _: pick(random, options)


def slower(random: Random, twin: Settings) -> Settings:
    return {"lr": float(f"{twin['lr'] / random.choice((100, 300, 1000, 10000)):.1g}")}


def one_step_layer(random: Random, twin: Settings) -> Settings:
    activations = [twin["activation"]] * twin["depth"]
    activations[random.choice((-1, -2))] = "step"
    return {"activation": activations}


def mostly_sigmoid(random: Random, twin: Settings) -> Settings:
    return {"activation": random.choices(("sigmoid", twin["activation"]), (3, 1), k=twin["depth"])}


@dataclass(frozen=True)
class Family:
    name: str
    networks: Networks
    verdict: str = "healthy"
    fault: Fault = lambda random, twin: {}
    confirm: Callable[[observe.Observed], bool] = observe.finite


SLOW = Networks(activations=UNBOUNDED, depths=(2, 5))
DEEP_CENTRED = Networks(CLASSES, CENTRED, DESCENT, (6, 10), extras=("dropout", "widths"))
EASY = (*TABLES, "circles", "moons", "xor", "blobs")

SICK = (
    Family(
        "large steps kill units",
        Networks(
            activations=("relu", "relu", "relu", *SMOOTH),
            optimizers=ADAPTIVE,
            depths=(4, 8),
            widths=(12, 16, 24, 32, 64),
            extras=UNAIDED,
        ),
        "dying_units",
        setting(lr=(0.1, 0.2, 0.3, 0.5, 1.0)),
        observe.killed,
    ),
    Family(
        "negative bias",
        Networks(activations=(*RECTIFIERS, "relu6"), depths=(2, 8), extras=(*UNAIDED, "norm")),
        "dying_units",
        setting(bias=(-1.0, -1.5, -2.0, -3.0, -4.0, -6.0)),
        observe.born_dead,
    ),
    Family(
        "deep and narrow",
        Networks((*EASY, "abs"), ("relu",), ("adam", "adamw"), (10, 18), (16, 24), ()),
        "dying_units",
        setting(width=(2, 2, 3)),
        observe.killed,
    ),
    Family(
        "deep sigmoid",
        DEEP_CENTRED,
        "vanishing_gradients",
        setting(activation=("sigmoid",)),
        observe.faded,
    ),
    Family("mostly sigmoid", DEEP_CENTRED, "vanishing_gradients", mostly_sigmoid, observe.faded),
    Family(
        "small weights",
        Networks(optimizers=DESCENT, depths=(5, 10), extras=UNAIDED),
        "vanishing_gradients",
        setting(init_scale=(0.03, 0.1, 0.2, 0.3, 0.4)),
        observe.faded,
    ),
    Family(
        "initialiser too small for the depth",
        Networks(EASY, ("relu", "leaky_relu", *SMOOTH), DESCENT, (8, 16), (24, 32, 48), UNAIDED),
        "vanishing_gradients",
        setting(init=("xavier", "lecun", "torch_default")),
        observe.faded,
    ),
    Family(
        "large weights explode",
        Networks(activations=UNBOUNDED, optimizers=DESCENT, depths=(4, 10), extras=UNAIDED),
        "exploding_gradients",
        setting(init_scale=(2.0, 3.0, 4.0, 6.0)),
        observe.diverged,
    ),
    Family(
        "large weights, huge finite loss",
        Networks(NUMBERS, UNBOUNDED, ADAPTIVE, (4, 8), extras=("widths", "mixed")),
        "exploding_gradients",
        setting(init_scale=(4.0, 6.0, 10.0)),
        observe.huge_loss,
    ),
    Family(
        "skips without a norm",
        Networks((*EASY, "abs"), RECTIFIERS, DESCENT, (9, 14), (24, 32, 48), ("mixed",)),
        "exploding_gradients",
        setting(residual=(True,)),
        observe.diverged,
    ),
    Family(
        "large steps explode",
        Networks(activations=UNBOUNDED, optimizers=DESCENT),
        "exploding_gradients",
        setting(lr=(0.5, 1.0, 3.0, 10.0, 30.0)),
        observe.diverged,
    ),
    Family(
        "large weights saturate",
        Networks(CLASSES, SQUASHING, depths=(4, 8), extras=UNAIDED),
        "saturation",
        setting(init_scale=(8.0, 15.0, 30.0, 60.0)),
        observe.saturated,
    ),
    Family(
        "large bias saturates",
        Networks(CLASSES, SQUASHING, depths=(2, 5), extras=(*UNAIDED, "norm")),
        "saturation",
        setting(bias=(4.0, 6.0, 8.0, 12.0)),
        observe.saturated,
    ),
    Family(
        "large steps saturate",
        Networks(CLASSES, SQUASHING, ADAPTIVE, (3, 6), extras=UNAIDED),
        "saturation",
        setting(lr=(0.2, 0.3, 0.5, 1.0)),
        observe.saturated,
    ),
    Family(
        "raw inputs",
        Networks(("wine", "breast_cancer"), optimizers=DESCENT, depths=(1, 8), extras=UNAIDED),
        "unscaled_data",
        setting(normalize=(False,)),
        observe.damaged,
    ),
    Family(
        "raw inputs and targets",
        Networks(("diabetes",), (*UNBOUNDED, *SQUASHING), DESCENT, (1, 3), (8, 16, 32), UNAIDED),
        "unscaled_data",
        setting(normalize=(False,)),
        observe.damaged,
    ),
    Family(
        "step function",
        Networks(depths=(3, 8), extras=("norm", "dropout", "widths")),
        "no_gradient",
        setting(activation=("step",)),
    ),
    Family(
        "one step layer",
        Networks(("digits", "spirals"), depths=(3, 6), widths=(16, 24, 32), extras=("widths",)),
        "no_gradient",
        one_step_layer,
    ),
    Family(
        "no activation",
        Networks(NONLINEAR, depths=(1, 5), extras=("dropout", "widths", "residual")),
        "no_nonlinearity",
        setting(activation=("linear",), init=("lecun",)),
    ),
    Family(
        "leak near one",
        Networks(NONLINEAR, ("leaky_relu",), depths=(2, 4), extras=("dropout", "widths")),
        "no_nonlinearity",
        setting(leak=(0.99, 1.0), init=("lecun",)),
    ),
    Family(
        "units always on",
        Networks(
            NONLINEAR,
            ("relu", "leaky_relu", "elu"),
            ("adam", "adamw"),
            (1, 4),
            extras=("widths", "mixed"),
            also={"norm": ("batch",)},
        ),
        "no_nonlinearity",
        setting(bias=(5.0, 6.0, 8.0)),
        observe.always_on,
    ),
    Family(
        "equal weights",
        Networks(depths=(2, 4), widths=(16, 32, 48, 64), extras=("widths", "mixed")),
        "symmetric_units",
        setting(init=("constant",), init_scale=(0.01, 0.02, 0.05)),
        observe.copied,
    ),
    Family(
        "wrong output",
        Networks(NUMBERS, depths=(2, 4), widths=(8, 16, 32)),
        "output_activation",
        setting(output=("softmax",)),
    ),
    Family(
        "output cannot go negative",
        Networks(CURVES, depths=(2, 4)),
        "output_activation",
        setting(output=("sigmoid", "relu")),
    ),
    Family("tiny steps", SLOW, "slow_learning", slower, observe.sound),
    Family(
        "tight clipping",
        Networks(activations=UNBOUNDED, optimizers=DESCENT, depths=(2, 5)),
        "slow_learning",
        setting(clip=(0.0001, 0.001, 0.003)),
        observe.sound,
    ),
    Family(
        "endless warm-up",
        SLOW,
        "slow_learning",
        setting(warmup=(50_000, 100_000)),
        observe.sound,
    ),
    Family(
        "too few steps",
        Networks(
            ("digits", "circles", "xor"),
            UNBOUNDED,
            ("adam", "adamw"),
            (2, 4),
            also={"lr": (0.0003, 0.0005), "steps": (800,)},
        ),
        "slow_learning",
        setting(steps=(20, 30, 40)),
        observe.sound,
    ),
)

HEALTHY = (
    Family("ordinary", Networks(CLASSES, (*UNBOUNDED, *SQUASHING, "softplus", "relu6"))),
    Family("ordinary regression", Networks(NUMBERS, depths=(1, 4), widths=(8, 16, 32))),
    Family(
        "deep, with silent units",
        Networks(EASY, ("relu",), ("adam",), (12, 20), (48, 64), (), {"lr": (0.0005, 0.001)}),
    ),
    Family(
        "deep, with norms and skips",
        Networks(
            depths=(8, 12),
            widths=(16, 24, 32),
            extras=("dropout", "mixed"),
            also={"norm": ("batch", "layer"), "residual": (True, True, False)},
        ),
    ),
    Family(
        "sparse",
        Networks(
            activations=("relu", "relu6"),
            optimizers=ADAPTIVE,
            extras=UNAIDED,
            also={"lr": (0.01, 0.02, 0.03), "bias": (0.0, -0.2, -0.5)},
        ),
    ),
    Family(
        "converged, tiny gradients",
        Networks(
            ("wine", "circles", "moons", "blobs", "abs"),
            optimizers=("adam",),
            also={"lr": (0.01,), "steps": (1000,)},
        ),
    ),
    Family(
        "confident tanh",
        Networks(
            CLASSES,
            ("tanh",),
            ADAPTIVE,
            (2, 4),
            extras=UNAIDED,
            also={"lr": (0.01, 0.02), "init_scale": (1.0, 2.0, 3.0)},
        ),
    ),
    Family(
        "slow start, then learns",
        Networks(
            EASY,
            ("sigmoid", "softplus", "tanh"),
            ADAPTIVE,
            (2, 4),
            also={"lr": (0.005, 0.01), "init_scale": (0.1, 0.3, 1.0)},
        ),
    ),
    Family(
        "raw inputs that still learn",
        Networks(
            (*TABLES, "digits", "blobs", "sine"),
            optimizers=ADAPTIVE,
            extras=UNAIDED,
            also={"normalize": (False,), "norm": ("none", "batch")},
        ),
    ),
    Family(
        "linear network, linear data",
        Networks((*TABLES, "blobs", "diabetes"), ("linear",), depths=(1, 4), extras=UNAIDED),
    ),
    Family(
        "squashed output that fits",
        Networks(
            EASY,
            optimizers=ADAPTIVE,
            also={"output": ("sigmoid", "softmax", "tanh"), "loss": ("mse",)},
        ),
    ),
    Family(
        "heavy regularisation",
        Networks(
            EASY,
            depths=(2, 4),
            widths=(48, 64, 96),
            also={"dropout": (0.3, 0.5), "weight_decay": (0.0, 0.001, 0.01), "clip": (1.0, 5.0)},
        ),
    ),
)

FAMILIES = SICK + HEALTHY
