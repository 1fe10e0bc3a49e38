"""What belongs to one browser tab: the experiment on its controls, and its jobs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import streamlit as st

from actlab.experiment import Experiment
from ui.worker import Job, shared_worker

T = TypeVar("T")

AS_TEXT = ("activation", "width", "device")  # settings whose controls hold text


def on_controls(experiment: Experiment) -> dict[str, Any]:
    text = experiment.to_text()
    return dict(experiment) | {name: text[name] for name in AS_TEXT}


@dataclass(eq=False)
class Tab:
    experiment: Experiment = field(default_factory=Experiment)
    jobs: dict[str, Job] = field(default_factory=dict)  # one to a slot; the newest wins
    opened: bool = False  # whether its link has been read
    extras: dict[str, str] = field(default_factory=dict)  # the pages' own choices, as in a link
    shown: dict[str, Any] = field(default_factory=lambda: on_controls(Experiment()))  # as last seen
    edition: int = 0
    refused_link: str | None = None  # why the link that it was opened with could not be used
    parts: dict[Any, Any] = field(default_factory=dict)
    # An interrupted rerun can still be at work when the next begins.
    lock: threading.RLock = field(default_factory=threading.RLock)

    def key(self, name: str) -> str:
        """A control's key. Controls are given new values by getting new keys: writing to session
        state is lost when a rerun is interrupted, and the browser then reports a stale value."""
        return f"{name}_{self.edition}"

    def without_events(self) -> Experiment:
        """For pages that vary a setting: a rate changed in the Lab's mid-run would override it."""
        return self.experiment.replace(events=())

    def use(self, experiment: Experiment) -> None:
        """Put another experiment on the controls."""
        self.experiment, self.shown, self.refused_link = experiment, on_controls(experiment), None
        self.edition += 1

    def part(self, make: Callable[["Tab"], T]) -> T:
        """A page's own state, made on first use."""
        if make not in self.parts:
            self.parts[make] = make(self)
        return self.parts[make]

    def start(self, slot: str, kind: str, arguments: dict[str, Any], **controls: Any) -> Job:
        self.cancel(slot)
        self.jobs[slot] = shared_worker().start(kind, arguments, **controls)
        return self.jobs[slot]

    def cancel(self, slot: str) -> None:
        if job := self.jobs.pop(slot, None):
            job.tell(cancelled=True, abandoned=False)

    def leave(self) -> None:
        """The tab has closed or is reloading. The Lab's run waits a while to be picked up again."""
        for slot, job in list(self.jobs.items()):
            if slot == "lab":
                job.controls["was_playing"] = job.controls["playing"]
                job.tell(playing=False, abandoned=True)
            else:
                job.tell(cancelled=True)


@st.cache_resource(scope="session", on_release=Tab.leave, show_spinner=False)
def current() -> Tab:
    return st.session_state.setdefault("tab", Tab())
