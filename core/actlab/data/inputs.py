"""Decides what each column other than the target becomes: some inputs, or nothing."""

import re
from dataclasses import dataclass

import numpy as np

from actlab.data.limits import check_cells
from actlab.data.table import FileColumn, FileTable, quoted
from actlab.data.target import Target, rarely_repeats
from actlab.errors import InputError

MAX_CATEGORIES = 100  # of one column get an input each, and the rarer ones share one more
MAX_DIFFERENT_LABELS = 1000  # A column with more than this is free text.

# Names such as id, user_id, "id number", index, "Unnamed: 0" and PassengerId, but not "paid".
IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|uuid)|id[\W_].*|index|level_0|unnamed: 0(\.\d)?)|.*[a-z](Id|ID)"
)
# In a file without a header, a first column of such whole numbers is taken for serial numbers.
SERIAL_MIN = 1e4
SERIAL_MAX = 1e9  # Unix times start here.
SERIAL_DIFFERENT_SHARE = 0.9  # of the rows, since a few may be repeated


@dataclass(frozen=True, eq=False)
class ColumnEncoding:
    """How one column is turned into inputs, or why it is left out."""

    column: FileColumn
    input_count: int = 0
    left_out_reason: str = ""
    categories: np.ndarray | None = None  # for text, the codes that have an input of their own

    @property
    def has_input_for_rest(self) -> bool:
        """Whether a last input stands for all the categories that have none of their own."""
        return self.categories is not None and self.input_count > len(self.categories)

    def encode(self) -> np.ndarray:
        """Return the inputs for every row of the table, as (rows, input_count)."""
        values = self.column.values
        if self.categories is None:
            return values.reshape(len(values), -1)
        one_hot = values[:, None] == self.categories
        if not self.has_input_for_rest:
            return one_hot
        is_rare = (values >= 0) & ~one_hot.any(axis=1)
        return np.column_stack([one_hot, is_rare])


def choose_inputs(table: FileTable, target: Target) -> list[ColumnEncoding]:
    """Return an encoding for each column but the target, in the file's order."""
    columns = [column for column in table.columns if column is not target.column]
    errors = [column.error for column in columns if column.error]
    if errors:
        raise InputError(" ".join(errors[:3]))
    encodings = [_choose_encoding(column, table, target.rows) for column in columns]
    input_count = sum(encoding.input_count for encoding in encodings)
    if not input_count:
        reasons = "; ".join(
            f"{quoted([encoding.column.name])}, as {encoding.left_out_reason}"
            for encoding in encodings[:5]
        )
        raise InputError(f"{table.name} has no column to use as an input. Left out: {reasons}.")
    check_cells(len(target.rows), input_count, table.name)
    return encodings


def _choose_encoding(column: FileColumn, table: FileTable, rows: np.ndarray) -> ColumnEncoding:
    """Choose for one column. `rows` are the indices of the rows that have a target."""
    if column.unusable_reason:
        return ColumnEncoding(column, left_out_reason=column.unusable_reason)
    if column.is_index:
        return ColumnEncoding(column, left_out_reason="it is the index that labels the rows")
    if column.kind == "array":
        return ColumnEncoding(column, input_count=column.values.shape[1])
    if column.kind == "text":
        return _choose_categories(column, rows)
    # Testing the first value spares most columns the full scan.
    if np.isnan(column.values[rows[0]]) and column.missing()[rows].all():
        return ColumnEncoding(column, left_out_reason="it is empty")
    if column.kind == "number" and not column.overruled and _is_identifier(column, table):
        return ColumnEncoding(column, left_out_reason="it looks like an identifier")
    return ColumnEncoding(column, input_count=1)


def _choose_categories(column: FileColumn, rows: np.ndarray) -> ColumnEncoding:
    counts = np.bincount(column.values[rows] + 1)[1:]  # by label, without the -1 of missing values
    different = int(np.count_nonzero(counts))
    if not different:
        return ColumnEncoding(column, left_out_reason="it is empty")
    is_free_text = different > MAX_DIFFERENT_LABELS or rarely_repeats(different, counts.sum())
    if is_free_text and not column.overruled:
        reason = f"it looks like free text or an identifier ({different:,} different values)"
        return ColumnEncoding(column, left_out_reason=reason)
    commonest = np.argsort(-counts, kind="stable")[: min(different, MAX_CATEGORIES)]
    return ColumnEncoding(
        column, input_count=min(different, MAX_CATEGORIES + 1), categories=np.sort(commonest)
    )


def _is_identifier(column: FileColumn, table: FileTable) -> bool:
    """Guess whether a column of numbers only names or counts the rows."""
    has_identifier_name = bool(IDENTIFIER_NAME.fullmatch(column.name))
    # Without such a name only the first column is suspected, and only if there are other inputs.
    is_first_of_several = column is table.columns[0] and len(table.columns) > 2
    if not (has_identifier_name or is_first_of_several):
        return False

    values = column.values[~column.missing()].astype(np.float64)
    if (values != np.rint(values)).any():
        return False
    if column.name.lower().startswith("unnamed: 0"):  # an index that pandas read and saved again
        return True
    counts_the_rows = values[0] in (0, 1) and len(values) > 2 and (np.diff(values) == 1).all()
    if counts_the_rows:
        return True
    if has_identifier_name:
        return rarely_repeats(len(np.unique(values)), len(values))
    if table.has_header or values.min() < SERIAL_MIN or values.max() >= SERIAL_MAX:
        return False
    return len(np.unique(values)) > SERIAL_DIFFERENT_SHARE * len(values)
