"""Reads CSV and other delimited text, and keeps track of each row's line for messages."""

import re

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from actlab.data.cells import read_cells
from actlab.data.layout import LINE, TextLayout, find_layout
from actlab.data.non_data_rows import drop_closing_sums, drop_non_data_rows, footers_note
from actlab.data.notation import MISSING_ANYWHERE
from actlab.data.separators import SEPARATORS, SPACES, spaces_to_tabs
from actlab.data.table import FileTable, quoted, tidy_names
from actlab.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
# A file is binary if this many characters at its start hold more than so many NULs.
SNIFFED_CHARACTERS = 1000
MAX_NULS = 10

NOT_WHITE_SPACE = re.compile(rb"\S")
BLANK_CHARACTERS = " \t\xa0\x00\x1a,;|"  # A row of only these is empty. 0x1A ends a DOS file.

# Arrow parses in blocks, each of which has a cost per column, so a wide table gets larger ones.
BASE_BLOCK_BYTES = 2**20
BLOCK_BYTES_PER_COLUMN = 2**13
MAX_BLOCK_BYTES = 2**28


def as_utf8(content: bytes, file_name: str) -> bytes:
    """Convert text from the first of `ENCODINGS` that can decode it.

    Left to choose among all that it knows, the library takes a short file for Big5. Left to rank
    these three, it can take UTF-8 for Windows-1252.
    """
    decodings = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=np.inf)
    best = min(decodings, key=lambda decoding: ENCODINGS.index(decoding.encoding), default=None)
    if best is None or str(best)[:SNIFFED_CHARACTERS].rstrip("\0").count("\0") > MAX_NULS:
        raise InputError(
            f"{file_name} is not text in UTF-8, UTF-16 or Windows-1252, or a known format."
        )
    return content if best.encoding == "utf_8" else str(best).encode()


def read_delimited(
    utf8: bytes, file_name: str, separator: str = "", keep_spelling: bool = False
) -> FileTable:
    """Read the table in a text. The separator is found, unless it is given."""
    layout = find_layout(utf8, file_name, separator)
    if not NOT_WHITE_SPACE.search(utf8, layout.bytes_before_data):
        raise InputError(f"{file_name} has a header but no rows of data.")
    notes = list(layout.notes)

    # The text may be large, so each form of it is let go as soon as the next one exists.
    parser = _CellParser(utf8, layout, file_name)
    del utf8
    cells, line_numbers = parser.parse(notes)
    del parser
    line_numbers = drop_non_data_rows(cells, line_numbers, notes)

    def locate_row(row: int) -> str:
        return f"line {line_numbers[row]}"

    columns = []
    for position, name in enumerate(tidy_names(layout.header)):
        strings = cells.pop(0)
        if not layout.header[position] and not _has_any_value(strings):
            continue  # A trailing separator or an indented sheet makes such a column.
        column = read_cells(name, strings, locate_row, layout.notation, keep_spelling)
        column.is_index = position < layout.index_columns and column.kind != "text"
        columns.append(column)
    drop_closing_sums(columns, line_numbers, notes)
    return FileTable(file_name, columns, notes, has_header=any(layout.header))


class _CellParser:
    """Splits the data of one file into cells with Arrow, and explains the rows that do not fit.

    Arrow counts records from 1 at the start of the data. A record is a line, unless one of its
    quoted values has a line break in it.
    """

    def __init__(self, utf8: bytes, layout: TextLayout, file_name: str) -> None:
        self._layout = layout
        self._file_name = file_name
        self._text = utf8
        self._start = layout.bytes_before_data  # where the data begins in `_text`
        self._delimiter = layout.separator
        if layout.separator == SPACES:  # Arrow knows only separators of a single character.
            lines = LINE.finditer(utf8, self._start)
            self._text = b"".join(spaces_to_tabs(line[0]) for line in lines)
            self._start = 0
            self._delimiter = "\t"
        self._has_quotes = self._text.find(b'"', self._start) >= 0
        self._uneven_rows: list[csv.InvalidRow] = []  # with the wrong number of fields

    def parse(self, notes: list[str]) -> tuple[list[pa.ChunkedArray], np.ndarray]:
        """Return the cells as text, by column, and the line on which each row starts."""
        table = self._read_with_arrow()
        record_count = len(table) + len(self._uneven_rows)
        skipped_indices = [row.number - 1 for row in self._uneven_rows]
        record_numbers = np.delete(np.arange(1, record_count + 1), skipped_indices)
        self._check_skipped_rows(table, record_numbers, notes)

        cells = table.columns
        line_numbers = self._layout.lines_before_data + record_numbers
        if self._has_quotes and self._text.count(b"\n", self._start) > record_count:
            line_numbers = self._count_quoted_line_breaks(cells, line_numbers, notes)
        return cells, line_numbers

    def _read_with_arrow(self) -> pa.Table:
        width = len(self._layout.header)
        names = [str(position) for position in range(width)]
        read_options = csv.ReadOptions(
            column_names=names,
            use_threads=False,  # Only on one thread does Arrow know the number of a bad row.
            block_size=min(BASE_BLOCK_BYTES + width * BLOCK_BYTES_PER_COLUMN, MAX_BLOCK_BYTES),
        )
        parse_options = csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=self._has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=self._on_uneven_row,
        )
        convert_options = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=MISSING_ANYWHERE,
            strings_can_be_null=True,
            check_utf8=False,
        )
        data = pa.py_buffer(self._text)[self._start :]
        try:
            return csv.read_csv(data, read_options, parse_options, convert_options)
        except pa.ArrowInvalid as error:
            if self._uneven_rows and "columns, got" in str(error):
                raise self._uneven_row_error(self._uneven_rows[-1]) from None
            raise InputError(
                f"{self._file_name} has a quote that is never closed, or an endless line."
            ) from error

    def _on_uneven_row(self, row: csv.InvalidRow) -> str:
        """Tell Arrow to skip a blank row, a comment or a possible footer, and else to stop."""
        self._uneven_rows.append(row)
        is_blank = not row.text.strip(BLANK_CHARACTERS)
        if is_blank or row.text.startswith("#") or row.actual_columns == 1:
            return "skip"
        return "error"

    def _check_skipped_rows(
        self, table: pa.Table, record_numbers: np.ndarray, notes: list[str]
    ) -> None:
        """Refuse a skipped row of one field that has data below it, since it is no footer."""
        remarks = [row for row in self._uneven_rows if row.text.strip(BLANK_CHARACTERS)]
        for row in remarks:
            if row.text.startswith("#"):
                continue
            rows_below = table.slice(np.searchsorted(record_numbers, row.number))
            if any(map(_has_any_value, rows_below.columns)):
                raise self._uneven_row_error(row)
        if remarks:
            notes.append(footers_note(row.text for row in remarks))

    def _count_quoted_line_breaks(
        self, cells: list[pa.ChunkedArray], line_numbers: np.ndarray, notes: list[str]
    ) -> np.ndarray:
        """Move each row's line number down by the line breaks inside the values above it."""
        breaks = sum(pc.count_substring(strings, "\n").fill_null(0).to_numpy() for strings in cells)
        line_numbers = line_numbers + np.cumsum(breaks) - breaks
        spanning_lines = line_numbers[np.flatnonzero(breaks)]
        if not len(spanning_lines):
            return line_numbers
        # An open quote swallows the rest of the file into the last row.
        last_row_spans = spanning_lines[-1] == line_numbers[-1]
        if last_row_spans and self._text.count(b'"', self._start) % 2 == 1:
            raise InputError(
                f"Line {line_numbers[-1]} of {self._file_name} opens a quote that is never closed."
            )
        notes.append(f"Quoted values span several lines (first on line {spanning_lines[0]}).")
        return line_numbers

    def _uneven_row_error(self, row: csv.InvalidRow) -> InputError:
        line = row.number
        if self._has_quotes:  # The record's number may be short of its line, so look for its text.
            whole_line = re.compile(rb"(?m)^%s\r?$" % re.escape(row.text.encode()))
            if match := whole_line.search(self._text, self._start):
                line = max(line, self._text.count(b"\n", self._start, match.start()) + 1)
        layout = self._layout
        fields = "fields" if row.actual_columns > 1 else "field"
        return InputError(
            f"Line {layout.lines_before_data + line} of {self._file_name} has "
            f"{row.actual_columns} {fields} where the others have {len(layout.header)}: "
            f"{quoted([row.text])}. Look for a missing value or a stray quote, and put quotes "
            f"around values that contain {SEPARATORS[layout.separator]}."
        )


def _has_any_value(strings: pa.ChunkedArray) -> bool:
    return strings.null_count < len(strings)
