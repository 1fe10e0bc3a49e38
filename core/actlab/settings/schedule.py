"""The steps at which a training takes its frames."""

from functools import lru_cache

import numpy as np

# How many frames a run takes.
FRAMES = 60  # an MLP's run of ordinary length
TASK_FRAMES = 12  # A task gets fewer, since a traced pass costs as much as several steps.
VERDICT_FRAMES = 5  # an MLP's run that is wanted only for its verdict
TASK_VERDICT_FRAMES = 6  # a task's run that is wanted only for its verdict
COMPARED_FRAMES = 32  # a run on the Compare page

# A run of more steps than this gets extra frames, for each tenfold increase in its length.
LONG_RUN_STEPS = 10_000
EXTRA_FRAMES_PER_DECADE = 90
LONG_TASK_STEPS = 2000
EXTRA_TASK_FRAMES_PER_DECADE = 30

FRAME_SECONDS = 0.1  # on a page at the usual pace, which makes a short run last about ten seconds


@lru_cache(maxsize=64)
def frame_steps(steps: int, count: int) -> tuple[int, ...]:
    """Choose about `count` steps from 0 to `steps`, closer together at the start.

    The spacing is half even and half by ratio, since units die within the first few steps.
    """
    if steps < count:
        return tuple(range(steps + 1))
    # Progress is the sum of a logarithmic and a linear measure, so it runs from 0 to 2. It is
    # tabulated here, and then inverted by interpolation at evenly spaced values.
    table_steps = np.geomspace(1, steps + 1, 512) - 1
    table_progress = np.log1p(table_steps) / np.log1p(steps) + table_steps / steps
    chosen = np.interp(np.linspace(0, 2, count), table_progress, table_steps).round().astype(int)
    # The first few would round to the same step, so frame n comes no earlier than step n.
    chosen = np.maximum(chosen, np.arange(count))
    return tuple(np.unique(chosen).tolist())


def default_frames(steps: int) -> int:
    """Return the number of frames for an MLP: 60 up to 10,000 steps, and 240 at a million."""
    return FRAMES + round(EXTRA_FRAMES_PER_DECADE * _decades_beyond(LONG_RUN_STEPS, steps))


def task_frames(steps: int) -> int:
    """Return the number of frames for a task: 12 up to 2,000 steps, and 42 at 20,000."""
    decades = _decades_beyond(LONG_TASK_STEPS, steps)
    return TASK_FRAMES + round(EXTRA_TASK_FRAMES_PER_DECADE * decades)


def _decades_beyond(threshold: int, steps: int) -> float:
    return np.log10(max(steps, threshold) / threshold)
