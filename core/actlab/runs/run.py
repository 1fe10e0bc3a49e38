"""A run: a recording with its findings, whether trained here, watched, or opened from disk."""

import zipfile
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import IO, TYPE_CHECKING

import numpy as np

from actlab.diagnose import Diagnosis, Finding, diagnose
from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.recording import STATES, Recording, Status
from actlab.runs import format, home
from actlab.runs.fix import Fix
from actlab.runs.folder import Writer, read_header, write_whole

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

MAX_ZIP_BYTES = 2 << 30  # unpacked, of the files that are read


class Run:
    def __init__(
        self, recording: Recording, experiment: Experiment | None = None, *, name: str = ""
    ) -> None:
        self.recording = recording
        self.experiment = experiment  # None for a watched model
        self.name = name or (experiment.describe() if experiment else "Watched model")
        self.created = datetime.now(UTC)
        self.folder: Path | None = None
        self.fixes: list[Fix] = []  # those that `try_fixes` has tried
        self.data_checksum: int | None = None
        self._weights: dict[str, np.ndarray] | None = None
        self._diagnosed: tuple[tuple, Diagnosis] | None = None
        self._writer: Writer | None = None
        self._read_bytes: int | None = None  # of the frames, if opened from a folder

    @property
    def status(self) -> Status:
        return self.recording.status

    @property
    def diagnosis(self) -> Diagnosis:
        recording = self.recording
        state = len(recording.frames), recording.status, recording.setup.unobserved
        if self._diagnosed is None or self._diagnosed[0] != state:
            self._diagnosed = state, diagnose(recording)
        return self._diagnosed[1]

    @property
    def verdict(self) -> str:
        return self.diagnosis.verdict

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
    def dead_units(self) -> dict[int | str, list[int]]:
        """The index of each dead unit in the last frame, by layer."""
        recording = self.recording
        return {
            name: np.flatnonzero(
                frame.units["state"][recording.unit_range(index)] == STATES.index("dead")
            ).tolist()
            for frame in recording.frames[-1:]
            for index, name in enumerate(recording.names)
        }

    @property
    def weights(self) -> dict[str, np.ndarray] | None:
        """The state of `model()`. A watched model's weights are never copied."""
        if self._weights is None and self.folder and (self.folder / format.WEIGHTS).exists():
            return format.decode_weights((self.folder / format.WEIGHTS).read_bytes())
        return self._weights

    @weights.setter
    def weights(self, weights: dict[str, np.ndarray] | None) -> None:
        if weights is not None and self._writer:
            write_whole(self._writer.folder / format.WEIGHTS, format.encode_weights(weights))
        self._weights = weights

    def model(self) -> "nn.Module":
        """The trained network as a plain module, in eval mode. Classes come out as logits."""
        from actlab.runs import network

        return network.model(self._trained(), self.recording.setup, self.weights)

    def data(self) -> "tuple[Tensor, Tensor, Tensor, Tensor]":
        """x_train, y_train, x_val, y_val, as the network saw them."""
        from actlab.runs import network

        return network.data(self._trained(), self.data_checksum)

    def export(self, path: str | Path) -> Path:
        """Write a .html report, a .csv of the layer table, .json, or a .zip of everything."""
        from actlab.runs import export

        return export.write(path, export.FORMATS, self)

    def save(self, folder: str | Path | None = None) -> Path:
        """Keep a copy as it stands, by default under ACTLAB_HOME, where the Runs page lists it."""
        writer = Writer(Path(folder or home.new_folder()), self.name)
        try:
            for name, content in self.files().items():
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
        if weights := self.weights:
            files[format.WEIGHTS] = format.encode_weights(weights)
        if self.fixes:
            files[format.FIXES] = format.encode_fixes(self.fixes)
        header = self._header("stopped" if self.status == "running" else self.status)
        return files | {format.HEADER: header.model_dump_json().encode()}

    def write_to(self, folder: str | Path) -> None:
        """Make this process the writer of an empty folder; `flush` then appends what is new."""
        self.folder = Path(folder).absolute()
        self._writer = Writer(self.folder, self.name)
        self.flush()

    def flush(self) -> None:
        """Frames go before the status that ends them, so a finished run is always whole."""
        if writer := self._writer:
            try:
                writer.header(self._header("running"))
                for frame in self.recording.frames[writer.frames :]:
                    writer.append(frame)
                writer.header(self._header(self.status))
            finally:
                if self.status != "running":
                    writer.close()
                    self._writer = None

    def refresh(self) -> None:
        """Read whatever another process has added to the folder that this was opened from."""
        if self.folder and self._read_bytes is not None and self.status == "running":
            header = read_header(self.folder)
            with (self.folder / format.FRAMES).open("rb") as file:
                file.seek(self._read_bytes)
                raw = file.read()
            if not header.setup.layers and header.status == "running":
                raw = b""  # a watched model's layers may have become known since
            used = self._take(header, raw)
            self._read_bytes += used
            if used < len(raw) and self.status != "running":  # a copy that was cut short
                self.recording.status = "stopped"

    def _take(self, header: format.Header, raw_frames: bytes) -> int:
        frames, used = format.decode_frames(raw_frames, header.setup)
        self.experiment, self.created = header.experiment, header.created
        self.data_checksum = header.data_checksum
        self.recording.setup = header.setup
        self.recording.frames.extend(frames)
        self.recording.status = header.status
        return used

    def _header(self, status: Status) -> format.Header:
        return format.Header(
            created=self.created,
            status=status,
            experiment=self.experiment,
            data_checksum=self.data_checksum,
            setup=self.recording.setup,
        )

    def _trained(self) -> Experiment:
        if self.experiment is None:
            raise InputError("this run watched your own model; it keeps neither weights nor data")
        return self.experiment

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.verdict}, {len(self.recording.frames)} frames>"

    def _repr_html_(self) -> str:
        from actlab.runs import report

        return report.embedded(self)


def load(source: str | Path | IO[bytes]) -> Run:
    """Open a run's folder, a zip export, or the id of a run under ACTLAB_HOME."""
    run = Run(Recording())
    try:
        if isinstance(source, str | Path):
            source = Path(source).expanduser()
            source = source if source.exists() else home.find(str(source)) or source
        if isinstance(source, Path) and source.is_dir():
            _open_folder(run, source.absolute())
        else:
            _open_zip(run, source)
    except (InputError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot open {getattr(source, 'name', 'the run')}: {reason}") from None
    return run


def _open_folder(run: Run, folder: Path) -> None:
    if not (folder / format.HEADER).exists():
        raise InputError(f"it has no {format.HEADER}, so it is not a run's folder")
    run.folder, run._read_bytes = folder, 0
    run.refresh()
    _take_extras(
        run, lambda name: (folder / name).read_bytes() if (folder / name).exists() else b""
    )


def _open_zip(run: Run, source: Path | IO[bytes]) -> None:
    """Only known names are read, into memory: the zip never decides where a byte is written."""
    known = format.HEADER, format.FRAMES, format.WEIGHTS, format.FIXES, format.NAME
    try:
        with zipfile.ZipFile(source) as archive:
            members = [member for member in archive.infolist() if member.filename in known]
            _check_zip(archive.namelist(), members)
            files = {m.filename: archive.open(m).read(m.file_size) for m in members}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"only a whole .zip export or a run's folder opens ({error})") from None
    if format.HEADER not in files or format.FRAMES not in files:
        raise InputError(f"it lacks {format.HEADER} or {format.FRAMES}, so it is not a run")
    frames = files[format.FRAMES]
    if run._take(format.decode_header(files[format.HEADER]), frames) < len(frames):
        raise InputError(f"{format.FRAMES} is cut short or damaged")
    if run.status == "running":
        run.recording.status = "stopped"
    if format.WEIGHTS in files:
        run.weights = format.decode_weights(files[format.WEIGHTS])
    _take_extras(run, lambda name: files.get(name, b""))


def _check_zip(names: list[str], members: list[zipfile.ZipInfo]) -> None:
    for path in map(PureWindowsPath, names):  # which takes either slash
        if path.anchor or ".." in path.parts:
            raise InputError(f"it holds {path.as_posix()[:60]!r}, a path outside its own folder")
    if sum(member.file_size for member in members) > MAX_ZIP_BYTES:
        raise InputError(f"it unpacks to more than {MAX_ZIP_BYTES >> 30} GB")
    # Python unpacks the other methods with no bound on the result's size.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise InputError("it is not packed with deflate, the usual method")


def _take_extras(run: Run, read: Callable[[str], bytes]) -> None:
    run.name = read(format.NAME).decode(errors="replace") or run.name
    run.fixes = format.decode_fixes(read(format.FIXES) or b"[]")
