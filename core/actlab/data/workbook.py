"""Excel and OpenDocument workbooks. A sheet is read as text is, titles and totals included."""

import csv
import io
import re
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from actlab.data.delimited import read_delimited
from actlab.data.limits import MIN_ROWS
from actlab.data.table import Table, quoted
from actlab.errors import InputError

EITHER_MARK = re.compile(r"-?\d{1,3}\.\d{3}")


def read_workbook(file: IO[bytes], name: str) -> Table:
    """The first sheet that is large enough to train on, or failing that the largest."""
    file.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(file)
        titles = [
            own.name
            for own in book.sheets_metadata
            if own.typ == SheetTypeEnum.WorkSheet and own.visible == SheetVisibleEnum.Visible
        ]
        sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
        large = [title for title, own in sheets.items() if own.height > MIN_ROWS and own.width > 1]
        title = next(iter(large), None) or max(titles, key=lambda own: sheets[own].height)
        text = io.StringIO()
        rows = sheets[title].iter_rows() if sheets[title].height else ()
        csv.writer(text, dialect="excel-tab").writerows(map(_text, row) for row in rows)
    except CalamineError as error:
        raise InputError(f"{name} cannot be read as a workbook: {error}.") from None
    others = [own for own in large if own != title]
    where = f"sheet '{title}'" + f", which is before {quoted(others, 2)}" * bool(others)
    table = read_delimited(text.getvalue().encode(), f"{name} ({where})", separator="\t")
    if others:
        table.notes.insert(
            0,
            f"Sheet '{title}' is read, and not {quoted(others)}: move one to the front to use it.",
        )
    return table


def _text(cell: Any) -> str:
    """A number is written so that it cannot be taken for thousands."""
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    return text + "0" * bool(EITHER_MARK.fullmatch(text))
