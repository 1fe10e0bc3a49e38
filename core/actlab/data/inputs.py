"""Deciding what each of the other columns becomes: inputs, or nothing."""

import re
from dataclasses import dataclass

import numpy as np

from actlab.data.limits import check_cells
from actlab.data.table import Column, Table, quoted
from actlab.data.target import Target, rarely_repeats
from actlab.errors import InputError

MAX_CATEGORIES = 100  # with an input of their own; rarer ones share one more
MAX_DIFFERENT = 1000  # text with more values than this is not a category
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uid|uuid)|id[\W_].*|index|unnamed: 0)|.*[a-z](Id|ID)")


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
    if column.kind == "array":
        return Use(column, column.values.shape[1])
    if column.kind == "text":
        return _categories(column, rows)
    if np.isnan(column.values[rows[0]]) and column.missing()[rows].all():
        return Use(column, 0, "it is empty")
    if column.kind == "number" and _is_identifier(column, first, named):
        return Use(column, 0, "it looks like an identifier")
    return Use(column, 1)


def _categories(column: Column, rows: np.ndarray) -> Use:
    counts = np.bincount(column.values[rows] + 1)[1:]
    different = int(np.count_nonzero(counts))
    if not different:
        return Use(column, 0, "it is empty")
    if different > MAX_DIFFERENT or rarely_repeats(different, counts.sum()):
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
    if values[0] in (0, 1) and len(values) > 2 and (np.diff(values) == 1).all():
        return True
    if called_so:
        return rarely_repeats(len(np.unique(values)), len(values))
    serial = values.min() >= 1e4 and values.max() < 1e9  # Unix times start where these end
    return not named and serial and len(np.unique(values)) > 0.9 * len(values)
