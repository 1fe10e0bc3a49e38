"""The one-click scenarios, which are read from the files in assets/scenarios.

To add one, add a file named POSITION-KEY.toml. It needs the fields of `Scenario`, with the settings
that differ from the defaults in an [experiment] table. A test trains it on five seeds.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from actlab import resources
from actlab.settings.task import AnySettings, from_settings


@dataclass(frozen=True)
class Scenario:
    """An experiment that shows one thing, and what to look for in it."""

    title: str  # at most three words, to fit on a button
    look_for: str
    verdict: str  # the verdict that the run ends with
    experiment: AnySettings


def _read_scenario(path: Path) -> Scenario:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    fields["experiment"] = from_settings(fields["experiment"])
    return Scenario(**fields)


def _read_all_scenarios() -> dict[str, Scenario]:
    scenarios = {}
    for path in sorted((resources.folder("assets") / "scenarios").glob("*.toml")):
        _position, _, key = path.stem.partition("-")
        scenarios[key] = _read_scenario(path)
    return scenarios


SCENARIOS = _read_all_scenarios()
