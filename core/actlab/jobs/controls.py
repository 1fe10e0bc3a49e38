"""The worker's record of what a page has asked of one job."""

import threading
import time
from typing import Any


class Controls:
    """Lets a page pause, step, speed up, change or cancel a job that runs in another thread.

    A *control* is a value of which only the latest counts, such as `speed`. An *order* is queued,
    and carried out once: {"steps": 1}, {"event": {"lr": 0.1}}, or {} to save the run as it stands.
    """

    def __init__(self) -> None:
        self.playing = True
        self.speed = 1.0  # times the usual pace; 0 is as fast as possible
        self.cancelled = False
        self.away = False  # whether no connected tab is showing the job
        self._orders: list[dict[str, Any]] = []
        self._changed = threading.Condition()

    def update(self, order: dict[str, Any] | None = None, **controls: Any) -> None:
        """Set some controls, queue the order if there is one, and wake the job's thread."""
        with self._changed:
            vars(self).update(controls)
            if order is not None:
                self._orders.append(order)
            self._changed.notify_all()

    def should_stop(self) -> bool:
        """Return whether the job is cancelled. While its tab is away, this blocks to find out."""
        with self._changed:
            self._changed.wait_for(lambda: self.cancelled or not self.away)
            return self.cancelled

    def wait_for_turn(self, since: float, seconds: float) -> dict[str, Any] | None:
        """Block until there is work to do, and return the next order if that is the work.

        A playing job is due `seconds` after the `time.monotonic()` value `since`, or sooner at a
        higher speed. A paused job is woken only by an order or by being cancelled.
        """
        with self._changed:
            while not (self.cancelled or self._orders):
                if not self.playing:
                    self._changed.wait()
                    continue
                if self.speed == 0:
                    break
                seconds_left = since + seconds / self.speed - time.monotonic()
                if seconds_left <= 0:
                    break
                self._changed.wait(seconds_left)
            return self._orders.pop(0) if self._orders else None
