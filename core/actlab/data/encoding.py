"""Choosing the column to predict, and what each of the others becomes: inputs, or nothing."""

import re
from dataclasses import dataclass

import numpy as np

from actlab.data.limits import MAX_CLASSES, MIN_ROWS, check_cells
from actlab.data.overrule import LEFT_OUT, find
from actlab.data.table import Column, Table, quoted
from actlab.errors import InputError

FEW_CLASSES = 20
CLASS_NAME = re.compile(r"(?i)(.*[_ ])?(labels?|class(es)?|category)")


@dataclass(frozen=True, eq=False)
class Target:
    """The column to predict, as classes or numbers."""

    column: Column
    y: np.ndarray  # for every row of the table, meaningful on `rows`
    rows: np.ndarray  # those that have a target
    classes: tuple[str, ...]
    notes: list[str]


def choose_target(table: Table, name: str | None, task: str) -> Target:
    column = _find(table, name)
    if column.problem:
        raise InputError(column.problem)
    notes = [] if name else [f"The target is the last column, '{column.name}'."]

    def refuse(why: str, fix: str = "") -> InputError:
        others = quoted(other.name for other in table.columns if other is not column)
        return InputError(
            f"'{column.name}' cannot be the target: {why}. Choose another ({others}){fix}."
        )

    if column.unusable == LEFT_OUT:
        raise refuse("it is left out")
    if column.overruled and task == "auto":
        task = "classes" if column.kind == "text" else "numbers"
    if column.unusable and (column.kind != "text" or task != "classes"):
        raise refuse(column.unusable)
    y = column.values
    if column.kind == "array":
        if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise refuse(f"it has {y.shape[1]:,} values a row, and they are not one-hot")
        notes.append(f"'{column.name}' is one-hot: a row's class is the position of its 1.")
        y, task = y.argmax(axis=1), "classes" if task == "auto" else task
        rows = np.arange(len(y))
    else:
        rows = np.flatnonzero(~column.missing())
    if len(rows) < min(MIN_ROWS, len(y)):
        raise refuse(f"only {len(rows)} rows have a value, and at least {MIN_ROWS} are needed")
    if len(rows) < MIN_ROWS:
        raise InputError(f"{table.name} has {len(rows)} rows; at least {MIN_ROWS} are needed.")
    if len(rows) < len(y):
        notes.append(f"Rows without a target are left out: {len(y) - len(rows):,} of {len(y):,}.")

    values, counts = np.unique(y[rows], return_counts=True)
    if len(values) == 1:
        raise refuse("it has the same value on every row")
    if column.kind == "text":
        if task == "numbers":
            raise refuse(f"'{column.texts(values[:1])[0]}' is not a number", ", or predict classes")
        if task == "auto" and rarely_repeats(len(values), len(rows)):
            why = f"with {len(values):,} different values it looks like free text or an identifier"
            raise refuse(why, ", or set the task to 'classes'")
    elif task == "numbers" or (task == "auto" and not _are_classes(column.name, values, counts)):
        return Target(column, y, rows, (), notes)
    elif task == "auto":
        notes.append(
            f"The {len(values):,} different numbers in '{column.name}' are taken as classes. "
            "Set the task to 'numbers' to predict them as amounts."
        )
    if len(values) > MAX_CLASSES:
        why = f"it has {len(values):,} classes, and the limit is {MAX_CLASSES:,}"
        raise refuse(why, "" if column.kind == "text" else ", or set the task to 'numbers'")
    if column.kind == "text":
        classes = column.texts(values)
    else:
        classes = [str(value).removesuffix(".0") for value in values]
    if single := [classes[index] for index in np.flatnonzero(counts == 1)]:
        notes.append(f"These classes have only one row each: {quoted(single)}.")
    return Target(column, np.searchsorted(values, y), rows, tuple(classes), notes)


def rarely_repeats(different: int, rows: int) -> bool:
    return different >= MIN_ROWS and 2 * different > rows


def _find(table: Table, name: str | None) -> Column:
    if len(table.columns) < 2:
        raise InputError(f"{table.name} needs at least two columns with data: inputs and a target.")
    wanted = [own for own in table.columns if not own.index and own.unusable != LEFT_OUT]
    return find(table, name) if name else (wanted or table.columns)[-1]


def _are_classes(name: str, values: np.ndarray, counts: np.ndarray) -> bool:
    if len(values) == 2:
        return True
    if len(values) > MAX_CLASSES or (values % 1).any() or 2 * len(values) > counts.sum():
        return False
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    balanced = 2 * counts.min() >= counts.max() and counts.min() >= 5
    return len(values) <= FEW_CLASSES or bool(CLASS_NAME.fullmatch(name)) or (numbered and balanced)


MAX_CATEGORIES = 100  # with an input of their own; rarer ones share one more
MAX_DIFFERENT = 1000  # text with more values than this is not a category
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|uuid)|id[\W_].*|index|level_0|unnamed: 0(\.\d)?)|.*[a-z](Id|ID)"
)


@dataclass(frozen=True, eq=False)
class Use:
    """What becomes of one column."""

    column: Column
    inputs: int
    left_out: str = ""  # the reason
    categories: np.ndarray | None = None  # codes that have an input of their own

    def block(self) -> np.ndarray:
        """Its inputs, as (rows, inputs) for every row of the table."""
        values = self.column.values
        if self.categories is None:
            return values.reshape(len(values), -1)
        hot = values[:, None] == self.categories
        if self.inputs > len(self.categories):
            return np.column_stack([hot, (values >= 0) & ~hot.any(axis=1)])
        return hot


def choose_inputs(table: Table, target: Target) -> list[Use]:
    """One entry for each column but the target, in the file's order."""
    others = [column for column in table.columns if column is not target.column]
    if problems := [column.problem for column in others if column.problem]:
        raise InputError(" ".join(problems[:3]))
    # Without a telling name, only the first column is suspected of numbering the rows.
    suspect = table.columns[0] if len(others) > 1 else None
    uses = [_use(column, target.rows, column is suspect, table.named) for column in others]
    inputs = sum(use.inputs for use in uses)
    if not inputs:
        reasons = "; ".join(f"{quoted([use.column.name])}, as {use.left_out}" for use in uses[:5])
        raise InputError(f"{table.name} has no column to use as an input. Left out: {reasons}.")
    check_cells(len(target.rows), inputs, table.name)
    return uses


def _use(column: Column, rows: np.ndarray, first: bool, named: bool) -> Use:
    if column.unusable:
        return Use(column, 0, column.unusable)
    if column.index:
        return Use(column, 0, "it is the index that labels the rows")
    if column.kind == "array":
        return Use(column, column.values.shape[1])
    if column.kind == "text":
        return _categories(column, rows)
    if np.isnan(column.values[rows[0]]) and column.missing()[rows].all():
        return Use(column, 0, "it is empty")
    if column.kind == "number" and not column.overruled and _is_identifier(column, first, named):
        return Use(column, 0, "it looks like an identifier")
    return Use(column, 1)


def _categories(column: Column, rows: np.ndarray) -> Use:
    counts = np.bincount(column.values[rows] + 1)[1:]
    different = int(np.count_nonzero(counts))
    if not different:
        return Use(column, 0, "it is empty")
    free = different > MAX_DIFFERENT or rarely_repeats(different, counts.sum())
    if free and not column.overruled:
        why = f"it looks like free text or an identifier ({different:,} different values)"
        return Use(column, 0, why)
    commonest = np.argsort(-counts, kind="stable")[: min(different, MAX_CATEGORIES)]
    return Use(column, min(different, MAX_CATEGORIES + 1), categories=np.sort(commonest))


def _is_identifier(column: Column, first: bool, named: bool) -> bool:
    called_so = bool(ID_NAME.fullmatch(column.name))
    if not (called_so or first):
        return False
    values = column.values[~column.missing()].astype(np.float64)
    if (values != np.rint(values)).any():
        return False
    if column.name.lower().startswith("unnamed: 0"):  # an index that pandas read and saved again
        return True
    if values[0] in (0, 1) and len(values) > 2 and (np.diff(values) == 1).all():
        return True
    if called_so:
        return rarely_repeats(len(np.unique(values)), len(values))
    serial = values.min() >= 1e4 and values.max() < 1e9  # Unix times start where these end
    return not named and serial and len(np.unique(values)) > 0.9 * len(values)
