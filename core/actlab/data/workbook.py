"""Reads Excel and OpenDocument workbooks.

A sheet is written out as text and read like any other, so titles and totals are handled alike.
"""

import csv
import io
import re
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from actlab.data.delimited import read_delimited
from actlab.data.limits import MIN_ROWS
from actlab.data.table import FileTable, quoted
from actlab.errors import InputError

AMBIGUOUS_NUMBER = re.compile(r"-?\d{1,3}\.\d{3}")  # 1.234 could be read as over a thousand.


def read_workbook(file: IO[bytes], file_name: str) -> FileTable:
    """Read the first sheet that is large enough to train on or, failing that, the longest."""
    file.seek(0)
    try:
        sheets = _visible_sheets(CalamineWorkbook.from_filelike(file))
        large_titles = [title for title, sheet in sheets.items() if _is_large_enough(sheet)]
        if large_titles:
            chosen_title = large_titles[0]
        else:
            chosen_title = max(sheets, key=lambda title: sheets[title].height)
        utf8 = _as_tab_separated(sheets[chosen_title])
    except CalamineError as error:
        raise InputError(f"{file_name} cannot be read as a workbook: {error}.") from None

    # Messages name the other sheets, in case the user meant one of them.
    passed_over = large_titles[1:]
    place = f"sheet '{chosen_title}'"
    if passed_over:
        place += f", which is before {quoted(passed_over, limit=2)}"
    table = read_delimited(utf8, f"{file_name} ({place})", separator="\t")
    if passed_over:
        note = (
            f"Sheet '{chosen_title}' is read, and not {quoted(passed_over)}: "
            "move one to the front to use it."
        )
        table.notes.insert(0, note)
    return table


def _visible_sheets(book: CalamineWorkbook) -> dict[str, CalamineSheet]:
    return {
        sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    }


def _is_large_enough(sheet: CalamineSheet) -> bool:
    return sheet.height > MIN_ROWS and sheet.width > 1


def _as_tab_separated(sheet: CalamineSheet) -> bytes:
    if not sheet.height:
        return b""
    text = io.StringIO()
    writer = csv.writer(text, dialect="excel-tab")
    writer.writerows(map(_cell_text, row) for row in sheet.iter_rows())
    return text.getvalue().encode()


def _cell_text(cell: Any) -> str:
    """Write a cell as text, in such a way that a decimal point cannot be taken for thousands."""
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    if AMBIGUOUS_NUMBER.fullmatch(text):
        return text + "0"
    return text
