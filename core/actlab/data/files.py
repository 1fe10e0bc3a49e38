"""From a path to a table: choosing the reader, unpacking, and noticing that a file changed."""

import gzip
import hashlib
import io
import mimetypes
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING

from actlab.data.builtin import BUILT_IN
from actlab.data.limits import check_bytes
from actlab.errors import InputError

if TYPE_CHECKING:
    from actlab.data.table import Table

SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".arff", ".parquet", ".pq", ".npz"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".gz", ".zip"),
)
OTHER_FORMATS = (
    *(".json", ".jsonl", ".tar", ".bz2", ".xz", ".7z", ".rar", ".npy", ".pkl", ".pickle", ".pt"),
    *(".h5", ".feather", ".arrow", ".mat", ".pdf", ".docx", ".pptx", ".numbers", ".sav", ".dta"),
)
IDX_NAME = re.compile(r"(?i)(.*?)(images|labels)[-.]idx\d[-.]\w+(\.gz)?")
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
LAYERS_OF_PACKING = 2


@dataclass(frozen=True)
class Source:
    """A file or folder as it is now. It compares unequal once the contents change."""

    path: Path
    stamps: tuple[tuple[int, ...], ...]

    @property
    def files(self) -> list[Path]:
        return _files(self.path)


def locate(dataset: str | PathLike[str]) -> Source:
    with _reading(str(dataset)):
        path = Path(dataset).expanduser()
        if not str(dataset) or not path.exists():
            close = get_close_matches(str(dataset).lower(), BUILT_IN, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"Built in: {', '.join(BUILT_IN)}."
            raise InputError(f"'{dataset}' is neither a file nor a built-in data set. {hint}")
        return Source(path.absolute(), tuple(map(_stamp, _files(path))))


@lru_cache(maxsize=256)
def digest(source: Source) -> str:
    """Of its content, and so the same for a copy on another machine."""
    found = []
    with _reading(source.path.name):
        for path in source.files:
            with path.open("rb") as file:
                found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(found)


def read(source: Source, spelt: bool = False) -> "Table":
    """With `spelt`, numbers in a text file keep their spelling too."""
    from actlab.data import binary  # it imports Arrow

    path = source.path
    with _reading(path.name):
        if path.is_dir():
            files = _idx_files(path).items()
            arrays = {key: binary.idx_array(_idx_bytes(file), file.name) for key, file in files}
            return binary.from_arrays(arrays, path.name)
        with path.open("rb") as file:
            return _table(file, path.name, spelt)


def _table(file: IO[bytes], name: str, spelt: bool, packed: int = 0) -> "Table":
    """By how the file begins. Its name may be wrong: many an "Excel export" is text."""
    from actlab.data import arff, binary, delimited, workbook

    start, suffix = file.read(4), PurePosixPath(name).suffix.lower()
    file.seek(0)
    _refuse_other_formats(file, name)
    if start.startswith(b"\x1f\x8b") and packed < LAYERS_OF_PACKING:
        inner = re.sub(r"(?i)\.gz$", "", name)
        return _table(
            io.BytesIO(_unpacked(gzip.GzipFile(fileobj=file), name)), inner, spelt, packed + 1
        )
    if start in (b"PK\3\4", b"PK\5\6") and packed < LAYERS_OF_PACKING:
        archive = zipfile.ZipFile(file)
        check_bytes(sum(member.file_size for member in archive.infolist()), name)
        if WORKBOOK_PARTS & set(archive.namelist()):
            return workbook.read_workbook(file, name)
        if suffix == ".npz" or any(own.endswith(".npy") for own in archive.namelist()):
            return binary.read_npz(archive, name)
        inner = _only_table(archive.namelist(), name)
        return _table(io.BytesIO(_unpacked(archive.open(inner), name)), inner, spelt, packed + 1)
    if start == b"\xd0\xcf\x11\xe0":
        return workbook.read_workbook(file, name)
    if start == b"PAR1":
        return binary.read_parquet(file, name)
    if suffix in (".parquet", ".pq", ".npz", ".zip"):
        raise ValueError(f"it does not begin as a {suffix} file does")
    if suffix == ".arff":
        return arff.read_arff(delimited.as_utf8(file.read(), name), name)
    return delimited.read_delimited(delimited.as_utf8(file.read(), name), name, spelt=spelt)


def _refuse_other_formats(file: IO[bytes], name: str) -> None:
    from PIL import Image

    image = (mimetypes.guess_type(name)[0] or "").startswith("image/")
    with suppress(OSError, Image.DecompressionBombError):
        image = bool(Image.open(file, formats=["JPEG", "PNG", "GIF", "TIFF", "WEBP"]))
    file.seek(0)
    if image:
        raise InputError(
            f"{name} is an image, not a table. Many images can be given as one NPZ file, with an "
            "array of them and an array of their labels."
        )
    if IDX_NAME.fullmatch(name):
        raise InputError(
            f"{name} is one IDX file. Give the folder that holds them all, or upload them all."
        )
    if name.lower().endswith(OTHER_FORMATS):
        raise InputError(f"{name} cannot be read. Save it as CSV, a workbook, Parquet or NPZ.")


def _only_table(members: list[str], name: str) -> str:
    """Beside a table, a .txt file is taken for its description."""
    shown = [own for own in members if not re.search(r"(^|/)(\.|__MACOSX|~\$)", own)]
    tables = [own for own in shown if own.lower().endswith(SUFFIXES)]
    tables = [own for own in tables if not own.lower().endswith(".txt")] or tables
    if len(tables) != 1:
        found = f"{len(tables)} tables ({', '.join(tables[:5])})" if tables else "no table"
        raise InputError(f"{name} holds {found}. Unpack it, and give the one file to train on.")
    return tables[0]


def _files(path: Path) -> list[Path]:
    return list(_idx_files(path).values()) if path.is_dir() else [path]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{name} does not fit in the memory that is free.") from None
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


def _unpacked(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(2**24):
        size += len(chunk)
        check_bytes(size, name)
        chunks.append(chunk)
    return b"".join(chunks)


def _idx_bytes(path: Path) -> bytes:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        return _unpacked(file, path.name)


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
