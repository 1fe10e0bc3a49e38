"""Finds a column by the name that a user gives, and reads it as the user says."""

from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cell_numbers import read_numbers
from actlab.data.table import FileColumn, FileTable, is_present, number_label, quoted, tidy_names
from actlab.errors import InputError

LEFT_OUT_BY_USER = "you chose so"  # a column's `unusable_reason`


def find_column(table: FileTable, name: str) -> FileColumn:
    """Find a column by its exact name or, if that leaves no doubt, by its name in another case."""
    by_name = {column.name: column for column in table.columns}
    [wanted] = tidy_names([str(name)])
    if wanted in by_name:
        return by_name[wanted]
    same_but_for_case = [other for other in by_name if other.casefold() == wanted.casefold()]
    if len(same_but_for_case) == 1:
        return by_name[same_but_for_case[0]]
    suggestions = same_but_for_case or get_close_matches(wanted, by_name, n=1)
    hint = f" Did you mean '{suggestions[0]}'?" if suggestions else ""
    raise InputError(
        f"{table.name} has no column '{name}'.{hint} Its columns are {quoted(by_name, limit=20)}."
    )


def overrule_columns(table: FileTable, uses: Iterable[tuple[str, str]]) -> FileTable:
    """Return a copy of a table, which may be cached, with each named column put to its use."""
    replacements = {}
    for name, use in uses:
        column = find_column(table, name)
        replacements[column] = overrule_column(column, use)
    return replace(table, columns=[replacements.get(column, column) for column in table.columns])


def overrule_column(column: FileColumn, use: str) -> FileColumn:
    """Return a copy of a column for one of three uses.

    As a "number", any word in it is missing. As a "category", each spelling is a label of its
    own. With "leave_out", an error in it no longer stops the file.
    """
    if use == "leave_out":
        return replace(column, unusable_reason=LEFT_OUT_BY_USER, error="", notes=[], overruled=True)
    if column.kind == "unreadable" or (column.kind == "array" and use == "category"):
        reason = column.unusable_reason or "it holds arrays"
        raise InputError(f"'{column.name}' cannot be a {use}: {reason}.")
    converted = _as_categories(column) if use == "category" else _as_numbers(column)
    return replace(
        converted,
        # The cells still include any closing rows of totals, which the values have lost.
        values=converted.values[: len(column.values)],
        cells=column.cells,
        is_index=False,
        overruled=True,
    )


def _as_numbers(column: FileColumn) -> FileColumn:
    if column.kind != "text":
        return column
    assert column.cells is not None  # Every reader keeps the cells of a text column.
    converted = read_numbers(column.cells, words_are_missing=True)
    if converted.kind == "text":
        example = column.cells.first_example(is_present(column.cells.texts))
        raise InputError(
            f"'{column.name}' cannot be a number: it has only text, such as {example}."
        )
    return converted


def _as_categories(column: FileColumn) -> FileColumn:
    if column.cells is not None:
        labels = pc.unique(column.cells.texts).drop_null().sort()
        label_of_text = pc.index_in(column.cells.texts, labels).fill_null(-1).to_numpy()
        codes = label_of_text[column.cells.codes]
    else:  # The format has typed numbers, which have no spelling.
        missing = column.missing()
        numbers = np.unique(column.values[~missing])
        labels = pa.array([number_label(number) for number in numbers], pa.string())
        codes = np.where(missing, -1, np.searchsorted(numbers, column.values))
    return FileColumn(column.name, "text", codes, labels)
