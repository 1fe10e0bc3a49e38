"""What belongs to one browser tab: its experiment and its jobs. Nothing here needs Streamlit."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, NamedTuple, TypeVar

from actlab.errors import InputError
from actlab.jobs.client import Job, Worker
from actlab.settings.experiment import Experiment
from actlab.settings.task import AnySettings, TaskSettings

T = TypeVar("T")

STUDY_SLOTS = ("compare", "stress", "map")


class SentToLab(NamedTuple):
    """What a page was showing when the user opened one of its runs in the Lab."""

    page_experiment: AnySettings
    sent_experiment: AnySettings


@dataclass(eq=False)
class Tab:
    """The one owner of the experiment that the controls show and the pages train.

    It lives in Streamlit's session state, so it outlasts reruns, changes of page and a lost
    connection, but not a reload. Its jobs stand in named slots, one job to a slot.
    """

    worker: Worker
    experiment: AnySettings = field(default_factory=Experiment)
    jobs: dict[str, Job] = field(default_factory=dict)  # by slot
    page: str = ""  # the page on screen; empty until the first has been opened
    disconnected: bool = False
    link_error: str | None = None  # what was wrong with the link that the page was opened with
    controls_edition: int = 0  # part of every control's key; see `key`

    # Each page's own choices, such as the Map's axes, as the text that they have in a link.
    choices_by_page: dict[str, dict[str, str]] = field(default_factory=dict)
    # For each page that has sent a run to the Lab, until the user returns to that page.
    sent_to_lab: dict[str, SentToLab] = field(default_factory=dict)
    # The target, task and columns with which each data set was last read.
    reading_by_dataset: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The settings with which each network was left, when the user chose another.
    settings_by_network: dict[str, AnySettings] = field(default_factory=dict)
    # The settings that each version of the user's task file gives its task.
    task_by_version: dict[str, TaskSettings] = field(default_factory=dict)

    # An interrupted rerun can still be at work when the next one begins.
    lock: threading.RLock = field(default_factory=threading.RLock)
    _page_states: dict[Any, Any] = field(default_factory=dict)  # by class

    @property
    def choices(self) -> dict[str, str]:
        """The choices of the page on screen."""
        return self.choices_by_page.setdefault(self.page, {})

    def page_state(self, state_class: Callable[["Tab"], T]) -> T:
        """Return a page's own state, which is made on first use."""
        if state_class not in self._page_states:
            self._page_states[state_class] = state_class(self)
        return self._page_states[state_class]

    def key(self, name: str) -> str:
        """Return the key for a control.

        Controls are given new values by getting new keys. A value written to session state is lost
        when a rerun is interrupted, and the browser then reports a stale one.
        """
        return f"{name}_{self.controls_edition}"

    def use(self, experiment: AnySettings) -> None:
        """Put another experiment on the controls."""
        self.experiment = experiment
        self.link_error = None
        self.controls_edition += 1

    def send_to_lab(self, experiment: AnySettings) -> None:
        """Make one run of a study the Lab's experiment, and remember the study's own."""
        self.sent_to_lab[self.page] = SentToLab(self.experiment, experiment)
        self.page = "lab"
        self.use(experiment)

    def go_to(self, page: str) -> None:
        """Enter a page. A study is found as it was left, but for what the user has changed since.

        The settings of a run that the study sent to the Lab do not become the study's own.
        """
        self.page = page
        if page not in self.sent_to_lab:
            return
        page_experiment, sent_experiment = self.sent_to_lab.pop(page)
        if type(sent_experiment) is not type(self.experiment):
            return
        users_changes = {
            name: value
            for name, value in self.experiment
            if value != getattr(sent_experiment, name)
        }
        with suppress(InputError):
            self.use(page_experiment.replace(**users_changes))

    def start_job(
        self, kind: str, arguments: dict[str, Any], *, slot: str = "", **options: Any
    ) -> Job:
        """Start a job in place of the one in its slot, which by default is named after the kind."""
        slot = slot or kind
        with self.lock:
            self.cancel_job(slot)
            job = self.worker.start(kind, arguments, **options)
            self.jobs[slot] = job
            return job

    def ensure_job(
        self, kind: str, arguments: dict[str, Any], *, slot: str = "", **options: Any
    ) -> Job:
        """Return a job with these arguments, and start one only if there is none.

        After a reload, this takes over the job that the page had before.
        """
        slot = slot or kind

        def is_wanted(job: Job) -> bool:
            return job.kind == kind and job.arguments == arguments

        with self.lock:
            self.give_priority_to(slot)
            job = self.jobs.get(slot)
            if job is not None and is_wanted(job):
                return job
            parked_job = self.worker.claim(is_wanted)
            if parked_job is None:
                return self.start_job(kind, arguments, slot=slot, **options)
            self.cancel_job(slot)
            self.jobs[slot] = parked_job
            return parked_job

    def cancel_job(self, slot: str) -> None:
        job = self.jobs.pop(slot, None)
        if job is not None:
            job.tell(cancelled=True)

    def give_priority_to(self, slot_on_screen: str) -> None:
        """Pause every study of a task but the one on screen, as tasks take turns in the worker."""
        for slot, job in list(self.jobs.items()):
            studies_a_task = slot in STUDY_SLOTS and "network" in job.arguments["experiment"]
            should_wait = slot != slot_on_screen
            if studies_a_task and job.controls.get("away", False) != should_wait:
                job.tell(away=should_wait)

    def disconnect(self) -> None:
        """Park the jobs, since the tab has closed, is reloading, or has lost its connection."""
        self.disconnected = True
        for job in list(self.jobs.values()):
            self.worker.park(job)

    def reconnect(self) -> None:
        """Take back the parked jobs.

        A job that has expired, or that another tab has taken over, is dropped. Its page then starts
        a new one. A job that had finished keeps its results.
        """
        with self.lock:
            if not self.disconnected:
                return
            for slot, job in list(self.jobs.items()):
                reclaimed = self.worker.claim(partial(is_, job)) is not None
                if not reclaimed and (job.live or job.cancelled):
                    del self.jobs[slot]
            self.disconnected = False
