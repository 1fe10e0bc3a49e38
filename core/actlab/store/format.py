"""The files of a run, as bytes and in a zip. See docs/run-format.md; nothing is pickled."""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from actlab.errors import InputError
from actlab.recording import UNIT_STATES, Frame, Setup, Status
from actlab.settings.experiment import Experiment
from actlab.settings.task import TaskSettings

VERSION = 4
HEADER = "run.json"
FRAMES = "frames.bin"
WEIGHTS = "weights.safetensors"
FIXES = "fixes.json"
NAME = "name.txt"
MAX_ZIP_BYTES = 2 << 30  # unpacked, of the files that are read
TIE = 0.015  # fixes whose scores are this close count as equal
OUT_OF_TIME = "Not confirmed in the time given"  # a fix's note

_RECORD = struct.Struct("<II")  # a frame's length and CRC-32
_PARTS = ("overall", "layers", "units", "pictures", "logged", "heads")
# Format 1 kept users' logged values among the overall metrics, which were these.
_OVERALL_1 = frozenset({
    "loss", "score", "val_loss", "val_score", "lr", "constant_loss", "constant_score",
    "linear_loss", "neighbour_loss", "input_rms", "input_max", "target_min", "target_max",
    "target_rms", "broadcast", "output_min", "output_max", "output_signal", "output_peak",
    "output_squashed", "output_sum_gap", "output_pre_grad_rms", "output_grad_norm",
    "output_weight_norm", "output_update_ratio",
})  # fmt: skip
_CONFIG = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)


class Fix(BaseModel):
    """A change of settings, and what happened when it was tried."""

    model_config = _CONFIG

    changes: dict[str, Any]  # for `replace`; empty for the unchanged control
    label: str  # the change in plain words
    val_score: float  # the mean over seeds; one that diverged counts 0, and it is NaN if all did
    scores: tuple[float, ...]  # seed by seed
    verdict: str
    damaged: bool = False  # healthy on every seed, with a warning on some
    works: bool  # it learnt and is healthy on every seed, and is no worse than the control
    code: str  # the lines of PyTorch that make the change
    note: str = ""  # why it has fewer than three seeds; of the control, what that shows
    undoes_fault: bool = False  # whether it puts right what was seen to be off in a task

    @property
    def merit(self) -> float:
        return merit(self.scores)


def merit(scores: Sequence[float]) -> float:
    """Halfway between the mean and the worst seed, since a fix has to hold on a new one."""
    return (
        -np.inf
        if not scores or np.isnan(scores).any()
        else float(np.mean(scores) + min(scores)) / 2
    )


_fixes = TypeAdapter(list[Fix], config=ConfigDict(ser_json_inf_nan="constants", defer_build=True))


class Header(BaseModel):
    """The content of run.json."""

    model_config = _CONFIG

    format: int = VERSION
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    status: Status
    experiment: Experiment | None
    task: TaskSettings | None = None
    data_checksum: int | None  # tells whether a data file still holds what was trained on
    setup: Setup


def decode_header(raw: bytes) -> Header:
    try:
        fields = json.loads(raw)
        version = int(fields["format"])
        if version == 1:
            fields["setup"]["watched"] = fields["experiment"] is None
        if version <= VERSION:
            return Header.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{HEADER} is damaged at {place}: {first['msg']}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise InputError(f"{HEADER} was not written by Activation Lab") from None
    raise InputError(
        f"it has format {version}, and this release reads up to {VERSION}. Upgrade Activation Lab."
    )


def encode_frame(frame: Frame) -> bytes:
    arrays = {"step": np.array(frame.step, dtype=np.int64)}
    for part in _PARTS:
        for name, values in getattr(frame, part).items():
            arrays[f"{part}.{name}"] = np.asarray(values, order="C")
    body = safetensors.save(arrays)
    return _RECORD.pack(len(body), zlib.crc32(body)) + body


def decode_frames(raw: bytes, header: Header) -> tuple[list[Frame], int]:
    """Every complete frame, and how many bytes they took. A torn one ends the list."""
    frames, offset, setup = [], 0, header.setup
    layers, units = len(setup.layers), sum(layer.units for layer in setup.layers)
    heads = sum(own.heads for own in setup.attention)
    while offset + _RECORD.size <= len(raw):
        length, checksum = _RECORD.unpack_from(raw, offset)
        body = raw[offset + _RECORD.size : offset + _RECORD.size + length]
        if not body or len(body) < length or zlib.crc32(body) != checksum:
            break
        frames.append(_decode_frame(body, header.format, layers, units, heads))
        offset += _RECORD.size + length
    return frames, offset


def _decode_frame(body: bytes, version: int, layers: int, units: int, heads: int) -> Frame:
    parts: dict[str, dict] = {part: {} for part in _PARTS}
    try:
        arrays = safetensors.load(body)
        step = int(arrays.pop("step"))
        for key, values in arrays.items():
            part, name = key.split(".", 1)
            if version == 1 and part == "overall" and name not in _OVERALL_1:
                part = "logged"
            parts[part][name] = float(values) if part in ("overall", "logged") else values
        frame = Frame(step, **parts)
        fits = (
            all(values.shape == (layers,) for values in parts["layers"].values())
            and all(values.shape == (heads,) for values in parts["heads"].values())
            and all(parts["units"][n].shape == (units,) for n in ("firing_rate", *parts["units"]))
            and parts["units"]["state"].dtype == np.uint8
            and parts["units"]["state"].max(initial=0) < len(UNIT_STATES)
        )
    except (SafetensorError, KeyError, ValueError, TypeError):
        fits = False
    if not fits:
        raise InputError(f"a frame in {FRAMES} does not fit the layers in {HEADER}")
    return frame


def encode_weights(weights: dict[str, np.ndarray], step: int | None = None) -> bytes:
    return safetensors.save(weights, None if step is None else {"step": str(step)})


def decode_weights(raw: bytes) -> tuple[dict[str, np.ndarray], int | None]:
    """With the step that they are from, which formats 1 and 2 do not say."""
    try:
        weights = safetensors.load(raw)
        # The library reads metadata only from a path. It is JSON, after its length.
        header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
        step = (header.get("__metadata__") or {}).get("step")
        return weights, None if step is None else int(step)
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{WEIGHTS} is damaged: {error}") from None


def encode_fixes(fixes: list[Fix]) -> bytes:
    return _fixes.dump_json(fixes, indent=1)


def decode_fixes(raw: bytes) -> list[Fix]:
    try:
        return _fixes.validate_json(raw)
    except ValidationError:
        raise InputError(f"{FIXES} is damaged") from None


def encode_zip(files: Mapping[str, bytes]) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def decode_zip(source: Path | IO[bytes]) -> dict[str, bytes]:
    """Only known names are read, into memory: the zip never decides where a byte is written."""
    known = HEADER, FRAMES, WEIGHTS, FIXES, NAME
    try:
        with zipfile.ZipFile(source) as archive:
            members = [member for member in archive.infolist() if member.filename in known]
            _check_zip(archive.namelist(), members)
            _check_directory(archive)
            # One byte more, since the checksum is checked only on reaching the end.
            files = {m.filename: archive.open(m).read(m.file_size + 1) for m in members}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"only a whole .zip export or a run's folder opens ({error})") from None
    if HEADER not in files or FRAMES not in files:
        raise InputError(f"it lacks {HEADER} or {FRAMES}, so it is not a run")
    return files


def _check_directory(archive: zipfile.ZipFile) -> None:
    """A zip's list of files has no checksum, and damage to it would silently drop one."""
    for member in archive.infolist():
        archive.open(member).close()  # which compares the name with the file's own header
    assert archive.fp is not None
    archive.fp.seek(max(archive.fp.seek(0, io.SEEK_END) - (1 << 17), 0))
    end = archive.fp.read().rpartition(b"PK\5\6")[2]
    if int.from_bytes(end[6:8], "little") not in (len(archive.infolist()), 0xFFFF):
        raise zipfile.BadZipFile("its list of files is damaged")


def _check_zip(names: list[str], members: list[zipfile.ZipInfo]) -> None:
    for path in map(PureWindowsPath, names):  # which takes either slash
        if path.anchor or ".." in path.parts:
            raise InputError(f"it holds {path.as_posix()[:60]!r}, a path outside its own folder")
    if sum(member.file_size for member in members) > MAX_ZIP_BYTES:
        raise InputError(f"it unpacks to more than {MAX_ZIP_BYTES >> 30} GB")
    # Python unpacks the other methods with no bound on the result's size.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise InputError("it is not packed with deflate, the usual method")
