"""The description of an MLP's run: its fields, defaults, limits and help text."""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self, get_args

from pydantic import (
    ValidationError,
    model_validator,
)

from actlab import data
from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.settings import activations
from actlab.settings.base import Settings
from actlab.settings.fields import (
    MAX_DEPTH,
    MAX_EVENTS,
    MAX_STEPS,
    ActivationNames,
    ColumnUses,
    Event,
    InitName,
    Number,
    PathText,
    Rate,
    Setting,
    Whole,
    Widths,
    field,
)
from actlab.settings.initialisers import INITIALISERS

MAX_TEXT = 100_000  # characters of TOML, or of one setting in a link


class Experiment(Settings):
    """Everything that decides a run. "Depth" counts hidden layers; the output layer is extra."""

    dataset: PathText = field(
        "digits", "Data", "A built-in data set, or the path of your own file.", {"min_length": 1},
        group="Task", sweep=tuple(BUILT_IN),
        tooltip="  \n".join(f"**{name}**: {own.description}" for name, own in BUILT_IN.items()),
    )  # fmt: skip
    target: str | None = field(
        None, "Target", "The column of your file to predict; by default the last."
    )
    task: Literal["auto", "classes", "numbers"] = field(
        "auto", "Task", "Whether your file's target holds classes or numbers."
    )
    columns: ColumnUses = field(
        (),
        "Columns",
        "Overrules guesses about your file's columns: t=number,id=leave_out,y=category.",
    )
    normalize: bool = field(
        True, "Standardise", "Give inputs, and numeric targets, mean 0 and deviation 1.",
        group="Task", sweep=("true", "false"), phrase=lambda _: "standardised data",
    )  # fmt: skip
    depth: Whole = field(
        6, "Depth", "How many hidden layers.", {"ge": 1, "le": MAX_DEPTH},
        group="Network", sweep="1..16", phrase=lambda n: f"{n} layer{'s' * (n != 1)}", design=True,
    )  # fmt: skip
    width: Widths = field(
        64, "Width", "Units in each hidden layer, or a list, one per layer.",
        group="Network", typed=True, sweep="2..128", log=True,
        phrase="{} units a layer".format, design=True,
    )  # fmt: skip
    activation: ActivationNames = field(
        "relu", "Activation",
        "The function after each layer: a name, a formula of x, or a list, one per layer.",
        group="Network", typed=True, phrase=activations.label, design=True,
        tooltip="The function after each layer. Pick one, or type a formula of x, such as "
        "`x * sigmoid(1.702 * x)`, or names with commas, one per layer.",
    )  # fmt: skip
    leak: Number = field(
        0.01, "Leak", "Leaky ReLU's slope below zero.", {"ge": 0, "le": 1},
        group="Network", sweep="0.001..0.5", log=True, phrase="leak {:g}".format,
    )  # fmt: skip
    output: Literal["auto", "linear", "softmax", "sigmoid", "tanh", "relu"] = field(
        "auto", "Output", "The last activation. Auto is softmax for classes, linear for numbers.",
        group="Task", phrase=lambda _: "a linear output",
    )  # fmt: skip
    loss: Literal["auto", "cross_entropy", "mse"] = field(
        "auto", "Loss", "What training lowers. Auto is cross-entropy for classes, MSE for numbers.",
        group="Task", phrase=lambda _: "the usual loss",
    )  # fmt: skip
    init: InitName = field(
        "he", "Initialisation", "How the starting weights are drawn.",
        group="Network", phrase=lambda name: f"{INITIALISERS[name].label} initialisation",
    )  # fmt: skip
    init_scale: Number = field(
        1.0, "Initial scale", "Multiplies every starting weight.", {"ge": 0, "le": 1e6},
        group="Network", sweep="0.03..30", log=True, phrase="initial scale {:g}".format,
        stops=(0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 15, 30, 100),
    )  # fmt: skip
    bias: Number = field(
        0.0, "Bias", "The starting bias of hidden units. Below 0, ReLUs start off.",
        {"ge": -1e6, "le": 1e6}, group="Network", sweep="-3..1.5", phrase="bias {:g}".format,
        stops=(-5, -4, -3, -2, -1.5, -1, -0.5, -0.2, 0, 0.1, 0.2, 0.5, 1, 2, 3, 5),
    )  # fmt: skip
    norm: Literal["none", "batch", "layer"] = field(
        "none", "Normalisation",
        "Rescales pre-activations, over the batch or the layer.",
        group="Network", phrase="{} normalisation".format, design=True,
    )  # fmt: skip
    dropout: Number = field(
        0.0, "Dropout", "The share of outputs silenced at random in each step.", {"ge": 0, "lt": 1},
        group="Network", step=0.1, sweep="0..0.9",
        phrase="dropout {:g}".format, without="no dropout",
    )  # fmt: skip
    residual: bool = field(
        False, "Residual", "Add each layer's input to its output, where they are equally wide.",
        group="Network", sweep=("false", "true"), design=True,
        phrase=lambda _: "skip connections", without="no skip connections",
    )  # fmt: skip
    optimizer: Literal["adam", "sgd", "momentum", "rmsprop", "adamw"] = field(
        "adam", "Optimizer", "How gradients become steps. Momentum is SGD with momentum 0.9.",
        group="Training", phrase=str.capitalize, design=True,
    )  # fmt: skip
    lr: Rate = field(
        0.001, "Learning rate", "The size of each step. Too large, and units die.",
        group="Training", sweep="0.00003..3", log=True, phrase="learning rate {:g}".format,
        stops=(*(float(f"{digit}e{power}") for power in range(-6, 1) for digit in (1, 3)), 10.0),
    )  # fmt: skip
    steps: Whole = field(
        500, "Steps", "How many updates to make.", {"ge": 0, "le": MAX_STEPS},
        group="Training", step=100, sweep="10..2000", log=True,
        phrase="{:,} steps".format, design=True,
    )  # fmt: skip
    batch_size: Whole = field(
        64, "Batch size", "Rows in each step.", {"ge": 1, "le": 1_000_000},
        group="Training", sweep="2..256", log=True,
    )  # fmt: skip
    warmup: Whole = field(
        0, "Warm-up", "Steps over which the learning rate climbs; 0 is off.",
        {"ge": 0, "le": MAX_STEPS}, group="Training", sweep="0..300",
        phrase="{:,} steps of warm-up".format, without="no warm-up",
    )  # fmt: skip
    clip: Number = field(
        0.0, "Clipping", "The largest gradient norm allowed; 0 is off.", {"ge": 0, "le": 1e9},
        group="Training", step=0.1, sweep="0.001..100", log=True,
        phrase="clipping at {:g}".format, without="no clipping",
    )  # fmt: skip
    weight_decay: Number = field(
        0.0, "Weight decay", "Pulls every parameter towards zero; 0 is off.", {"ge": 0, "le": 1e3},
        group="Training", sweep="0.00001..1", log=True,
        phrase="weight decay {:g}".format, without="no weight decay",
    )  # fmt: skip
    events: tuple[Event, ...] = field(
        (), "Events", "Changes in mid-run: a new rate, or a revival.", {"max_length": MAX_EVENTS},
        phrase=lambda _: "no change of rate in mid-run",
    )  # fmt: skip
    seed: Whole = field(
        0, "Seed", "Fixes the split, the starting weights and the batches.", {"ge": 0, "lt": 2**32},
        group="Task", sweep="0..15",
    )  # fmt: skip
    device: str = field(
        "cpu", "Device", "Where to train: cpu or cuda.",
        {"pattern": r"^(cpu|cuda(:[1-9]?[0-9])?)$"}, group="Task", typed=True,
    )  # fmt: skip

    def __init__(self, /, **settings: Any) -> None:
        for name in ("width", "activation"):  # a list gives the depth, unless that is stated
            if isinstance(settings.get(name), list | tuple):
                settings.setdefault("depth", len(settings[name]))
        for name, value in settings.items():  # "Adam" is "adam"
            capitalised = isinstance(value, str) and not value.islower()
            if capitalised and name in Experiment.model_fields and value.lower() in choices(name):
                settings[name] = value.lower()
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("; ".join(map(_explain, error.errors()[:5]))) from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("width", "activation"):
            if isinstance(value := getattr(self, name), tuple) and len(value) != self.depth:
                raise ValueError(f"{name}: lists {len(value)} layers, but depth is {self.depth}")
        if self.norm == "batch" and self.batch_size < 2:
            raise ValueError("batch_size: batch normalisation needs at least 2 rows")
        return self

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width if isinstance(self.width, tuple) else (self.width,) * self.depth

    @property
    def activations(self) -> tuple[str, ...]:
        names = self.activation
        return names if isinstance(names, tuple) else (names,) * self.depth

    @property
    def rate(self) -> float:
        return self.lr

    @property
    def files(self) -> list[str]:
        return [self.dataset] * (self.dataset not in BUILT_IN)

    def replace(self, **changes: Any) -> Self:
        settings = dict(self)
        if any(isinstance(changes.get(name), list | tuple) for name in ("width", "activation")):
            del settings["depth"]
        return type(self)(**settings | changes)

    def settings(self) -> dict[str, Any]:
        return self.model_dump(
            mode="json", exclude_none=True, exclude=None if self.columns else {"columns"}
        )

    def describe(self, without: Collection[str] = ()) -> str:
        """One line, such as "digits, 6×64 ReLU, He, adam 0.001". It names every other setting that
        is not at its default, so different experiments read differently."""

        def words(*parts: tuple[str, str]) -> str:
            return " ".join(text for name, text in parts if text and name not in without)

        shape = "-".join(map(str, self.widths))
        if len(set(self.widths)) == 1:
            shape = f"{self.depth}×{self.widths[0]}"
        if "depth" in without or "width" in without:
            shape = words(("depth", f"{self.depth} layers"), ("width", self.setting("width")))
        rate = f"{self.lr:g}" if "optimizer" not in without else self.setting("lr")
        scale = f"×{self.init_scale:g}" if "init" not in without else self.setting("init_scale")
        parts = [
            words(("dataset", self.value("dataset"))),
            words(("", shape), ("activation", self.value("activation"))),
            words(("init", self.value("init")), ("init_scale", scale * (self.init_scale != 1))),
            words(("bias", self.setting("bias") * (self.bias != 0))),
            words(("optimizer", self.optimizer), ("lr", rate)),
        ]
        named = {"dataset", "depth", "width", "activation", "init", "init_scale", "bias"}
        others = [n for n in SETTINGS if n not in {*named, "optimizer", "lr", *without}]
        unusual = [n for n in others if getattr(self, n) != Experiment.model_fields[n].default]
        return ", ".join(filter(None, [*parts, *map(self.setting, unusual)]))

    def located(self) -> Self:
        if not self.files:
            return self
        return self.replace(dataset=Path(self.dataset).expanduser().absolute())

    def near(self, folder: Path) -> Self:
        beside = folder / self.dataset
        if self.files and beside.exists():
            return self.replace(dataset=beside.absolute())
        return self

    def split(self) -> data.Split:
        """Its training and held-out rows."""
        return data.load(
            self.dataset,
            self.target,
            self.task,
            columns=self.columns,
            normalize=self.normalize,
            seed=self.seed,
        )

    def without_folders(self) -> Self:
        name = PureWindowsPath(self.dataset).name  # which takes either slash
        shadows = name in BUILT_IN and name != self.dataset
        return self.model_copy(update={"dataset": "./" * shadows + name})

    def save(self, path: str | Path) -> None:
        Path(path).expanduser().write_text(self.to_toml(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a TOML file. A data file beside it is found from any working directory."""
        path = Path(path).expanduser()
        try:
            return cls(**_read_toml(path)).near(path.parent)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path.name}: {getattr(error, 'strerror', None) or error}") from None

    @classmethod
    def from_text(cls, settings: Mapping[str, str]) -> Self:
        return cls(**{name: parse_setting(name, text) for name, text in settings.items()})


SETTINGS = Experiment.offered = {
    name: next(entry for entry in own.metadata if isinstance(entry, Setting))
    for name, own in Experiment.model_fields.items()
}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT + 1)
        if len(text) > MAX_TEXT:
            raise InputError(f"an experiment may have {MAX_TEXT:,} characters")
        settings = tomllib.loads(text)
    except UnicodeError:
        raise InputError("TOML must be UTF-8; save it again as that") from None
    except tomllib.TOMLDecodeError as error:  # the line's repr shows any invisible character
        numbers = re.findall(r"at line (\d+)", str(error))[-1:]
        lines = [repr(text.split("\n")[int(number) - 1][:60]) for number in numbers]
        raise InputError(": ".join([str(error), *lines])) from None
    if not settings:
        raise InputError("it holds no settings, such as lr = 0.1")
    return settings


def parse_setting(name: str, text: str) -> Any:
    """One setting from its text. A list is JSON or, for widths and names, has commas."""
    if len(text) > MAX_TEXT:
        raise InputError(f"{name[:40]}: may have {MAX_TEXT:,} characters")
    if name in ("width", "activation", "events", "columns") and text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(f"{name}: {text[:40]!r} is not JSON") from None
    if name == "columns":
        return [part.strip().rpartition("=")[::2] for part in text.split(",") if part.strip()]
    if name in ("width", "activation") and "," in text and "(" not in text:
        return text.split(",")
    return text


def choices(name: str) -> tuple[str, ...]:
    """The named values of a setting, or nothing if it is a number or free text."""
    tables: dict[str, Any] = {"activation": activations.ACTIVATIONS, "init": INITIALISERS}
    named = get_args(Experiment.model_fields[name].annotation)
    return tuple(tables.get(name) or (value for value in named if isinstance(value, str)))


def unknown(name: str) -> str:
    """What to say of a name that is no setting."""
    titled = [n for n, own in SETTINGS.items() if own.title.lower().replace(" ", "_") == name]
    close = difflib.get_close_matches(name, SETTINGS, n=1) or titled
    return f"{name[:40]}: no such setting" + (f"; did you mean {close[0]}?" if close else "")


def _explain(error: Any) -> str:
    place = ".".join(str(part)[:40] for part in error["loc"] if part not in ("one", "many"))
    if error["type"] == "extra_forbidden":
        return unknown(place)
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not place:
        return message
    got = "" if place.startswith("activation") else f" (got {error['input']!r:.40})"
    return f"{place}: {message}{got}"
