"""When frames are taken: close together early, where units die within a few steps."""

from functools import lru_cache

import numpy as np

FRAMES = 60
AFTER_EVENT = (0, 1, 2, 4, 8, 16)  # a change in mid-run acts as fast as a bad start


@lru_cache(maxsize=64)
def frame_steps(steps: int, count: int) -> tuple[int, ...]:
    """About `count` steps from 0 to `steps`, half spaced by ratio and half evenly."""
    if steps < count:
        return tuple(range(steps + 1))
    fine = np.geomspace(1, steps + 1, 512) - 1
    progress = np.log1p(fine) / np.log1p(steps) + fine / steps
    chosen = np.interp(np.linspace(0, 2, count), progress, fine).round().astype(int)
    return tuple(np.unique(np.maximum(chosen, np.arange(count))).tolist())


def default_count(steps: int) -> int:
    """Long runs get more frames, but slowly: 60 up to 10,000 steps, 240 at a million."""
    return FRAMES + round(90 * np.log10(max(steps, 10_000) / 10_000))
