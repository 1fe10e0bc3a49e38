"""The Lab's state: playing, paused, replaying, and changed in mid-run. It needs no Streamlit."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.run import Run, load
from actlab.settings.fields import Event
from actlab.settings.schedule import FRAME_SECONDS
from actlab.settings.task import AnySettings
from actlab.store import home
from actlab.store.format import Fix
from ui.common.frame import LATEST
from ui.common.tab import Tab

ENDED_STATUSES = ("finished", "diverged")
STEPS_TO_SHOW_A_CHANGE = 50  # with fewer left after a change in mid-run, the run is made longer
EXTRA_STEPS = 250  # that such a run gets after the change
FASTEST_REPLAY = 8  # times the usual pace
# A control waits this long for the worker, so that the rerun that it starts can draw the result.
WAIT_SECONDS = 0.2
POLL_SECONDS = 0.005


@dataclass(eq=False)
class Lab:
    """Keeps one run going for the tab's experiment, and knows which frame of it is on screen.

    The *newest* run is the one in `folder`. Until it has a frame to show, `run` is still the one
    before it, so that the charts never go blank. Playing means either that the worker is training,
    or that frames which are already on disk are being replayed.
    """

    tab: Tab
    folder: Path | None = None  # of the newest run
    run: Run | None = None  # the run on screen
    frame_index: int = LATEST  # of the frame on screen
    speed: float = 1.0  # times the usual pace; 0 is as fast as possible
    scrubber_edition: int = 0  # goes up when anything but the replay slider moves `frame_index`
    tried_run: Run | None = None  # the run whose fixes are listed
    applied_fix: Fix | None = None  # the one of those fixes that is on screen
    _started_for: AnySettings | None = None  # the very object that the newest run was started for
    _first_step: int = 0  # the newest run is not shown until it has reached this step
    _orders_obeyed: int = 0  # how many of the job's orders show in the frames that have been read
    _replay_clock: float | None = None  # during a replay, when the frame on screen was due

    @property
    def job(self) -> Job | None:
        return self.tab.jobs.get("lab")

    @property
    def live_job(self) -> Job | None:
        """The job, while it is training or paused."""
        job = self.job
        return job if job and job.live else None

    @property
    def error(self) -> str | None:
        return self.job.error if self.job else None

    @property
    def run_id(self) -> str:
        return self.folder.name if self.folder else ""

    @property
    def newest_run(self) -> Run | None:
        """The newest run, once it is on screen."""
        run = self.run
        return run if run and run.folder == self.folder else None

    @property
    def shows_newest_run(self) -> bool:
        return self.newest_run is not None

    @property
    def experiment(self) -> AnySettings:
        """The tab's experiment, with the changes that its run has taken in mid-run."""
        run = self.newest_run
        if run and run.experiment and self._started_for is self.tab.experiment:
            return run.experiment
        return self.tab.experiment

    @property
    def playing(self) -> bool:
        job = self.live_job
        is_training = job is not None and job.controls["playing"]
        return is_training or self._replay_clock is not None

    @property
    def at_end(self) -> bool:
        """Whether the frame on screen is the last that there will be."""
        return self._has_ended and self.frame_index == LATEST

    @property
    def step(self) -> int:
        """The step on screen, or the one at which the newest run will appear."""
        run = self.newest_run
        return run.recording.frames[self.frame_index].step if run else self._first_step

    @property
    def learning_rate(self) -> float:
        """The learning rate at the step on screen, or the one that is on its way to the run."""
        for event in reversed(self._pending_events):
            if "lr" in event:
                return event["lr"]
        return self.experiment.rate_at(self.step)

    @property
    def _has_ended(self) -> bool:
        run = self.newest_run
        return run is not None and run.status in ENDED_STATUSES

    @property
    def _pending_orders(self) -> list[dict[str, Any]]:
        return self.job.orders[self._orders_obeyed :] if self.job else []

    @property
    def _pending_events(self) -> list[dict[str, Any]]:
        return [order["event"] for order in self._pending_orders if "event" in order]

    def needs_redraws(self) -> bool:
        """Return whether the screen has to keep looking for frames."""
        if self.playing or self._pending_orders:
            return True
        run = self.newest_run
        if self.live_job:  # it is paused, but its first frame may be yet to come
            return run is None
        # A job that has ended may have written frames that are still unread.
        return self.job is not None and run is not None and run.status == "running"

    def follow_controls(self, linked_run_id: str = "") -> None:
        """Make the newest run the one that the sidebar describes. Call this on every rerun."""
        with self.tab.lock:
            self.tab.give_priority_to("lab")
            wanted = self.tab.experiment
            if wanted is not self._started_for:
                run = self.newest_run
                if wanted == (run.experiment if run else self._started_for):
                    self._started_for = wanted
                elif not self._reopen(linked_run_id):
                    self.start(wanted)
            if self.job is None and not self._has_ended:  # the job expired while the tab was away
                self.start(self.experiment, skip_to=self.step)
            self.poll()

    def start(self, experiment: AnySettings, skip_to: int = 0, *, playing: bool = True) -> None:
        """Replace the run by a new one, which appears once it has trained to step `skip_to`."""
        with self.tab.lock:
            self._forget_fixes()
            self._train(experiment, skip_to, playing=playing)

    def poll(self) -> None:
        """Read the new frames and any fixes that have been tried, and move a replay on."""
        with self.tab.lock:
            if self.job:
                self._read_frames(self.job)
            trials = self.tab.jobs.get("fixes")
            if self.tried_run and trials and trials.results:
                self.tried_run.fixes = [Fix(**fix) for fix in trials.results["fixes"]]
            self._advance_replay()

    def play(self) -> None:
        """Go on from the frame on screen. From the very end, replay the whole run."""
        with self.tab.lock:
            self._stop_replay()
            if self.frame_index != LATEST or self.at_end:
                if self.frame_index == LATEST:
                    self.frame_index = 0
                self._replay_clock = time.monotonic()
            elif job := self.live_job:
                job.tell(playing=True)
            else:  # the run was cut off
                self.start(self.experiment, skip_to=self.step)

    def pause(self) -> None:
        with self.tab.lock:
            self._stop_replay()
            if self.live_job:
                self._send_order({}, playing=False)  # the empty order saves the run as it stands

    def single_step(self) -> None:
        """Make one update or, when looking at the past, show the next frame."""
        with self.tab.lock:
            self._stop_replay()
            if self.frame_index != LATEST:
                self._show_frame(self.frame_index + 1)
            elif self.live_job:
                self._send_order({"steps": 1}, playing=False)
            elif not self.at_end:  # the run was cut off
                self.start(self.experiment, skip_to=self.step + 1, playing=False)

    def set_speed(self, speed: float) -> None:
        if speed != self.speed and self.job:
            self.job.tell(speed=speed)
        self.speed = speed

    def intervene(self, **event: Any) -> None:
        """Make an `Event` happen at the step on screen, and keep any later events.

        Training is repeatable, so a step in the past is reached by training up to it again.
        """
        with self.tab.lock:
            step = self.step
            changed = self.experiment.with_event(Event(step=step, **event))
            has_room = changed.steps - step >= STEPS_TO_SHOW_A_CHANGE
            paused = self.live_job is not None and not self.playing
            # While paused, a revival would not show without one more step.
            steps_to_take = 1 if paused and event.get("revive") else 0
            if self.live_job and self.frame_index == LATEST and has_room:
                self._send_order({"event": event, "steps": steps_to_take})
                return
            if not has_room:
                changed = changed.replace(steps=step + EXTRA_STEPS)
            self.tab.use(changed)
            self.start(changed, skip_to=step + steps_to_take, playing=not paused)

    def try_fixes(self) -> None:
        self.tried_run = self.run
        self.applied_fix = None
        self.tab.start_job("fixes", {"folder": str(self.folder)})

    def apply(self, fix: Fix) -> None:
        """Train the tried run with a fix. For the unchanged control, go back to that run."""
        with self.tab.lock:
            tried = self.tried_run
            if not (tried and tried.experiment and tried.folder):
                return
            experiment = tried.experiment.replace(**fix.changes)
            self.tab.use(experiment)
            if fix.changes:
                self._train(experiment, skip_to=0, playing=True)
                self.applied_fix = fix
            else:
                self._make_newest(experiment, tried.folder)
                self.run = tried
                self.applied_fix = None

    def _forget_fixes(self) -> None:
        self.tab.cancel_job("fixes")
        self.tried_run = None
        self.applied_fix = None

    def _make_newest(self, experiment: AnySettings, folder: Path) -> None:
        """Cancel the job, and take the run in `folder` as the newest."""
        self.tab.cancel_job("lab")
        self.tab.experiment = experiment
        self._started_for = experiment
        self.folder = folder
        self.frame_index = LATEST
        self._replay_clock = None
        self._first_step = 0
        self._orders_obeyed = 0

    def _train(self, experiment: AnySettings, skip_to: int, *, playing: bool) -> None:
        folder = home.new_folder("lab")
        self._make_newest(experiment, folder)
        self._first_step = min(skip_to, experiment.steps)
        arguments = {"experiment": experiment.settings(), "skip_to": self._first_step}
        self.tab.start_job("lab", arguments, folders=[folder], playing=playing, speed=self.speed)
        self._wait_briefly(until=lambda: self.shows_newest_run)

    def _send_order(self, order: dict[str, Any], **controls: Any) -> None:
        if self.job:
            self.job.tell(order, **controls)
            self._wait_briefly(until=lambda: not self._pending_orders)

    def _wait_briefly(self, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while self.live_job and not until() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self.poll()

    def _read_frames(self, job: Job) -> None:
        # These two are read before the frames, so that the frames show all that they report.
        was_live = job.live
        self._orders_obeyed = job.results.get("obeyed", 0)
        (run,) = job.runs()
        if run and run.recording.frames:
            has_caught_up = run.recording.frames[-1].step >= self._first_step
            if has_caught_up or run.status != "running":
                self.run = run
        if not was_live:
            self._make_missed_changes(job)

    def _make_missed_changes(self, job: Job) -> None:
        """A run can end before a change reaches it. Make that change at the run's end."""
        missed_events = self._pending_events
        del job.orders[self._orders_obeyed :]
        if job.error:
            return
        for event in missed_events:
            with suppress(InputError):
                self.intervene(**event)

    def _show_frame(self, index: int) -> None:
        is_past = self.run is not None and index < len(self.run.recording.frames) - 1
        self.frame_index = index if is_past else LATEST

    def _stop_replay(self) -> None:
        self._replay_clock = None
        self.scrubber_edition += 1

    def _advance_replay(self) -> None:
        """Show the frame that is due. At the last one, let a paused job train on."""
        if self._replay_clock is None:
            return
        seconds_per_frame = FRAME_SECONDS / (self.speed or FASTEST_REPLAY)
        frames_due = int((time.monotonic() - self._replay_clock) / seconds_per_frame)
        self._replay_clock += frames_due * seconds_per_frame
        self._show_frame(self.frame_index + frames_due)
        if self.frame_index == LATEST:
            self._replay_clock = None
            if job := self.live_job:
                job.tell(playing=True)

    def _reopen(self, run_id: str) -> bool:
        """After a reload, go on with the link's run. Return whether that was possible."""
        folder = home.find(run_id, ["lab"])
        if folder is None:
            return False
        try:
            run = load(folder)
        except InputError:
            return False
        if not run.recording.frames or run.experiment != self.tab.experiment:
            return False
        job = self.tab.worker.claim(lambda parked: parked.live and folder in parked.folders)
        if run.status == "running" and job is None:  # another tab is steering it
            return False

        self._make_newest(self.tab.experiment, folder)
        self._forget_fixes()
        self.run = run
        if run.fixes:
            self.tried_run = run
        if job:
            self.tab.jobs["lab"] = job
            job.tell(speed=self.speed)
        return True
