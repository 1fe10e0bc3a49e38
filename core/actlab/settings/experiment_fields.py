"""The table of an experiment's settings, with their defaults, limits, help text and controls.

To add a setting, add a field below. It needs a type, a title, a sentence of help, and a default
that changes nothing, since older saved runs and links get that default. The other keywords are
optional, and `fields.Setting` explains them. The command-line flag, the place in links and TOML
files, the control and the sweep all follow from the field. What is left to do is to act on the
setting in engine/, and to list it in docs/reference.md.
"""

from typing import Literal

from actlab.data import BUILT_IN
from actlab.settings import activations
from actlab.settings.base import Settings
from actlab.settings.fields import (
    MAX_DEPTH,
    MAX_EVENTS,
    MAX_STEPS,
    SEED_COUNT,
    ActivationNames,
    ColumnUses,
    Event,
    InitName,
    Integer,
    LearningRate,
    Number,
    PathText,
    Widths,
    setting_field,
)
from actlab.settings.initialisers import INITIALISERS


class ExperimentFields(Settings):
    """The fields of `Experiment`, which inherits them and adds the checks between them."""

    dataset: PathText = setting_field(
        "digits",
        title="Data",
        help="A built-in data set, or the path of your own file.",
        limits={"min_length": 1},
        group="Task",
        sweep=tuple(BUILT_IN),
        tooltip="  \n".join(f"**{name}**: {row.description}" for name, row in BUILT_IN.items()),
    )
    target: str | None = setting_field(
        None, title="Target", help="The column of your file to predict; by default the last."
    )
    task: Literal["auto", "classes", "numbers"] = setting_field(
        "auto", title="Task", help="Whether your file's target holds classes or numbers."
    )
    columns: ColumnUses = setting_field(
        (),
        title="Columns",
        help="Overrules guesses about your file's columns: t=number,id=leave_out,y=category.",
    )
    normalize: bool = setting_field(
        True,
        title="Standardise",
        help="Give inputs, and numeric targets, mean 0 and deviation 1.",
        group="Task",
        sweep=("true", "false"),
        phrase=lambda _: "standardised data",
    )
    depth: Integer = setting_field(
        6,
        title="Depth",
        help="How many hidden layers.",
        limits={"ge": 1, "le": MAX_DEPTH},
        group="Network",
        sweep="1..16",
        phrase=lambda depth: "1 layer" if depth == 1 else f"{depth} layers",
        design=True,
    )
    width: Widths = setting_field(
        64,
        title="Width",
        help="Units in each hidden layer, or a list, one per layer.",
        group="Network",
        typed=True,
        sweep="2..128",
        log_spaced=True,
        phrase="{} units a layer".format,
        design=True,
    )
    activation: ActivationNames = setting_field(
        "relu",
        title="Activation",
        help="The function after each layer: a name, a formula of x, or a list, one per layer.",
        group="Network",
        typed=True,
        phrase=activations.label,
        design=True,
        tooltip="The function after each layer. Pick one, or type a formula of x, such as "
        "`x * sigmoid(1.702 * x)`, or names with commas, one per layer.",
    )
    leak: Number = setting_field(
        0.01,
        title="Leak",
        help="Leaky ReLU's slope below zero.",
        limits={"ge": 0, "le": 1},
        group="Network",
        sweep="0.001..0.5",
        log_spaced=True,
        phrase="leak {:g}".format,
    )
    output: Literal["auto", "linear", "softmax", "sigmoid", "tanh", "relu"] = setting_field(
        "auto",
        title="Output",
        help="The last activation. Auto is softmax for classes, linear for numbers.",
        group="Task",
        phrase=lambda _: "a linear output",
    )
    loss: Literal["auto", "cross_entropy", "mse"] = setting_field(
        "auto",
        title="Loss",
        help="What training lowers. Auto is cross-entropy for classes, MSE for numbers.",
        group="Task",
        phrase=lambda _: "the usual loss",
    )
    init: InitName = setting_field(
        "he",
        title="Initialisation",
        help="How the starting weights are drawn.",
        group="Network",
        phrase=lambda name: f"{INITIALISERS[name].label} initialisation",
    )
    init_scale: Number = setting_field(
        1.0,
        title="Initial scale",
        help="Multiplies every starting weight.",
        limits={"ge": 0, "le": 1e6},
        group="Network",
        sweep="0.03..30",
        log_spaced=True,
        phrase="initial scale {:g}".format,
        stops=(0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 15, 30, 100),
    )
    bias: Number = setting_field(
        0.0,
        title="Bias",
        help="The starting bias of hidden units. Below 0, ReLUs start off.",
        limits={"ge": -1e6, "le": 1e6},
        group="Network",
        sweep="-3..1.5",
        phrase="bias {:g}".format,
        stops=(-5, -4, -3, -2, -1.5, -1, -0.5, -0.2, 0, 0.1, 0.2, 0.5, 1, 2, 3, 5),
    )
    norm: Literal["none", "batch", "layer"] = setting_field(
        "none",
        title="Normalisation",
        help="Rescales pre-activations, over the batch or the layer.",
        group="Network",
        phrase="{} normalisation".format,
        design=True,
    )
    dropout: Number = setting_field(
        0.0,
        title="Dropout",
        help="The share of outputs silenced at random in each step.",
        limits={"ge": 0, "lt": 1},
        group="Network",
        step=0.1,
        sweep="0..0.9",
        phrase="dropout {:g}".format,
        without="no dropout",
    )
    residual: bool = setting_field(
        False,
        title="Residual",
        help="Add each layer's input to its output, where they are equally wide.",
        group="Network",
        sweep=("false", "true"),
        design=True,
        phrase=lambda _: "skip connections",
        without="no skip connections",
    )
    optimizer: Literal["adam", "sgd", "momentum", "rmsprop", "adamw"] = setting_field(
        "adam",
        title="Optimizer",
        help="How gradients become steps. Momentum is SGD with momentum 0.9.",
        group="Training",
        phrase=str.capitalize,
        design=True,
    )
    lr: LearningRate = setting_field(
        0.001,
        title="Learning rate",
        help="The size of each step. Too large, and units die.",
        group="Training",
        sweep="0.00003..3",
        log_spaced=True,
        phrase="learning rate {:g}".format,
        stops=(
            1e-6,
            3e-6,
            1e-5,
            3e-5,
            1e-4,
            3e-4,
            1e-3,
            3e-3,
            0.01,
            0.03,
            0.1,
            0.3,
            1.0,
            3.0,
            10.0,
        ),
    )
    steps: Integer = setting_field(
        500,
        title="Steps",
        help="How many updates to make.",
        limits={"ge": 0, "le": MAX_STEPS},
        group="Training",
        step=100,
        sweep="10..2000",
        log_spaced=True,
        phrase="{:,} steps".format,
        design=True,
    )
    batch_size: Integer = setting_field(
        64,
        title="Batch size",
        help="Rows in each step.",
        limits={"ge": 1, "le": 1_000_000},
        group="Training",
        sweep="2..256",
        log_spaced=True,
    )
    warmup: Integer = setting_field(
        0,
        title="Warm-up",
        help="Steps over which the learning rate climbs; 0 is off.",
        limits={"ge": 0, "le": MAX_STEPS},
        group="Training",
        sweep="0..300",
        phrase="{:,} steps of warm-up".format,
        without="no warm-up",
    )
    clip: Number = setting_field(
        0.0,
        title="Clipping",
        help="The largest gradient norm allowed; 0 is off.",
        limits={"ge": 0, "le": 1e9},
        group="Training",
        step=0.1,
        sweep="0.001..100",
        log_spaced=True,
        phrase="clipping at {:g}".format,
        without="no clipping",
    )
    weight_decay: Number = setting_field(
        0.0,
        title="Weight decay",
        help="Pulls every parameter towards zero; 0 is off.",
        limits={"ge": 0, "le": 1e3},
        group="Training",
        sweep="0.00001..1",
        log_spaced=True,
        phrase="weight decay {:g}".format,
        without="no weight decay",
    )
    events: tuple[Event, ...] = setting_field(
        (),
        title="Events",
        help="Changes in mid-run: a new rate, or a revival.",
        limits={"max_length": MAX_EVENTS},
        phrase=lambda _: "no change of rate in mid-run",
    )
    seed: Integer = setting_field(
        0,
        title="Seed",
        help="Fixes the split, the starting weights and the batches.",
        limits={"ge": 0, "lt": SEED_COUNT},
        group="Task",
        sweep="0..15",
    )
    device: str = setting_field(
        "cpu",
        title="Device",
        help="Where to train: cpu or cuda.",
        limits={"pattern": r"^(cpu|cuda(:[1-9]?[0-9])?)$"},
        group="Task",
        typed=True,
    )
