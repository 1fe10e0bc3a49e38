"""What a helper process does to itself, so that a user's code can run in it and leave no mark.

Its console goes nowhere, and Python's file functions see the disk through a scratch folder: a
write goes to a stand-in file there, and a read falls back on the real file. An audit hook refuses
the writes that get past those functions. None of this can be undone, so it must never be applied
to a user's own process. It guards against accidents, and is no sandbox: compiled code and child
processes can still write to an absolute path.
"""

import functools
import importlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class Access(Enum):
    """What a function does to a path that it is given."""

    READ = auto()
    WRITE = auto()  # the old contents are not needed
    CHANGE = auto()  # the old contents are needed, so the stand-in starts as a copy
    OPEN = auto()  # one of the above, as the next argument's mode or flags say
    REMOVE = auto()


class PathArgument(NamedTuple):
    """An argument that names a file."""

    position: int
    keyword: str
    access: Access


SOURCE = PathArgument(0, "src", Access.CHANGE)
DESTINATION = PathArgument(1, "dst", Access.WRITE)

# The standard library's other file functions, numpy's and pandas' all end up in these.
PYTHON_FUNCTIONS = {
    "builtins.open": [PathArgument(0, "file", Access.OPEN)],
    "io.open": [PathArgument(0, "file", Access.OPEN)],
    "os.open": [PathArgument(0, "path", Access.OPEN)],
    "os.access": [PathArgument(0, "path", Access.READ)],
    "os.listdir": [PathArgument(0, "path", Access.READ)],
    "os.lstat": [PathArgument(0, "path", Access.READ)],
    "os.scandir": [PathArgument(0, "path", Access.READ)],
    "os.stat": [PathArgument(0, "path", Access.READ)],
    "os.mkdir": [PathArgument(0, "path", Access.WRITE)],
    "os.chmod": [PathArgument(0, "path", Access.CHANGE)],
    "os.truncate": [PathArgument(0, "path", Access.CHANGE)],
    "os.utime": [PathArgument(0, "path", Access.CHANGE)],
    "os.link": [SOURCE, DESTINATION],
    "os.rename": [SOURCE, DESTINATION],
    "os.replace": [SOURCE, DESTINATION],
    "os.symlink": [SOURCE, DESTINATION],
    "os.remove": [PathArgument(0, "path", Access.REMOVE)],
    "os.rmdir": [PathArgument(0, "path", Access.REMOVE)],
    "os.unlink": [PathArgument(0, "path", Access.REMOVE)],
    "shutil.rmtree": [PathArgument(0, "path", Access.REMOVE)],
}
# These hand their path to compiled code, which neither the above nor the audit hook can see.
CHECKPOINT_WRITERS = {
    "torch.save": [PathArgument(1, "f", Access.WRITE)],
    "torch.serialization.save": [PathArgument(1, "f", Access.WRITE)],
    "torch.jit.save": [PathArgument(1, "f", Access.WRITE)],
    "safetensors.numpy.save_file": [PathArgument(1, "filename", Access.WRITE)],
    "safetensors.torch.save_file": [PathArgument(1, "filename", Access.WRITE)],
}
# Audit events that change the disk, each with how many of its first arguments are paths.
WRITE_EVENTS = {
    "open": 1,
    "os.chmod": 1,
    "os.chown": 1,
    "os.link": 2,
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "os.symlink": 2,
    "os.truncate": 1,
    "os.utime": 1,
    "shutil.rmtree": 1,
    "sqlite3.connect": 1,
}


class Scratch:
    """A folder that mirrors the whole disk, and holds the stand-ins for files that were written."""

    def __init__(self, folder: Path, users_directory: Path) -> None:
        self.folder = folder
        self.temporary = folder / "tmp"
        self._mirror = folder / "disk"
        self._users_directory = users_directory
        self.working_directory = self._stand_in(users_directory)

    def allows_writing(self, path: Path) -> bool:
        """`torch.compile` keeps its caches where they are, since its compilers read them."""
        caches = (
            os.environ.get("TORCHINDUCTOR_CACHE_DIR"),
            os.environ.get("TRITON_CACHE_DIR", os.path.expanduser("~/.triton")),  # noqa: PTH111
        )
        folders = [self.folder, _absolute(os.devnull), *(Path(cache) for cache in caches if cache)]
        return any(path.is_relative_to(folder) for folder in folders)

    def redirect(self, path: Any, access: Access) -> Any:
        """The path to use in place of this one. It is None if there is nothing to remove."""
        absolute = _absolute(path)
        if absolute.is_relative_to(self._mirror):
            stand_in = absolute
            relative = os.path.relpath(absolute, self.working_directory)
            real = _absolute(self._users_directory / relative)
        elif self.allows_writing(absolute):
            return path
        else:
            stand_in, real = self._stand_in(absolute), absolute

        only_real = os.path.lexists(real) and not os.path.lexists(stand_in)
        if access is Access.READ:
            if only_real or real.is_dir() or not os.path.lexists(stand_in):
                return path if real == absolute else str(real)
        elif access is Access.REMOVE:
            if only_real:
                return None
        else:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            if access is Access.CHANGE and only_real:
                _copy(real, stand_in)
        return str(stand_in)

    def _stand_in(self, real: Path) -> Path:
        drive = "".join(filter(str.isalnum, real.drive))
        return self._mirror.joinpath(drive, *real.parts[1:])


class _ThreadState(threading.local):
    """`direct` is set while this module itself uses the file functions."""

    direct = False


_thread = _ThreadState()
_scratch: Scratch | None = None  # between jobs there is none, and every write is refused


def confine_this_process() -> None:
    """Call it before importing numpy or torch, which keep references to `open`."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    _thread.direct = True
    try:
        for name, arguments in (PYTHON_FUNCTIONS | CHECKPOINT_WRITERS).items():
            module_name, _, function_name = name.rpartition(".")
            module = importlib.import_module(module_name)
            setattr(module, function_name, _redirecting(getattr(module, function_name), arguments))
        # Every optimizer imports this, which creates the cache folder of `torch.compile`.
        torch = importlib.import_module("torch")
        torch.optim.SGD([torch.zeros(1)])
    finally:
        _thread.direct = False
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_other_writes)


@contextmanager
def scratch_folder(folder: Path, users_directory: Path, *, enter: bool = True) -> Iterator[None]:
    """Creates `folder`, sends all writes into it, and removes it afterwards.

    Relative paths start at `users_directory`. Unless `enter` is false, the working directory is
    its stand-in, so that compiled code too writes there. Such code then reads nothing there either.
    """
    global _scratch
    with _direct_access():
        folder.mkdir(mode=0o700)
        scratch = Scratch(folder.resolve(), users_directory)
        scratch.temporary.mkdir()
        scratch.working_directory.mkdir(parents=True)
    os.chdir(scratch.working_directory if enter else users_directory)
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch.temporary)
    _scratch = scratch
    try:
        yield
    finally:
        _scratch = None
        os.chdir(folder.parent)
        remove(folder)


def remove(folder: Path) -> None:
    """Removes a scratch folder, from inside a helper process or from outside."""
    with _direct_access():
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _direct_access() -> Iterator[None]:
    previous, _thread.direct = _thread.direct, True
    try:
        yield
    finally:
        _thread.direct = previous


def _redirecting(function: Callable, arguments: list[PathArgument]) -> Any:
    """Wraps a file function so that its paths go through the scratch folder."""

    def redirected(*args: Any, **kwargs: Any) -> Any:
        scratch = _scratch
        if scratch is None or _thread.direct:
            return function(*args, **kwargs)
        positional = list(args)
        for position, keyword, access in arguments:
            is_positional = position < len(args)
            path = args[position] if is_positional else kwargs.get(keyword)
            if not _is_path(path):
                continue
            if access is Access.OPEN:
                mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
                access = _access_of(kwargs.get("flags", mode))
            with _direct_access():
                path = scratch.redirect(path, access)
            if path is None:
                return None
            if is_positional:
                positional[position] = path
            else:
                kwargs[keyword] = path
        if arguments[0].access is Access.REMOVE:
            with _direct_access():  # `rmtree` goes on with names that are relative to descriptors
                return function(*positional, **kwargs)
        return function(*positional, **kwargs)

    # A function that is stored on a class would be bound as a method; `open` and its like are not.
    return functools.update_wrapper(functools.partial(redirected), function)


def _access_of(mode: str | int) -> Access:
    """Reads the mode of `open`, or the flags of `os.open`."""
    if isinstance(mode, int):
        writes = bool(mode & WRITE_FLAGS)
        keeps_contents = not mode & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
    else:
        writes = any(letter in mode for letter in "wax+")
        keeps_contents = "r" in mode
    if not writes:
        return Access.READ
    return Access.CHANGE if keeps_contents else Access.WRITE


def _refuse_other_writes(event: str, args: tuple) -> None:
    if event not in WRITE_EVENTS or _thread.direct:
        return
    if event == "open" and not args[2] & WRITE_FLAGS:
        return
    for path in filter(_is_path, args[: WRITE_EVENTS[event]]):
        if path == ":memory:" and event == "sqlite3.connect":
            continue
        if _scratch is None or not _scratch.allows_writing(_absolute(path)):
            raise PermissionError(f"a trial may not change {os.fsdecode(path)}")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _absolute(path: Any) -> Path:
    """Unlike `Path.resolve`, this removes ".." without touching the disk."""
    return Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100


def _copy(real: Path, stand_in: Path) -> None:
    """A folder's stand-in starts empty, since a folder may hold a whole data set."""
    if real.is_dir():
        stand_in.mkdir()
    else:
        with suppress(OSError):  # such as a pipe, which the caller then finds missing
            shutil.copyfile(real, stand_in)
