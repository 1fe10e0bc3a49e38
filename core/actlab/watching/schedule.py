"""Which steps are sampled, in a run whose length nobody knows."""

import math
from typing import NamedTuple

EVERY_STEP = 4  # units die within a few steps, so each of the first has a frame
WINDOW_ROWS = 256
WINDOW_STEPS = range(2, 33)
PATIENCE = 10.0  # seconds that a page may wait for a frame, early in a run


class Plan(NamedTuple):
    start: int  # the first step of the next window
    due: int  # its last, where the frame is taken


def after(step: int, rows_per_step: float, elapsed: float, planned: int | None) -> Plan:
    """Gaps double, then grow with the root of the step, and at last are a hundredth of it: 18
    frames in 2,000 steps and 210 in a million. Slow steps get more, to keep a page moving."""
    length = math.ceil(WINDOW_ROWS / max(rows_per_step, 1))
    length = min(max(length, WINDOW_STEPS[0]), WINDOW_STEPS[-1])
    gap = 1.0 if step < EVERY_STEP else min(step, max(10 * math.sqrt(step), step / 100))
    steps_in_time = max(PATIENCE, elapsed / 30) * (step + 1) / max(elapsed, 1e-9)
    due = step + int(min(gap, max(steps_in_time, 25 * length)))
    if planned and step < planned - 1:
        due = min(due, planned - 1)
    return Plan(max(step + 1, due - length + 1), due)
