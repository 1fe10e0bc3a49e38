"""What the settings of an `Experiment` and of a `Task` have in common."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import tomli_w
from pydantic import BaseModel, ConfigDict

from actlab.settings.fields import Event, Setting
from actlab.settings.labels import label


class Settings(BaseModel):
    """Frozen and checked. `train`, the studies and the pages take either kind."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    offered: ClassVar[dict[str, Setting]]  # how each is labelled and swept
    if TYPE_CHECKING:
        events: tuple[Event, ...]
        seed: int
        steps: int

    @property
    def rate(self) -> float:
        """The learning rate at the start."""
        raise NotImplementedError

    @property
    def files(self) -> list[str]:
        """The user's data file, if it reads one."""
        return []

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        raise NotImplementedError

    def describe(self, without: Collection[str] = ()) -> str:
        """One line, in which different settings read differently."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Every setting that has a value, as plain numbers, text and lists."""
        return self.model_dump(mode="json", exclude_none=True)

    def with_event(self, event: Event) -> Self:
        """With one more event. It is merged into any other of the same step."""
        changes: dict[str, Any] = {}
        for own in (*self.events, event):
            changes |= own.model_dump(exclude_defaults=True) if own.step == event.step else {}
        events = [*(own for own in self.events if own.step != event.step), Event(**changes)]
        return self.replace(events=sorted(events, key=lambda own: own.step))

    def rate_at(self, step: int) -> float:
        """The learning rate from a step on, warm-up aside."""
        past = sorted((own for own in self.events if own.step <= step), key=lambda own: own.step)
        return [self.rate, *(own.lr for own in past if own.lr is not None)][-1]

    def value(self, name: str) -> str:
        """One setting's value, as it is shown."""
        return label(name, getattr(self, name))

    def setting(self, name: str) -> str:
        """One setting in words, such as "learning rate 0.1"."""
        if name == "events":
            return self.value(name) or "no change in mid-run"
        return f"{self.offered[name].title.lower()} {self.value(name)}"

    def located(self) -> Self:
        """With any data file's full path, which other processes and later days can still follow."""
        return self

    def near(self, folder: Path) -> Self:
        """With any data file's full path, if that file is in this folder."""
        return self

    def without_folders(self) -> Self:
        """For links and reports, which others see: a data file keeps only its name."""
        return self

    def to_toml(self) -> str:
        return tomli_w.dumps(self.settings())

    def to_text(self) -> dict[str, str]:
        """Every setting as text, as it stands in a link or on the command line."""
        return {
            name: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            for name, value in self.settings().items()
        }
