"""The description of an MLP's run. Its settings are declared in `experiment_fields`."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Self, get_args

from pydantic import ValidationError, model_validator

from actlab import data
from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.settings import activations
from actlab.settings.experiment_fields import ExperimentFields
from actlab.settings.fields import (
    ONE_FOR_ALL,
    ONE_PER_LAYER,
    PER_LAYER_SETTINGS,
    Setting,
    is_per_layer,
)
from actlab.settings.initialisers import INITIALISERS
from actlab.settings.parsing import parse_setting, read_toml

# `Experiment.describe` gives these a short form of their own, and lists the others by title.
HEADLINE_SETTINGS = frozenset(
    {"dataset", "depth", "width", "activation", "init", "init_scale", "bias", "optimizer", "lr"}
)


class Experiment(ExperimentFields):
    """Everything that decides a run. "Depth" counts hidden layers; the output layer is extra."""

    def __init__(self, /, **settings: Any) -> None:
        for name in PER_LAYER_SETTINGS:
            if is_per_layer(settings.get(name)):  # A list gives the depth, unless that is stated.
                settings.setdefault("depth", len(settings[name]))
        settings = {name: _lower_case_if_choice(name, value) for name, value in settings.items()}
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("; ".join(map(_explain, error.errors()[:5]))) from None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name in PER_LAYER_SETTINGS:
            value = getattr(self, name)
            if is_per_layer(value) and len(value) != self.depth:
                raise ValueError(f"{name}: lists {len(value)} layers, but depth is {self.depth}")
        if self.norm == "batch" and self.batch_size < 2:
            raise ValueError("batch_size: batch normalisation needs at least 2 rows")
        return self

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each hidden layer."""
        return self.width if isinstance(self.width, tuple) else (self.width,) * self.depth

    @property
    def activations(self) -> tuple[str, ...]:
        """The activation of each hidden layer."""
        if isinstance(self.activation, tuple):
            return self.activation
        return (self.activation,) * self.depth

    @property
    def rate(self) -> float:
        return self.lr

    @property
    def files(self) -> list[str]:
        return [] if self.dataset in BUILT_IN else [self.dataset]

    def replace(self, **changes: Any) -> Self:
        settings = dict(self)
        if any(is_per_layer(changes.get(name)) for name in PER_LAYER_SETTINGS):
            del settings["depth"]  # The new list gives it.
        return type(self)(**settings | changes)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if not self.columns:
            del settings["columns"]
        return settings

    def describe(self, without: Collection[str] = ()) -> str:
        """Sum up the settings in one line, such as "digits, 6×64 ReLU, He, adam 0.001".

        Every other setting that is not at its default follows, so different experiments read
        differently. The settings in `without` are left out.
        """

        def join(**texts: str) -> str:
            return " ".join(text for name, text in texts.items() if text and name not in without)

        if "depth" in without or "width" in without:
            shape = join(depth=f"{self.depth} layers", width=self.setting("width"))
        elif len(set(self.widths)) == 1:
            shape = f"{self.depth}×{self.widths[0]}"
        else:
            shape = "-".join(map(str, self.widths))
        # A bare number needs its title where the word that it follows is left out.
        lr = self.setting("lr") if "optimizer" in without else f"{self.lr:g}"
        scale = self.setting("init_scale") if "init" in without else f"×{self.init_scale:g}"
        parts = [
            join(dataset=self.value("dataset")),
            join(shape=shape, activation=self.value("activation")),
            join(init=self.value("init"), init_scale="" if self.init_scale == 1 else scale),
            join(bias="" if self.bias == 0 else self.setting("bias")),
            join(optimizer=self.optimizer, lr=lr),
            *self.describe_non_defaults(without=HEADLINE_SETTINGS.union(without)),
        ]
        return ", ".join(part for part in parts if part)

    def located(self) -> Self:
        if not self.files:
            return self
        return self.replace(dataset=Path(self.dataset).expanduser().absolute())

    def near(self, folder: Path) -> Self:
        path = folder / self.dataset
        if self.files and path.exists():
            return self.replace(dataset=path.absolute())
        return self

    def without_folders(self) -> Self:
        name = PureWindowsPath(self.dataset).name  # A Windows path takes either kind of slash.
        if self.files and name in BUILT_IN:  # A file called "digits" must not become that set.
            name = f"./{name}"
        return self.model_copy(update={"dataset": name})

    def split(self) -> data.Split:
        """Load its training and validation examples."""
        return data.load(
            self.dataset,
            self.target,
            self.task,
            columns=self.columns,
            normalize=self.normalize,
            seed=self.seed,
        )

    def save(self, path: str | Path) -> None:
        """Write the settings as a TOML file."""
        Path(path).expanduser().write_text(self.to_toml(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a TOML file. A data file beside it is found from any working directory."""
        path = Path(path).expanduser()
        try:
            return cls(**read_toml(path)).near(path.parent)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path.name}: {getattr(error, 'strerror', None) or error}") from None

    @classmethod
    def from_text(cls, settings: Mapping[str, str]) -> Self:
        """Read settings as they stand in a link or on the command line. This undoes `to_text`."""
        return cls(**{name: parse_setting(name, text) for name, text in settings.items()})


SETTINGS = {
    name: next(entry for entry in field.metadata if isinstance(entry, Setting))
    for name, field in Experiment.model_fields.items()
}
Experiment.offered = SETTINGS


def choices(name: str) -> tuple[str, ...]:
    """List the named values of a setting. A number or a free text has none."""
    if name == "activation":
        return tuple(activations.ACTIVATIONS)
    if name == "init":
        return tuple(INITIALISERS)
    type_arguments = get_args(Experiment.model_fields[name].annotation)  # a Literal's are strings
    return tuple(argument for argument in type_arguments if isinstance(argument, str))


def unknown_setting_message(name: str) -> str:
    """Word the error for a name that is no setting, with a suggestion if there is one."""
    suggestions = difflib.get_close_matches(name, SETTINGS, n=1)
    for other_name, setting in SETTINGS.items():
        if setting.title.lower().replace(" ", "_") == name:  # as "learning_rate" is for lr
            suggestions.append(other_name)
    message = f"{name[:40]}: no such setting"
    return f"{message}; did you mean {suggestions[0]}?" if suggestions else message


def _lower_case_if_choice(name: str, value: Any) -> Any:
    """Accept "Adam" for "adam", and leave free text such as a column's name alone."""
    is_capitalised = isinstance(value, str) and not value.islower()
    if is_capitalised and name in SETTINGS and value.lower() in choices(name):
        return value.lower()
    return value


def _explain(error: Any) -> str:
    """Word one of pydantic's errors as "setting: what is wrong (got value)"."""
    path = [part for part in error["loc"] if part not in (ONE_FOR_ALL, ONE_PER_LAYER)]
    place = ".".join(str(part)[:40] for part in path)
    if error["type"] == "extra_forbidden":
        return unknown_setting_message(place)
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not place:  # The message is from `_check_consistency`, and names its setting.
        return message
    if place.startswith("activation"):  # The message quotes the text already.
        return f"{place}: {message}"
    return f"{place}: {message} (got {error['input']!r:.40})"
