"""Finding a column by the name that a user gives, and reading it as the user says."""

from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cells import read_numbers
from actlab.data.table import Column, Table, column_names, quoted
from actlab.errors import InputError

LEFT_OUT = "you chose so"


def find(table: Table, name: str) -> Column:
    by_name = {column.name: column for column in table.columns}
    tidy = column_names([str(name)])[0]
    if tidy in by_name:
        return by_name[tidy]
    alike = [other for other in by_name if other.casefold() == tidy.casefold()]
    if len(alike) == 1:
        return by_name[alike[0]]
    close = alike or get_close_matches(tidy, by_name, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    raise InputError(
        f"{table.name} has no column '{name}'.{hint} Its columns are {quoted(by_name, most=20)}."
    )


def with_choices(table: Table, choices: Iterable[tuple[str, str]]) -> Table:
    chosen = {(column := find(table, name)): overruled(column, use) for name, use in choices}
    return replace(table, columns=[chosen.get(column, column) for column in table.columns])


def overruled(column: Column, use: str) -> Column:
    """As a "number", with any word missing; as a "category", each spelling its own; or left out."""
    if use == "leave_out":
        return replace(column, unusable=LEFT_OUT, problem="", notes=[], overruled=True)
    if column.kind == "unreadable" or (column.kind, use) == ("array", "category"):
        raise InputError(
            f"'{column.name}' cannot be a {use}: {column.unusable or 'it holds arrays'}."
        )
    if use == "category":
        made = _categories(column)
    elif column.kind == "text":
        made = read_numbers(column.cells, words_missing=True)
        if made.kind == "text":
            example = column.cells.first(
                column.cells.texts.is_valid().to_numpy(zero_copy_only=False)
            )
            raise InputError(
                f"'{column.name}' cannot be a number: it has only text, such as {example}."
            )
    else:
        made = column
    return replace(
        made,
        values=made.values[: len(column.values)],
        cells=column.cells,
        index=False,
        overruled=True,
    )


def _categories(column: Column) -> Column:
    if column.cells:
        texts = column.cells.texts
        labels = pc.unique(texts).drop_null().sort()
        codes = pc.index_in(texts, labels).fill_null(-1).to_numpy()[column.cells.codes]
        return Column(column.name, "text", codes, labels)
    values = np.unique(column.values[~column.missing()])
    labels = pa.array([str(value).removesuffix(".0") for value in values], pa.string())
    codes = np.where(column.missing(), -1, np.searchsorted(values, column.values))
    return Column(column.name, "text", codes, labels)
