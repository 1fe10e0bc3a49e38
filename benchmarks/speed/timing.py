"""Timing jobs side by side, and printing the results as a Markdown table."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

ROUNDS = 3
LONG_SECONDS = 10  # a job this long evens out the noise by itself, and runs once


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def side_by_side(jobs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each job's median time. The jobs take turns, so that a busy moment costs them all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            if max(times[name], default=0) < LONG_SECONDS:
                times[name].append(seconds(job))
    return {name: statistics.median(own) for name, own in times.items()}


def against(ratio: float, target: float | None) -> tuple[str, str]:
    """The cells for a ratio of speeds and its target."""
    return f"{ratio:.2f}×", "" if target is None else f"{target:g}×" + ": short" * (ratio < target)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(cells: Iterable[str]) -> None:
    cells = list(cells)
    print()
    row(*cells)
    row(*["---"] * len(cells))


def images(folder: Path, rows: int = 20_000) -> str:
    """A file of 784 inputs and ten classes that a network can learn."""
    random = np.random.default_rng(0)
    y = random.integers(10, size=rows)
    x = random.normal(size=(rows, 784)) + 0.08 * random.normal(size=(10, 784))[y]
    np.savez(folder / "images.npz", x=x.astype(np.float32), y=y)
    return str(folder / "images.npz")
