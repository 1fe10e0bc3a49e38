"""CSV and other delimited text."""

import re

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from actlab.data.cells import MISSING, is_word, read_cells
from actlab.data.layout import LINE, SEPARATORS, SPACES, Layout, find_layout, tabbed
from actlab.data.limits import MIN_ROWS
from actlab.data.table import Column, Table, column_names, quoted
from actlab.errors import InputError

CONTENT = re.compile(rb"\S")
PADDING = " \t\xa0\x00\x1a,;|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
CLOSING_ROWS, FOOTERS = 3, 20
TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt)( \(.*\))?:?")
AVERAGE = re.compile(r"(?i)(average|avg\.?|mean|mittelwert|durchschnitt):?")
# Beside one of those. Alone, "Max" is somebody's name.
STATISTIC = re.compile(
    r"(?i)(median|min(imum)?|max(imum)?|count|n|sd|st(an)?d\w*\.? ?(dev\w*\.?)?):?"
)


def as_utf8(raw: bytes, name: str) -> bytes:
    """Of the encodings that can decode it, the first. Left to choose among all that it knows, the
    library takes a short file for Big5; left to rank these, it can take UTF-8 for Windows-1252."""
    found = charset_normalizer.from_bytes(raw, cp_isolation=ENCODINGS, threshold=np.inf)
    best = min(found, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if best is None or str(best)[:1000].rstrip("\0").count("\0") > 10:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252, or a known format.")
    return raw if best.encoding == "utf_8" else str(best).encode()


def read_delimited(raw: bytes, name: str, separator: str = "", spelt: bool = False) -> Table:
    """`raw` is UTF-8. The separator is found, unless it is given."""
    layout = find_layout(raw, name, separator)
    notes = list(layout.notes)
    if not CONTENT.search(raw, layout.offset):
        raise InputError(f"{name} has a header but no rows of data.")
    start = layout.offset
    if layout.separator == SPACES:
        raw, start = b"".join(tabbed(match[0]) for match in LINE.finditer(raw, start)), 0
    cells, lines = _parse(raw, start, layout, name, notes)
    del raw
    cells, lines = _data_rows(cells, lines, notes)

    def place(row: int) -> str:
        return f"line {lines[row]}"

    columns = []
    for position, column_name in enumerate(column_names(layout.header)):
        strings = cells.pop(0)  # each column's text is freed as its numbers are made
        if layout.header[position] or strings.null_count < len(strings):
            columns.append(read_cells(column_name, strings, place, layout.notation, spelt))
            columns[-1].index = position < layout.index_columns and columns[-1].kind != "text"
    if count := _closing_sums(columns):
        notes += [
            f"Line {line} is left out: it holds the sums or means of the rows above it."
            for line in lines[-count:]
        ]
        for column in columns:
            column.values = column.values[:-count]
    return Table(name, columns, notes, named=any(layout.header))


def _parse(
    raw: bytes, start: int, layout: Layout, name: str, notes: list[str]
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The cells as text, by column, and the line on which each row starts."""
    width = len(layout.header)
    skipped: list[csv.InvalidRow] = []

    def uneven(row: csv.InvalidRow) -> str:
        skipped.append(row)
        harmless = row.actual_columns == 1 or row.text.startswith("#")
        return "skip" if harmless or not row.text.strip(PADDING) else "error"

    def refuse(row: csv.InvalidRow) -> InputError:
        line = row.number  # counts rows, so it is short where quoted values span lines
        exact = re.compile(rb"(?m)^%s\r?$" % re.escape(row.text.encode()))
        if has_quotes and (match := exact.search(raw, start)):
            line = max(line, raw.count(b"\n", start, match.start()) + 1)
        return InputError(
            f"Line {layout.line + line} of {name} has {row.actual_columns} "
            f"field{'s' * (row.actual_columns > 1)} where the others have {width}: "
            f"{quoted([row.text])}. Look for a missing value or a stray quote, and put quotes "
            f"around values that contain {SEPARATORS[layout.separator]}."
        )

    keys = [str(index) for index in range(width)]
    has_quotes = raw.find(b'"', start) >= 0
    try:
        table = csv.read_csv(
            pa.py_buffer(raw)[start:],
            # Only on one thread does Arrow know a bad row's number. Each block costs per column.
            csv.ReadOptions(
                column_names=keys, use_threads=False, block_size=min(2**20 + width * 2**13, 2**28)
            ),
            csv.ParseOptions(
                delimiter="\t" if layout.separator == SPACES else layout.separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=uneven,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=MISSING,
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid as error:
        if skipped and "columns, got" in str(error):
            raise refuse(skipped[-1]) from None
        raise InputError(f"{name} has a quote that is never closed, or an endless line.") from error

    numbers = np.arange(1, len(table) + len(skipped) + 1)
    numbers = np.delete(numbers, [row.number - 1 for row in skipped])
    cells = table.columns
    remarks = [row for row in skipped if row.text.strip(PADDING)]
    for row in remarks:
        below = table.slice(np.searchsorted(numbers, row.number))
        if row.text[0] != "#" and any(part.null_count < len(part) for part in below.columns):
            raise refuse(row)
    if remarks:
        notes.append(f"Skipped as comments or footers: {quoted(row.text for row in remarks)}.")
    lines = layout.line + numbers
    if has_quotes and raw.count(b"\n", start) > len(table) + len(skipped):
        breaks = sum(pc.count_substring(part, "\n").fill_null(0).to_numpy() for part in cells)
        lines += np.cumsum(breaks) - breaks
        spanning = lines[np.flatnonzero(breaks)]
        if len(spanning) and spanning[-1] == lines[-1] and raw.count(b'"', start) % 2:
            raise InputError(f"Line {lines[-1]} of {name} opens a quote that is never closed.")
        if len(spanning):
            notes.append(f"Quoted values span several lines (first on line {spanning[0]}).")
    return cells, lines


def _data_rows(
    cells: list[pa.ChunkedArray], lines: np.ndarray, notes: list[str]
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Without empty rows, and without rows of totals and averages."""
    keep = np.zeros(len(lines), bool)
    for strings in cells:
        keep |= strings.is_valid().to_numpy()
        if keep.all():
            break
    if empty := np.count_nonzero(~keep):
        notes.append(f"Rows without any value are skipped: {empty:,}.")
    if footers := _footers(cells, np.flatnonzero(keep)):
        notes.append(f"Skipped as comments or footers: {quoted(reversed(footers.values()))}.")
        keep[list(footers)] = False
    for row, label in _summaries(cells, np.flatnonzero(keep)).items():
        notes.append(f"Line {lines[row]} is left out as a summary: it starts with '{label}'.")
        keep[row] = False
    if keep.all():
        return cells, lines
    mask = pa.array(keep)
    for index, strings in enumerate(cells):
        cells[index] = strings.filter(mask)
    return cells, lines[keep]


def _summaries(cells: list[pa.ChunkedArray], rows: np.ndarray) -> dict[int, str]:
    """The rows at the end, and a first one of totals, by a label that no other row has."""

    def label(row: int, *patterns: re.Pattern) -> str:
        strings = next(strings for strings in cells if strings[row].is_valid)
        text = strings[row].as_py()
        named = any(pattern.fullmatch(text.strip()) for pattern in patterns)
        return text if named and pc.sum(pc.equal(strings, text)).as_py() == 1 else ""

    found = {}
    for row in rows[::-1]:
        if not (text := label(row, TOTAL, AVERAGE, STATISTIC)):
            break
        found[row] = text
    if not any(label(row, TOTAL, AVERAGE) for row in found):
        found = {}
    return dict(
        sorted((found | {row: text for row in rows[:1] if (text := label(row, TOTAL))}).items())
    )


def _closing_sums(columns: list[Column]) -> int:
    """How many rows at the end are of sums and means, whatever they are called."""
    numbers = [column.values for column in columns if column.kind == "number"]
    for count in range(1, min(CLOSING_ROWS, len(numbers[0]) - MIN_ROWS) + 1) if numbers else ():
        summed, given = False, np.zeros(count, bool)
        for values in numbers:
            last, total = values[-count:], np.nansum(values[:-count])
            mean = total / max(np.count_nonzero(~np.isnan(values[:-count])), 1)
            sums = np.isclose(last, total, 1e-5, 0.005)
            if not (sums | np.isclose(last, mean, 0.005, 0.005) | np.isnan(last)).all():
                break
            given |= ~np.isnan(last)
            summed |= bool(sums.any() and abs(total) > 2 * np.fmax.reduce(abs(values[:-count])))
        else:
            if summed and given.all():
                return count
    return 0


def _footers(cells: list[pa.ChunkedArray], rows: np.ndarray) -> dict[int, str]:
    """Rows at the end with words in their first cell and nothing else, as a sheet pads them."""
    found = {}
    for row in rows[: MIN_ROWS - 1 : -1][:FOOTERS] if len(cells) > 1 else ():
        text = cells[0][row].as_py()
        if any(strings[row].is_valid for strings in cells[1:]) or not is_word(text):
            break
        found[row] = text
    return found
