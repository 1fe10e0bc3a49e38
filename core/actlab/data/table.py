"""What every reader returns: typed columns, before any of them is chosen as the target."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.limits import MAX_VALUE
from actlab.data.notation import Notation

ColumnKind = Literal["number", "date", "text", "array", "unreadable"]
# Turns a row's index into the place where the user finds that row, such as "line 12".
RowLocator = Callable[[int], str]

MAX_QUOTED_LENGTH = 60  # characters of one text in a message


@dataclass(frozen=True)
class DistinctCells:
    """A column of text, held as its different values so that each is examined only once.

    The masks that the readers pass around have an entry for each of `texts`, not for each row.
    """

    name: str
    texts: pa.Array  # (different values,), null where the value means "missing"
    codes: np.ndarray  # (rows,) indices into `texts`
    counts: np.ndarray  # (different values,) how many rows have each
    locate_row: RowLocator
    notation: Notation

    def first_example(self, mask: np.ndarray) -> str:
        """Quote the first cell whose text is in the mask, as in "'n.d.' on line 7"."""
        row = int(mask[self.codes].argmax())
        text = self.texts[self.codes[row]].as_py()
        return f"{quoted([text])} on {self.locate_row(row)}"


@dataclass(eq=False)
class FileColumn:
    """One column of a user's file. What `values` holds depends on its kind:

    number, date   (rows,) with NaN where missing; dates are in seconds since 1970
    array          (rows, size) numbers, such as the pixels of an image
    text           (rows,) indices into `labels`, with -1 where missing
    unreadable     (rows,) NaN
    """

    name: str
    kind: ColumnKind
    values: np.ndarray
    labels: pa.Array | None = None
    notes: list[str] = field(default_factory=list)  # for the user, on what was guessed
    unusable_reason: str = ""  # why the column is left out
    # Why the file must be corrected. It is raised only when the column is used, so that the user
    # can still list the columns and leave this one out.
    error: str = ""
    is_index: bool = False  # whether it only labels the rows, like the index that pandas saves
    overruled: bool = False  # whether the user has said what it is
    cells: DistinctCells | None = None  # the text that was read, unless it was plain numbers

    def missing(self) -> np.ndarray:
        """Return a mask of the missing values, in the shape of `values`."""
        return self.values < 0 if self.kind == "text" else np.isnan(self.values)

    def labels_of(self, codes: np.ndarray) -> list[str]:
        """Return the labels that some of a text column's values stand for, or None for -1."""
        assert self.labels is not None
        return self.labels.take(pa.array(codes, mask=codes < 0)).to_pylist()


@dataclass(eq=False)
class FileTable:
    """A file's columns, with notes for the user on how the file was read."""

    name: str
    columns: list[FileColumn]
    notes: list[str]
    has_header: bool = True

    @property
    def nbytes(self) -> int:
        """The memory that the table takes, which the cache counts."""
        total = 0
        for column in self.columns:
            total += column.values.nbytes
            if column.labels is not None:
                total += column.labels.nbytes
            if column.cells is not None:
                total += column.cells.texts.nbytes + column.cells.codes.nbytes
        return total


def row_number(index: int) -> str:
    """Locate a row in a format that has no lines."""
    return f"row {index + 1}"


def numeric_column(name: str, values: np.ndarray, locate_row: RowLocator) -> FileColumn:
    """Make a column of numbers or arrays. Infinity is missing, and a huge number is an error."""
    column = FileColumn(name, "number" if values.ndim == 1 else "array", values)
    if values.dtype.kind != "f" or not values.size:
        return column
    # These reductions skip NaN, and make no copy of the column.
    largest = float(np.fmax.reduce(values, None))
    smallest = float(np.fmin.reduce(values, None))
    if largest > MAX_VALUE or smallest < -MAX_VALUE:
        _flag_huge_values(column, locate_row)
    return column


def _flag_huge_values(column: FileColumn, locate_row: RowLocator) -> None:
    infinite = np.isinf(column.values)
    column.values = np.where(infinite, np.nan, column.values)
    if infinite.any():
        place = locate_row(np.argwhere(infinite)[0, 0])
        column.notes.append(f"In '{column.name}', infinity counts as missing (first on {place}).")
    huge_positions = np.argwhere(np.abs(column.values) > np.float64(MAX_VALUE))
    if len(huge_positions):
        first = tuple(huge_positions[0])
        column.error = (
            f"'{column.name}' has {column.values[first]:g} on {locate_row(first[0])}, beyond the "
            f"{MAX_VALUE:g} that a network can hold. Rescale the column or clear the value."
        )


def unreadable_column(name: str, rows: int, reason: str) -> FileColumn:
    """Make a placeholder for a column whose type cannot be used."""
    return FileColumn(name, "unreadable", np.broadcast_to(np.nan, rows), unusable_reason=reason)


def tidy_names(header: Iterable[str]) -> list[str]:
    """Make distinct column names. A blank is named by its position, and a repeat is numbered."""
    names: dict[str, None] = {}  # an ordered set
    for position, cell in enumerate(header, 1):
        words = unicodedata.normalize("NFC", cell).split()
        stem = " ".join(words) or f"column_{position}"
        name = stem
        occurrence = 1
        while name in names:
            occurrence += 1
            name = f"{stem}_{occurrence}"
        names[name] = None
    return list(names)


def number_label(value: object) -> str:
    """Write a number as the name of a class or category, so that 3.0 becomes "3"."""
    return str(value).removesuffix(".0")


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the texts that contain a pattern. A null text never does."""
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def is_present(texts: pa.Array) -> np.ndarray:
    """Return a mask of the texts that are not null."""
    return texts.is_valid().to_numpy(zero_copy_only=False)


def quoted(texts: Iterable[str], limit: int = 8) -> str:
    """Quote the first few texts for a message, and count the rest."""
    items = []
    for text in texts:
        if len(text) > MAX_QUOTED_LENGTH:
            text = text[: MAX_QUOTED_LENGTH - 3] + "..."
        items.append(f"'{text}'")
    listed = ", ".join(items[:limit])
    if len(items) > limit:
        return f"{listed} and {len(items) - limit:,} more"
    return listed
