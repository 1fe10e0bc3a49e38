"""A `Task` without its code: its name, and what is changed in it. Nothing here needs torch."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from actlab.errors import InputError
from actlab.settings.base import Settings
from actlab.settings.experiment import SETTINGS, Experiment, unknown
from actlab.settings.fields import Event, Setting
from actlab.settings.labels import NETWORKS, label

STEPS = 300
BUILT_IN_RATE = 0.003
FOUND = ("version", "written_lr")  # in the code, so a link has no say in them
UNFREEZE = Setting(
    "Unfreeze", "Train every parameter, also those that are frozen or not in the optimizer.",
    group="Network", sweep=("false", "true"), phrase=lambda _: "every layer trained",
)  # fmt: skip


class TaskSettings(Settings):
    """A change has the name and range that it has in `Experiment`. None is "as written"."""

    network: str  # one of NETWORKS, the file of `actlab --task`, or the model's class
    version: str = ""  # of that file
    written_lr: float = BUILT_IN_RATE
    normalize: bool | None = None
    activation: str | None = None
    leak: float | None = None
    output: str | None = None
    loss: str | None = None
    init: str | None = None
    init_scale: float | None = None
    bias: float | None = None
    norm: str | None = None
    dropout: float | None = None
    unfreeze: bool | None = None
    optimizer: str | None = None
    lr: float | None = None
    steps: int = STEPS
    batch_size: int | None = None
    warmup: int | None = None
    clip: float | None = None
    weight_decay: float | None = None
    events: tuple[Event, ...] = ()
    seed: int = 0
    device: str | None = None

    def __init__(self, /, **settings: Any) -> None:
        for name in (name for name in settings if name not in TaskSettings.model_fields):
            fixed = f"{name}: cannot be changed in a Task, whose code decides it"
            raise InputError(fixed if name in SETTINGS else unknown(name))
        if isinstance(settings.get("activation"), list | tuple):
            raise InputError("activation: a Task takes one for all its hidden layers")
        if str(settings.get("unfreeze")).lower() not in ("true", "false", "none"):
            raise InputError("unfreeze: should be true or false")
        given = {name: value for name, value in settings.items() if value is not None}
        checked = Experiment(**{name: value for name, value in given.items() if name in SETTINGS})
        super().__init__(**{name: getattr(checked, name, given[name]) for name in given})

    @property
    def rate(self) -> float:
        return self.written_lr if self.lr is None else self.lr

    @property
    def changes(self) -> dict[str, Any]:
        """Those that are not as written."""
        own = ((name, getattr(self, name)) for name in CHANGES)
        return {name: value for name, value in own if value is not None}

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=dict(TaskSettings(**dict(self) | changes)))

    def describe(self, without: Collection[str] = ()) -> str:
        """Such as "CNN, learning rate 0.1"."""
        fields = TaskSettings.model_fields
        unusual = (n for n in self.offered if getattr(self, n) != fields[n].default)
        parts = [self.setting(name) for name in unusual if name not in without]
        return ", ".join([label("network", self.network), *parts])

    def to_text(self) -> dict[str, str]:
        return {name: text for name, text in super().to_text().items() if name not in FOUND}


TaskSettings.offered = {
    name: own
    for name, own in (SETTINGS | {"unfreeze": UNFREEZE}).items()
    if name in TaskSettings.model_fields
}
CHANGES = [name for name in TaskSettings.offered if TaskSettings.model_fields[name].default is None]
BUILT_IN_TASKS = {name: TaskSettings(network=name) for name in NETWORKS if name != "mlp"}

AnySettings = Experiment | TaskSettings


def version_of(file: Path) -> str:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except OSError:  # loading it says why
        return ""


def from_settings(settings: Mapping[str, Any]) -> AnySettings:
    """The inverse of `settings()`."""
    return TaskSettings(**settings) if "network" in settings else Experiment(**settings)
