"""Trains runs to their end: one alone, or several of one spec together."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from actlab.diagnose.verdict import needs_more_frames
from actlab.engine.loop import Loop
from actlab.engine.modules import curve_of
from actlab.engine.spec import PopulationSpec
from actlab.engine.training import Training
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.settings.schedule import TASK_VERDICT_FRAMES, VERDICT_FRAMES
from actlab.settings.task import AnySettings, TaskSettings
from actlab.tasks.loading import with_code
from actlab.tasks.training import TaskTraining

SAVE_WEIGHTS_SECONDS = 1.0  # between saves of a run's weights while it trains
PROGRESS_SECONDS = 0.5  # at most, between reports of progress and checks for cancellation

# Holds a function that says whether the current job should stop. Whoever starts a job in a thread
# or a process sets it, to be able to end the job in the middle of a training.
cancelled: ContextVar[Callable[[], bool]] = ContextVar("cancelled", default=lambda: False)


def check_cancelled() -> None:
    """Raise CancelledError if the current job has been told to stop."""
    is_cancelled = cancelled.get()
    if is_cancelled():
        raise CancelledError


class Session:
    """Trains a population of experiments, or one task, and presents each member as a `Run`.

    A run that is given one of `folders` is kept up to date there. Use the session as a context
    manager: leaving it early, by an error or Ctrl-C, marks the runs as stopped. The keyword
    arguments are those of `Training`.
    """

    def __init__(
        self,
        experiments: Sequence[AnySettings],
        folders: Sequence[str | Path] = (),
        *,
        frames: int | None = None,
        verdict_only: bool = False,
        replay: bool = True,
        synchronous: bool = True,
    ) -> None:
        self._verdict_only = verdict_only
        self._weights_saved_at = -SAVE_WEIGHTS_SECONDS

        self.training: Loop[Any]
        mlps = [settings.located() for settings in experiments if isinstance(settings, Experiment)]
        if mlps:
            self.training = Training(
                mlps,
                frames=frames,
                verdict_only=verdict_only,
                replay=replay,
                synchronous=synchronous,
            )
        else:
            (task,) = experiments
            assert isinstance(task, TaskSettings)
            self.training = TaskTraining(with_code(task), frames=frames, verdict_only=verdict_only)

        self.runs = [Run(member.recording, member.experiment) for member in self.training.members]
        for run, experiment in zip(self.runs, mlps, strict=False):
            if experiment.files and not self._verdict_only:
                run.data_checksum = experiment.split().checksum
        for run, folder in zip(self.runs, folders, strict=False):
            run.write_to(folder)

    def advance(self, **limits: Any) -> None:
        """Call `Loop.advance` with these arguments, and then bring the runs up to date."""
        self.training.advance(**limits)
        seconds_since_save = time.monotonic() - self._weights_saved_at
        self.flush(weights=seconds_since_save > SAVE_WEIGHTS_SECONDS)

    def flush(self, *, weights: bool) -> None:
        """Bring the runs and their folders up to date.

        A run that has ended always gets its weights. With `weights`, so does a live run on disk.
        """
        for run, member in zip(self.runs, self.training.members, strict=True):
            run.experiment = member.experiment  # events may have been added
            if self._needs_weights(run, while_running=weights):
                run.keep_weights(self.training.weights(member))
                self._weights_saved_at = time.monotonic()
            run.flush()

    def _needs_weights(self, run: Run, *, while_running: bool) -> bool:
        frames = run.recording.frames
        last_frame_step = frames[-1].step if frames else None
        if run.weights_step == last_frame_step:
            return False
        if run.status != "running":
            return True
        if not while_running or not run.folder or self._verdict_only:
            return False
        # Weights are saved only at a frame, so that a copy of the live run can end there.
        return last_frame_step == self.training.step

    def __iter__(self) -> Iterator[int]:
        """Train to the end, yielding the step after each frame and at least twice a second."""
        while not self.training.done:
            check_cancelled()
            self.advance(seconds=PROGRESS_SECONDS)
            yield self.training.step

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # The stack flushes, and so releases, every folder even if one of them cannot be written.
        with ExitStack() as stack:
            for run in self.runs:
                if run.status == "running":
                    run.recording.status = "stopped"
                stack.callback(run.flush)


def train_together(
    experiments: Sequence[AnySettings], frames: int | None = None, verdict_only: bool = False
) -> list[Run]:
    """Train experiments of one spec, or one task, to the end: in memory, with few pictures."""
    with Session(
        experiments, frames=frames, verdict_only=verdict_only, replay=False, synchronous=False
    ) as session:
        for _step in session:
            pass
    return session.runs


def train_for_verdicts(experiments: Sequence[AnySettings]) -> list[Run]:
    """Like `train_together`, but with only as many frames as a verdict needs.

    A few frames usually give the same verdict as `train`. An experiment for which they may not is
    trained again with the usual number. docs/benchmarks.md says how many verdicts that corrects.
    """
    if isinstance(experiments[0], TaskSettings):
        return train_together(experiments, TASK_VERDICT_FRAMES, verdict_only=True)
    runs = train_together(experiments, VERDICT_FRAMES, verdict_only=True)
    doubtful = [
        index for index, run in enumerate(runs) if needs_more_frames(run.recording, run.diagnosis)
    ]
    if doubtful:
        retrained = train_together([experiments[index] for index in doubtful], verdict_only=True)
        for index, run in zip(doubtful, retrained, strict=True):
            runs[index] = run
    return runs


def check_possible(experiment: AnySettings) -> AnySettings:
    """Return the experiment, or raise InputError if it cannot be trained.

    Call this before it joins a population, where its failure would take the others with it.
    """
    if isinstance(experiment, TaskSettings):
        return with_code(experiment).check()
    PopulationSpec.of(experiment).check_resources()
    for activation in set(experiment.activations):
        curve_of(activation, experiment.leak)  # raises if it is a formula that cannot be used
    return experiment


def train(
    experiment: AnySettings,
    *,
    folder: str | Path | None = None,
    frames: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Run:
    """Train an `Experiment` or a `Task`, and measure it in about `frames` frames.

    Unless the run is long, the default is 60 frames for an experiment and 12 for a task.
    With `folder`, the run is written there as it trains, and `actlab.load` can open it meanwhile.
    `progress` is called with the number of steps done.
    """
    folders = [folder] if folder else []
    # A run on disk gets each frame at once, since a waiting frame would be lost to a kill.
    with Session([experiment], folders, frames=frames, synchronous=bool(folder)) as session:
        for step in session:
            if progress:
                progress(step)
    return session.runs[0]
