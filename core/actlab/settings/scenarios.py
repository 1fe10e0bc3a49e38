"""The one-click scenarios. A new one is one file in assets/scenarios, named PLACE-KEY.toml."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from actlab import resources
from actlab.settings.task import AnySettings, from_settings


@dataclass(frozen=True)
class Scenario:
    """An experiment that shows one thing, and what to look for in it."""

    title: str
    look_for: str
    verdict: str  # the one that it ends with
    experiment: AnySettings


def _read(path: Path) -> Scenario:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    fields["experiment"] = from_settings(fields["experiment"])
    return Scenario(**fields)


SCENARIOS = {
    path.stem.partition("-")[2]: _read(path)
    for path in sorted((resources.folder("assets") / "scenarios").glob("*.toml"))
}
