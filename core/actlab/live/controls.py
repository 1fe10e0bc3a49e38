"""What a page has asked of one job: to pause, step, change speed, take an event, or stop."""

import threading
import time
from typing import Any

ABANDONED_SECONDS = 120  # a closed tab's job waits this long for a reload


class Controls:
    def __init__(self) -> None:
        self.playing = True
        self.speed = 1.0  # times the usual pace; 0 is as fast as possible
        self.cancelled = False
        self.abandoned = False
        self._orders: list[dict[str, Any]] = []  # single steps and events
        self._changed = threading.Condition()

    def tell(self, order: dict[str, Any] | None = None, **settings: Any) -> None:
        with self._changed:
            vars(self).update(settings)
            self._orders += [order] if order else []
            self._changed.notify_all()

    def wait(self, since: float, seconds: float) -> dict[str, Any] | None:
        """Until an order comes, or it is playing and `seconds` at the usual pace have passed."""
        with self._changed:
            while not (self.cancelled or self._orders):
                left = since + seconds / self.speed - time.monotonic() if self.speed else 0
                if self.playing and left <= 0:
                    break
                woken = self._changed.wait(left if self.playing else ABANDONED_SECONDS)
                self.cancelled |= self.abandoned and not woken
            return self._orders.pop(0) if self._orders else None
