"""What belongs to one browser tab: its experiment and its jobs. Nothing here needs Streamlit."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, TypeVar

from actlab.errors import InputError
from actlab.jobs.client import Job, Worker
from actlab.settings.experiment import Experiment
from actlab.settings.task import AnySettings, TaskSettings

T = TypeVar("T")

STUDIES = ("compare", "stress", "map")


@dataclass(eq=False)
class Tab:
    """The one owner of the experiment that the controls show and the pages train."""

    worker: Worker
    experiment: AnySettings = field(default_factory=Experiment)
    jobs: dict[str, Job] = field(default_factory=dict)  # one to a slot; the newest wins
    page: str = ""
    away: bool = False  # whether its connection is lost
    choices: dict[str, dict[str, str]] = field(default_factory=dict)  # each page's, as in a link
    # For each page that has sent a run to the Lab: its own experiment, and the one that it sent.
    sent: dict[str, tuple[AnySettings, AnySettings]] = field(default_factory=dict)
    readings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by data set
    left: dict[str, AnySettings] = field(default_factory=dict)  # by network
    written: dict[str, TaskSettings] = field(default_factory=dict)  # the user's task, by version
    edition: int = 0
    link_fault: str | None = None  # what was wrong with the link that it was opened with
    parts: dict[Any, Any] = field(default_factory=dict)
    # An interrupted rerun can still be at work when the next begins.
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def extras(self) -> dict[str, str]:
        """This page's own choices."""
        return self.choices.setdefault(self.page, {})

    def key(self, name: str) -> str:
        """A control's key. Controls are given new values by getting new keys: writing to session
        state is lost when a rerun is interrupted, and the browser then reports a stale value."""
        return f"{name}_{self.edition}"

    def use(self, experiment: AnySettings) -> None:
        """Put another experiment on the controls."""
        self.experiment, self.link_fault = experiment, None
        self.edition += 1

    def send_to_lab(self, experiment: AnySettings) -> None:
        self.sent[self.page] = self.experiment, experiment
        self.page = "lab"
        self.use(experiment)

    def go_to(self, page: str) -> None:
        """A study is found as it was left, but for what the user has changed since: the settings of
        a run that it sent to the Lab do not become its own."""
        self.page = page
        if page in self.sent:
            own, sent = self.sent.pop(page)
            if type(sent) is not type(self.experiment):
                return
            changes = {
                name: value for name, value in self.experiment if value != getattr(sent, name)
            }
            with suppress(InputError):
                self.use(own.replace(**changes))

    def part(self, make: Callable[["Tab"], T]) -> T:
        """A page's own state, made on first use."""
        if make not in self.parts:
            self.parts[make] = make(self)
        return self.parts[make]

    def start(self, kind: str, arguments: dict[str, Any], *, slot: str = "", **options: Any) -> Job:
        """Replace the job in a slot, which by default is named after the kind."""
        with self.lock:
            self.cancel(slot or kind)
            job = self.jobs[slot or kind] = self.worker.start(kind, arguments, **options)
            return job

    def follow(
        self, kind: str, arguments: dict[str, Any], *, slot: str = "", **options: Any
    ) -> Job:
        """The job in a slot, started anew unless it has these arguments. After a reload, the one
        that the page had before is taken over."""

        def wanted(job: Job) -> bool:
            return (job.kind, job.arguments) == (kind, arguments)

        with self.lock:
            self.attend(slot or kind)
            if (job := self.jobs.get(slot or kind)) and wanted(job):
                return job
            if not (job := self.worker.claim(wanted)):
                return self.start(kind, arguments, slot=slot, **options)
            self.cancel(slot or kind)
            self.jobs[slot or kind] = job
            return job

    def attend(self, slot: str) -> None:
        """Tasks take turns in the worker, so a study of one waits while it is not on screen."""
        for own, job in list(self.jobs.items()):
            of_task = own in STUDIES and "network" in job.arguments["experiment"]
            if of_task and job.controls.get("away", False) != (own != slot):
                job.tell(away=own != slot)

    def cancel(self, slot: str) -> None:
        if job := self.jobs.pop(slot, None):
            job.tell(cancelled=True)

    def leave(self) -> None:
        """The tab has closed, is reloading, or has lost its connection. Its jobs wait a while."""
        self.away = True
        for job in list(self.jobs.values()):
            self.worker.park(job)

    def come_back(self) -> None:
        """Jobs that have expired, or that another tab has taken over, will be started anew."""
        with self.lock:
            for slot, job in list(self.jobs.items()) if self.away else ():
                if not self.worker.claim(partial(is_, job)) and (job.live or job.cancelled):
                    del self.jobs[slot]
            self.away = False
