"""Finds the header among the first rows of a text file, and the line where the data starts."""

from dataclasses import dataclass, replace
from itertools import pairwise

from actlab.data.notation import is_number, is_word
from actlab.data.separators import EDGE_COLUMNS, SampleRow

# A word that stands in a column at least this often is one of its values, and not its name.
USUAL_VALUE_COUNT = 3
# A column holds categories if it has at least this many rows for each different value.
ROWS_PER_CATEGORY = 5


@dataclass(frozen=True)
class _RowClues:
    """What one row has in the columns that mostly hold numbers, and how full it is."""

    has_word: bool
    has_number: bool
    filled_cells: int  # in all the columns


def find_header(rows: list[SampleRow], even_rows: list[SampleRow]) -> tuple[SampleRow | None, int]:
    """Return the header, if there is one, and the line on which the data starts.

    `even_rows` are those of the `rows` that have the table's width.
    """
    header, data_line = _find_even_header(even_rows)
    if header is None:
        rows_above = [row for row in rows if row.first_line < data_line]
        if rows_above:
            header = _as_uneven_header(rows_above[-1], even_rows)
    return header, data_line


def _find_even_header(rows: list[SampleRow]) -> tuple[SampleRow | None, int]:
    """Look for a header of the table's own width. Words above numbers are the best sign of one."""
    grid = [row.edge_cells for row in rows]
    columns = list(zip(*grid, strict=True))
    clues = _gather_clues(grid, columns)
    median_filled = sorted(clue.filled_cells for clue in clues)[len(clues) // 2]
    # A title that is padded with separators has the table's width, but is mostly empty.
    full_rows = [index for index, clue in enumerate(clues) if clue.filled_cells > median_filled / 2]

    candidates = _rows_of_words_above_numbers(grid, columns, clues, full_rows)
    if candidates:
        # Titles, group names and units have fewer different cells than the columns' names have.
        header = max(
            candidates,
            key=lambda index: (not clues[index].has_number, len(set(grid[index]) - {""})),
        )
        below = header + 1
        has_units_below = (
            below in candidates
            and not clues[below].has_number
            and not any(_words_are_usual(grid[below], columns))
        )
        return rows[header], rows[below if has_units_below else header].next_line

    top = full_rows[0]
    if _top_row_names_columns(grid[top:]):
        return rows[top], rows[top].next_line
    # A sparse row above the first full one is data too, if it has a number.
    first_data_row = next((index for index in range(top) if clues[index].has_number), top)
    return None, rows[first_data_row].first_line


def _gather_clues(grid: list[list[str]], columns: list[tuple[str, ...]]) -> list[_RowClues]:
    numeric_positions = [
        position
        for position, column in enumerate(columns)
        # A word at the very top may be the column's name, so it does not count against numbers.
        if sum(map(is_number, column)) > sum(map(is_word, column[1:]))
    ]
    clues = []
    for row in grid:
        cells = [row[position] for position in numeric_positions]
        clue = _RowClues(
            has_word=any(map(is_word, cells)),
            has_number=any(map(is_number, cells)),
            filled_cells=sum(map(bool, row)),
        )
        clues.append(clue)
    return clues


def _rows_of_words_above_numbers(
    grid: list[list[str]],
    columns: list[tuple[str, ...]],
    clues: list[_RowClues],
    full_rows: list[int],
) -> list[int]:
    """List the rows above the first plain row of data that have words where numbers belong."""
    candidates = []
    for index, clue in enumerate(clues):
        if clue.has_word:
            # A row such as "K,1,a" is data if K and a recur in their columns.
            is_data = clue.has_number and all(_words_are_usual(grid[index], columns))
            if not is_data:
                candidates.append(index)
        elif clue.has_number and index in full_rows:
            break
    return candidates


def _words_are_usual(row: list[str], columns: list[tuple[str, ...]]) -> list[bool]:
    """Say for each word in a row whether it is a usual value of its column."""
    return [
        column.count(cell) >= USUAL_VALUE_COUNT
        for cell, column in zip(row, columns, strict=True)
        if is_word(cell)
    ]


def _top_row_names_columns(grid: list[list[str]]) -> bool:
    """Say whether the first row is a header, although no word stands above a column of numbers."""
    top, *rest = grid
    values_below_words = []  # for each word in the top row, the different values below it
    recurring_words = 0
    for position, cell in enumerate(top):
        if is_word(cell):
            values_below = {row[position] for row in rest}
            values_below_words.append(values_below)
            if cell in values_below:
                recurring_words += 1

    if not any(map(is_number, top)):
        return recurring_words < len(values_below_words) / 2
    if recurring_words:
        return False
    return _numbers_name_columns(top, values_below_words, rows_below=len(rest))


def _numbers_name_columns(
    top: list[str], values_below_words: list[set[str]], rows_below: int
) -> bool:
    """Say whether the numbers in the top row are names, such as 0, 1, 2 or a run of years."""
    numbers = [float(cell) for cell in top if cell.replace(".", "", 1).isdecimal()]
    has_signs_or_exponents = len(numbers) < sum(map(is_number, top))
    if has_signs_or_exponents or len(numbers) < 2:
        return False
    leading = numbers[:EDGE_COLUMNS]
    if leading == list(range(len(leading))):  # pandas' default names
        return len(numbers) > 2 or bool(values_below_words)
    # Years and wavelengths rise. So may data, so a word must also head a column of categories.
    rising = all(left < right for left, right in pairwise(numbers))
    heads_categories = any(
        ROWS_PER_CATEGORY * len(values) <= rows_below for values in values_below_words
    )
    return rising and heads_categories


def _as_uneven_header(row: SampleRow, even_rows: list[SampleRow]) -> SampleRow | None:
    """Adjust a header that has one field too many or too few. Return None for any other row."""
    cells = row.cells
    if any(map(is_number, cells)):
        return None
    extra_fields = len(cells) - len(even_rows[0].cells)
    if extra_fields == 1 and cells[0] == "#":  # as numpy.savetxt writes it
        return replace(row, cells=cells[1:])
    if extra_fields == 1 and not cells[-1]:  # Only the header ends with a separator.
        return replace(row, cells=cells[:-1])
    if extra_fields != -1 or len(cells) < 2:
        return None
    if not any(other.cells[-1] for other in even_rows):  # Only the data ends with a separator.
        return replace(row, cells=[*cells, ""])
    first_cells = [other.cells[0] for other in even_rows]
    if len(set(first_cells)) == len(first_cells) and first_cells[0].isalnum():  # R's row names
        return replace(row, cells=["", *cells])
    return None
