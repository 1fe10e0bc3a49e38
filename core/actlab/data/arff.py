"""Reads ARFF, the format of Weka and OpenML."""

import re

import arff
import numpy as np
import pyarrow as pa

from actlab.data.cells import read_cells
from actlab.data.notation import Notation
from actlab.data.overrule import overrule_column
from actlab.data.table import FileColumn, FileTable, numeric_column, row_number, tidy_names
from actlab.errors import InputError

# A line such as "@attribute 'day of sale' date yyyy-MM-dd". The group is all before "date".
DATE_ATTRIBUTE = re.compile(r"(?im)^(\s*@attribute\s+(?:'[^']*'|\"[^\"]*\"|\S+)\s+)date\b.*$")


def read_arff(utf8: bytes, file_name: str) -> FileTable:
    """Read a dense or sparse ARFF file. Its nominal attributes become categories."""
    # The library knows no dates, so they are declared as strings and recognised afterwards.
    text = DATE_ATTRIBUTE.sub(r"\1string", utf8.decode())
    try:
        content = arff.loads(text)
    except arff.ArffException as error:
        raise InputError(f"{file_name} is not valid ARFF: {error}") from None
    if not content["data"]:
        raise InputError(f"{file_name} has a header but no rows of data.")
    titles, declared_types = zip(*content["attributes"], strict=True)
    values_by_column = zip(*content["data"], strict=True)
    attributes = zip(tidy_names(titles), declared_types, values_by_column, strict=True)
    columns = [_read_attribute(name, declared, values) for name, declared, values in attributes]
    return FileTable(file_name, columns, notes=[])


def _read_attribute(name: str, declared_type: str | list[str], values: tuple) -> FileColumn:
    """Read one column. The type of a nominal attribute is the list of its labels."""
    if declared_type in ("NUMERIC", "REAL", "INTEGER"):
        return numeric_column(name, np.array(values, dtype=float), row_number)
    column = read_cells(name, pa.chunked_array([values], pa.string()), row_number, Notation())
    if declared_type == "STRING":
        return column
    return overrule_column(column, "category")
