"""What the fields of `Experiment` are made of: their types and limits, and how each is offered."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
)

from actlab import data
from actlab.settings import activations
from actlab.settings.initialisers import INITIALISERS

MAX_DEPTH = 200  # hidden layers
MAX_WIDTH = 8192  # units in one layer
MAX_STEPS = 100_000_000
MAX_EVENTS = 200  # changes in the course of one run
SEED_COUNT = 2**32  # Seeds go from 0 to one less than this.

# These settings take one value for all the layers, or a list with a value for each.
PER_LAYER_SETTINGS = ("width", "activation")
# pydantic's tags for those two forms. With them it reports only the error of the form given.
ONE_FOR_ALL = "one"
ONE_PER_LAYER = "many"


def is_per_layer(value: Any) -> bool:
    """Say whether a setting is given as a list, with a value for each layer."""
    return isinstance(value, list | tuple)


def _form_of(value: Any) -> str:
    return ONE_PER_LAYER if is_per_layer(value) else ONE_FOR_ALL


def _refuse_boolean(value: Any) -> Any:
    """pydantic would otherwise take True for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _check_init(name: str) -> str:
    if name not in INITIALISERS:
        raise ValueError(f"should be one of {', '.join(INITIALISERS)}")
    return name


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
Number = Annotated[float, BeforeValidator(_refuse_boolean)]
LearningRate = Annotated[Number, Field(ge=0, le=1e6)]
Width = Annotated[Integer, Field(ge=1, le=MAX_WIDTH)]
ActivationName = Annotated[str, AfterValidator(activations.check)]  # or a formula
InitName = Annotated[str, AfterValidator(_check_init)]
PathText = Annotated[str, BeforeValidator(_path_as_text)]
# Held as pairs, so that an experiment can be hashed, and written out as a mapping.
ColumnUses = Annotated[
    data.UsePairs, BeforeValidator(data.check_uses), PlainSerializer(lambda pairs: dict(pairs))
]
Widths = Annotated[
    Annotated[Width, Tag(ONE_FOR_ALL)] | Annotated[tuple[Width, ...], Tag(ONE_PER_LAYER)],
    Discriminator(_form_of),
]
ActivationNames = Annotated[
    Annotated[ActivationName, Tag(ONE_FOR_ALL)]
    | Annotated[tuple[ActivationName, ...], Tag(ONE_PER_LAYER)],
    Discriminator(_form_of),
]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """How one setting is labelled, offered on the pages, swept, and worded in a fix."""

    title: str  # the label of its control. In lower case it also names the setting in sentences.
    help: str  # a sentence for the command line's help, and for the control's tooltip

    # Its control in the Lab. That is a slider if there are `stops`, a toggle for a boolean, a menu
    # for named values, and otherwise a box.
    group: str = ""  # "Task", "Network" or "Training". Without a group there is no control.
    tooltip: str = ""  # Markdown, where the control needs more than `help`
    typed: bool = False  # whether the user can type text, which `parse_setting` then reads
    stops: tuple[float, ...] = ()  # the positions of its slider
    step: float = 0  # the increment of its number box, if that is not 1 or 0.01

    # The values that the studies suggest: a range such as "0..300", or names. A setting whose type
    # is a `Literal` needs none.
    sweep: str | tuple[str, ...] = ()
    log_spaced: bool = False  # whether the values of a range are spaced by ratio

    # How a fix that changes it is worded and ranked.
    phrase: Callable[[Any], str] = str  # words for a new value, such as "dropout 0.1"
    without: str = ""  # words for turning it off, such as "no dropout"
    design: bool = False  # whether a change makes another network, and is no mere tuning


def setting_field(default: Any, *, limits: Mapping[str, Any] | None = None, **offer: Any) -> Any:
    """Declare a field of `Experiment`.

    `limits` are constraints for pydantic's `Field`, such as {"ge": 0}. The other keywords are
    those of `Setting`, which is kept in the field's metadata.
    """
    setting = Setting(**offer)
    field = Field(default, title=setting.title, description=setting.help, **(limits or {}))
    field.metadata.append(setting)
    return field


class Event(BaseModel):
    """A change in mid-run, which is made once `step` updates are done."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    step: Integer = Field(ge=0, le=MAX_STEPS)
    lr: LearningRate | None = None  # the learning rate from here on
    revive: bool = False  # whether to recycle the dead and dormant units now
    # The steps between revivals from here on. 0 ends them.
    revive_every: Integer | None = Field(None, ge=0, le=MAX_STEPS)

    @property
    def label(self) -> str:
        """The change in a few words, such as "rate 0.1, revived"."""
        parts = []
        if self.lr is not None:
            parts.append(f"rate {self.lr:g}")
        if self.revive_every == 0:
            parts.append("revive off")
        elif self.revive_every is not None:
            parts.append(f"revive every {self.revive_every}")
        if self.revive:
            parts.append("revived")
        return ", ".join(parts)
