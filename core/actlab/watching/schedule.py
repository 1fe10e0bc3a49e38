"""Decides which steps to sample, in a run whose length may be unknown."""

import math
import time
from typing import NamedTuple

from actlab.capture.passes import Detail
from actlab.probe.window import RANK_EVERY, WINDOW_ROWS, WINDOW_STEPS, ShortWindowDetail

EVERY_STEP_UNTIL = 4  # units die within a few steps, so each step up to this one has a frame
# After that, the gap from one frame to the next doubles, until one of these gives a smaller gap.
GAP_PER_ROOT_STEP = 10  # times the square root of the step
GAP_DIVISOR = 100  # and once it is the larger, the step divided by this

# Slow steps get more frames than that, to keep a page moving.
MAX_WAIT_SECONDS = 10.0  # for a frame, early in a run
WAIT_DIVISOR = 30  # later, the wait may be the time so far divided by this
MIN_GAP_IN_WINDOWS = 25  # but never so many frames that over 1 step in 25 is traced for this

RANK_FROM_STEP = 50  # the crowded frames between step 0 and this one leave out the costly rank

# Between windows a batch is kept now and then, so that the last frame has fresh ones.
BATCH_GAP = 31  # steps between those batches, once a run is under way
BATCH_GAP_RAMP = 8  # until then, the gap is the steps since the data last changed over this
BATCH_GAP_DIVISOR = 256  # in a long run, the gap is at least the step divided by this


class Plan(NamedTuple):
    """The steps of the next window."""

    start: int  # its first step
    due: int  # its last step, where the frame is taken
    cut_short: bool = True  # whether it has fewer steps than it takes to get the usual rows


def plan_after(
    step: int, rows_per_step: float, elapsed: float, planned: int | None, every: int | None = None
) -> Plan:
    """Plan the window that follows a frame at `step`, which came `elapsed` seconds into the run.

    `planned` is the run's length and `every` the user's gap between frames, if they were given.
    Without `every`, there are 18 frames in 2,000 quick steps, and 210 in a million.
    """
    length = math.ceil(WINDOW_ROWS / max(rows_per_step, 1))
    length = min(max(length, WINDOW_STEPS[0]), WINDOW_STEPS[-1])
    gap = every - step % every if every else _gap_after(step, length, elapsed)
    due = step + gap
    if planned and step < planned - 1:
        due = min(due, planned - 1)
    start = due - length + 1
    return Plan(start=max(start, step + 1), due=due, cut_short=start <= step)


def _gap_after(step: int, window_length: int, elapsed: float) -> int:
    """Return the steps from a frame to the next."""
    if step < EVERY_STEP_UNTIL:
        return 1
    gap_by_steps = min(step, max(GAP_PER_ROOT_STEP * math.sqrt(step), step / GAP_DIVISOR))
    longest_wait = max(MAX_WAIT_SECONDS, elapsed / WAIT_DIVISOR)
    steps_in_that_time = longest_wait * (step + 1) / max(elapsed, 1e-9)
    gap_by_time = max(steps_in_that_time, MIN_GAP_IN_WINDOWS * window_length)
    return int(min(gap_by_steps, gap_by_time))


class Schedule:
    """Says what to trace in each step, in a run of `planned` steps if that is known.

    A step is traced if it lies in the window of `plan`, or comes right before the frame, whose
    `update_ratio` is that of the update before it. Now and then another step is traced only to keep
    its batch. The owner sets `plan`: to what `next_plan` returns, or to bring a frame forward.
    """

    def __init__(self, planned: int | None, every: int | None) -> None:
        self.plan = Plan(start=0, due=0)
        self.windows = 0  # how many have been closed
        self._planned = planned or 0
        self._every = every
        self._started = time.monotonic()
        self._next_batch_step = 0
        self._data_change_step = 0

    @property
    def next_sampled(self) -> int:
        """The next step in which anything is traced."""
        return min(self.plan.start, self.plan.due - 1, self._next_batch_step)

    def detail(self, step: int) -> Detail | None:
        """Return what to trace in the coming step, if anything. Asking moves the schedule on."""
        if step < self.next_sampled:
            return None
        self._next_batch_step = self._batch_step_after(step)
        is_due = step >= self.plan.due
        has_rank = self.windows % RANK_EVERY == 0 and (step == 0 or step >= RANK_FROM_STEP)
        ends_run = self.plan.due == self._planned - 1  # the last frame always counts dead units
        detail_class = ShortWindowDetail if self.plan.cut_short and not ends_run else Detail
        return detail_class(
            gradients=is_due, rank=is_due and has_rank, layers=step >= self.plan.start
        )

    def note_change(self, step: int) -> None:
        """Note that the data may have changed, so that fresh batches are kept soon."""
        changed_lately = step - self._data_change_step <= 2 * BATCH_GAP
        end_is_known = step < self._planned  # its last batches will be kept anyway
        if not (changed_lately or end_is_known):
            self._data_change_step = step
            self._next_batch_step = step

    def precedes_frame(self, step: int) -> bool:
        """Whether the update that follows this step is the last before a frame."""
        return step + 1 in (self.plan.due, self._planned) or step < EVERY_STEP_UNTIL

    def next_plan(self, step: int, rows: int) -> Plan:
        """Count a window that ended at `step` with so many rows, and return a plan for the next."""
        self.windows += 1
        rows_per_step = rows / max(1, step - self.plan.start + 1)
        elapsed = time.monotonic() - self._started
        return plan_after(step, rows_per_step, elapsed, self._planned, self._every)

    def _batch_step_after(self, step: int) -> int:
        """Return the next step whose batch is to be kept."""
        if step < self._planned:  # the end is known, so only the last few batches are needed
            return max(self._planned - BATCH_GAP // 2, step + 1)
        gap = min((step - self._data_change_step) // BATCH_GAP_RAMP, BATCH_GAP)
        gap = max(gap, step // BATCH_GAP_DIVISOR)
        if gap % 2 == 0:  # an odd gap is less likely to fall in step with a cycle of batches
            gap += 1
        return step + gap
