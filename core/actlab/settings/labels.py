"""The values of settings, as they are shown."""

from pathlib import PureWindowsPath
from typing import Any

from actlab.settings import activations
from actlab.settings.initialisers import INITIALISERS

NETWORKS = {"mlp": "MLP", "cnn": "CNN", "transformer": "Transformer"}
AS_WRITTEN = "as written"
EVENTS_NAMED = 3  # the latest


def show(value: Any) -> str:
    """A setting's value as a label."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return "-".join(map(show, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def label(name: str, value: Any) -> str:
    """A setting's value under its proper name, where it has one."""
    if value is None and name != "target":
        return AS_WRITTEN
    if name == "network":
        return NETWORKS.get(value, value)
    if name == "activation":
        names = [value] if isinstance(value, str) else value
        return "/".join(map(activations.label, names[:1] if len(set(names)) == 1 else names))
    if name == "columns":
        return ", ".join(f"{column}={use}" for column, use in value)
    if name == "events":
        named = [f"{event.label} at step {event.step:,}" for event in value[-EVENTS_NAMED:]]
        earlier = len(value) - len(named)
        return ", ".join([f"{earlier} earlier in mid-run"] * (earlier > 0) + named)
    if name == "init" and value in INITIALISERS:
        return INITIALISERS[value].label
    return PureWindowsPath(value).name if name == "dataset" else show(value)
