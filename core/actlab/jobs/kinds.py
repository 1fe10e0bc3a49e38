"""The kinds of job that a page can start in the worker.

Each job is a generator, and can be cancelled wherever it yields. A dict that it yields is merged
into the page's `Job.results`. Frames reach the page through the runs' folders.
"""

import shutil
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from actlab.guide.claims import CLAIMS
from actlab.guide.profiles import profiles
from actlab.jobs.controls import Controls
from actlab.run import load
from actlab.settings.experiment import Experiment
from actlab.settings.fields import Event
from actlab.settings.grid import Grid
from actlab.settings.schedule import COMPARED_FRAMES, FRAME_SECONDS, default_frames, task_frames
from actlab.settings.stress import StressGrid
from actlab.settings.task import AnySettings, from_settings
from actlab.store import home
from actlab.studies import fixes, sweep
from actlab.studies.parallel import chunks
from actlab.studies.train import Session
from actlab.tasks import loading

Updates = Generator[dict[Any, Any] | None, None, None]
SettingsDict = dict[str, Any]

# The Lab adds these to the usual frames. At FRAME_SECONDS each, a default run lasts ten seconds.
EXTRA_FRAMES = 40
# The longest that a job trains without looking whether it has been cancelled.
CANCEL_CHECK_SECONDS = 0.5

# A slow network gets unscheduled frames, to keep the screen moving. These bound the gap between
# two of them, which grows with the time trained so far so that memory stays flat.
SHORTEST_GAP_SECONDS = FRAME_SECONDS / 2
SHORTEST_GAP_AT_FULL_SPEED_SECONDS = 0.25
LONGEST_GAP_SECONDS = 5
GAPS_IN_TIME_TRAINED = 200

# The one file of a user's code that jobs may run. The worker sets it from its command line.
task_file: Path | None = None


def _trainable(settings: SettingsDict | AnySettings) -> AnySettings:
    """Return an experiment, or a task with its code: pages know only a task's settings."""
    experiment = from_settings(settings) if isinstance(settings, dict) else settings
    if isinstance(experiment, Experiment):
        return experiment
    return loading.with_code(experiment, task_file)


def _grid(experiment: SettingsDict, axes: SettingsDict, own_init: bool) -> Grid:
    return Grid(_trainable(experiment), axes, own_init=own_init, lenient=True)


def load_task(controls: Controls, network: str, version: str) -> Updates:
    """Yield the settings that a task's file gives it.

    `version` is not read. It makes the job for an edited file differ from the earlier one.
    """
    yield loading.load_task(network, task_file).settings()


def lab(controls: Controls, experiment: SettingsDict, folders: list[str], skip_to: int) -> Updates:
    """Train one run into its folder: at full speed up to step `skip_to`, and then as steered.

    After each order it yields "obeyed", the number of orders whose effects are on disk.
    """
    trainable = _trainable(experiment)
    if isinstance(trainable, Experiment):
        usual_frames = default_frames(trainable.steps)
    else:
        usual_frames = task_frames(trainable.steps)
    session = Session([trainable], folders, frames=usual_frames + EXTRA_FRAMES)
    training = session.training
    try:
        with session:
            session.advance()  # the frame of step 0
            home.prune_lab()
            while training.step < skip_to and not training.done:
                session.advance(steps=skip_to - training.step, seconds=CANCEL_CHECK_SECONDS)
                yield None
            training.advance(steps=0, frame=True)
            session.flush(weights=True)
            yield from _train_as_steered(controls, session)
    finally:
        # A run whose tab went away is kept, since its link may be opened again.
        was_replaced = controls.cancelled and not controls.away
        if was_replaced and not training.done:
            shutil.rmtree(folders[0], ignore_errors=True)


def _train_as_steered(controls: Controls, session: Session) -> Updates:
    """Train a frame at a time at the page's speed, and carry out its orders in between."""
    orders_obeyed = 0
    seconds_trained = 0.0
    turn_began = time.monotonic()
    while not session.training.done:
        order = controls.wait_for_turn(turn_began, FRAME_SECONDS)
        turn_began = time.monotonic()
        update = None
        if order is not None:
            _obey(order, session)
            orders_obeyed += 1
            update = {"obeyed": orders_obeyed}
        elif not controls.cancelled:
            session.advance(seconds=_frame_gap(controls.speed, seconds_trained), frame=True)
        seconds_trained += time.monotonic() - turn_began
        yield update


def _obey(order: dict[str, Any], session: Session) -> None:
    training = session.training
    if "event" in order:
        training.add_event(Event(step=training.step, **order["event"]))
    if order.get("steps"):
        training.advance(steps=order["steps"], frame=True)
    session.flush(weights=True)


def _frame_gap(speed: float, seconds_trained: float) -> float:
    """Return how many seconds of training may pass before the next frame."""
    shortest = SHORTEST_GAP_AT_FULL_SPEED_SECONDS if speed == 0 else SHORTEST_GAP_SECONDS
    gap = max(shortest, seconds_trained / GAPS_IN_TIME_TRAINED)
    return min(gap, LONGEST_GAP_SECONDS)


def compare(controls: Controls, folders: list[str], **grid: Any) -> Updates:
    """Train a grid's runs in step with each other, each into its folder.

    Its results are the cells that are not possible, by their position in the grid.
    """
    refused: sweep.Outcomes = {}
    with ExitStack() as open_sessions:
        sessions = []
        for population in chunks(sweep.possible_cells(_grid(**grid), refused)):
            session = Session(
                list(population.values()),
                [folders[position] for position in population],
                frames=COMPARED_FRAMES,
                verdict_only=True,
            )
            sessions.append(open_sessions.enter_context(session))
            yield None
        yield refused

        while not all(session.training.done for session in sessions):
            turn_began = time.monotonic()
            for session in sessions:
                if not session.training.done:
                    session.advance(seconds=CANCEL_CHECK_SECONDS)
                    yield None
            controls.wait_for_turn(turn_began, FRAME_SECONDS)


def phase_map(controls: Controls, **grid: Any) -> Updates:
    """Yield the outcomes of a grid's cells as they finish, by their position."""
    yield from sweep.outcomes(_grid(**grid))


def stress(
    controls: Controls, experiment: SettingsDict, activations: list[str], seeds: int
) -> Updates:
    """Yield the outcomes of the stress test's runs as they finish, by their position."""
    yield from sweep.outcomes(StressGrid(_trainable(experiment), activations, seeds))


def try_fixes(controls: Controls, folder: str) -> Updates:
    """Try fixes for the run in a folder, and yield their ranking each time that it grows."""
    run = load(folder)
    if run.experiment is not None:
        run.experiment = _trainable(run.experiment)
    with closing(fixes.trials(run)) as rankings:
        for ranking in rankings:
            yield {"fixes": [fix.model_dump() for fix in ranking]}


def guide_claim(controls: Controls, name: str) -> Updates:
    """Run the experiment that tests one of the Guide's claims, and yield its result."""
    yield CLAIMS[name].run().model_dump()


def guide_profiles(controls: Controls, names: list[str]) -> Updates:
    """Measure some activations for the Guide, and yield their profiles by name."""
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
