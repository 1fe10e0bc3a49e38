"""Tells the user what was read from a file, and what was done with it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

    from actlab.data.inputs import ColumnEncoding
    from actlab.data.table import FileColumn, FileTable
    from actlab.data.target import Target

HEAD_ROWS = 10  # rows shown in `Preview.head`
HEAD_ARRAY_ITEMS = 4  # numbers shown there of each array


@dataclass(frozen=True, eq=False)
class Preview:
    """What `load` makes of a file."""

    rows: int  # those that have a target, for training and validation together
    target: str
    task: str  # "classes" or "numbers"
    classes: tuple[str, ...]
    inputs: int  # how many there are after encoding
    columns: "pd.DataFrame"  # with the headings: column, read as, missing, what was done
    notes: tuple[str, ...]  # every guess, and everything that was skipped or left out
    head: "pd.DataFrame"  # the first rows as they were read, before filling and encoding


def summarise(table: "FileTable", target: "Target", encodings: "list[ColumnEncoding]") -> Preview:
    """Describe a table whose target and inputs have been chosen."""
    import pandas as pd

    encoding_of = {encoding.column: encoding for encoding in encodings}
    descriptions = []
    for column in table.columns:
        missing = int(column.missing().sum())
        if column is target.column:
            treatment = _describe_target(target)
        else:
            treatment = _describe_encoding(encoding_of[column], has_missing=missing > 0)
        descriptions.append((column.name, column.kind, missing, treatment))

    notes = [*table.notes, *target.notes]
    for column in table.columns:
        notes += column.notes
    for encoding in encodings:
        if encoding.left_out_reason:
            notes.append(f"'{encoding.column.name}' is left out: {encoding.left_out_reason}.")

    return Preview(
        rows=len(target.rows),
        target=target.column.name,
        task="classes" if target.classes else "numbers",
        classes=target.classes,
        inputs=sum(encoding.input_count for encoding in encodings),
        columns=pd.DataFrame(
            descriptions, columns=["column", "read as", "missing", "what was done"]
        ),
        notes=tuple(notes),
        head=pd.DataFrame({column.name: _first_values(column) for column in table.columns}),
    )


def _describe_target(target: "Target") -> str:
    if target.classes:
        return f"target: {len(target.classes):,} classes"
    return "target: a number"


def _describe_encoding(encoding: "ColumnEncoding", has_missing: bool) -> str:
    if encoding.left_out_reason:
        return f"left out: {encoding.left_out_reason}"
    text = "1 input" if encoding.input_count == 1 else f"{encoding.input_count:,} inputs"
    if encoding.categories is not None:
        text += ", one per category"
        if encoding.has_input_for_rest:
            text += f" for the commonest {len(encoding.categories)} and one for the rest"
        if has_missing:
            text += "; a missing value sets none of them"
        return text
    if encoding.column.kind == "date":
        text += ", in seconds since 1970"
    if has_missing:
        text += "; missing values filled with the training rows' mean"
    return text


def _first_values(column: "FileColumn") -> Any:
    """Return the top of a column, in a form that reads well in a data frame."""
    values = column.values[:HEAD_ROWS]
    if column.kind == "text":
        return column.labels_of(values)
    if column.kind == "array":
        return [_abbreviate(array) for array in values]
    if column.kind == "date":
        return np.rint(values * 1e6).astype("datetime64[us]")
    return values.astype(np.float64)


def _abbreviate(array: np.ndarray) -> str:
    items = [f"{item:g}" for item in array[:HEAD_ARRAY_ITEMS]]
    if len(array) > HEAD_ARRAY_ITEMS:
        items.append("...")
    return ", ".join(items)
