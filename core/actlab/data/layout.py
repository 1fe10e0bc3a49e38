"""Finding the table in a text file from its first lines: separator, header and first row."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from actlab.data.cells import Notation, decimal_mark, is_number, is_word
from actlab.data.table import quoted
from actlab.errors import InputError

SPACES = " "
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", SPACES: "spaces"}
LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
FIELD = re.compile(rb'"(?:[^"]|"")*"|\S+')
_DAY = r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d? [A-Za-z]{3,9},? \d{4}|[A-Za-z]{3,9} \d\d?, ?\d{4})"
DATE_ALONE = re.compile(rf"([A-Za-z]{{3,9}}, )?{_DAY}(,? \d\d?:\d\d[\d:.,+-]*( [A-Z]{{2,4}})?)?")
NARROW = 3  # fields that one value can be split into
EDGE = 50  # of a wide table, this many columns at each end are examined


class Row(NamedTuple):
    """One record near the top of a file."""

    first: int  # the lines it spans, as a slice
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """Where the table lies in a text file, and how it is written."""

    separator: str
    header: list[str]  # blank where the file has none
    line: int  # how many lines, and bytes, come before the data
    offset: int
    notation: Notation
    notes: list[str]

    @property
    def index_columns(self) -> int:
        """Those before the first that has a name, as pandas and R write the labels of rows."""
        return next((position for position, name in enumerate(self.header) if name), 0)


def tabbed(line: bytes) -> bytes:
    """A line whose fields are separated by runs of spaces, with one tab between them instead."""
    return b"\t".join(FIELD.findall(line) if b'"' in line else line.split()) + b"\n"


def find_layout(raw: bytes, name: str, known_separator: str = "") -> Layout:
    first_lines = _first_lines(raw)
    lines = [line.decode("utf-8-sig") for line in first_lines]
    separator, rows = _separate(lines, name, [known_separator] if known_separator else SEPARATORS)
    width = _width(rows)[0]
    body = [row for row in rows if len(row.cells) == width]
    header, start = _find_header(body)
    if not header:
        header = _uneven_header([row for row in rows if row.first < start], body)
    above = [row for row in rows if row.first < start and not (header and row[0] == header[0])]
    titled = not header and bool(above) and (len(above[-1].cells), above[-1].stop) == (1, start)
    data = [row for row in body if row.first >= start]
    if _is_one_column([lines[row.first].strip() for row in data], data, separator, titled):
        raise _one_column(name)
    notes = [f"Fields are separated by {SEPARATORS[separator]}."] * (not known_separator)
    if not header:
        notes.append(f"There is no header, so the columns are named column_1 to column_{width}.")
    elif any(map(is_number, _edges(header.cells))):
        notes.append(f"Line {header.first + 1} is taken as the header, although it holds numbers.")
    if skipped := [lines[row.first].strip() for row in above]:
        notes.append(f"Skipped above the data: {quoted(skipped)}.")
    mark = decimal_mark(cell for row in data for cell in _edges(row.cells))
    if mark == ",":
        notes.append("The decimal mark is a comma.")
    names = [header.cells[0].removeprefix("# "), *header.cells[1:]] if header else [""] * width
    offset = sum(map(len, first_lines[:start]))
    return Layout(separator, names, start, offset, Notation(mark, separator == ";"), notes)


def _first_lines(raw: bytes) -> list[bytes]:
    lines = []
    for match in LINE.finditer(raw):
        lines.append(match[0])
        long = len(match[0]) > 1000  # then the table has begun, and a few rows show its shape
        if len(lines) >= 300 or (long and len(lines) >= 15 and match.end() > 200_000):
            break
    return lines


def _split(lines: list[str], separator: str) -> list[Row]:
    if separator == SPACES:
        reader = csv.reader((tabbed(line.encode()).decode() for line in lines), delimiter="\t")
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, first = [], 0
    with suppress(csv.Error):  # a field of endless length: this is not the separator
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                rows.append(Row(first, reader.line_num, cells))
            first = reader.line_num
    return rows


def _width(rows: list[Row]) -> tuple[int, int]:
    """The usual number of fields, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _separate(lines: list[str], name: str, marks: Collection[str]) -> tuple[str, list[Row]]:
    """The separator on which most rows agree. Spaces are common in text, so they come last."""
    sample = "".join(lines)
    if not sample.strip("\r\n" + "".join(SEPARATORS)):
        raise InputError(f"{name} is empty.")
    if sample.lstrip().startswith(("{", "[{", "[\n", "<?xml", "<!DOCTYPE", "<html")):
        raise InputError(f"{name} holds JSON or markup, not a table. Save it as CSV.")
    splits = {
        mark: _split(lines, mark) if mark in sample and mark in marks else [] for mark in SEPARATORS
    }
    agree = {mark: _width(rows)[1] for mark, rows in splits.items()}
    best = max((mark for mark in SEPARATORS if mark != SPACES), key=agree.__getitem__)
    weak = 2 * agree[best] <= len(splits[best])
    if agree[SPACES] >= agree[best] and (weak or _words(splits[SPACES]) < _words(splits[best])):
        best = SPACES
    if not agree[best] or 4 * agree[best] < len(splits[best]):
        raise _one_column(name)
    return best, splits[best]


def _one_column(name: str) -> InputError:
    return InputError(
        f"{name} has only one column. It needs inputs and a target, separated by commas, "
        "semicolons, tabs, bars or spaces."
    )


def _is_one_column(lines: list[str], rows: list[Row], separator: str, titled: bool) -> bool:
    """Whether a comma or a space belongs to the values, as in 1,5 or Ada Lovelace or 3 May 10:00.
    `titled` says that a header of one field stands right above them."""
    if not rows or separator not in (",", SPACES):
        return False
    if all(map(DATE_ALONE.fullmatch, lines)):
        return True
    if len(rows[0].cells) > NARROW:
        return False
    if all(map(is_number, lines)):  # and no whole number begins with a zero
        return titled or any(re.fullmatch(r"0\d+", row.cells[-1]) for row in rows)
    words = [all(map(is_word, cells)) for cells in zip(*(row.cells for row in rows), strict=True)]
    if separator == SPACES:
        return all(words) or (titled and any(words))
    return titled and all(words)


def _words(rows: list[Row]) -> float:
    """The share of cells that are not numbers. A wrong separator glues numbers into words."""
    return fmean(is_word(cell) for row in rows for cell in _edges(row.cells))


def _edges(cells: list[str]) -> list[str]:
    return cells if len(cells) <= 2 * EDGE else cells[:EDGE] + cells[-EDGE:]


def _find_header(rows: list[Row]) -> tuple[Row | None, int]:
    """The header, if any, and the line on which the data starts."""
    grid = [_edges(row.cells) for row in rows]
    columns = list(zip(*grid, strict=True))
    numeric = [sum(map(is_number, cells)) > sum(map(is_word, cells[1:])) for cells in columns]
    measured = [[cell for cell, yes in zip(row, numeric, strict=True) if yes] for row in grid]
    worded = [any(map(is_word, cells)) for cells in measured]
    counted = [any(map(is_number, cells)) for cells in measured]
    filled = [sum(map(bool, row)) for row in grid]
    usual = sorted(filled)[len(filled) // 2]
    full = [index for index, count in enumerate(filled) if 2 * count > usual]  # titles are not

    def recurring(index: int) -> list[bool]:
        """For each word in a row, whether it is a usual value of its column."""
        pairs = zip(grid[index], columns, strict=True)
        return [cells.count(cell) > 2 for cell, cells in pairs if is_word(cell)]

    data = next((index for index in full if counted[index] and not worded[index]), len(rows))
    candidates = [
        index
        for index in range(data)
        if worded[index] and not (counted[index] and all(recurring(index)))
    ]
    if candidates:
        # Titles, group names and units have fewer different cells than the names have.
        header = max(candidates, key=lambda index: (not counted[index], len({*grid[index], ""})))
        below = header + 1
        units = below in candidates and not (counted[below] or any(recurring(below)))
        return rows[header], rows[below if units else header].stop
    first = full[0]
    if _names_columns(grid[first:]):
        return rows[first], rows[first].stop
    return None, rows[min(first, counted.index(True) if any(counted) else first)].first


def _names_columns(grid: list[list[str]]) -> bool:
    """Whether the first row is a header, where no word stands above a column of numbers."""
    top, *rest = grid
    numbers = [float(cell) for cell in top if cell.replace(".", "", 1).isdecimal()]
    below = [{row[index] for row in rest} for index, cell in enumerate(top) if is_word(cell)]
    repeated = sum(cell in seen for cell, seen in zip(filter(is_word, top), below, strict=True))
    if not any(map(is_number, top)):
        return 2 * repeated < len(below)
    if repeated or len(numbers) < sum(map(is_number, top)) or len(numbers) < 2:
        return False
    if numbers[:EDGE] == list(range(min(len(numbers), EDGE))):  # pandas' default names
        return len(numbers) > 2 or bool(below)
    rising = all(a < b for a, b in pairwise(numbers))  # years, wavelengths
    return rising and any(5 * len(seen) <= len(rest) for seen in below)


def _uneven_header(above: list[Row], body: list[Row]) -> Row | None:
    """A header with one field too few or too many, from a trailing separator or R's row names."""
    if not above or any(map(is_number, above[-1].cells)):
        return None
    first, stop, cells = above[-1]
    extra = len(cells) - len(body[0].cells)
    if extra == 1 and cells[0] == "#":  # as numpy.savetxt writes it
        return Row(first, stop, cells[1:])
    if extra == 1 and not cells[-1]:
        return Row(first, stop, cells[:-1])
    if extra == -1 and len(cells) > 1:
        if not any(row.cells[-1] for row in body):
            return Row(first, stop, [*cells, ""])
        if len({row.cells[0] for row in body}) == len(body) and body[0].cells[0].isalnum():
            return Row(first, stop, ["", *cells])
    return None
