"""What every reader returns: typed columns, before any of them is chosen as the target."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from actlab.data.limits import MAX_VALUE

Kind = Literal["number", "date", "text", "array", "unreadable"]
Place = Callable[[int], str]  # a row's index to where the user finds it: "line 12"


@dataclass(eq=False)
class Column:
    """One column. `values` is, by kind:

    number, date   (rows,), NaN where missing; dates in seconds since 1970
    array          (rows, size) numbers, such as the pixels of an image
    text           (rows,) indices into `labels`, -1 where missing
    unreadable     (rows,) NaN
    """

    name: str
    kind: Kind
    values: np.ndarray
    labels: pa.Array | None = None
    notes: list[str] = field(default_factory=list)
    unusable: str = ""  # why it is left out
    problem: str = ""  # why the file must be corrected; raised on use, so names can be listed
    index: bool = False  # whether it only labels the rows, as the index that pandas saves
    overruled: bool = False  # whether the user has said what it is
    cells: Any = None  # a `cells.Distinct`: the text that was read, unless it was plain numbers

    def missing(self) -> np.ndarray:
        return self.values < 0 if self.kind == "text" else np.isnan(self.values)

    def texts(self, codes: np.ndarray) -> list[str]:
        assert self.labels is not None
        return self.labels.take(pa.array(codes, mask=codes < 0)).to_pylist()


@dataclass(eq=False)
class Table:
    """A file's columns, with notes on how it was read."""

    name: str
    columns: list[Column]
    notes: list[str]
    named: bool = True  # False where the file has no header

    @property
    def nbytes(self) -> int:
        labels = sum(column.labels.nbytes for column in self.columns if column.labels is not None)
        labels += sum(
            own.cells.texts.nbytes + own.cells.codes.nbytes for own in self.columns if own.cells
        )
        return labels + sum(column.values.nbytes for column in self.columns)


def row_number(index: int) -> str:
    return f"row {index + 1}"


def numeric(name: str, values: np.ndarray, place: Place) -> Column:
    """A column of numbers or arrays, in which infinities count as missing."""
    column = Column(name, "number" if values.ndim == 1 else "array", values)
    if values.dtype.kind != "f" or not values.size:
        return column
    if max(float(np.fmax.reduce(values, None)), -float(np.fmin.reduce(values, None))) > MAX_VALUE:
        infinite = np.isinf(values)
        column.values = np.where(infinite, np.nan, values)
        if infinite.any():
            first = place(np.argwhere(infinite)[0, 0])
            column.notes.append(f"In '{name}', infinity counts as missing (first on {first}).")
        if len(huge := np.argwhere(np.abs(column.values) > np.float64(MAX_VALUE))):
            column.problem = (
                f"'{name}' has {values[tuple(huge[0])]:g} on {place(huge[0, 0])}, beyond the "
                f"{MAX_VALUE:g} that a network can hold. Rescale the column or clear the value."
            )
    return column


def unreadable(name: str, rows: int, why: str) -> Column:
    return Column(name, "unreadable", np.broadcast_to(np.nan, rows), unusable=why)


def column_names(header: Iterable[str]) -> list[str]:
    """Tidy, distinct names: a blank one is named by its position, a repeated one numbered."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        stem = " ".join(unicodedata.normalize("NFC", cell).split()) or f"column_{position}"
        name, copy = stem, 1
        while name in names:
            copy += 1
            name = f"{stem}_{copy}"
        names[name] = None
    return list(names)


def quoted(texts: Iterable[str], most: int = 8) -> str:
    """A short list for a message."""
    items = [f"'{text[:57]}...'" if len(text) > 60 else f"'{text}'" for text in texts]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
