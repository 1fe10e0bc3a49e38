"""Formats that carry their own types: Parquet, NumPy's NPZ and MNIST's IDX."""

import math
import re
import zipfile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cells import Notation, dates, read_cells
from actlab.data.limits import check_bytes, check_cells
from actlab.data.table import Column, Table, column_names, numeric, quoted, row_number, unreadable
from actlab.errors import InputError

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
PART = re.compile(r"(?i)^(train|test|valid|val|t10k)[-_]|[-_](train|test|valid|val)$")
TARGET = re.compile(r"(?i)y|labels?|targets?")


def read_parquet(source: IO[bytes], name: str) -> Table:
    from pyarrow import parquet

    file = parquet.ParquetFile(source)
    about = file.metadata
    groups = map(about.row_group, range(about.num_row_groups))
    check_bytes(sum(group.total_byte_size for group in groups), name)
    check_cells(about.num_rows, about.num_columns - 1, name)
    table = file.read()
    index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    unnamed = [title for title in table.column_names if title.startswith("__index_level_")]
    table = table.drop_columns(unnamed)
    columns = list(map(_from_arrow, column_names(table.column_names), table.columns))
    for column, title in zip(columns, table.column_names, strict=True):
        column.index = title in index
    notes = ["The index that pandas saved is left out."] * bool(unnamed)
    return Table(name, sorted(columns, key=lambda column: not column.index), notes)


def read_npz(archive: zipfile.ZipFile, name: str) -> Table:
    arrays = {}
    for member in (member for member in archive.namelist() if member.endswith(".npy")):
        key = member.removesuffix(".npy")
        with archive.open(member) as stream:
            try:
                arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
            except (ValueError, MemoryError) as error:
                raise InputError(
                    f"'{key}' in {name} is damaged, or holds pickled Python objects, "
                    "which are never loaded. Save arrays of numbers or strings."
                ) from error
    return from_arrays(arrays, name)


def idx_array(raw: bytes, name: str) -> np.ndarray:
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in IDX_TYPES or len(raw) < 4 + 4 * raw[3]:
        raise InputError(f"{name} does not start as an IDX file does.")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
    dtype, start = np.dtype(IDX_TYPES[raw[2]]), 4 + 4 * len(shape)
    if len(raw) != (size := start + math.prod(shape) * dtype.itemsize):
        raise InputError(
            f"{name} has {len(raw):,} bytes where its header promises {size:,}. Download it again."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)


def from_arrays(arrays: dict[str, np.ndarray], name: str) -> Table:
    """Arrays with a row per example. One named y, label or target goes last, as the default."""
    notes: list[str] = []
    arrays = _join_parts(arrays, name, notes)
    shaped = {key: array for key, array in arrays.items() if array.ndim and array.size}
    if not shaped:
        raise InputError(f"{name} has no arrays with rows. Use numpy.savez(path, x=x, y=y).")
    rows = len(max(shaped.values(), key=np.size))
    kept = {key: array for key, array in shaped.items() if len(array) == rows}
    if others := [key for key in arrays if key not in kept]:
        if (len(kept) == 1 and len(shaped) > 1) or any(map(TARGET.fullmatch, others)):
            lengths = ", ".join(f"'{key}' has {len(array):,}" for key, array in shaped.items())
            raise InputError(f"The arrays in {name} need the same number of rows: {lengths}.")
        notes.append(f"Left out for not having {rows:,} rows: {quoted(others)}.")
    if len(kept) == 1 and (matrix := next(iter(kept.values()))).ndim == 2:
        notes.append("There is one array, so its columns are named column_1, column_2 and so on.")
        kept = dict(zip(column_names([""] * matrix.shape[1]), matrix.T, strict=True))
    keys = sorted(kept, key=lambda key: bool(TARGET.fullmatch(key)))
    return Table(name, [_from_numpy(key, kept[key]) for key in keys], notes)


def _join_parts(
    arrays: dict[str, np.ndarray], name: str, notes: list[str]
) -> dict[str, np.ndarray]:
    """Joins x_train and x_test into x, and likewise the others, part by part in one order."""
    joined = {key: array for key, array in arrays.items() if not PART.search(key)}
    parts: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        if match := PART.search(key):
            parts.setdefault((match[1] or match[2]).lower(), {})[PART.sub("", key)] = array
    needed = dict.fromkeys(stem for part in parts.values() for stem in part).keys()
    for title in [title for title, part in parts.items() if part.keys() != needed]:
        notes.append(f"The {title} part is left out: it lacks {quoted(needed - {*parts[title]})}.")
        del parts[title]
    for title, part in parts.items():
        if len({array.shape[:1] for array in part.values()}) > 1:
            raise InputError(f"The {title} arrays in {name} need the same number of rows.")
    for stem in needed if parts else ():
        pieces = [part[stem] for part in parts.values()]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise InputError(f"The parts of '{stem}' in {name} differ in shape.")
        joined[stem] = np.concatenate(pieces)
    if len(parts) > 1:
        notes.append(f"The parts {quoted(parts)} are joined before a fifth is held out.")
    return joined


def _from_numpy(name: str, array: np.ndarray) -> Column:
    flat = array.reshape(len(array), -1)
    values = flat[:, 0] if flat.shape[1] == 1 else flat
    if values.dtype.kind in "biuf":
        return numeric(name, values, row_number)
    if values.dtype.kind in "USM" and values.ndim == 1:
        if values.dtype.kind == "M":
            values = values.astype("datetime64[us]")
        return _from_arrow(name, pa.chunked_array([pa.array(values)]))
    return unreadable(name, len(array), f"arrays of {array.dtype.name} cannot be inputs")


def _from_arrow(name: str, values: pa.ChunkedArray) -> Column:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if _is_numeric(kind):
        floats = values if pa.types.is_floating(kind) else values.cast(pa.float64(), safe=False)
        return numeric(name, floats.to_numpy(), row_number)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return dates(name, values)
    if hasattr(kind, "value_type") and _is_numeric(kind.value_type):
        sizes = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(sizes) != 1 or not sizes[0]:
            return unreadable(name, len(values), "its lists differ in length")
        return _from_numpy(name, pc.list_flatten(values).to_numpy().reshape(len(values), -1))
    try:
        strings = values.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return unreadable(name, len(values), f"values of type {kind} cannot be inputs")
    return read_cells(name, strings, row_number, Notation())


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
