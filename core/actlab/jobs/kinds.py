"""The jobs that pages start, and the controls that steer them.

Each job is a generator, and can be cancelled wherever it yields. What it yields is merged into the
page's `Job.results`. Frames go to the page through the runs' folders.
"""

import shutil
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from actlab.guide.claims import CLAIMS
from actlab.guide.profiles import profiles
from actlab.run import load
from actlab.settings.experiment import Event, Experiment
from actlab.settings.grid import Grid
from actlab.settings.schedule import COMPARED_FRAMES, FRAME_SECONDS, default_frames, task_frames
from actlab.settings.stress import StressGrid
from actlab.settings.task import AnySettings, from_settings
from actlab.store import home
from actlab.studies import fixes, sweep
from actlab.studies.parallel import chunks
from actlab.studies.train import Session
from actlab.tasks import loading


class Controls:
    """What a page has asked of one job: to pause, step, change speed, take an event, or stop."""

    def __init__(self) -> None:
        self.playing = True
        self.speed = 1.0  # times the usual pace; 0 is as fast as possible
        self.cancelled = False
        self.away = False  # whether its tab has lost its connection
        self._orders: list[dict[str, Any]] = []  # pauses, single steps and events
        self._changed = threading.Condition()

    def tell(self, order: dict[str, Any] | None = None, **settings: Any) -> None:
        with self._changed:
            vars(self).update(settings)
            self._orders += [] if order is None else [order]
            self._changed.notify_all()

    def stopped(self) -> bool:
        """Whether it is cancelled. While its tab is away, this waits to find out."""
        with self._changed:
            self._changed.wait_for(lambda: self.cancelled or not self.away)
            return self.cancelled

    def wait(self, since: float, seconds: float) -> dict[str, Any] | None:
        """Until an order comes, or it is playing and `seconds` at the usual pace have passed."""
        with self._changed:
            while not (self.cancelled or self._orders):
                left = since + seconds / self.speed - time.monotonic() if self.speed else 0
                if self.playing and left <= 0:
                    break
                self._changed.wait(left if self.playing else None)
            return self._orders.pop(0) if self._orders else None


Updates = Generator[dict[Any, Any] | None, None, None]
Settings = dict[str, Any]

EXTRA_FRAMES = 40

task_file: Path | None = None  # that the command line named


def _trainable(settings: Settings | AnySettings) -> AnySettings:
    own = from_settings(settings) if isinstance(settings, dict) else settings
    return own if isinstance(own, Experiment) else loading.with_code(own, task_file)


def load_task(controls: Controls, network: str, version: str) -> Updates:
    yield loading.written(network, task_file).settings()


def lab(controls: Controls, experiment: Settings, folders: list[str], skip_to: int) -> Updates:
    """One paced run, written to its folder. Up to `skip_to` it replays at full speed.

    `obeyed` counts the orders whose effects are on disk.
    """
    wanted = _trainable(experiment)
    usual = default_frames if isinstance(wanted, Experiment) else task_frames
    frames = usual(wanted.steps) + EXTRA_FRAMES
    session = Session([wanted], folders, frames=frames)
    training = session.training
    try:
        with session:
            session.advance()
            home.prune_lab()
            while training.step < skip_to and not training.done:
                session.advance(steps=skip_to - training.step, seconds=0.5)
                yield None
            training.advance(steps=0, frame=True)
            session.flush(weights=True)
            yield from _play(controls, session)
    finally:
        if controls.cancelled and not controls.away and not training.done:
            shutil.rmtree(folders[0], ignore_errors=True)  # replaced before its end


def _play(controls: Controls, session: Session) -> Updates:
    training, worked, began, obeyed = session.training, 0.0, time.monotonic(), 0
    while not training.done:
        order = controls.wait(began, FRAME_SECONDS)
        began = time.monotonic()
        if order is not None:
            if "event" in order:
                training.add_event(Event(step=training.step, **order["event"]))
            if steps := order.get("steps"):
                training.advance(steps=steps, frame=True)
            session.flush(weights=True)
            obeyed += 1
        elif not controls.cancelled:
            # Extra frames keep the screen moving; they grow rarer, so that memory stays flat.
            least = FRAME_SECONDS / 2 if controls.speed else 0.25
            session.advance(seconds=min(max(least, worked / 200), 5), frame=True)
        worked += time.monotonic() - began
        yield None if order is None else {"obeyed": obeyed}


def compare(controls: Controls, folders: list[str], **grid: Any) -> Updates:
    """Runs in step with each other, each written to its folder. Yields those that are refused."""
    refused: sweep.Rows = {}
    with ExitStack() as ending:
        sessions = []
        for chunk in chunks(sweep.possible(_grid(**grid), refused)):
            own = [folders[index] for index in chunk]
            session = Session(list(chunk.values()), own, frames=COMPARED_FRAMES, bare=True)
            sessions.append(ending.enter_context(session))
            yield None
        yield refused
        while sessions := [session for session in sessions if not session.training.done]:
            began = time.monotonic()
            for session in sessions:
                session.advance(seconds=0.5)
                yield None
            controls.wait(began, FRAME_SECONDS)


def phase_map(controls: Controls, **grid: Any) -> Updates:
    yield from sweep.outcomes(_grid(**grid))


def stress(controls: Controls, experiment: Settings, activations: list[str], seeds: int) -> Updates:
    yield from sweep.outcomes(StressGrid(_trainable(experiment), activations, seeds))


def _grid(experiment: Settings, axes: Settings, own_init: bool) -> Grid:
    return Grid(_trainable(experiment), axes, own_init=own_init, lenient=True)


def try_fixes(controls: Controls, folder: str) -> Updates:
    run = load(folder)
    run.experiment = run.experiment and _trainable(run.experiment)
    with closing(fixes.trials(run)) as trials:
        for ranked in trials:
            yield {"fixes": [fix.model_dump() for fix in ranked]}


def guide_claim(controls: Controls, name: str) -> Updates:
    yield CLAIMS[name].run().model_dump()


def guide_profiles(controls: Controls, names: list[str]) -> Updates:
    yield {name: profile.model_dump() for name, profile in profiles(names).items()}


JOBS: dict[str, Callable[..., Updates]] = {
    "task": load_task,
    "lab": lab,
    "compare": compare,
    "map": phase_map,
    "stress": stress,
    "fixes": try_fixes,
    "claim": guide_claim,
    "profiles": guide_profiles,
}
