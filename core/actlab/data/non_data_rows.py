"""Drops the rows of a text file or sheet that are no examples: empty rows, footers and totals."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.limits import MIN_ROWS
from actlab.data.notation import is_word
from actlab.data.table import FileColumn, quoted

TOTAL_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt)( \(.*\))?:?")
AVERAGE_LABEL = re.compile(r"(?i)(average|avg\.?|mean|mittelwert|durchschnitt):?")
# These count only beside a total or an average. Alone, "Max" is somebody's name.
STATISTIC_LABEL = re.compile(
    r"(?i)(median|min(imum)?|max(imum)?|count|n|sd|st(an)?d\w*\.? ?(dev\w*\.?)?):?"
)

MAX_FOOTER_ROWS = 20
MAX_CLOSING_SUM_ROWS = 3  # rows at the end that can be recognised by their values alone
# How far a written sum or mean may be from the true one.
ROUNDING_TOLERANCE = 0.005  # absolute: what is lost in rounding to two decimals
SUM_TOLERANCE = 1e-5  # relative
MEAN_TOLERANCE = 0.005  # relative


def drop_non_data_rows(
    cells: list[pa.ChunkedArray], line_numbers: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Drop empty rows, footers and labelled summaries, and return the other rows' line numbers.

    The columns in `cells` are replaced one at a time, so that the table is never held twice.
    """
    keep = np.zeros(len(line_numbers), bool)
    for strings in cells:
        keep |= strings.is_valid().to_numpy()
        if keep.all():
            break
    empty_rows = np.count_nonzero(~keep)
    if empty_rows:
        notes.append(f"Rows without any value are skipped: {empty_rows:,}.")

    footers = _find_footers(cells, np.flatnonzero(keep))
    if footers:
        notes.append(footers_note(footers.values()))
        keep[list(footers)] = False

    for row, label in _find_labelled_summaries(cells, np.flatnonzero(keep)).items():
        line = line_numbers[row]
        notes.append(f"Line {line} is left out as a summary: it starts with '{label}'.")
        keep[row] = False

    if keep.all():
        return line_numbers
    mask = pa.array(keep)
    for position, strings in enumerate(cells):
        cells[position] = strings.filter(mask)
    return line_numbers[keep]


def footers_note(texts: Iterable[str]) -> str:
    return f"Skipped as comments or footers: {quoted(texts)}."


def _find_footers(cells: list[pa.ChunkedArray], rows: np.ndarray) -> dict[int, str]:
    """Find the last rows that have words in their first cell and nothing else, with their text.

    A sheet pads its footers with separators, so they parse like any other row.
    """
    if len(cells) < 2:
        return {}
    first_column, *other_columns = cells
    footers = {}
    for row in reversed(rows[MIN_ROWS:][-MAX_FOOTER_ROWS:]):
        text = first_column[row].as_py()
        if any(strings[row].is_valid for strings in other_columns) or not is_word(text):
            break
        footers[row] = text
    return dict(sorted(footers.items()))


def _find_labelled_summaries(cells: list[pa.ChunkedArray], rows: np.ndarray) -> dict[int, str]:
    """Find a block of statistics at the end, and a row of totals at the top, with their labels."""
    summaries = {}
    for row in reversed(rows):
        label = _unique_label(cells, row, TOTAL_LABEL, AVERAGE_LABEL, STATISTIC_LABEL)
        if not label:
            break
        summaries[row] = label
    if not any(_unique_label(cells, row, TOTAL_LABEL, AVERAGE_LABEL) for row in summaries):
        summaries = {}
    if len(rows):
        top_label = _unique_label(cells, rows[0], TOTAL_LABEL)
        if top_label:
            summaries[rows[0]] = top_label
    return dict(sorted(summaries.items()))


def _unique_label(cells: list[pa.ChunkedArray], row: int, *patterns: re.Pattern) -> str:
    """Return a row's first value if it fits a pattern and no other row has it there, or else ""."""
    column = next(strings for strings in cells if strings[row].is_valid)
    text = column[row].as_py()
    if not any(pattern.fullmatch(text.strip()) for pattern in patterns):
        return ""
    occurrences = pc.sum(pc.equal(column, text)).as_py()
    return text if occurrences == 1 else ""


def drop_closing_sums(
    columns: list[FileColumn], line_numbers: np.ndarray, notes: list[str]
) -> None:
    """Cut off last rows that hold the sums or means of the others, whatever they are called."""
    numbers = [column.values for column in columns if column.kind == "number"]
    if not numbers:
        return
    most_rows = min(MAX_CLOSING_SUM_ROWS, len(numbers[0]) - MIN_ROWS)
    for count in range(1, most_rows + 1):
        if _last_rows_are_sums(numbers, count):
            for line in line_numbers[-count:]:
                notes.append(
                    f"Line {line} is left out: it holds the sums or means of the rows above it."
                )
            for column in columns:
                column.values = column.values[:-count]
            return


def _last_rows_are_sums(numbers: list[np.ndarray], count: int) -> bool:
    """Say whether the last `count` rows hold nothing but their columns' sums and means.

    An ordinary row can be near the mean by chance. So at least one of the values must be a sum
    that is over twice as large as anything else in its column.
    """
    has_clear_sum = False
    row_has_number = np.zeros(count, bool)
    for values in numbers:
        above, last = values[:-count], values[-count:]
        total = np.nansum(above)
        mean = total / max(np.count_nonzero(~np.isnan(above)), 1)
        is_sum = np.isclose(last, total, rtol=SUM_TOLERANCE, atol=ROUNDING_TOLERANCE)
        is_mean = np.isclose(last, mean, rtol=MEAN_TOLERANCE, atol=ROUNDING_TOLERANCE)
        is_missing = np.isnan(last)
        if not (is_sum | is_mean | is_missing).all():
            return False
        row_has_number |= ~is_missing
        if is_sum.any() and abs(total) > 2 * np.fmax.reduce(abs(above)):
            has_clear_sum = True
    return has_clear_sum and bool(row_has_number.all())
