"""A run's folder: one process appends to it, and any number read it meanwhile."""

import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from actlab.errors import InputError
from actlab.recording import Frame
from actlab.store import format

T = TypeVar("T")

PAUSES = (0.001, 0.004, 0.015, 0.03, 0.05, 0.1, 0.3)  # seconds
LOCK = "writing.lock"  # the system releases it however the writer ends, kill -9 included


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old content or the new; a full disk leaves the old. As with a plain write, a
    link is followed, and a file that is there keeps its mode."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(content)
        return
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        partial.touch()
        if path.exists():
            shutil.copymode(path, partial)
        partial.write_bytes(content)
        patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)


def read_whole(path: Path) -> bytes:
    return patiently(path.read_bytes)


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is being read, and to read one being replaced."""
    for pause in PAUSES:
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()


def has_writer(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with FileLock(folder / LOCK, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only copy
        return False


class Reader:
    """Follows a folder that another process may still be writing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offset = 0  # in the frames
        self._known: tuple[bytes, format.Header] | None = None

    def header(self) -> format.Header:
        """A run whose writer has gone without ending it reads as stopped."""
        header = self._read_header()
        if header.status == "running" and not has_writer(self.folder):
            header = self._read_header()  # the writer may have ended it properly in between
            if header.status == "running":
                return header.model_copy(update={"status": "stopped"})
        return header

    def news(self) -> tuple[format.Header, list[Frame]]:
        """The header, and the frames since the last call."""
        header = self.header()
        if not header.setup.layers and header.status == "running":
            return header, []  # a watched model's layers may have become known since
        with (self.folder / format.FRAMES).open("rb") as file:
            file.seek(self._offset)
            raw = file.read()
        frames, used = format.decode_frames(raw, header)
        self._offset += used
        if used < len(raw) and header.status != "running":  # a copy that was cut short
            header = header.model_copy(update={"status": "stopped"})
        return header, frames

    def _read_header(self) -> format.Header:
        raw = read_whole(self.folder / format.HEADER)
        if self._known is None or self._known[0] != raw:
            self._known = raw, format.decode_header(raw)
        return self._known[1]


class Writer:
    """The one process that appends to a folder. It holds the lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if any(folder.iterdir()):
                raise FileExistsError
            (folder / format.FRAMES).touch(exist_ok=False)  # of two that race, only one can
        except FileExistsError:
            raise InputError(f"{folder} is not empty; a run needs a folder of its own") from None
        self.folder, self.frames = folder, 0
        self._lock = FileLock(folder / LOCK, thread_local=False)
        self._lock.acquire()
        self._header: format.Header | None = None
        self._end, self._name = 0, ""

    def name(self, name: str) -> None:
        """Only a change is written, so that a name given by another process stays."""
        if name != self._name:
            write_whole(self.folder / format.NAME, name.encode())
            self._name = name

    def header(self, header: format.Header) -> None:
        if header != self._header:
            write_whole(self.folder / format.HEADER, header.model_dump_json().encode())
            self._header = header

    def append(self, frame: Frame) -> None:
        with (self.folder / format.FRAMES).open("r+b") as file:
            file.seek(self._end, os.SEEK_SET)  # over whatever a full disk left half written
            length = file.write(format.encode_frame(frame))
        self._end += length
        self.frames += 1

    def close(self) -> None:
        self._lock.release()
        with suppress(OSError):
            (self.folder / LOCK).unlink(missing_ok=True)
