"""What the fields of `Experiment` are made of: their types and limits, and how each is offered."""

import os
from collections.abc import Callable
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

MAX_DEPTH = 200
MAX_WIDTH = 8192
MAX_STEPS = 100_000_000
MAX_EVENTS = 200


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _known_init(name: str) -> str:
    if name not in INITIALISERS:
        raise ValueError(f"should be one of {', '.join(INITIALISERS)}")
    return name


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: Any) -> str:
    return "many" if isinstance(value, list | tuple) else "one"


Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Rate = Annotated[Number, Field(ge=0, le=1e6)]
Width = Annotated[Whole, Field(ge=1, le=MAX_WIDTH)]
ActivationName = Annotated[str, AfterValidator(activations.check)]
ColumnUses = Annotated[
    data.UsePairs, BeforeValidator(data.check_uses), PlainSerializer(lambda own: dict(own))
]
InitName = Annotated[str, AfterValidator(_known_init)]
PathText = Annotated[str, BeforeValidator(_as_text)]
Widths = Annotated[
    Annotated[Width, Tag("one")] | Annotated[tuple[Width, ...], Tag("many")],
    Discriminator(_one_or_many),
]
ActivationNames = Annotated[
    Annotated[ActivationName, Tag("one")] | Annotated[tuple[ActivationName, ...], Tag("many")],
    Discriminator(_one_or_many),
]


@dataclass(frozen=True)
class Setting:
    """How a field of `Experiment` is labelled, offered, swept and worded in a fix."""

    title: str
    help: str
    group: str = ""  # the heading that its control stands under; without one it has no control
    tooltip: str = ""  # Markdown for the control, where that needs more than `help`
    typed: bool = False  # whether its control holds text
    stops: tuple[float, ...] = ()  # of its slider
    step: float = 0  # of its number box, if not 1 or 0.01
    sweep: str | tuple[str, ...] = ()  # values worth trying: a range, or names besides its choices
    log: bool = False  # whether a range is spaced by ratio
    phrase: Callable[[Any], str] = str  # a fix that sets it, in words
    without: str = ""  # the same for a fix that turns it off
    design: bool = False  # whether changing it makes another network, and is no mere tuning


def field(default: Any, title: str, help: str, limits: Any = None, **display: Any) -> Any:
    made = Field(default, title=title, description=help, **limits or {})
    made.metadata.append(Setting(title, help, **display))
    return made


class Event(BaseModel):
    """A change made once `step` updates are done."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    step: Whole = Field(ge=0, le=MAX_STEPS)
    lr: Rate | None = None  # the learning rate from here on
    revive: bool = False  # recycle the dead and dormant units now
    revive_every: Whole | None = Field(None, ge=0, le=MAX_STEPS)  # from here on; 0 ends it

    @property
    def label(self) -> str:
        parts = [] if self.lr is None else [f"rate {self.lr:g}"]
        if self.revive_every is not None:
            parts.append(f"revive every {self.revive_every}" if self.revive_every else "revive off")
        return ", ".join(parts + ["revived"] * self.revive)
