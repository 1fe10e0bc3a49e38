"""The Lab's state: playing, paused, scrubbed, and changed in mid-run. It needs no Streamlit."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.run import Run, load
from actlab.settings.experiment import Event
from actlab.settings.schedule import FRAME_SECONDS
from actlab.settings.task import AnySettings
from actlab.store import home
from actlab.store.format import Fix
from ui.tab import Tab

ENDED = ("finished", "diverged")
ROOM = 50  # steps that an event needs ahead of it to show; with fewer, the run is made longer
MORE_STEPS = 250
FASTEST_REPLAY = 8  # times the usual pace
WORTH_WAITING = 0.2  # seconds, to draw what a control did in the rerun that it starts


@dataclass(eq=False)
class Lab:
    """Keeps one run going for the tab's experiment, and knows which frame of it is on screen."""

    tab: Tab
    folder: Path | None = None  # of the newest run
    run: Run | None = None  # on screen: the previous one, until the newest has something to show
    index: int = -1  # the frame on screen
    jumps: int = 0  # how often anything but the replay slider has moved `index`
    speed: float = 1.0
    scenario: tuple[str | None, str] = (None, "scenario")  # as last drawn, and its control's key
    rate_control: tuple[float, int] = (-1, 0)  # as last drawn, and its edition
    tried: Run | None = None  # the run whose fixes are listed
    applied: Fix | None = None  # the one of them that is on screen
    _request: AnySettings | None = None  # the very object that the newest run was started for
    _first_step: int = 0  # that the newest run shows
    _obeyed: int = 0  # how many of its job's orders show in the frames that have been read
    _replayed_at: float | None = None  # during a replay, when the frame on screen was due

    @property
    def job(self) -> Job | None:
        return self.tab.jobs.get("lab")

    @property
    def experiment(self) -> AnySettings:
        """The tab's, with the changes that the run has taken since it started."""
        followed = self.current and self._request is self.tab.experiment
        return (followed and self.run and self.run.experiment) or self.tab.experiment

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else ""

    @property
    def active(self) -> bool:
        return self.job is not None and self.job.live

    @property
    def playing(self) -> bool:
        training = self.job is not None and self.active and self.job.controls["playing"]
        return training or self._replayed_at is not None

    @property
    def current(self) -> bool:
        return self.run is not None and self.run.folder == self.folder

    @property
    def at_end(self) -> bool:
        """Whether the frame on screen is the last that there will be."""
        ended = self.run is not None and self.run.status in ENDED
        return self.current and ended and self.index == -1

    @property
    def step(self) -> int:
        if self.run and self.current:
            return self.run.recording.frames[self.index].step
        return self._first_step

    @property
    def rate(self) -> float:
        """The learning rate at the step on screen, or the one that is on its way to the run."""
        asked = [own["event"]["lr"] for own in self._pending if "lr" in own.get("event", ())]
        return asked[-1] if asked else self.experiment.rate_at(self.step)

    @property
    def _pending(self) -> list[dict[str, Any]]:
        return self.job.orders[self._obeyed :] if self.job else []

    def moving(self) -> bool:
        """Whether the screen has to keep looking for frames."""
        unread = self.run is not None and self.run.status == "running" and not self.active
        waiting = bool(self._pending) or (self.active and not self.current)
        return self.playing or waiting or (self.job is not None and self.current and unread)

    def follow(self, run_id: str | None = None) -> None:
        """Make the newest run the one that the controls describe."""
        with self.tab.lock:
            self.tab.attend("lab")
            wanted = self.tab.experiment
            if wanted is not self._request:
                if wanted == (self.run.experiment if self.run and self.current else self._request):
                    self._request = wanted
                elif not self._reopen(run_id or ""):
                    self.start(wanted)
            if self.job is None and not (self.current and self.run and self.run.status in ENDED):
                self.start(self.experiment, self.step)  # its job did not outlast a lost connection
            self.poll()

    def start(self, experiment: AnySettings, skip_to: int = 0, *, playing: bool = True) -> None:
        with self.tab.lock:
            self._take(experiment, folder := home.new_folder("lab"))
            self.tab.cancel("fixes")
            self.tried = self.applied = None
            self._train(folder, skip_to, playing)

    def poll(self) -> None:
        """Read the new frames and any fixes that have been tried, and move a replay on."""
        with self.tab.lock:
            if job := self.job:
                live, self._obeyed = job.live, job.results.get("obeyed", 0)  # before the frames
                if (run := job.runs()[0]) and run.recording.frames:
                    arrived = run.recording.frames[-1].step >= self._first_step
                    self.run = run if arrived or run.status != "running" else self.run
                if not live:
                    self._catch_up(job)
            if self.tried and (trials := self.tab.jobs.get("fixes")) and trials.results:
                self.tried.fixes = [Fix(**fix) for fix in trials.results["fixes"]]
            self._replay()

    def play(self, playing: bool) -> None:
        """Go on from the frame on screen. From the very end, that is a replay of the whole run."""
        with self.tab.lock:
            self.jumps, self._replayed_at = self.jumps + 1, None
            if playing and (self.index != -1 or self.at_end):
                self.index, self._replayed_at = max(self.index, 0), time.monotonic()
            elif self.job and self.active and playing:
                self.job.tell(playing=True)
            elif self.active:
                self._order({}, playing=False)
            elif playing:
                self.start(self.experiment, self.step)  # it was cut off

    def single_step(self) -> None:
        """One update or, when looking at the past, one frame."""
        with self.tab.lock:
            self.jumps, self._replayed_at = self.jumps + 1, None
            if self.index != -1:
                self._show(self.index + 1)
            elif self.active:
                self._order({"steps": 1}, playing=False)
            elif not self.at_end:
                self.start(self.experiment, self.step + 1, playing=False)

    def set_speed(self, speed: float) -> None:
        if speed != self.speed and self.job:
            self.job.tell(speed=speed)
        self.speed = speed

    def intervene(self, **event: Any) -> None:
        """Change the run at the step on screen, and keep any later changes. Training is repeatable,
        so a step in the past is reached by training up to it again. While paused, a revival takes
        one step, in order to show."""
        with self.tab.lock:
            experiment, step = self.experiment, self.step
            branch = experiment.with_event(Event(step=step, **event))
            roomy, paused = experiment.steps - step >= ROOM, self.active and not self.playing
            steps = int(paused and event.get("revive", False))
            if self.active and self.index == -1 and roomy:
                self._order({"event": event, "steps": steps})
            else:
                self.tab.use(branch if roomy else branch.replace(steps=step + MORE_STEPS))
                self.start(self.tab.experiment, step + steps, playing=not paused)

    def try_fixes(self) -> None:
        self.tried, self.applied = self.run, None
        self.tab.start("fixes", {"folder": str(self.folder)})

    def apply(self, fix: Fix) -> None:
        """Train the tried run with a fix or, for the control, go back to that run."""
        with self.tab.lock:
            if not (self.tried and self.tried.experiment and self.tried.folder):
                return
            self.tab.use(self.tried.experiment.replace(**fix.changes))
            if fix.changes:
                self._take(self.tab.experiment, folder := home.new_folder("lab"))
                self._train(folder, 0, playing=True)
            else:
                self._take(self.tab.experiment, self.tried.folder)
                self.run = self.tried
            self.applied = fix if fix.changes else None

    def _take(self, experiment: AnySettings, folder: Path) -> None:
        self.tab.cancel("lab")
        self.tab.experiment = self._request = experiment
        self.folder, self.index, self._replayed_at = folder, -1, None
        self._first_step = self._obeyed = 0

    def _train(self, folder: Path, skip_to: int, playing: bool) -> None:
        self._first_step = min(skip_to, self.tab.experiment.steps)
        arguments = {"experiment": self.tab.experiment.settings(), "skip_to": self._first_step}
        self.tab.start("lab", arguments, folders=[folder], playing=playing, speed=self.speed)
        self._await(lambda: self.current)

    def _order(self, order: dict[str, Any], **controls: Any) -> None:
        if self.job:
            self.job.tell(order, **controls)
            self._await(lambda: not self._pending)

    def _catch_up(self, job: Job) -> None:
        """A run can end before a change reaches it. The change is then made at its end."""
        late = [order["event"] for order in self._pending if "event" in order]
        del job.orders[self._obeyed :]
        for event in () if job.error else late:
            with suppress(InputError):
                self.intervene(**event)

    def _show(self, index: int) -> None:
        self.index = index if self.run and index < len(self.run.recording.frames) - 1 else -1

    def _replay(self) -> None:
        if self._replayed_at is not None:
            each = FRAME_SECONDS / (self.speed or FASTEST_REPLAY)
            due = int((time.monotonic() - self._replayed_at) / each)
            self._replayed_at += due * each
            self._show(self.index + due)
            if self.index == -1:
                self._replayed_at = None
                if self.job and self.active:
                    self.job.tell(playing=True)

    def _reopen(self, run_id: str) -> bool:
        """After a reload, go on with the link's run, unless another tab is steering it."""
        folder = home.find(run_id, ["lab"])
        try:
            run = folder and load(folder)
        except InputError:
            return False
        if not (folder and run and run.recording.frames and run.experiment == self.tab.experiment):
            return False
        job = self.tab.worker.claim(lambda job: job.live and folder in job.folders)
        if run.status == "running" and not job:
            return False
        self._take(self.tab.experiment, folder)
        self.tab.cancel("fixes")
        self.run, self.tried, self.applied = run, run if run.fixes else None, None
        if job:
            self.tab.jobs["lab"] = job
            job.tell(speed=self.speed)
        return True

    def _await(self, arrived: Callable[[], bool]) -> None:
        deadline = time.monotonic() + WORTH_WAITING
        while self.active and not arrived() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.poll()
