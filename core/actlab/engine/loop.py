"""What every training does between its steps: frames, events and marks, each when it is due."""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from actlab.errors import InputError
from actlab.recording import Frame, Mark, Recording, Status
from actlab.settings.base import Settings
from actlab.settings.fields import MAX_EVENTS, Event

AFTER_EVENT = (0, 1, 2, 4, 8, 16)  # a change in mid-run acts as fast as a bad start

S = TypeVar("S", bound=Settings)


@dataclass(eq=False)
class Member(Generic[S]):
    """One network in training, with what has been recorded of it."""

    experiment: S
    recording: Recording
    weights: dict[str, np.ndarray] | None = None  # once it has ended
    revive_every: int = 0
    revive_from: int = 0

    @property
    def event_frames(self) -> list[int]:
        return [e.step + after for e in self.experiment.events for after in AFTER_EVENT]


class Loop(ABC, Generic[S]):
    """Takes its members in step with each other to the last step of `schedule`, with a frame at
    each. A subclass trains and measures them. An `index` is a position among those still active."""

    def __init__(self, members: list[Member[S]], schedule: Sequence[int]) -> None:
        self.members, self._active, self._schedule = members, list(members), schedule

    @property
    @abstractmethod
    def step(self) -> int:
        """How many updates have been made."""

    @property
    def done(self) -> bool:
        return not self._active

    @property
    def next_stop(self) -> int:
        """The next step at which a frame or an event is due."""
        stops = [self._schedule[-1], *self._schedule[bisect_right(self._schedule, self.step) :][:1]]
        for member in self._active:
            stops += [step for step in member.event_frames if step > self.step]
            if every := member.revive_every:
                stops.append(self.step + every - (self.step - member.revive_from) % every)
        return min(stops)

    def advance(
        self, *, steps: int | None = None, seconds: float = math.inf, frame: bool = False
    ) -> None:
        """Train to the next frame, or for `steps` or `seconds` if sooner. The first call only takes
        the frame of step 0. With `frame`, one is taken wherever training stops."""
        if self.done:
            return
        with self._working():
            # Events are applied only right before a step, and so exactly once.
            if self._active[0].recording.frames and (steps is None or steps > 0):
                self._apply_events()
                stop = self.next_stop if steps is None else min(self.next_stop, self.step + steps)
                self._train(stop, time.monotonic() + seconds)
            due = [
                index
                for index, member in enumerate(self._active)
                if frame or self.step in self._schedule or self.step in member.event_frames
            ]
            self._measure(due, last=self.step == self._schedule[-1])

    def add_event(self, event: Event) -> None:
        """Add to every member an event that is not in the past."""
        if event.step < self.step:
            raise InputError(f"events: step {event.step} is over; this run is at step {self.step}")
        for member in self._active:
            member.experiment = member.experiment.with_event(event)

    @abstractmethod
    def weights(self, member: Member[S]) -> dict[str, np.ndarray] | None:
        """As they stand."""

    @abstractmethod
    def _working(self) -> AbstractContextManager[object]:
        """What training and measuring happen in."""

    @abstractmethod
    def _train(self, stop: int, deadline: float) -> None:
        """Up to a step, or a time of `time.monotonic`. Members that diverge on the way end."""

    @abstractmethod
    def _measure(self, due: list[int], *, last: bool) -> None:
        """Give these members a frame of this step, unless they have one, and end those it ends."""

    @abstractmethod
    def _set_lr(self, index: int, lr: float) -> None: ...

    @abstractmethod
    def _revive(self, index: int) -> None: ...

    def _apply_events(self) -> None:
        for index, member in enumerate(self._active):
            events = [event for event in member.experiment.events if event.step == self.step]
            for event in events:
                if event.lr is not None:
                    self._set_lr(index, event.lr)
                if event.revive_every is not None:
                    member.revive_every, member.revive_from = event.revive_every, self.step
            every, since = member.revive_every, self.step - member.revive_from
            revive = any(event.revive for event in events) or (every and since % every == 0)
            if revive:
                self._revive(index)
            setup = member.recording.setup
            if events or (revive and len(setup.marks) < MAX_EVENTS):
                mark = Mark(step=self.step, label=", ".join(event.label for event in events))
                member.recording.setup = setup.model_copy(update={"marks": (*setup.marks, mark)})


def status_after(frame: Frame, *, last: bool) -> Status:
    if math.isnan(frame.overall["loss"] + frame.overall.get("output_peak", 0)):
        return "diverged"
    return "finished" if last else "running"
