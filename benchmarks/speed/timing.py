"""Timing jobs side by side, and printing the results as a Markdown table."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

ROUNDS = 3  # times that each job runs
LONG_SECONDS = 10  # a job this long evens out the noise by itself, and runs once


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def side_by_side(jobs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Returns each job's median time. They take turns, so a busy moment costs them all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            if max(times[name], default=0) < LONG_SECONDS:
                times[name].append(seconds(job))
    return {name: statistics.median(samples) for name, samples in times.items()}


def against(ratio: float, target: float | None) -> tuple[str, str]:
    """Returns the table's cells for a ratio of speeds and for its target."""
    if target is None:
        return f"{ratio:.2f}×", ""
    shortfall = ": short" if ratio < target else ""
    return f"{ratio:.2f}×", f"{target:g}×{shortfall}"


def row(*cells: object) -> None:
    """Prints one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(cells: Iterable[str]) -> None:
    """Starts a new Markdown table."""
    cells = list(cells)
    print()
    row(*cells)
    row(*["---"] * len(cells))


def images(folder: Path, rows: int = 20_000) -> str:
    """Writes a learnable data set of 784 inputs and ten classes, and returns its path."""
    random = np.random.default_rng(0)
    y = random.integers(10, size=rows)
    x = random.normal(size=(rows, 784)) + 0.08 * random.normal(size=(10, 784))[y]
    np.savez(folder / "images.npz", x=x.astype(np.float32), y=y)
    return str(folder / "images.npz")
