"""Works out from its first lines where the table lies in a text file, and how it is written."""

import re
from dataclasses import dataclass

from actlab.data.header import find_header
from actlab.data.notation import Notation, find_decimal_mark, is_number
from actlab.data.separators import (
    SEPARATORS,
    SampleRow,
    find_separator,
    is_really_one_column,
    one_column_error,
    rows_of_usual_width,
)
from actlab.data.table import quoted

LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # with its line end, of any system

SAMPLE_LINES = 300  # The layout is worked out from this many lines.
# A line longer than this shows that a wide table has begun, and then a few rows show its shape.
WIDE_LINE_BYTES = 1000
WIDE_SAMPLE_LINES = 15  # the least that is sampled of such a table,
WIDE_SAMPLE_BYTES = 200_000  # and the least in bytes


@dataclass(frozen=True)
class TextLayout:
    """Where the table lies in a text file, and how it is written."""

    separator: str
    header: list[str]  # a name for each column, blank where the file gives none
    lines_before_data: int
    bytes_before_data: int
    notation: Notation
    notes: list[str]

    @property
    def index_columns(self) -> int:
        """How many unnamed columns come before the first name. pandas and R label rows so."""
        return next((position for position, name in enumerate(self.header) if name), 0)


def find_layout(utf8: bytes, file_name: str, known_separator: str = "") -> TextLayout:
    """Find the separator, the header, the first line of data and the decimal mark."""
    raw_lines = _sample_lines(utf8)
    lines = [line.decode("utf-8-sig") for line in raw_lines]
    candidates = [known_separator] if known_separator else list(SEPARATORS)
    separator, rows = find_separator(lines, file_name, candidates)
    even_rows = rows_of_usual_width(rows)
    width = len(even_rows[0].cells)
    header, data_line = find_header(rows, even_rows)
    skipped_rows = _rows_above_data(rows, header, data_line)
    data_rows = [row for row in even_rows if row.first_line >= data_line]

    def as_written(chosen_rows: list[SampleRow]) -> list[str]:
        return [lines[row.first_line].strip() for row in chosen_rows]

    has_one_field_header = header is None and _ends_in_one_field(skipped_rows, data_line)
    if is_really_one_column(as_written(data_rows), data_rows, separator, has_one_field_header):
        raise one_column_error(file_name)
    decimal_mark = find_decimal_mark(cell for row in data_rows for cell in row.edge_cells)

    notes = []
    if not known_separator:
        notes.append(f"Fields are separated by {SEPARATORS[separator]}.")
    notes += _notes_on_header(header, width)
    if skipped_rows:
        notes.append(f"Skipped above the data: {quoted(as_written(skipped_rows))}.")
    if decimal_mark == ",":
        notes.append("The decimal mark is a comma.")

    return TextLayout(
        separator=separator,
        header=_names_in(header, width),
        lines_before_data=data_line,
        bytes_before_data=sum(map(len, raw_lines[:data_line])),
        notation=Notation(decimal_mark, has_semicolons=separator == ";"),
        notes=notes,
    )


def _sample_lines(utf8: bytes) -> list[bytes]:
    lines = []
    for match in LINE.finditer(utf8):
        lines.append(match[0])
        is_wide = len(match[0]) > WIDE_LINE_BYTES
        shows_shape = len(lines) >= WIDE_SAMPLE_LINES and match.end() > WIDE_SAMPLE_BYTES
        if len(lines) >= SAMPLE_LINES or (is_wide and shows_shape):
            break
    return lines


def _rows_above_data(
    rows: list[SampleRow], header: SampleRow | None, data_line: int
) -> list[SampleRow]:
    """List the titles, comments and units: all that is above the data, except for the header."""
    header_line = header.first_line if header else None
    return [row for row in rows if row.first_line < data_line and row.first_line != header_line]


def _ends_in_one_field(skipped_rows: list[SampleRow], data_line: int) -> bool:
    """Say whether a row of a single field stands right above the data."""
    if not skipped_rows:
        return False
    last = skipped_rows[-1]
    return len(last.cells) == 1 and last.next_line == data_line


def _notes_on_header(header: SampleRow | None, width: int) -> list[str]:
    if header is None:
        return [f"There is no header, so the columns are named column_1 to column_{width}."]
    if any(map(is_number, header.edge_cells)):
        return [f"Line {header.first_line + 1} is taken as the header, although it holds numbers."]
    return []


def _names_in(header: SampleRow | None, width: int) -> list[str]:
    if header is None:
        return [""] * width
    first_name, *other_names = header.cells
    return [first_name.removeprefix("# "), *other_names]  # numpy.savetxt writes that prefix.
