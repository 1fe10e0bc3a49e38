"""Training runs: one, or several of one spec together."""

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

WEIGHTS_EVERY = 1.0  # seconds between saves of a run's weights while it trains

# Whoever starts a job in a thread or a process sets this, to end it in the middle of a training.
cancelled: ContextVar[Callable[[], bool]] = ContextVar("cancelled", default=lambda: False)


def check_cancelled() -> None:
    if cancelled.get()():
        raise CancelledError


class Session:
    """A training, of a population or of one task, whose members are `Run`s, kept up to date on disk
    where they have folders. Leaving it early, by an error or Ctrl-C, marks them as stopped."""

    def __init__(
        self,
        experiments: Sequence[AnySettings],
        folders: Sequence[str | Path] = (),
        *,
        frames: int | None = None,
        bare: bool = False,
        replay: bool = True,
        prompt: bool = True,
    ) -> None:
        self.training: Loop[Any]
        if networks := [own.located() for own in experiments if isinstance(own, Experiment)]:
            self.training = Training(
                networks, frames=frames, bare=bare, replay=replay, prompt=prompt
            )
        else:
            (task,) = experiments
            self.training = TaskTraining(with_code(task), frames=frames, bare=bare)  # type: ignore[arg-type]
        self.runs = [Run(member.recording, member.experiment) for member in self.training.members]
        self._bare, self._saved_at = bare, -WEIGHTS_EVERY
        for run, own in zip(self.runs, networks, strict=False):
            if own.files and not bare:
                run.data_checksum = own.split().checksum
        for run, folder in zip(self.runs, folders, strict=False):
            run.write_to(folder)

    def advance(self, **limits: Any) -> None:
        """As `Loop.advance`."""
        self.training.advance(**limits)
        self.flush(weights=time.monotonic() - self._saved_at > WEIGHTS_EVERY)

    def flush(self, *, weights: bool) -> None:
        """Weights are saved only at a frame, so that a live run's copy can end there."""
        for run, member in zip(self.runs, self.training.members, strict=True):
            run.experiment = member.experiment
            step = run.recording.frames[-1].step if run.recording.frames else None
            due = weights and step == self.training.step and run.folder and not self._bare
            if (due or run.status != "running") and step != run.weights_step:
                run.keep_weights(self.training.weights(member))
                self._saved_at = time.monotonic()
            run.flush()

    def __iter__(self) -> Iterator[int]:
        """Train to the end, yielding the step after each frame and at least twice a second."""
        while not self.training.done:
            check_cancelled()
            self.advance(seconds=0.5)
            yield self.training.step

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with ExitStack() as ending:  # every folder is let go, even if one cannot be written
            for run in self.runs:
                if run.status == "running":
                    run.recording.status = "stopped"
                ending.callback(run.flush)


def train_together(
    experiments: Sequence[AnySettings], frames: int | None = None, bare: bool = False
) -> list[Run]:
    """Train experiments of one spec to the end, in memory, with few pictures."""
    with Session(experiments, frames=frames, bare=bare, replay=False, prompt=False) as session:
        for _ in session:
            pass
    return session.runs


def train_for_verdicts(experiments: Sequence[AnySettings]) -> list[Run]:
    """As `train_together`, with as few frames as give the verdict that `train` gives."""
    if isinstance(experiments[0], TaskSettings):
        return train_together(experiments, TASK_VERDICT_FRAMES, bare=True)
    runs = train_together(experiments, VERDICT_FRAMES, bare=True)
    doubtful = [i for i, run in enumerate(runs) if needs_more_frames(run.recording, run.diagnosis)]
    again = train_together([experiments[i] for i in doubtful], bare=True) if doubtful else []
    for index, run in zip(doubtful, again, strict=True):
        runs[index] = run
    return runs


def check_possible(experiment: AnySettings) -> AnySettings:
    """Refuse, before it joins a population, what would fail there and take the others with it."""
    if isinstance(experiment, TaskSettings):
        return with_code(experiment).check()
    PopulationSpec.of(experiment).check_resources()
    for name in set(experiment.activations):
        curve_of(name, experiment.leak)
    return experiment


def train(
    experiment: AnySettings,
    *,
    folder: str | Path | None = None,
    frames: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Run:
    """Train an `Experiment` or a `Task`, and measure it in about `frames` frames. Unless the run is
    long, that is 60 and 12.

    With `folder`, the run is written there as it trains, and `actlab.load` can open it meanwhile.
    `progress` is called with the number of steps done.
    """
    folders = [folder] if folder else []  # there, a frame that waits would be lost to a kill
    with Session([experiment], folders, frames=frames, prompt=bool(folder)) as session:
        for step in session:
            if progress:
                progress(step)
    return session.runs[0]
