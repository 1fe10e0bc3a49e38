"""Finds the separator of a text file, by splitting its first lines with each in turn."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from actlab.data.notation import is_number, is_word
from actlab.errors import InputError

SPACES = " "  # As a separator, this stands for any run of white space.
# Each separator, and its name in messages. Of those that fit equally well, the first is taken.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", SPACES: "spaces"}
QUOTED_OR_BARE_FIELD = re.compile(rb'"(?:[^"]|"")*"|\S+')
MARKUP_STARTS = ("{", "[{", "[\n", "<?xml", "<!DOCTYPE", "<html")

# A whole line such as "2024-01-31 10:00:00" or "Friday, 3 May 2024".
_WEEKDAY = r"([A-Za-z]{3,9}, )?"
_DAY = r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d? [A-Za-z]{3,9},? \d{4}|[A-Za-z]{3,9} \d\d?, ?\d{4})"
_TIME = r"(,? \d\d?:\d\d[\d:.,+-]*( [A-Z]{2,4})?)?"
DATE_ALONE = re.compile(_WEEKDAY + _DAY + _TIME)

MAX_PIECES_OF_ONE_VALUE = 3  # fields into which its own commas or spaces can split a value
EDGE_COLUMNS = 50  # Of a wide table, only this many columns at each end are examined.


@dataclass(frozen=True)
class SampleRow:
    """One record near the top of a text file. With quoted line breaks it spans several lines."""

    first_line: int  # counted from 0
    next_line: int  # the first line after the record
    cells: list[str]

    @property
    def edge_cells(self) -> list[str]:
        """The cells that are worth examining: all of them, unless the table is very wide."""
        if len(self.cells) <= 2 * EDGE_COLUMNS:
            return self.cells
        return self.cells[:EDGE_COLUMNS] + self.cells[-EDGE_COLUMNS:]


def spaces_to_tabs(line: bytes) -> bytes:
    """Put one tab between the fields of a line, in place of each run of white space."""
    fields = QUOTED_OR_BARE_FIELD.findall(line) if b'"' in line else line.split()
    return b"\t".join(fields) + b"\n"


def find_separator(
    lines: list[str], file_name: str, candidates: Collection[str]
) -> tuple[str, list[SampleRow]]:
    """Return the separator that gives most rows the same width, and the rows that it makes."""
    sample = "".join(lines)
    if not sample.strip("\r\n" + "".join(SEPARATORS)):
        raise InputError(f"{file_name} is empty.")
    if sample.lstrip().startswith(MARKUP_STARTS):
        raise InputError(f"{file_name} holds JSON or markup, not a table. Save it as CSV.")

    rows_by_separator = {}
    even_rows = {}  # how many of those rows have the usual width
    for separator in SEPARATORS:
        is_possible = separator in candidates and separator in sample
        rows = _split_lines(lines, separator) if is_possible else []
        rows_by_separator[separator] = rows
        even_rows[separator] = len(rows_of_usual_width(rows))

    others = [separator for separator in SEPARATORS if separator != SPACES]
    best = max(others, key=lambda separator: even_rows[separator])
    # Spaces are common in any text, so to fit as many rows is not enough for them.
    if even_rows[SPACES] >= even_rows[best]:
        best_rows = rows_by_separator[best]
        best_is_weak = even_rows[best] <= len(best_rows) / 2
        if best_is_weak or _word_share(rows_by_separator[SPACES]) < _word_share(best_rows):
            best = SPACES

    rows = rows_by_separator[best]
    if not even_rows[best] or even_rows[best] < len(rows) / 4:
        raise one_column_error(file_name)
    return best, rows


def rows_of_usual_width(rows: list[SampleRow]) -> list[SampleRow]:
    """Keep the rows with the commonest number of fields above one. The wider wins a tie."""
    rows_per_width = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not rows_per_width:
        return []
    usual_width = max(rows_per_width, key=lambda width: (rows_per_width[width], width))
    return [row for row in rows if len(row.cells) == usual_width]


def is_really_one_column(
    lines: list[str], rows: list[SampleRow], separator: str, has_one_field_header: bool
) -> bool:
    """Say whether the commas or spaces belong to the values: "1,5", "Ada Lovelace", "3 May 2024".

    `lines` are the rows of data as they were written, and `rows` are the same after splitting.
    """
    if not rows or separator not in (",", SPACES):
        return False
    if all(map(DATE_ALONE.fullmatch, lines)):
        return True
    if len(rows[0].cells) > MAX_PIECES_OF_ONE_VALUE:
        return False
    if all(map(is_number, lines)):
        # No whole number begins with a zero, so the 05 of "1,05" must be decimals.
        has_leading_zero = any(re.fullmatch(r"0\d+", row.cells[-1]) for row in rows)
        return has_one_field_header or has_leading_zero
    columns = zip(*(row.cells for row in rows), strict=True)
    only_words = [all(map(is_word, column)) for column in columns]
    if separator == SPACES:
        return all(only_words) or (has_one_field_header and any(only_words))
    return has_one_field_header and all(only_words)


def one_column_error(file_name: str) -> InputError:
    return InputError(
        f"{file_name} has only one column. It needs inputs and a target, separated by commas, "
        "semicolons, tabs, bars or spaces."
    )


def _split_lines(lines: list[str], separator: str) -> list[SampleRow]:
    """Split lines into rows of trimmed cells, and leave out the empty rows."""
    if separator == SPACES:
        tabbed_lines = (spaces_to_tabs(line.encode()).decode() for line in lines)
        reader = csv.reader(tabbed_lines, delimiter="\t")
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    first_line = 0
    with suppress(csv.Error):  # A field of endless length shows that this is not the separator.
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                rows.append(SampleRow(first_line, next_line=reader.line_num, cells=cells))
            first_line = reader.line_num
    return rows


def _word_share(rows: list[SampleRow]) -> float:
    """Return the share of cells that are words. A wrong separator glues numbers into words."""
    return fmean(is_word(cell) for row in rows for cell in row.edge_cells)
