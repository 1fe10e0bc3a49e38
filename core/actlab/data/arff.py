"""Weka's and OpenML's ARFF."""

import re

import arff
import numpy as np
import pyarrow as pa

from actlab.data.cells import Notation, read_cells
from actlab.data.overrule import overruled
from actlab.data.table import Column, Table, column_names, numeric, row_number
from actlab.errors import InputError

DATE = re.compile(r"(?im)^(\s*@attribute\s+(?:'[^']*'|\"[^\"]*\"|\S+)\s+)date\b.*$")


def read_arff(raw: bytes, name: str) -> Table:
    try:
        found = arff.loads(DATE.sub(r"\1string", raw.decode()))  # the library knows no dates
    except arff.ArffException as error:
        raise InputError(f"{name} is not valid ARFF: {error}") from None
    if not found["data"]:
        raise InputError(f"{name} has a header but no rows of data.")
    titles, kinds = zip(*found["attributes"], strict=True)
    columns = zip(column_names(titles), kinds, zip(*found["data"], strict=True), strict=True)
    return Table(name, [_column(*own) for own in columns], [])


def _column(name: str, kind: str | list[str], values: tuple) -> Column:
    if kind in ("NUMERIC", "REAL", "INTEGER"):
        return numeric(name, np.array(values, dtype=float), row_number)
    column = read_cells(name, pa.chunked_array([values], pa.string()), row_number, Notation())
    return column if kind == "STRING" else overruled(column, "category")
