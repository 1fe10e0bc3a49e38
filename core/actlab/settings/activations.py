"""The table of activations. A new one is one row; its flat regions are derived from its curve."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actlab.errors import InputError
from actlab.settings import formula

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
FORMULA_COLOUR = "#8a8f98"


@dataclass(frozen=True)
class Activation:
    """One activation.

    `forward(k, x, y, leak)` writes f(x) into y, and `backward(k, g, x, y, d, leak)` writes
    g·f′(x) into d. `k` is `torch.ops.aten`, handed in so that reading the table needs no torch.
    Without these two kernels the engine uses the module and autograd.
    """

    label: str
    module: str  # its class in torch.nn or in engine/modules.py
    latex: str
    init: str  # the initialisation that suits it
    colour: str
    good_for: str
    goes_wrong: str
    forward: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None


ACTIVATIONS = {
    "relu": Activation(
        "ReLU", "ReLU", r"\max(0, x)", "he", "#0072b2",
        "The default for hidden layers: cheap, sparse, and its slope is 1 wherever it is on.",
        "A unit that is negative on every row gets no gradient of its own. Unbounded above.",
        lambda k, x, y, leak: k.clamp_min.out(x, 0, out=y),
        lambda k, g, x, y, d, leak: k.threshold_backward.grad_input(g, y, 0, grad_input=d),
    ),
    "sigmoid": Activation(
        "Sigmoid", "Sigmoid", r"\frac{1}{1 + e^{-x}}", "xavier", "#d55e00",
        "An output that is a probability, and gates.",
        "Its slope is at most 0.25, so gradients vanish with depth. Saturates; not zero-centred.",
        lambda k, x, y, leak: k.sigmoid.out(x, out=y),
        lambda k, g, x, y, d, leak: k.sigmoid_backward.grad_input(g, y, grad_input=d),
    ),
    "tanh": Activation(
        "Tanh", "Tanh", r"\tanh x", "xavier", "#009e73",
        "Shallow networks and bounded states. Zero-centred, with slope 1 at the origin.",
        "Large weights pin it at ±1, where no gradient passes. Never sparse.",
        lambda k, x, y, leak: k.tanh.out(x, out=y),
        lambda k, g, x, y, d, leak: k.tanh_backward.grad_input(g, y, grad_input=d),
    ),
    "leaky_relu": Activation(
        "Leaky ReLU", "LeakyReLU", r"\max(\text{leak} \cdot x,\ x)", "he", "#56b4e9",
        "ReLU with a way back: a little gradient passes on the negative side.",
        "A leak of 0.01 is nearly flat, so units still get stuck. No cure for steps too large.",
        lambda k, x, y, leak: k.leaky_relu.out(x, leak, out=y),
        lambda k, g, x, y, d, leak: k.leaky_relu_backward.grad_input(
            g, x, leak, False, grad_input=d
        ),
    ),
    "swish": Activation(
        "Swish", "SiLU", r"x \cdot \sigma(x)", "he", "#cc79a7",
        "Deep networks. Smooth, and slightly negative inputs still get a gradient.",
        "Far on the negative side it is as flat as ReLU. Costs an exponential.",
        lambda k, x, y, leak: k.silu.out(x, out=y),
        lambda k, g, x, y, d, leak: k.silu_backward.grad_input(g, x, grad_input=d),
    ),
    "step": Activation(
        "Step", "Step", r"1 \text{ if } x \ge 0 \text{, else } 0", "xavier", "#7f7f7f",
        "The perceptron's yes-or-no decision, once training is over.",
        "Its slope is zero everywhere, so nothing below it learns.",
        lambda k, x, y, leak: k.ge.Scalar_out(x, 0, out=y),
        lambda k, g, x, y, d, leak: d.zero_(),
    ),
    "linear": Activation(
        "Linear", "Identity", "x", "lecun", "#b5a642",
        "An output that is any number.",
        "A stack of linear layers is one linear map, however deep.",
        lambda k, x, y, leak: y.copy_(x),
        lambda k, g, x, y, d, leak: d.copy_(g),
    ),
    "gelu": Activation(
        "GELU", "GELU", r"x \cdot \Phi(x)", "he", "#8e5fd9",
        "Transformers. A smooth ReLU.",
        "Flattens sooner than Swish on the negative side, so units can get stuck.",
        lambda k, x, y, leak: k.gelu.out(x, out=y),
        lambda k, g, x, y, d, leak: k.gelu_backward.grad_input(g, x, grad_input=d),
    ),
    "elu": Activation(
        "ELU", "ELU", r"x \text{ if } x > 0 \text{, else } e^x - 1", "he", "#e69f00",
        "Keeps the mean output near zero, and passes gradient for mildly negative inputs.",
        "Saturates at −1, where units get stuck.",
        lambda k, x, y, leak: k.elu.out(x, out=y),
        lambda k, g, x, y, d, leak: k.elu_backward.grad_input(g, 1, 1, 1, False, x, grad_input=d),
    ),
    "selu": Activation(
        "SELU", "SELU", r"1.0507 \cdot (x \text{ if } x > 0 \text{, else } 1.6733\,(e^x - 1))",
        "lecun", "#a6611a",
        "Deep plain networks: with LeCun weights, outputs keep mean 0 and variance 1.",
        "Other initialisations and ordinary dropout undo that. Saturates at −1.76.",
        lambda k, x, y, leak: k.elu.out(x, SELU_ALPHA, SELU_SCALE, out=y),
        lambda k, g, x, y, d, leak: k.elu_backward.grad_input(
            g, SELU_ALPHA, SELU_SCALE, 1, False, x, grad_input=d
        ),
    ),
    "softplus": Activation(
        "Softplus", "Softplus", r"\log(1 + e^x)", "he", "#44aa99",
        "An output that must be positive, such as a variance.",
        "Never zero and never negative: not sparse, not centred, and slow in deep stacks.",
        lambda k, x, y, leak: k.softplus.out(x, out=y),
        lambda k, g, x, y, d, leak: k.softplus_backward.grad_input(g, x, 1, 20, grad_input=d),
    ),
    "softsign": Activation(
        "Softsign", "Softsign", r"\frac{x}{1 + |x|}", "xavier", "#7cb518",
        "A tanh whose tails level off more gently.",
        "Its slope falls quickly away from the origin, so deep stacks fade.",
        lambda k, x, y, leak: k.div.out(x, x.abs().add_(1), out=y),
        lambda k, g, x, y, d, leak: k.div.out(g, x.abs().add_(1).square_(), out=d),
    ),
    "mish": Activation(
        "Mish", "Mish", r"x \cdot \tanh(\log(1 + e^x))", "he", "#ee6677",
        "Much like Swish, with a slightly deeper dip.",
        "Flat far on the negative side, and among the dearest to compute.",
        lambda k, x, y, leak: k.mish.out(x, out=y),
        lambda k, g, x, y, d, leak: d.copy_(k.mish_backward.default(g, x)),
    ),
    "relu6": Activation(
        "ReLU6", "ReLU6", r"\min(\max(0, x),\ 6)", "he", "#5c6bc0",
        "Low-precision hardware, where outputs must stay in a fixed range.",
        "Dies like ReLU, and also saturates at its ceiling.",
        lambda k, x, y, leak: k.hardtanh.out(x, 0, 6, out=y),
        lambda k, g, x, y, d, leak: k.hardtanh_backward.grad_input(g, x, 0, 6, grad_input=d),
    ),
}  # fmt: skip


def check(activation: str) -> str:
    """The table's name for an activation, or the formula once it has been parsed."""
    text = activation.strip()
    name = text.lower().replace(" ", "_").replace("-", "_")
    if name in ACTIVATIONS:
        return name
    if text.isidentifier() and text != "x":
        close = difflib.get_close_matches(name, ACTIVATIONS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(ACTIVATIONS)}"
        raise InputError(f"{text[:40]!r} is neither an activation nor a formula of x; {hint}")
    return formula.parse(text).text


def label(activation: str) -> str:
    return ACTIVATIONS[activation].label if activation in ACTIVATIONS else activation


def colour(activation: str) -> str:
    return ACTIVATIONS[activation].colour if activation in ACTIVATIONS else FORMULA_COLOUR


def recommended_init(activation: str) -> str:
    return ACTIVATIONS[activation].init if activation in ACTIVATIONS else "he"
