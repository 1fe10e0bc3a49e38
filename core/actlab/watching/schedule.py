"""Which steps to sample, in a run whose length nobody knows."""

import math
import time
from typing import NamedTuple

from actlab.capture.passes import Detail
from actlab.probe.window import RANK_EVERY, WINDOW_ROWS, WINDOW_STEPS, ShortWindowDetail

EVERY_STEP = 4  # units die within a few steps, so each of the first has a frame
PATIENCE = 10.0  # seconds that a page may wait for a frame, early in a run
BATCH_GAP = 31  # steps between the batches that are kept, once a run is under way


class Plan(NamedTuple):
    """The steps of one window."""

    start: int  # the first step of the next window
    due: int  # its last, where the frame is taken
    cut_short: bool = True  # whether it has fewer steps than it takes to get the usual rows


def plan_after(
    step: int, rows_per_step: float, elapsed: float, planned: int | None, every: int | None = None
) -> Plan:
    """Gaps double, then grow with the root of the step, and at last are a hundredth of it: 18
    frames in 2,000 steps and 210 in a million. Slow steps get more, to keep a page moving."""
    length = math.ceil(WINDOW_ROWS / max(rows_per_step, 1))
    length = min(max(length, WINDOW_STEPS[0]), WINDOW_STEPS[-1])
    gap = 1.0 if step < EVERY_STEP else min(step, max(10 * math.sqrt(step), step / 100))
    steps_in_time = max(PATIENCE, elapsed / 30) * (step + 1) / max(elapsed, 1e-9)
    due = step + int(min(gap, max(steps_in_time, 25 * length)))
    if every:
        due = step + every - step % every
    if planned and step < planned - 1:
        due = min(due, planned - 1)
    return Plan(max(step + 1, due - length + 1), due, cut_short=due - step < length)


class Schedule:
    """What is done in each step, in a run of `planned` steps if that is known.

    Between windows, a batch is kept now and then, so that the last frame has fresh ones.
    """

    def __init__(self, planned: int | None, every: int | None) -> None:
        self.plan, self._every = Plan(0, 0), every
        self.windows = 0  # that have been closed
        self._planned, self._started = planned or 0, time.monotonic()
        self._next_batch = self._changed = 0

    @property
    def next_sampled(self) -> int:
        return min(self.plan.start, self.plan.due - 1, self._next_batch)

    def detail(self, step: int) -> Detail | None:
        """What to trace in the coming step, if anything."""
        if step < self.next_sampled:
            return None
        gap = max(min((step - self._changed) // 8, BATCH_GAP), step // 256) | 1
        self._next_batch = step + gap  # an odd gap does not fall in with a cycle of batches
        if step < self._planned:
            self._next_batch = max(self._planned - BATCH_GAP // 2, step + 1)
        due = step >= self.plan.due
        is_last = self.plan.due == self._planned - 1
        kind = ShortWindowDetail if self.plan.cut_short and not is_last else Detail
        return kind(
            due,
            due and self.windows % RANK_EVERY == 0 and not 0 < step < 50,
            step >= self.plan.start,
        )

    def note_change(self, step: int) -> None:
        """The data may have changed, so fresh batches are wanted."""
        if step - self._changed > 2 * BATCH_GAP and step >= self._planned:
            self._next_batch = self._changed = step

    def precedes_frame(self, step: int) -> bool:
        """Whether the update that follows this step is the last before a frame."""
        return step + 1 in (self.plan.due, self._planned) or step < EVERY_STEP

    def next_plan(self, step: int, rows: int) -> Plan:
        """After a window that ended at `step`, with so many rows."""
        self.windows += 1
        rows_per_step = rows / max(1, step - self.plan.start + 1)
        return plan_after(
            step, rows_per_step, time.monotonic() - self._started, self._planned, self._every
        )
