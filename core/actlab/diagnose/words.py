"""Layers and figures as they read in a sentence."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

LISTED = 4


def layers(names: Sequence[int | str]) -> str:
    """Such as "layer 3", "layers 2 to 6" or "layers fc1 and fc2"."""
    if len(names) == 1:
        return f"layer {names[0]}"
    if all(isinstance(name, int) for name in names):
        names = numbers = sorted(cast(Sequence[int], names))
        if len(numbers) > 2 and all(b - a == 1 for a, b in pairwise(numbers)):
            return f"layers {numbers[0]} to {numbers[-1]}"
    shown = [str(name) for name in names]
    if len(shown) > LISTED:
        shown[LISTED - 1 :] = [f"{len(shown) - LISTED + 1} more"]
    return f"layers {', '.join(shown[:-1])} and {shown[-1]}"


def figure(value: float) -> str:
    """Two or three digits, with an exponent only where it is shorter."""
    if 100 <= abs(value) < 1e6:
        return f"{float(f'{value:.3g}'):,.0f}"
    digits = 3 if 10 <= abs(value) < 99.9 else 2
    return f"{value + 0.0:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def times(excess: float) -> str:
    return f"{figure(excess)} times a constant guess's"


def between(start: int, end: int) -> str:
    return f"at step {end:,}" if end - start <= 1 else f"between steps {start:,} and {end:,}"


def opening(message: str, sentences: int) -> str:
    """The first few sentences."""
    return ". ".join(message.split(". ")[:sentences]).removesuffix(".") + "."
