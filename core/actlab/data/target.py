"""Chooses the column to predict, and whether it holds classes or numbers."""

import re
from dataclasses import dataclass

import numpy as np

from actlab.data.limits import MAX_CLASSES, MIN_ROWS
from actlab.data.overrule import LEFT_OUT_BY_USER, find_column
from actlab.data.table import FileColumn, FileTable, number_label, quoted
from actlab.errors import InputError

# Whole numbers that repeat are classes if there are at most this many different ones,
FEW_CLASSES = 20
# or if their column has such a name,
CLASS_COLUMN_NAME = re.compile(r"(?i)(.*[_ ])?(labels?|class(es)?|category)")
# or if they count from 0 or 1 and are balanced, with at least this many rows each.
MIN_BALANCED_CLASS_ROWS = 5


@dataclass(frozen=True, eq=False)
class Target:
    """The column to predict, as classes or numbers."""

    column: FileColumn
    y: np.ndarray  # (rows of the table,) numbers or class indices; meaningful only on `rows`
    rows: np.ndarray  # the indices of the rows that have a target
    classes: tuple[str, ...]  # empty for numbers
    notes: list[str]


class _UnfitTargetError(Exception):
    """A column cannot be the target. `choose_target` makes this into a message for the user."""

    def __init__(self, reason: str, alternative: str = "") -> None:
        self.reason = reason
        self.alternative = alternative  # what the user can do, other than choose another column


def choose_target(table: FileTable, name: str | None, task: str) -> Target:
    """Read the named column, or by default the last, for "auto", "classes" or "numbers"."""
    if len(table.columns) < 2:
        raise InputError(f"{table.name} needs at least two columns with data: inputs and a target.")
    column = find_column(table, name) if name else _default_column(table)
    if column.error:
        raise InputError(column.error)
    notes = [] if name else [f"The target is the last column, '{column.name}'."]
    try:
        return _read_target(column, task, table.name, notes)
    except _UnfitTargetError as unfit:
        others = quoted(other.name for other in table.columns if other is not column)
        advice = f"Choose another ({others})"
        if unfit.alternative:
            advice += f", or {unfit.alternative}"
        raise InputError(
            f"'{column.name}' cannot be the target: {unfit.reason}. {advice}."
        ) from None


def rarely_repeats(different_values: int, rows: int) -> bool:
    """Say whether a column has so many different values that it seems to name its rows."""
    return different_values >= MIN_ROWS and different_values > rows / 2


def _default_column(table: FileTable) -> FileColumn:
    for column in reversed(table.columns):
        if not column.is_index and column.unusable_reason != LEFT_OUT_BY_USER:
            return column
    return table.columns[-1]


def _read_target(column: FileColumn, task: str, file_name: str, notes: list[str]) -> Target:
    task = _task_for_column(column, task)
    if column.kind == "array":
        y = _decode_one_hot(column, notes)
        rows = np.arange(len(y))
    else:
        y = column.values
        rows = np.flatnonzero(~column.missing())
    _check_enough_rows(len(rows), len(y), file_name)
    if len(rows) < len(y):
        notes.append(f"Rows without a target are left out: {len(y) - len(rows):,} of {len(y):,}.")

    values, counts = np.unique(y[rows], return_counts=True)
    if len(values) == 1:
        raise _UnfitTargetError("it has the same value on every row")
    if column.kind == "text":
        _check_text_target(column, task, values, len(rows))
    elif task == "numbers" or (task == "auto" and not _look_like_classes(column, values, counts)):
        return Target(column=column, y=y, rows=rows, classes=(), notes=notes)
    elif task == "auto":
        notes.append(
            f"The {len(values):,} different numbers in '{column.name}' are taken as classes. "
            "Set the task to 'numbers' to predict them as amounts."
        )

    classes = _name_classes(column, values)
    lone_classes = [classes[index] for index in np.flatnonzero(counts == 1)]
    if lone_classes:
        notes.append(f"These classes have only one row each: {quoted(lone_classes)}.")
    class_indices = np.searchsorted(values, y)
    return Target(column=column, y=class_indices, rows=rows, classes=classes, notes=notes)


def _task_for_column(column: FileColumn, task: str) -> str:
    """Refuse an unusable column, and settle "auto" where the column's kind leaves no doubt."""
    if column.unusable_reason == LEFT_OUT_BY_USER:
        raise _UnfitTargetError("it is left out")
    if task == "auto" and column.overruled:
        task = "classes" if column.kind == "text" else "numbers"
    # Text that is no use as an input, such as mixed codes, can be classes if the user asks.
    text_as_classes = column.kind == "text" and task == "classes"
    if column.unusable_reason and not text_as_classes:
        raise _UnfitTargetError(column.unusable_reason)
    if task == "auto" and column.kind == "array":
        return "classes"
    return task


def _decode_one_hot(column: FileColumn, notes: list[str]) -> np.ndarray:
    arrays = column.values  # (rows, classes)
    is_one_hot = np.isin(arrays, (0, 1)).all() and (arrays.sum(axis=1) == 1).all()
    if not is_one_hot:
        raise _UnfitTargetError(
            f"it has {arrays.shape[1]:,} values a row, and they are not one-hot"
        )
    notes.append(f"'{column.name}' is one-hot: a row's class is the position of its 1.")
    return arrays.argmax(axis=1)


def _check_enough_rows(rows_with_target: int, all_rows: int, file_name: str) -> None:
    if rows_with_target >= MIN_ROWS:
        return
    if rows_with_target < all_rows:
        raise _UnfitTargetError(
            f"only {rows_with_target} rows have a value, and at least {MIN_ROWS} are needed"
        )
    raise InputError(f"{file_name} has {all_rows} rows; at least {MIN_ROWS} are needed.")


def _check_text_target(column: FileColumn, task: str, codes: np.ndarray, rows: int) -> None:
    if task == "numbers":
        [example] = column.labels_of(codes[:1])
        raise _UnfitTargetError(f"'{example}' is not a number", alternative="predict classes")
    if task == "auto" and rarely_repeats(len(codes), rows):
        raise _UnfitTargetError(
            f"with {len(codes):,} different values it looks like free text or an identifier",
            alternative="set the task to 'classes'",
        )


def _look_like_classes(column: FileColumn, values: np.ndarray, counts: np.ndarray) -> bool:
    """Guess whether numbers stand for classes, from the sorted distinct values and their counts."""
    if len(values) == 2:
        return True
    has_fractions = (values % 1).any()
    mostly_different = len(values) > counts.sum() / 2
    if len(values) > MAX_CLASSES or has_fractions or mostly_different:
        return False
    if len(values) <= FEW_CLASSES or CLASS_COLUMN_NAME.fullmatch(column.name):
        return True
    consecutive = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    balanced = counts.min() >= max(counts.max() / 2, MIN_BALANCED_CLASS_ROWS)
    return consecutive and balanced


def _name_classes(column: FileColumn, values: np.ndarray) -> tuple[str, ...]:
    is_text = column.kind == "text"
    if len(values) > MAX_CLASSES:
        raise _UnfitTargetError(
            f"it has {len(values):,} classes, and the limit is {MAX_CLASSES:,}",
            alternative="" if is_text else "set the task to 'numbers'",
        )
    return tuple(column.labels_of(values) if is_text else map(number_label, values))
