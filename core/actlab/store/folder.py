"""A run's folder. One process appends to it, and any number may read it meanwhile."""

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

RETRY_PAUSES = (0.001, 0.004, 0.015, 0.03, 0.05, 0.1, 0.3)  # seconds; half a second in all
LOCK_FILE = "writing.lock"  # The system releases it however the writer ends, kill -9 included.


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that readers see either the old content or the new.

    A full disk leaves the old content. As with a plain write, a link is followed, and a file that
    is already there keeps its mode.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    temporary = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        temporary.touch()
        if path.exists():
            shutil.copymode(path, temporary)  # This comes first, since the content may be private.
        temporary.write_bytes(content)
        _retry_on_permission_error(lambda: temporary.replace(path))
    finally:
        temporary.unlink(missing_ok=True)


def read_whole(path: Path) -> bytes:
    """Read a file that another process may be replacing with `write_whole`."""
    return _retry_on_permission_error(path.read_bytes)


def _retry_on_permission_error(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is being read, and to read one being replaced."""
    for pause in RETRY_PAUSES:
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()


def has_writer(folder: Path) -> bool:
    """Say whether a living process holds the folder's lock."""
    if not (folder / LOCK_FILE).exists():
        return False
    try:
        with FileLock(folder / LOCK_FILE, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # The folder is a read-only copy.
        return False


class FolderReader:
    """Follows a run's folder, which another process may still be writing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bytes_read = 0  # of the file of frames
        # The header is polled, and is decoded again only when its bytes have changed.
        self._header_bytes = b""
        self._header: format.Header | None = None

    def header(self) -> format.Header:
        """Read the header. A run whose writer has gone without ending it reads as stopped."""
        header = self._read_header()
        if header.status == "running" and not has_writer(self.folder):
            header = self._read_header()  # The writer may have ended it properly in between.
            if header.status == "running":
                return _as_stopped(header)
        return header

    def read_new_frames(self) -> tuple[format.Header, list[Frame]]:
        """Return the header, and the complete frames that were added since the last call."""
        header = self.header()
        if header.status == "running" and not header.setup.layers:
            # A watched model's layers may have been found since this header was read, and any
            # frames would then not fit it.
            return header, []
        with (self.folder / format.FRAMES).open("rb") as file:
            file.seek(self._bytes_read)
            content = file.read()
        frames, decoded_bytes = format.decode_frames(content, header)
        self._bytes_read += decoded_bytes
        is_cut_short = decoded_bytes < len(content) and header.status != "running"
        if is_cut_short:
            header = _as_stopped(header)
        return header, frames

    def _read_header(self) -> format.Header:
        content = read_whole(self.folder / format.HEADER)
        if self._header is None or content != self._header_bytes:
            self._header = format.decode_header(content)
            self._header_bytes = content
        return self._header


def _as_stopped(header: format.Header) -> format.Header:
    return header.model_copy(update={"status": "stopped"})


class FolderWriter:
    """Claims an empty folder for a run, and writes to it. It holds the lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if any(folder.iterdir()):
                raise FileExistsError
            (folder / format.FRAMES).touch(exist_ok=False)  # Of two that race, only one can.
        except FileExistsError:
            raise InputError(f"{folder} is not empty; a run needs a folder of its own") from None
        self.folder = folder
        self.frames_written = 0
        self._frame_bytes_written = 0
        self._written_name = ""
        self._written_header: format.Header | None = None
        self._lock = FileLock(folder / LOCK_FILE, thread_local=False)
        self._lock.acquire()

    def write_name(self, name: str) -> None:
        """Write the name only if it has changed here, so that another process's renaming stays."""
        if name != self._written_name:
            write_whole(self.folder / format.NAME, name.encode())
            self._written_name = name

    def write_header(self, header: format.Header) -> None:
        if header != self._written_header:
            write_whole(self.folder / format.HEADER, format.encode_header(header))
            self._written_header = header

    def append(self, frame: Frame) -> None:
        with (self.folder / format.FRAMES).open("r+b") as file:
            # This overwrites whatever a full disk left half written.
            file.seek(self._frame_bytes_written)
            length = file.write(format.encode_frame(frame))
        self._frame_bytes_written += length
        self.frames_written += 1

    def close(self) -> None:
        self._lock.release()
        with suppress(OSError):
            (self.folder / LOCK_FILE).unlink(missing_ok=True)
