"""The Lab's run: starting it, following it, and steering it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actlab.errors import InputError
from actlab.experiment import Event, Experiment
from actlab.runs import format, home
from actlab.runs.fix import Fix
from actlab.runs.run import Run, load
from ui.tab import Tab
from ui.worker import Job, shared_worker

ROOM = 50  # steps that an event needs ahead of it to show; with fewer, the run is made longer
MORE_STEPS = 250
FIRST_FRAME_SECONDS = 0.2  # worth waiting, to draw a new run in the rerun that starts it


@dataclass(eq=False)
class Lab:
    tab: Tab
    experiment: Experiment | None = None  # of the newest run
    folder: Path | None = None
    job: Job | None = None
    run: Run | None = None  # on screen: the previous one, until the newest has something to show
    index: int = -1  # the frame on screen
    jumps: int = 0  # how often a button has moved `index`
    speed: float = 1.0
    scenario: tuple[str | None, str] = (None, "scenario")  # as last drawn, and its control's key
    rate: float = 0.0  # the latest learning rate asked for
    applied: tuple[Run, Fix] | None = None  # the run before a fix, and the fix
    steps_asked: int = 0  # the step that single steps will reach

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else ""

    @property
    def active(self) -> bool:
        return self.job is not None and not self.job.ended

    @property
    def playing(self) -> bool:
        return self.job is not None and self.active and self.job.controls["playing"]

    @property
    def current(self) -> bool:
        return self.run is not None and self.run.folder == self.folder

    @property
    def step(self) -> int:
        return self.run.recording.frames[self.index].step if self.run and self.current else 0

    def moving(self) -> bool:
        """Whether the screen has to keep looking for frames."""
        return self.playing or (self.active and (not self.current or self.step < self.steps_asked))

    def follow(self, run_id: str | None) -> None:
        """Make the newest run the one that the controls describe."""
        with self.tab.lock:
            if self.tab.experiment != self.experiment and not self._reopen(run_id or ""):
                self.start(self.tab.experiment)
            self.poll()

    def start(self, experiment: Experiment, skip_to: int = 0, *, playing: bool = True) -> None:
        with self.tab.lock:
            self.tab.cancel("fixes")
            self._take(experiment, home.new_folder("lab"))
            arguments = {"experiment": experiment.settings(), "folder": str(self.folder)}
            self.job = self.tab.start(
                "lab", "lab", arguments | {"skip_to": skip_to}, playing=playing, speed=self.speed
            )
            self._await(lambda: self.current)

    def poll(self) -> None:
        with self.tab.lock:
            if self.run and self.current:
                self.run.refresh()
            elif self.folder and (self.folder / format.HEADER).exists():
                run, skip_to = load(self.folder), self.job.arguments["skip_to"] if self.job else 0
                frames = run.recording.frames
                if frames and (frames[-1].step >= skip_to or run.status != "running"):
                    self.run = run
            if self.run and self.current and self.run.experiment and self.experiment:
                grown = self.run.experiment.events != self.experiment.events
                if grown and self.tab.experiment == self.experiment:
                    self.tab.experiment = self.experiment = self.run.experiment

    def play(self, playing: bool) -> None:
        """A run that has ended plays again; one that was cut off goes on from where it was."""
        self.index, self.jumps = -1, self.jumps + 1
        if self.job and self.active:
            self.job.tell(playing=playing, abandoned=False)
        elif playing:
            stopped = self.run is not None and self.run.status == "stopped"
            self.start(self.tab.experiment, self.step if stopped else 0)

    def single_step(self) -> None:
        """One update or, when looking at the past, one frame."""
        if self.run and self.index != -1:
            self.jumps += 1
            self.index = self.index + 1 if self.index + 2 < len(self.run.recording.frames) else -1
        elif self.job and self.active:
            self.steps_asked = self.step + 1
            self.job.tell({"steps": 1}, playing=False, abandoned=False)
            self._await(lambda: self.step >= self.steps_asked)
        else:
            self.start(self.tab.experiment, playing=False)

    def set_speed(self, speed: float) -> None:
        if speed != self.speed and self.job:
            self.job.tell(speed=speed)
        self.speed = speed

    def intervene(self, **event: Any) -> None:
        """Change the run at the step on screen. Training is repeatable, so a step in the past is
        reached by training up to it again."""
        experiment, step = self.tab.experiment, self.step
        past = tuple(earlier for earlier in experiment.events if earlier.step <= step)
        branch = experiment.replace(events=(*past, Event(step=step, **event)))
        roomy = experiment.steps - step >= ROOM
        if self.job and self.active and self.index == -1 and roomy:
            self.job.tell({"event": event})
        else:
            self.tab.use(branch if roomy else branch.replace(steps=step + MORE_STEPS))
            self.start(self.tab.experiment, skip_to=step)

    def try_fixes(self) -> None:
        self.applied = None
        self.tab.start("fixes", "fixes", {"folder": str(self.folder)})

    def _take(self, experiment: Experiment, folder: Path) -> None:
        self.tab.experiment = self.experiment = experiment
        self.folder, self.index, self.applied, self.steps_asked = folder, -1, None, 0
        events = sorted(experiment.events, key=lambda event: event.step)
        self.rate = [experiment.lr, *(event.lr for event in events if event.lr is not None)][-1]

    def _reopen(self, run_id: str) -> bool:
        """After a reload, go on with the link's run, unless another tab is steering it."""
        folder = home.find(run_id)
        try:
            run = folder and load(folder)
        except InputError:
            return False
        if not (folder and run and run.recording.frames and run.experiment == self.tab.experiment):
            return False
        jobs = list(shared_worker().jobs.values())
        job = next((job for job in jobs if job.arguments.get("folder") == str(folder)), None)
        if run.status == "running" and not (job and job.controls.get("abandoned")):
            return False
        self.tab.cancel("lab")
        self._take(self.tab.experiment, folder)
        self.run, self.job = run, job if run.status == "running" else None
        if self.job:
            self.tab.jobs["lab"] = self.job
            self.job.tell(
                playing=self.job.controls["was_playing"], abandoned=False, speed=self.speed
            )
        return True

    def _await(self, arrived: Callable[[], bool]) -> None:
        deadline = time.monotonic() + FIRST_FRAME_SECONDS
        while self.active and not arrived() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.poll()
