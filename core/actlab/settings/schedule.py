"""The steps at which a training takes its frames."""

from functools import lru_cache

import numpy as np

FRAMES = 60
TASK_FRAMES, TASK_VERDICT_FRAMES = 12, 6
VERDICT_FRAMES = 5  # of a run that is only wanted for its verdict
COMPARED_FRAMES = 32  # of a run on the Compare page
FRAME_SECONDS = 0.1  # on a page at the usual pace, which makes a short run last about ten seconds


@lru_cache(maxsize=64)
def frame_steps(steps: int, count: int) -> tuple[int, ...]:
    """About `count` steps from 0 to `steps`. Half are spaced evenly, and half by ratio: units die
    within the first few steps."""
    if steps < count:
        return tuple(range(steps + 1))
    fine = np.geomspace(1, steps + 1, 512) - 1
    progress = np.log1p(fine) / np.log1p(steps) + fine / steps
    chosen = np.interp(np.linspace(0, 2, count), progress, fine).round().astype(int)
    return tuple(np.unique(np.maximum(chosen, np.arange(count))).tolist())


def task_frames(steps: int) -> int:
    """A traced pass costs several steps, so a task gets fewer: 12 up to 2,000 steps."""
    return TASK_FRAMES + round(30 * np.log10(max(steps, 2000) / 2000))


def default_frames(steps: int) -> int:
    """Long runs get more frames, but slowly: 60 up to 10,000 steps, 240 at a million."""
    return FRAMES + round(90 * np.log10(max(steps, 10_000) / 10_000))
