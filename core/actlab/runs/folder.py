"""A run's folder: one process appends to it, and any number read it meanwhile."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from actlab.errors import InputError
from actlab.recording import Frame
from actlab.runs import format

LOCK = "writing.lock"  # the system releases it however the writer ends, kill -9 included


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old content or the new; a full disk leaves the old."""
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def read_header(folder: Path) -> format.Header:
    """A run whose writer has gone without ending it reads as stopped."""
    header = format.decode_header((folder / format.HEADER).read_bytes())
    if header.status == "running" and not has_writer(folder):
        # The writer may have ended it properly in between.
        header = format.decode_header((folder / format.HEADER).read_bytes())
        if header.status == "running":
            return header.model_copy(update={"status": "stopped"})
    return header


class Writer:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty; a run needs a folder of its own")
        self.folder, self.frames = folder, 0
        self._lock = FileLock(folder / LOCK, thread_local=False)
        self._lock.acquire()
        self._header: format.Header | None = None
        self._end = 0
        (folder / format.FRAMES).touch()
        write_whole(folder / format.NAME, name.encode())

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
