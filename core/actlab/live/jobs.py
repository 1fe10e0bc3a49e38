"""The jobs that pages start. Each is a generator: what it yields goes to the page, and it can be
cancelled wherever it yields."""

import base64
import shutil
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from actlab.engine import schedule
from actlab.experiment import Event, Experiment
from actlab.guide.claims import CLAIMS
from actlab.guide.portraits import portraits
from actlab.live.controls import Controls
from actlab.runs import format, home
from actlab.runs.run import load
from actlab.studies import fixes, sweep
from actlab.studies.grid import MAX_CELLS, Grid
from actlab.studies.spread import chunks
from actlab.studies.train import Session

Updates = Generator[Any, None, None]
Settings = dict[str, Any]

FRAME_SECONDS = 0.1  # at the usual pace, which makes a short run last about ten seconds
EXTRA_FRAMES = 40
COMPARE_FRAMES = 32


def lab(controls: Controls, experiment: Settings, folder: str, skip_to: int) -> Updates:
    """One paced run, written to its folder. Up to `skip_to` it replays at full speed."""
    wanted = Experiment(**experiment)
    frames = schedule.default_count(wanted.steps) + EXTRA_FRAMES
    session = Session([wanted], [folder], frames=frames)
    try:
        with session:
            session.advance()
            home.prune_lab()
            yield from _play(controls, session, skip_to)
    finally:
        if controls.cancelled and not controls.abandoned and not session.training.done:
            shutil.rmtree(folder, ignore_errors=True)  # replaced before its end


def _play(controls: Controls, session: Session, skip_to: int) -> Updates:
    training, worked, began = session.training, 0.0, time.monotonic()
    while not training.done:
        yield None
        if training.step < skip_to:
            left = skip_to - training.step
            session.advance(
                steps=left, seconds=0.5, frame=left == 1 or training.next_stop > skip_to
            )
            continue
        if not controls.playing:
            session.flush(weights=True)
        order = controls.wait(began, FRAME_SECONDS) or {}
        began = time.monotonic()
        if "event" in order:
            training.add_event(Event(step=training.step, **order["event"]))
            session.flush(weights=False)
        elif "steps" in order:
            session.advance(steps=order["steps"], frame=True)
        elif not controls.cancelled:
            # Extra frames keep the screen moving; they grow rarer, so that memory stays flat.
            session.advance(seconds=min(max(0.25, worked / 100), 5), frame=True)
        worked += time.monotonic() - began


def compare(controls: Controls, experiments: list[Settings]) -> Updates:
    """Runs in step with each other. Yields their new frames, in the format of a run's folder."""
    groups = list(chunks(enumerate(Experiment(**settings) for settings in experiments)))
    sessions = []
    for group in groups:
        sessions.append(Session(list(group.values()), frames=COMPARE_FRAMES, bare=True))
        yield None
    sent = [0] * len(experiments)
    while not all(session.training.done for session in sessions):
        began = time.monotonic()
        for group, session in zip(groups, sessions, strict=True):
            if session.training.done:
                continue
            session.advance(seconds=0.5)
            for index, run in zip(group, session.runs, strict=True):
                frames = b"".join(map(format.encode_frame, run.recording.frames[sent[index] :]))
                yield {
                    "index": index,
                    "setup": None if sent[index] else run.recording.setup.model_dump_json(),
                    "frames": base64.b64encode(frames).decode(),
                    "status": run.status,
                }
                sent[index] = len(run.recording.frames)
        controls.wait(began, FRAME_SECONDS)


def phase_map(controls: Controls, experiment: Settings, axes: Settings, own_init: bool) -> Updates:
    grid = Grid(Experiment(**experiment), axes, most=MAX_CELLS, own_init=own_init)
    with closing(sweep.outcomes(grid)) as finishing:
        for rows in finishing:
            yield list(rows.items())


def try_fixes(controls: Controls, folder: str) -> Updates:
    with closing(fixes.trials(load(folder))) as trials:
        for ranked in trials:
            yield [fix.model_dump() for fix in ranked]


def guide_claim(controls: Controls, name: str) -> Updates:
    yield CLAIMS[name].run().model_dump()


def guide_portraits(controls: Controls, names: list[str]) -> Updates:
    yield {name: portrait.model_dump() for name, portrait in portraits(names).items()}


JOBS: dict[str, Callable[..., Updates]] = {
    "lab": lab,
    "compare": compare,
    "map": phase_map,
    "fixes": try_fixes,
    "claim": guide_claim,
    "portraits": guide_portraits,
}
