"""What every training does between its steps: it takes frames and applies events when they are due.

The engine's `Training` and a task's `TaskTraining` are both a `Loop`.
"""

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

# Extra frames are taken so many steps after an event, since it can act as fast as a bad start.
FRAMES_AFTER_EVENT = (0, 1, 2, 4, 8, 16)

SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass(eq=False)
class Member(Generic[SettingsT]):
    """One network in training, with what has been recorded of it."""

    experiment: SettingsT
    recording: Recording
    weights: dict[str, np.ndarray] | None = None  # set once it has ended
    revive_every: int = 0  # steps between revivals of its dead units, or 0 for none
    revive_from: int = 0  # the step from which those are counted

    @property
    def event_frames(self) -> list[int]:
        """The steps at which it gets an extra frame because of an event."""
        steps = []
        for event in self.experiment.events:
            steps += [event.step + delay for delay in FRAMES_AFTER_EVENT]
        return steps

    def steps_since_revival(self, step: int) -> int:
        """Return 0 if a regular revival is due at this step. `revive_every` must be set."""
        return (step - self.revive_from) % self.revive_every


class Loop(ABC, Generic[SettingsT]):
    """Trains its members in lockstep, with a frame at each step of `schedule`, up to its last.

    A subclass does the training and the measuring. It must remove a member from `_active` when the
    member ends. An `index` is a position in `_active`, and not in `members`.
    """

    def __init__(self, members: list[Member[SettingsT]], schedule: Sequence[int]) -> None:
        self.members = members
        self._active = list(members)
        self._schedule = schedule

    @property
    @abstractmethod
    def step(self) -> int:
        """How many updates have been made."""

    @property
    def done(self) -> bool:
        return not self._active

    @property
    def next_stop(self) -> int:
        """The next step at which a frame, an event or a revival is due."""
        next_frame = min(bisect_right(self._schedule, self.step), len(self._schedule) - 1)
        stops = [self._schedule[next_frame]]
        for member in self._active:
            stops += [step for step in member.event_frames if step > self.step]
            if member.revive_every:
                last_revival = self.step - member.steps_since_revival(self.step)
                stops.append(last_revival + member.revive_every)
        return min(stops)

    def advance(
        self, *, steps: int | None = None, seconds: float = math.inf, frame: bool = False
    ) -> None:
        """Train up to the next stop, or for `steps` or `seconds` if that is sooner.

        The first call does not train, and only takes the frame of step 0. With `frame`, a frame is
        taken wherever training stops, even if none is due there.
        """
        if self.done:
            return
        has_first_frame = bool(self._active[0].recording.frames)
        may_train = steps is None or steps > 0
        with self._working():
            if has_first_frame and may_train:
                # Events are applied only right before a step, so that each is applied exactly once.
                self._apply_events()
                stop = self.next_stop
                if steps is not None:
                    stop = min(stop, self.step + steps)
                self._train(stop, time.monotonic() + seconds)
            all_are_due = frame or self.step in self._schedule
            due = [
                index
                for index, member in enumerate(self._active)
                if all_are_due or self.step in member.event_frames
            ]
            self._measure(due, last=self.step == self._schedule[-1])

    def add_event(self, event: Event) -> None:
        """Add an event to every active member. Raise InputError if its step is in the past."""
        if event.step < self.step:
            raise InputError(f"events: step {event.step} is over; this run is at step {self.step}")
        for member in self._active:
            member.experiment = member.experiment.with_event(event)

    @abstractmethod
    def weights(self, member: Member[SettingsT]) -> dict[str, np.ndarray] | None:
        """Return a member's current weights, or its final ones if it has ended."""

    @abstractmethod
    def _working(self) -> AbstractContextManager[object]:
        """Return the context in which all training and measuring happens."""

    @abstractmethod
    def _train(self, stop: int, deadline: float) -> None:
        """Train until step `stop`, or until `time.monotonic()` passes `deadline`.

        End any member that diverges on the way.
        """

    @abstractmethod
    def _measure(self, due: list[int], *, last: bool) -> None:
        """Give the members at these indices a frame of this step, unless they have one.

        End any member for which `status_after` that frame is not "running".
        """

    @abstractmethod
    def _set_lr(self, index: int, lr: float) -> None:
        """Change a member's learning rate from the next update on."""

    @abstractmethod
    def _revive(self, index: int) -> None:
        """Give a member's dead units fresh weights."""

    def _apply_events(self) -> None:
        """Apply the events and revivals of this step, and mark them for the charts."""
        for index, member in enumerate(self._active):
            events = [event for event in member.experiment.events if event.step == self.step]
            for event in events:
                if event.lr is not None:
                    self._set_lr(index, event.lr)
                if event.revive_every is not None:
                    member.revive_every = event.revive_every
                    member.revive_from = self.step

            should_revive = self._is_revival_due(member, events)
            if should_revive:
                self._revive(index)

            # Regular revivals can be countless, so their marks stop at a limit.
            has_room = len(member.recording.setup.marks) < MAX_EVENTS
            if events or (should_revive and has_room):
                self._add_mark(member, ", ".join(event.label for event in events))

    def _is_revival_due(self, member: Member[SettingsT], events: list[Event]) -> bool:
        if any(event.revive for event in events):
            return True
        return member.revive_every > 0 and member.steps_since_revival(self.step) == 0

    def _add_mark(self, member: Member[SettingsT], label: str) -> None:
        setup = member.recording.setup
        marks = (*setup.marks, Mark(step=self.step, label=label))
        member.recording.setup = setup.model_copy(update={"marks": marks})


def status_after(frame: Frame, *, last: bool) -> Status:
    """Return a run's status after this frame. In a frame, any value that is not finite is NaN."""
    if math.isnan(frame.overall["loss"]) or math.isnan(frame.overall.get("output_peak", 0)):
        return "diverged"
    return "finished" if last else "running"
