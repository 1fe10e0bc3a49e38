"""The table of activations, which the engine, the controls and the Guide all read."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actlab.errors import InputError
from actlab.settings import formula

# The constants of torch.nn.SELU, which is a scaled ELU.
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805

# An activation that is typed as a formula has no row in the table, and gets these.
FORMULA_COLOUR = "#8a8f98"
FORMULA_INIT = "he"


@dataclass(frozen=True, kw_only=True)
class Activation:
    """One row of `ACTIVATIONS`.

    The two kernels are optional, and only make the engine faster. Without them it calls the module
    and autograd. They write into buffers that the engine has allocated, and must not change their
    other arguments:

        forward(aten, x, y, leak)                   writes f(x) into y
        backward(aten, grad_y, x, y, grad_x, leak)  writes grad_y * f'(x) into grad_x

    `aten` is `torch.ops.aten`, handed in so that reading the table needs no torch. `leak` is the
    experiment's setting of that name.
    """

    label: str  # the name on pages and in charts
    module: str  # the name of its class in torch.nn, or else in engine/modules.py
    latex: str  # f(x), for the Guide
    init: str  # the key in `INITIALISERS` that suits it
    colour: str  # the same in every chart, so it should differ from those of the other rows
    good_for: str  # a sentence or two for the Guide
    goes_wrong: str  # likewise
    forward: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None


# To add an activation, add a row. Its key is what users type, in lower case with underscores. The
# row needs a label, module, latex, init, colour, good_for and goes_wrong, as described above; the
# kernels can be left out. The module is built without arguments, except that LeakyReLU gets the
# leak. Where the activation is flat or saturated is derived from its curve, so that needs no entry.
# The tests compare each row with testbed/plain.py, so add the class there too, and add the key to
# docs/reference.md. Check it with `pytest tests/engine/test_against_torch.py -k KEY`.
ACTIVATIONS = {
    "relu": Activation(
        label="ReLU",
        module="ReLU",
        latex=r"\max(0, x)",
        init="he",
        colour="#0072b2",
        good_for="The default for hidden layers: "
        "cheap, sparse, and its slope is 1 wherever it is on.",
        goes_wrong="A unit that is negative on every row gets no gradient of its own. "
        "Unbounded above.",
        forward=lambda aten, x, y, leak: aten.clamp_min.out(x, 0, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.threshold_backward.grad_input(
            grad_y, y, 0, grad_input=grad_x
        ),
    ),
    "sigmoid": Activation(
        label="Sigmoid",
        module="Sigmoid",
        latex=r"\frac{1}{1 + e^{-x}}",
        init="xavier",
        colour="#d55e00",
        good_for="An output that is a probability, and gates.",
        goes_wrong="Its slope is at most 0.25, so gradients vanish with depth. "
        "Saturates; not zero-centred.",
        forward=lambda aten, x, y, leak: aten.sigmoid.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.sigmoid_backward.grad_input(
            grad_y, y, grad_input=grad_x
        ),
    ),
    "tanh": Activation(
        label="Tanh",
        module="Tanh",
        latex=r"\tanh x",
        init="xavier",
        colour="#009e73",
        good_for="Shallow networks and bounded states. Zero-centred, with slope 1 at the origin.",
        goes_wrong="Large weights pin it at ±1, where no gradient passes. Never sparse.",
        forward=lambda aten, x, y, leak: aten.tanh.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.tanh_backward.grad_input(
            grad_y, y, grad_input=grad_x
        ),
    ),
    "leaky_relu": Activation(
        label="Leaky ReLU",
        module="LeakyReLU",
        latex=r"\max(\text{leak} \cdot x,\ x)",
        init="he",
        colour="#56b4e9",
        good_for="ReLU with a way back: a little gradient passes on the negative side.",
        goes_wrong="A leak of 0.01 is nearly flat, so units still get stuck. "
        "No cure for steps too large.",
        forward=lambda aten, x, y, leak: aten.leaky_relu.out(x, leak, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.leaky_relu_backward.grad_input(
            grad_y, x, leak, False, grad_input=grad_x
        ),
    ),
    "swish": Activation(
        label="Swish",
        module="SiLU",
        latex=r"x \cdot \sigma(x)",
        init="he",
        colour="#cc79a7",
        good_for="Deep networks. Smooth, and slightly negative inputs still get a gradient.",
        goes_wrong="Far on the negative side it is as flat as ReLU. Costs an exponential.",
        forward=lambda aten, x, y, leak: aten.silu.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.silu_backward.grad_input(
            grad_y, x, grad_input=grad_x
        ),
    ),
    "step": Activation(
        label="Step",
        module="Step",
        latex=r"1 \text{ if } x \ge 0 \text{, else } 0",
        init="xavier",
        colour="#7f7f7f",
        good_for="The perceptron's yes-or-no decision, once training is over.",
        goes_wrong="Its slope is zero everywhere, so nothing below it learns.",
        forward=lambda aten, x, y, leak: aten.ge.Scalar_out(x, 0, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: grad_x.zero_(),
    ),
    "linear": Activation(
        label="Linear",
        module="Identity",
        latex="x",
        init="lecun",
        colour="#b5a642",
        good_for="An output that is any number.",
        goes_wrong="A stack of linear layers is one linear map, however deep.",
        forward=lambda aten, x, y, leak: y.copy_(x),
        backward=lambda aten, grad_y, x, y, grad_x, leak: grad_x.copy_(grad_y),
    ),
    "gelu": Activation(
        label="GELU",
        module="GELU",
        latex=r"x \cdot \Phi(x)",
        init="he",
        colour="#8e5fd9",
        good_for="Transformers. A smooth ReLU.",
        goes_wrong="Flattens sooner than Swish on the negative side, so units can get stuck.",
        forward=lambda aten, x, y, leak: aten.gelu.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.gelu_backward.grad_input(
            grad_y, x, grad_input=grad_x
        ),
    ),
    "elu": Activation(
        label="ELU",
        module="ELU",
        latex=r"x \text{ if } x > 0 \text{, else } e^x - 1",
        init="he",
        colour="#e69f00",
        good_for="Keeps the mean output near zero, and passes gradient for mildly negative inputs.",
        goes_wrong="Saturates at −1, where units get stuck.",
        forward=lambda aten, x, y, leak: aten.elu.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.elu_backward.grad_input(
            grad_y, 1, 1, 1, False, x, grad_input=grad_x
        ),
    ),
    "selu": Activation(
        label="SELU",
        module="SELU",
        latex=r"1.0507 \cdot (x \text{ if } x > 0 \text{, else } 1.6733\,(e^x - 1))",
        init="lecun",
        colour="#a6611a",
        good_for="Deep plain networks: with LeCun weights, outputs keep mean 0 and variance 1.",
        goes_wrong="Other initialisations and ordinary dropout undo that. Saturates at −1.76.",
        forward=lambda aten, x, y, leak: aten.elu.out(x, SELU_ALPHA, SELU_SCALE, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.elu_backward.grad_input(
            grad_y, SELU_ALPHA, SELU_SCALE, 1, False, x, grad_input=grad_x
        ),
    ),
    "softplus": Activation(
        label="Softplus",
        module="Softplus",
        latex=r"\log(1 + e^x)",
        init="he",
        colour="#44aa99",
        good_for="An output that must be positive, such as a variance.",
        goes_wrong="Never zero and never negative: "
        "not sparse, not centred, and slow in deep stacks.",
        forward=lambda aten, x, y, leak: aten.softplus.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.softplus_backward.grad_input(
            grad_y, x, 1, 20, grad_input=grad_x
        ),
    ),
    "softsign": Activation(
        label="Softsign",
        module="Softsign",
        latex=r"\frac{x}{1 + |x|}",
        init="xavier",
        colour="#7cb518",
        good_for="A tanh whose tails level off more gently.",
        goes_wrong="Its slope falls quickly away from the origin, so deep stacks fade.",
        forward=lambda aten, x, y, leak: aten.div.out(x, x.abs().add_(1), out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.div.out(
            grad_y, x.abs().add_(1).square_(), out=grad_x
        ),
    ),
    "mish": Activation(
        label="Mish",
        module="Mish",
        latex=r"x \cdot \tanh(\log(1 + e^x))",
        init="he",
        colour="#ee6677",
        good_for="Much like Swish, with a slightly deeper dip.",
        goes_wrong="Flat far on the negative side, and among the dearest to compute.",
        forward=lambda aten, x, y, leak: aten.mish.out(x, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: grad_x.copy_(
            aten.mish_backward.default(grad_y, x)
        ),
    ),
    "relu6": Activation(
        label="ReLU6",
        module="ReLU6",
        latex=r"\min(\max(0, x),\ 6)",
        init="he",
        colour="#5c6bc0",
        good_for="Low-precision hardware, where outputs must stay in a fixed range.",
        goes_wrong="Dies like ReLU, and also saturates at its ceiling.",
        forward=lambda aten, x, y, leak: aten.hardtanh.out(x, 0, 6, out=y),
        backward=lambda aten, grad_y, x, y, grad_x, leak: aten.hardtanh_backward.grad_input(
            grad_y, x, 0, 6, grad_input=grad_x
        ),
    ),
}


def check(activation: str) -> str:
    """Return the table's key for an activation, or else the tidied text of a valid formula."""
    text = activation.strip()
    name = text.lower().replace(" ", "_").replace("-", "_")
    if name in ACTIVATIONS:
        return name
    is_mistyped_name = text.isidentifier() and text != "x"
    if is_mistyped_name:
        close = difflib.get_close_matches(name, ACTIVATIONS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(ACTIVATIONS)}"
        raise InputError(f"{text[:40]!r} is neither an activation nor a formula of x; {hint}")
    return formula.parse(text).text


def label(activation: str) -> str:
    """Return the name to show for a key of the table. A formula is shown as it is."""
    return ACTIVATIONS[activation].label if activation in ACTIVATIONS else activation


def colour(activation: str) -> str:
    """Return the colour of a key of the table, or of a formula."""
    return ACTIVATIONS[activation].colour if activation in ACTIVATIONS else FORMULA_COLOUR


def recommended_init(activation: str) -> str:
    """Return the key in `INITIALISERS` that suits a key of the table, or a formula."""
    return ACTIVATIONS[activation].init if activation in ACTIVATIONS else FORMULA_INIT
