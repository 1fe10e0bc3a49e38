"""Reads the formats that carry their own types: Parquet, NumPy's NPZ and MNIST's IDX."""

import math
import re
import zipfile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cell_dates import date_column
from actlab.data.cells import read_cells
from actlab.data.limits import check_bytes, check_cells
from actlab.data.notation import Notation
from actlab.data.table import (
    FileColumn,
    FileTable,
    numeric_column,
    quoted,
    row_number,
    tidy_names,
    unreadable_column,
)
from actlab.errors import InputError

NamedArrays = dict[str, np.ndarray]

# NumPy's type for each code in the third byte of an IDX file.
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# What marks an array as one part of a set, as in "train-images" or "x_test".
PART_AFFIX = re.compile(r"(?i)^(train|test|valid|val|t10k)[-_]|[-_](train|test|valid|val)$")
TARGET_NAME = re.compile(r"(?i)y|labels?|targets?")


def read_parquet(file: IO[bytes], file_name: str) -> FileTable:
    """Read a Parquet file. An index that pandas saved is dropped, or marked if it has a name."""
    from pyarrow import parquet

    parquet_file = parquet.ParquetFile(file)
    metadata = parquet_file.metadata
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    check_bytes(sum(group.total_byte_size for group in row_groups), file_name)
    check_cells(metadata.num_rows, metadata.num_columns - 1, file_name)
    table = parquet_file.read()

    index_titles = (table.schema.pandas_metadata or {}).get("index_columns", ())
    unnamed_indexes = [title for title in table.column_names if title.startswith("__index_level_")]
    table = table.drop_columns(unnamed_indexes)
    notes = ["The index that pandas saved is left out."] if unnamed_indexes else []

    columns = []
    titles = table.column_names
    for title, name, values in zip(titles, tidy_names(titles), table.columns, strict=True):
        column = _column_from_arrow(name, values)
        column.is_index = title in index_titles
        columns.append(column)
    # pandas saves its index last, where the default target is expected. Move it to the front.
    columns.sort(key=lambda column: not column.is_index)
    return FileTable(file_name, columns, notes)


def read_npz(archive: zipfile.ZipFile, file_name: str) -> FileTable:
    """Read the arrays of an NPZ file, without ever unpickling."""
    arrays = {}
    for member in archive.namelist():
        if not member.endswith(".npy"):
            continue
        name = member.removesuffix(".npy")
        with archive.open(member) as stream:
            try:
                arrays[name] = np.lib.format.read_array(stream, allow_pickle=False)
            except (ValueError, MemoryError) as error:
                raise InputError(
                    f"'{name}' in {file_name} is damaged, or holds pickled Python objects, "
                    "which are never loaded. Save arrays of numbers or strings."
                ) from error
    return table_from_arrays(arrays, file_name)


def read_idx_array(content: bytes, file_name: str) -> np.ndarray:
    """Read the one array of an IDX file.

    The file has two zero bytes, a byte for the type, a byte for the number of dimensions, four
    bytes for the size of each dimension, and then the values.
    """
    has_magic = len(content) >= 4 and content[:2] == b"\0\0" and content[2] in IDX_TYPES
    dimensions = content[3] if has_magic else 0
    header_bytes = 4 + 4 * dimensions
    if not has_magic or len(content) < header_bytes:
        raise InputError(f"{file_name} does not start as an IDX file does.")
    dtype = np.dtype(IDX_TYPES[content[2]])
    shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
    expected_bytes = header_bytes + math.prod(shape) * dtype.itemsize
    if len(content) != expected_bytes:
        raise InputError(
            f"{file_name} has {len(content):,} bytes where its header promises "
            f"{expected_bytes:,}. Download it again."
        )
    return np.frombuffer(content, dtype, offset=header_bytes).reshape(shape)


def table_from_arrays(arrays: NamedArrays, file_name: str) -> FileTable:
    """Make a column of each array that has a row per example.

    An array named y, label or target goes last, which makes it the default target.
    """
    notes: list[str] = []
    arrays = _join_parts(arrays, file_name, notes)
    arrays = _keep_arrays_of_examples(arrays, file_name, notes)
    if len(arrays) == 1:
        [matrix] = arrays.values()
        if matrix.ndim == 2:
            notes.append(
                "There is one array, so its columns are named column_1, column_2 and so on."
            )
            arrays = dict(zip(tidy_names([""] * matrix.shape[1]), matrix.T, strict=True))
    targets_last = sorted(arrays, key=lambda name: bool(TARGET_NAME.fullmatch(name)))
    columns = [_column_from_numpy(name, arrays[name]) for name in targets_last]
    return FileTable(file_name, columns, notes)


def _keep_arrays_of_examples(arrays: NamedArrays, file_name: str, notes: list[str]) -> NamedArrays:
    """Keep the arrays that are as long as the largest. The others may be, say, class names."""
    with_rows = {name: array for name, array in arrays.items() if array.ndim and array.size}
    if not with_rows:
        raise InputError(f"{file_name} has no arrays with rows. Use numpy.savez(path, x=x, y=y).")
    rows = len(max(with_rows.values(), key=np.size))
    kept = {name: array for name, array in with_rows.items() if len(array) == rows}
    left_out = [name for name in arrays if name not in kept]
    if not left_out:
        return kept
    leaves_one_of_several = len(kept) == 1 and len(with_rows) > 1
    loses_target = any(map(TARGET_NAME.fullmatch, left_out))
    if leaves_one_of_several or loses_target:
        lengths = ", ".join(f"'{name}' has {len(array):,}" for name, array in with_rows.items())
        raise InputError(f"The arrays in {file_name} need the same number of rows: {lengths}.")
    notes.append(f"Left out for not having {rows:,} rows: {quoted(left_out)}.")
    return kept


def _join_parts(arrays: NamedArrays, file_name: str, notes: list[str]) -> NamedArrays:
    """Join x_train and x_test into x, and likewise the others, with the parts in one order."""
    joined: NamedArrays = {}
    parts: dict[str, NamedArrays] = {}  # such as {"train": {"x": ..., "y": ...}}
    for name, array in arrays.items():
        if match := PART_AFFIX.search(name):
            part_name = (match[1] or match[2]).lower()
            stem = PART_AFFIX.sub("", name)
            parts.setdefault(part_name, {})[stem] = array
        else:
            joined[name] = array

    stems = list(dict.fromkeys(stem for part in parts.values() for stem in part))
    parts = _complete_parts(parts, stems, file_name, notes)
    if not parts:
        return joined
    for stem in stems:
        pieces = [part[stem] for part in parts.values()]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise InputError(f"The parts of '{stem}' in {file_name} differ in shape.")
        joined[stem] = np.concatenate(pieces)
    if len(parts) > 1:
        notes.append(f"The parts {quoted(parts)} are joined before a fifth is held out.")
    return joined


def _complete_parts(
    parts: dict[str, NamedArrays], stems: list[str], file_name: str, notes: list[str]
) -> dict[str, NamedArrays]:
    """Keep the parts that have every array. Test inputs without labels, say, are left out."""
    complete = {}
    for part_name, part in parts.items():
        lacking = set(stems) - set(part)
        if lacking:
            notes.append(f"The {part_name} part is left out: it lacks {quoted(lacking)}.")
            continue
        if len({array.shape[:1] for array in part.values()}) > 1:
            raise InputError(f"The {part_name} arrays in {file_name} need the same number of rows.")
        complete[part_name] = part
    return complete


def _column_from_numpy(name: str, array: np.ndarray) -> FileColumn:
    values = array.reshape(len(array), -1)  # (rows, size), so an image is flattened
    if values.shape[1] == 1:
        values = values[:, 0]
    kind = values.dtype.kind
    if kind in "biuf":  # booleans, integers and floats
        return numeric_column(name, values, row_number)
    if kind in "USM" and values.ndim == 1:  # text, bytes and times
        if kind == "M":
            values = values.astype("datetime64[us]")
        return _column_from_arrow(name, pa.chunked_array([pa.array(values)]))
    return unreadable_column(name, len(array), f"arrays of {array.dtype.name} cannot be inputs")


def _column_from_arrow(name: str, values: pa.ChunkedArray) -> FileColumn:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    arrow_type = values.type
    if _is_numeric(arrow_type):
        if not pa.types.is_floating(arrow_type):
            values = values.cast(pa.float64(), safe=False)
        return numeric_column(name, values.to_numpy(), row_number)
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return date_column(name, values)
    if hasattr(arrow_type, "value_type") and _is_numeric(arrow_type.value_type):
        return _column_from_lists(name, values)
    try:
        strings = values.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return unreadable_column(name, len(values), f"values of type {arrow_type} cannot be inputs")
    return read_cells(name, strings, row_number, Notation())


def _column_from_lists(name: str, lists: pa.ChunkedArray) -> FileColumn:
    lengths = pc.unique(pc.list_value_length(lists)).to_pylist()
    if len(lengths) != 1 or not lengths[0]:
        return unreadable_column(name, len(lists), "its lists differ in length")
    matrix = pc.list_flatten(lists).to_numpy().reshape(len(lists), -1)
    return _column_from_numpy(name, matrix)


def _is_numeric(arrow_type: pa.DataType) -> bool:
    return (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
    )
