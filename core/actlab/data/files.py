"""From a path to a table: chooses the reader, unpacks, and notices that a file has changed."""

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
    from actlab.data.table import FileTable

# The files that can be read.
SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".arff", ".parquet", ".pq", ".npz"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".gz", ".zip"),
)
# These are refused by name. A file with any other unknown suffix is tried as text.
UNSUPPORTED_SUFFIXES = (
    *(".json", ".jsonl", ".tar", ".bz2", ".xz", ".7z", ".rar", ".npy", ".pkl", ".pickle", ".pt"),
    *(".h5", ".feather", ".arrow", ".mat", ".pdf", ".docx", ".pptx", ".numbers", ".sav", ".dta"),
)

# The bytes with which each format begins.
GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")  # The second is an empty archive.
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
PARQUET_MAGIC = b"PAR1"

# A name such as train-images-idx3-ubyte.gz. The groups are "train-", "images" and ".gz".
IDX_NAME = re.compile(r"(?i)(.*?)(images|labels)[-.]idx\d[-.]\w+(\.gz)?")
IDX_PARTS = ("train", "test", "t10k")
# A zip with one of these members is a workbook: .xlsx or .xlsm, .xlsb, or .ods.
WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
# Hidden files in a zip, and those that macOS and Excel leave behind.
HIDDEN_MEMBER = re.compile(r"(^|/)(\.|__MACOSX|~\$)")

MAX_PACKING_DEPTH = 2  # archives within one another, such as a workbook in a zip
UNPACKED_CHUNK_BYTES = 2**24  # The limit on size is checked after each such chunk.
STAMPED_BYTES = 2**20  # This much of a file's start is checksummed on every load.


@dataclass(frozen=True)
class DataFile:
    """A user's file, or folder of IDX files, as it is now.

    It serves as the key of caches: once the contents change, `locate` gives an unequal one.
    """

    path: Path
    stamps: tuple[tuple[int, ...], ...]  # one for each file


def locate(dataset: str | PathLike[str]) -> DataFile:
    """Check that a path leads to data, and note the state that the data is in."""
    with _explain_read_errors(str(dataset)):
        path = Path(dataset).expanduser()
        if not str(dataset) or not path.exists():
            close = get_close_matches(str(dataset).lower(), BUILT_IN, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"Built in: {', '.join(BUILT_IN)}."
            raise InputError(f"'{dataset}' is neither a file nor a built-in data set. {hint}")
        return DataFile(path.absolute(), stamps=tuple(map(_stamp, _files_at(path))))


@lru_cache(maxsize=256)
def content_digest(data_file: DataFile) -> str:
    """Hash the whole content, which gives the same result for a copy on another machine."""
    digests = []
    with _explain_read_errors(data_file.path.name):
        for path in _files_at(data_file.path):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(digests)


def read_table(data_file: DataFile, keep_spelling: bool = False) -> "FileTable":
    """Read a file of any format. With `keep_spelling`, numbers in a text file keep their text."""
    path = data_file.path
    with _explain_read_errors(path.name):
        if path.is_dir():
            return _read_idx_folder(path)
        with path.open("rb") as file:
            return _read_by_content(file, path.name, keep_spelling, packing_depth=0)


def _read_by_content(
    file: IO[bytes], name: str, keep_spelling: bool, packing_depth: int
) -> "FileTable":
    """Choose a reader by the first bytes. The name may be wrong: many an "Excel export" is text."""
    from actlab.data import arff, binary, delimited, workbook  # They import Arrow.

    magic = file.read(4)
    file.seek(0)
    suffix = PurePosixPath(name).suffix.lower()
    _refuse_unsupported_formats(file, name)

    may_unpack = packing_depth < MAX_PACKING_DEPTH
    if magic.startswith(GZIP_MAGIC) and may_unpack:
        inner_name = re.sub(r"(?i)\.gz$", "", name)
        inner_file = io.BytesIO(_read_within_limit(gzip.GzipFile(fileobj=file), name))
        return _read_by_content(inner_file, inner_name, keep_spelling, packing_depth + 1)
    if magic in ZIP_MAGICS and may_unpack:
        archive = zipfile.ZipFile(file)
        check_bytes(sum(member.file_size for member in archive.infolist()), name)
        members = archive.namelist()
        if WORKBOOK_MEMBERS.intersection(members):
            return workbook.read_workbook(file, name)
        if suffix == ".npz" or any(member.endswith(".npy") for member in members):
            return binary.read_npz(archive, name)
        inner_name = _only_table_among(members, name)
        inner_file = io.BytesIO(_read_within_limit(archive.open(inner_name), name))
        return _read_by_content(inner_file, inner_name, keep_spelling, packing_depth + 1)
    if magic == XLS_MAGIC:
        return workbook.read_workbook(file, name)
    if magic == PARQUET_MAGIC:
        return binary.read_parquet(file, name)
    if suffix in (".parquet", ".pq", ".npz", ".zip"):
        raise ValueError(f"it does not begin as a {suffix} file does")
    # The text gets no variable here, so that the reader can free it once it is parsed.
    if suffix == ".arff":
        return arff.read_arff(delimited.as_utf8(file.read(), name), name)
    return delimited.read_delimited(
        delimited.as_utf8(file.read(), name), name, keep_spelling=keep_spelling
    )


def _refuse_unsupported_formats(file: IO[bytes], name: str) -> None:
    """Name the formats that users try in vain, which would otherwise fail as unreadable text."""
    if _is_image(file, name):
        raise InputError(
            f"{name} is an image, not a table. Many images can be given as one NPZ file, with an "
            "array of them and an array of their labels."
        )
    if IDX_NAME.fullmatch(name):
        raise InputError(
            f"{name} is one IDX file. Give the folder that holds them all, or upload them all."
        )
    if name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise InputError(f"{name} cannot be read. Save it as CSV, a workbook, Parquet or NPZ.")


def _is_image(file: IO[bytes], name: str) -> bool:
    """Say whether the name or the content is that of an image, and rewind the file."""
    from PIL import Image

    mime_type = mimetypes.guess_type(name)[0] or ""
    is_image = mime_type.startswith("image/")
    with suppress(OSError, Image.DecompressionBombError):
        Image.open(file, formats=["JPEG", "PNG", "GIF", "TIFF", "WEBP"])
        is_image = True
    file.seek(0)
    return is_image


def _only_table_among(members: list[str], archive_name: str) -> str:
    """Pick the one table in a zip. Beside another table, a .txt file is taken to describe it."""
    visible = [member for member in members if not HIDDEN_MEMBER.search(member)]
    readable = [member for member in visible if member.lower().endswith(SUFFIXES)]
    tables = [member for member in readable if not member.lower().endswith(".txt")] or readable
    if len(tables) != 1:
        contents = f"{len(tables)} tables ({', '.join(tables[:5])})" if tables else "no table"
        raise InputError(
            f"{archive_name} holds {contents}. Unpack it, and give the one file to train on."
        )
    return tables[0]


@contextmanager
def _explain_read_errors(name: str) -> Iterator[None]:
    """Turn what the system and the readers' libraries raise into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{name} does not fit in the memory that is free.") from None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or of another format ({error})"
        raise InputError(f"{name} cannot be read: {cause}.") from error


def _files_at(path: Path) -> list[Path]:
    return list(_idx_files(path).values()) if path.is_dir() else [path]


def _stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that are cheap to get, and that change when the file does."""
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the data to one.")
    status = path.stat()
    check_bytes(status.st_size, path.name)
    with path.open("rb") as file:  # A small file can be rewritten within one tick of the clock.
        checksum = zlib.crc32(file.read(STAMPED_BYTES))
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum


def _read_within_limit(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    """Read a stream whose unpacked size is not known, and stop once that is over the limit."""
    chunks = []
    size = 0
    while chunk := stream.read(UNPACKED_CHUNK_BYTES):
        size += len(chunk)
        check_bytes(size, name)
        chunks.append(chunk)
    return b"".join(chunks)


def _read_idx_folder(folder: Path) -> "FileTable":
    from actlab.data import binary  # It imports Arrow.

    arrays = {}
    for array_name, path in _idx_files(folder).items():
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as file:
            content = _read_within_limit(file, path.name)
        arrays[array_name] = binary.read_idx_array(content, path.name)
    return binary.table_from_arrays(arrays, folder.name)


def _idx_files(folder: Path) -> dict[str, Path]:
    """Find a folder's IDX files, by the name of their array, such as "train-images"."""
    paths: dict[str, Path] = {}
    set_names = set()
    # In reverse order an unpacked file comes after its .gz, and so replaces it.
    for path in sorted(folder.iterdir(), reverse=True):
        match = IDX_NAME.fullmatch(path.name)
        if not match:
            continue
        prefix = match[1].lower()
        contents = match[2].lower()
        part = next((part for part in IDX_PARTS if part in prefix), None)
        paths[f"{part}-{contents}" if part else contents] = path
        set_names.add(re.sub("|".join(IDX_PARTS), "", prefix))
    if len(set_names) > 1:
        raise InputError(f"{folder} holds several sets of IDX files. Give each its own folder.")
    image_arrays = [name for name in paths if "images" in name]
    if not any(name.replace("images", "labels") in paths for name in image_arrays):
        raise InputError(
            f"{folder} is a folder without a pair of IDX files such as train-images-idx3-ubyte "
            "and train-labels-idx1-ubyte. For a table, give the file itself."
        )
    return paths
