"""From a path to a table: choosing the reader, unpacking, and noticing that a file changed."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from actlab.data.builtin import BUILT_IN
from actlab.data.limits import check_bytes
from actlab.errors import InputError

if TYPE_CHECKING:
    from actlab.data.table import Table

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".gz", *PARQUET, ".npz")
OTHER_FORMATS = (
    *(".xlsx", ".xls", ".ods", ".json", ".jsonl", ".zip", ".tar", ".bz2", ".xz", ".npy", ".pkl"),
    *(".pickle", ".pt", ".h5", ".feather", ".arrow", ".mat", ".arff", ".pdf", ".png", ".jpg"),
)
IDX_NAME = re.compile(r"(?i)(.*?)(images|labels)[-.]idx\d[-.]\w+(\.gz)?")


@dataclass(frozen=True)
class Source:
    """A file or folder as it is now. It compares unequal once the contents change."""

    path: Path
    stamps: tuple[tuple[int, ...], ...]


def locate(dataset: str | PathLike[str]) -> Source:
    with _reading(str(dataset)):
        path = Path(dataset).expanduser()
        if not str(dataset) or not path.exists():
            close = get_close_matches(str(dataset).lower(), BUILT_IN, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"Built in: {', '.join(BUILT_IN)}."
            raise InputError(f"'{dataset}' is neither a file nor a built-in data set. {hint}")
        files = list(_idx_files(path).values()) if path.is_dir() else [path]
        return Source(path.absolute(), tuple(map(_stamp, files)))


def read(source: Source) -> "Table":
    from actlab.data import binary, delimited  # these import Arrow

    path, suffix = source.path, source.path.suffix.lower()
    with _reading(path.name):
        if path.is_dir():
            files = _idx_files(path).items()
            arrays = {key: binary.idx_array(_unpacked(file), file.name) for key, file in files}
            return binary.from_arrays(arrays, path.name)
        if suffix in PARQUET:
            return binary.read_parquet(path)
        if suffix == ".npz":
            return binary.read_npz(path)
        if IDX_NAME.fullmatch(path.name):
            raise InputError(f"{path.name} is one IDX file. Give the folder that holds them all.")
        inner = Path(path.name.lower().removesuffix(".gz")).suffix
        if inner in (*OTHER_FORMATS, *PARQUET, ".npz"):
            raise InputError(f"{path.name} cannot be read. Save it as plain CSV, Parquet or NPZ.")
        return delimited.read_delimited(_unpacked(path), path.name)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or of another format ({error})"
        raise InputError(f"{name} cannot be read: {cause}.") from error


def _stamp(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the data to one.")
    status = path.stat()
    check_bytes(status.st_size, path.name)
    with path.open("rb") as file:  # a small file can be rewritten within one tick of the clock
        start = zlib.crc32(file.read(2**20))
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, start


def _unpacked(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        chunks, size = [], 0
        while chunk := file.read(2**24):
            size += len(chunk)
            check_bytes(size, path.name)
            chunks.append(chunk)
    return b"".join(chunks)


def _idx_files(folder: Path) -> dict[str, Path]:
    """By array name, such as train-images. An unpacked file is preferred to its .gz."""
    found: dict[str, Path] = {}
    sets = set()
    for file in sorted(folder.iterdir(), reverse=True):
        if match := IDX_NAME.fullmatch(file.name):
            prefix = match[1].lower()
            part = next((f"{part}-" for part in ("train", "test", "t10k") if part in prefix), "")
            sets.add(re.sub("train|test|t10k", "", prefix))
            found[part + match[2].lower()] = file
    if len(sets) > 1:
        raise InputError(f"{folder} holds several sets of IDX files. Give each its own folder.")
    if not any(key.replace("images", "labels") in found for key in found if "images" in key):
        raise InputError(
            f"{folder} is a folder without a pair of IDX files such as train-images-idx3-ubyte "
            "and train-labels-idx1-ubyte. For a table, give the file itself."
        )
    return found
