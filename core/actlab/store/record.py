"""What is kept of a run, whether it was trained here, watched, or opened from disk."""

from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np

from actlab.data import BUILT_IN, Split
from actlab.diagnose import Diagnosis, Finding, diagnose
from actlab.errors import InputError
from actlab.recording import UNIT_STATES, Frame, Recording, Status
from actlab.settings.experiment import Experiment
from actlab.settings.task import AnySettings, TaskSettings
from actlab.store import format, home
from actlab.store.folder import Reader, Writer, read_whole, write_whole
from actlab.store.format import Fix

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

    from actlab.tasks.task import Task

Weights = tuple[dict[str, np.ndarray] | None, int | None]  # and the step that they are from


class RunRecord:
    """A recording with its findings, weights and fixes. It can be kept in step with a folder."""

    def __init__(
        self, recording: Recording, experiment: AnySettings | None = None, *, name: str = ""
    ) -> None:
        self.recording = recording
        self.experiment = experiment  # None for a watched model
        self._name = name
        self.created = datetime.now(UTC)
        self.folder: Path | None = None
        self.fixes: list[Fix] = []  # those that `try_fixes` has tried
        self.data_checksum: int | None = None
        self._weights: Weights = None, None
        self._unsaved = False  # whether the folder lacks those weights
        self._diagnosed: tuple[tuple, Diagnosis] | None = None
        self._writer: Writer | None = None
        self._reader: Reader | None = None

    @classmethod
    def open(cls, source: str | Path | IO[bytes]) -> Self:
        """From a run's folder, a zip export, or the id of a run under ACTLAB_HOME."""
        run = cls(Recording())
        try:
            if isinstance(source, str | Path):
                source = Path(source).expanduser()
                source = source if source.exists() else home.find(str(source)) or source
            if isinstance(source, Path) and source.is_dir():
                run._open_folder(source.absolute())
            else:
                run._open_files(format.decode_zip(source))
                if isinstance(source, Path) and run.experiment:
                    run.experiment = run.experiment.near(source.parent)
        except (InputError, OSError) as error:
            name, reason = getattr(source, "name", "the run"), getattr(error, "strerror", None)
            raise InputError(f"cannot open {name}: {reason or error}") from None
        return run

    @property
    def name(self) -> str:
        """Until it is given one, it follows the experiment, which can change in mid-run."""
        return self._name or (self.experiment.describe() if self.experiment else "Watched model")

    @name.setter
    def name(self, name: str) -> None:
        self._name = "" if self.experiment and name == self.experiment.describe() else name

    @property
    def status(self) -> Status:
        return self.recording.status

    @property
    def diagnosis(self) -> Diagnosis:
        recording = self.recording
        state = len(recording.frames), recording.status, recording.setup
        if self._diagnosed is None or self._diagnosed[0] != state:
            self._diagnosed = state, diagnose(recording)
        return self._diagnosed[1]

    @property
    def verdict(self) -> str:
        return self.diagnosis.verdict

    @property
    def learning(self) -> str:
        """How training went: learnt, partial, stalled, worsened, diverged or unknown."""
        return self.diagnosis.learning

    @property
    def state(self) -> str:
        """The verdict, except that a healthy run with a warning is "damaged"."""
        return self.diagnosis.state

    @property
    def findings(self) -> list[Finding]:
        return list(self.diagnosis.findings)

    @property
    def history(self) -> "pd.DataFrame":
        return self.recording.history_table()

    @property
    def layers(self) -> "pd.DataFrame":
        return self.recording.layer_table()

    @property
    def units(self) -> "pd.DataFrame":
        return self.recording.unit_table()

    @property
    def attention(self) -> "pd.DataFrame":
        return self.recording.head_table()

    @property
    def dead_units(self) -> dict[int | str, list[int]]:
        """The index of each dead unit in the last frame, by layer."""
        recording = self.recording
        return {
            name: np.flatnonzero(
                frame.units["state"][recording.unit_range(index)] == UNIT_STATES.index("dead")
            ).tolist()
            for frame in recording.frames[-1:]
            for index, name in enumerate(recording.names)
        }

    @property
    def weights(self) -> dict[str, np.ndarray] | None:
        """The state of `model()`. A watched model's weights are never copied."""
        return self._latest_weights()[0]

    @property
    def weights_step(self) -> int | None:
        """The step that they are from. It is before the last frame's if the run was killed."""
        return self._weights[1] if self._writer else self._latest_weights()[1]

    def keep_weights(self, weights: dict[str, np.ndarray] | None) -> None:
        """Those of the last frame. `flush` writes them."""
        self._weights, self._unsaved = (weights, self.recording.frames[-1].step), True

    def _latest_weights(self) -> Weights:
        if self._weights[0] is None and self.folder and (self.folder / format.WEIGHTS).exists():
            return format.decode_weights(read_whole(self.folder / format.WEIGHTS))
        return self._weights

    def model(self) -> "nn.Module":
        """The trained network as a plain module, in eval mode. An MLP's classes come out as
        logits; a task's model takes its inputs as they are in its data."""
        from actlab.engine.modules import trained_network

        if isinstance(self.experiment, TaskSettings):
            if not (weights := self.weights):
                raise InputError("this run has no saved weights")
            return self.task().trained(weights)
        return trained_network(self._trained(), len(self.recording.setup.classes), self.weights)

    def task(self) -> "Task":
        """What it trained, to be changed and trained again."""
        from actlab.tasks.loading import with_code

        if isinstance(self.experiment, TaskSettings):
            return with_code(self.experiment)
        if self.experiment:
            raise InputError("this run is of an Experiment, which `run.experiment` holds")
        raise InputError(
            "a model can be trained again only in the process that watched its training. Use "
            "`actlab watch --fix`, or build an actlab.Task"
        )

    def data(self) -> "tuple[Tensor, Tensor, Tensor, Tensor]":
        """x_train, y_train, x_val, y_val, as the network saw them."""
        from torch import tensor

        split, copied = self.split(), partial(tensor, device="cpu")
        return (
            copied(split.x_train),
            copied(split.y_train),
            copied(split.x_val),
            copied(split.y_val),
        )

    def split(self) -> Split:
        """The rows that it was trained on, unless its file no longer holds them."""
        experiment = self._trained()
        if experiment.dataset not in BUILT_IN and not Path(experiment.dataset).exists():
            raise InputError(
                f"this run was trained on {experiment.dataset}, which is not here. For a zip, put "
                "the file beside it or in the working directory"
            )
        split = experiment.split()
        if self.data_checksum not in (None, split.checksum):
            raise InputError(f"{experiment.dataset} has changed since this run was trained")
        return split

    def snapshot(self) -> Self:
        """A copy that does not grow. That of a live run ends at the frame of its weights,
        since they are saved only about once a second."""
        if self._reader and self.folder and self.status == "running":
            still = self.open(self.folder)
            weights = still._latest_weights()
            still.refresh()
            if still.status != "running":
                return still
        else:
            still, weights = copy(self), self._weights
        last = weights[1] if still.status == "running" else None
        frames = [frame for frame in still.recording.frames if last is None or frame.step <= last]
        still.recording, still._weights = replace(still.recording, frames=frames), weights
        still._reader = still._writer = None
        return still

    def save(self, folder: str | Path | None = None) -> Path:
        """Keep a copy as it stands, by default under ACTLAB_HOME, where the Runs page lists it."""
        writer = Writer(Path(folder or home.new_folder()).expanduser())
        try:
            for name, content in self.snapshot().files().items():
                write_whole(writer.folder / name, content)
        finally:
            writer.close()
        return writer.folder

    def rename(self, name: str) -> None:
        if self.folder:
            write_whole(self.folder / format.NAME, name.encode())
        self.name = name

    def keep_fixes(self, fixes: list[Fix]) -> None:
        self.fixes = fixes
        if self.folder:
            write_whole(self.folder / format.FIXES, format.encode_fixes(fixes))

    def files(self) -> dict[str, bytes]:
        """A snapshot as the files of a folder. The header is last, as it makes the folder a run."""
        frames = b"".join(map(format.encode_frame, self.recording.frames))
        files = {format.NAME: self.name.encode(), format.FRAMES: frames}
        weights, step = self._latest_weights()
        if weights:
            files[format.WEIGHTS] = format.encode_weights(weights, step)
        if self.fixes:
            files[format.FIXES] = format.encode_fixes(self.fixes)
        header = self._header("stopped" if self.status == "running" else self.status)
        return files | {format.HEADER: header.model_dump_json().encode()}

    def write_to(self, folder: str | Path) -> None:
        """Make this process the writer of an empty folder; `flush` then appends what is new."""
        self.folder = Path(folder).expanduser().absolute()
        self._writer = Writer(self.folder)
        self.flush()

    def flush(self) -> None:
        """Frames go before their weights, and both before the status that ends the run."""
        if writer := self._writer:
            try:
                writer.name(self.name)
                writer.header(self._header("running"))
                for frame in self.recording.frames[writer.frames :]:
                    writer.append(frame)
                weights, step = self._weights
                if weights and self._unsaved:
                    write_whole(
                        writer.folder / format.WEIGHTS, format.encode_weights(weights, step)
                    )
                    self._unsaved = False
                writer.header(self._header(self.status))
            finally:
                if self.status != "running":
                    writer.close()
                    self._writer = None

    def refresh(self) -> None:
        """Read whatever another process has added to the folder that this was opened from."""
        if self._reader and self.status == "running":
            self._take(*self._reader.news())

    def _open_folder(self, folder: Path) -> None:
        if not (folder / format.HEADER).exists():
            raise InputError(f"it has no {format.HEADER}, so it is not a run's folder")
        self.folder, self._reader = folder, Reader(folder)
        self.refresh()
        extras = (folder / name for name in (format.NAME, format.FIXES))
        self._take_extras({path.name: read_whole(path) for path in extras if path.exists()})

    def _open_files(self, files: dict[str, bytes]) -> None:
        header = format.decode_header(files[format.HEADER])
        frames, used = format.decode_frames(files[format.FRAMES], header)
        if used < len(files[format.FRAMES]):
            raise InputError(f"{format.FRAMES} is cut short or damaged")
        self._take(header, frames)
        if self.status == "running":
            self.recording.status = "stopped"
        if format.WEIGHTS in files:
            self._weights = format.decode_weights(files[format.WEIGHTS])
        self._take_extras(files)

    def _take_extras(self, files: dict[str, bytes]) -> None:
        self.name = files.get(format.NAME, b"").decode(errors="replace")
        self.fixes = format.decode_fixes(files.get(format.FIXES) or b"[]")

    def _take(self, header: format.Header, frames: list[Frame]) -> None:
        self.experiment, self.created = header.experiment or header.task, header.created
        self.data_checksum = header.data_checksum
        self.recording.setup = header.setup
        self.recording.frames.extend(frames)
        self.recording.status = header.status

    def _header(self, status: Status) -> format.Header:
        return format.Header(
            created=self.created,
            status=status,
            experiment=self.experiment if isinstance(self.experiment, Experiment) else None,
            task=self.experiment if isinstance(self.experiment, TaskSettings) else None,
            data_checksum=self.data_checksum,
            setup=self.recording.setup,
        )

    def _trained(self) -> Experiment:
        if self.experiment is None:
            raise InputError("this run watched your own model; it keeps neither weights nor data")
        if isinstance(self.experiment, TaskSettings):
            raise InputError("this run is of a Task, whose data is not kept with it")
        return self.experiment

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.verdict}, {len(self.recording.frames)} frames>"
