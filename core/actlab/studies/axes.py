"""The values of a setting to vary, as people type them: "relu, tanh", "0.001..1" or "1..9/5"."""

import re
from typing import Any

import numpy as np

from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.experiment import choices

COUNT = 16  # values in a range, unless it says otherwise
MAX_COUNT = 10_000
BY_RATIO = {"lr", "init_scale", "width", "batch_size", "steps", "weight_decay", "clip", "leak"}
WHOLE = {"depth", "width", "batch_size", "steps", "warmup", "seed"}

RANGES = {
    "lr": "0.00003..3",
    "init_scale": "0.03..30",
    "bias": "-3..1.5",
    "depth": "1..16",
    "width": "2..128",
    "leak": "0.001..0.5",
    "dropout": "0..0.9",
    "weight_decay": "0.00001..1",
    "clip": "0.001..100",
    "warmup": "0..300",
    "batch_size": "2..256",
    "steps": "10..2000",
    "seed": "0..15",
}
NAMED = {
    **{
        name: choices(name)
        for name in ("activation", "init", "optimizer", "norm", "output", "loss")
    },
    "dataset": tuple(BUILT_IN),
    "normalize": ("true", "false"),
    "residual": ("false", "true"),
}


def usual(name: str, count: int = COUNT) -> str:
    """Values worth trying, as text."""
    return ", ".join(NAMED[name]) if name in NAMED else f"{RANGES[name]}/{count}"


def parse_values(name: str, text: str) -> list[Any]:
    """Values between commas, or a range: spaced by ratio for rates and sizes, else evenly."""
    if name in RANGES and (
        match := re.fullmatch(r"([^/]+?)\.\.([^/]+)(?:/\s*(\d{1,9})\s*)?", text)
    ):
        try:
            low, high = float(match[1]), float(match[2])
        except ValueError:
            raise InputError(f"{name}: write a range as LOW..HIGH or LOW..HIGH/COUNT") from None
        return _range(name, low, high, int(match[3] or COUNT))
    values, depth = [""], 0
    for character in text:  # a comma inside brackets belongs to a formula or a list
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return list(dict.fromkeys(value.strip() for value in values if value.strip()))


def _range(name: str, low: float, high: float, count: int) -> list[Any]:
    if not (1 <= count <= MAX_COUNT and abs(low) + abs(high) < 1e18):
        raise InputError(f"{name}: a range needs finite ends and 1 to {MAX_COUNT:,} values")
    space = np.geomspace if name in BY_RATIO and min(low, high) > 0 else np.linspace
    exact = space(low, high, count)
    if name in WHOLE:
        return list(dict.fromkeys(round(value) for value in exact))
    for digits in range(2, 17):  # as few as keep the values apart
        inner = [float(f"{round(value, 15):.{digits}g}") for value in exact[1:-1]]
        values = list(dict.fromkeys([low, *inner, high][:count]))
        if len(values) == count:
            break
    return values


def show(value: Any) -> str:
    """A setting's value as a label."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return "-".join(map(show, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)
