"""Reads text cells as dates, where they can be read in only one way."""

from contextlib import suppress
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cell_labels import read_labels
from actlab.data.table import DistinctCells, FileColumn, matches

SAMPLED_TEXTS = 100  # This many of a column's different texts decide whether it holds dates.

ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_YEAR_LAST = r"\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(\d\d)?"
ANY_DATE = rf"^({_YEAR_FIRST}|{_YEAR_LAST})($|[T ])"
FULL_YEAR = r"\d{4}"

DATE_FORMATS = (
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    # These come in pairs, and are used only where just one of a pair fits the whole column.
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
)
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S")


def date_column(name: str, times: pa.Array) -> FileColumn:
    """Make a column of seconds since 1970 from Arrow's dates or timestamps."""
    microseconds = times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return FileColumn(name, "date", microseconds.to_numpy(zero_copy_only=False) / 1e6)


def read_dates(cells: DistinctCells) -> FileColumn | None:
    """Read a column of dates, or return None unless most of its texts look like dates.

    Dates whose day, month or century is in doubt give a column that is marked as unusable.
    """
    sample = cells.texts.drop_null()[:SAMPLED_TEXTS]
    if matches(sample, ANY_DATE).sum() <= len(sample) / 2:
        return None

    if matches(sample, ISO_DATE).all():
        for time_zone in (None, "UTC"):  # Arrow needs a zone exactly if the texts have an offset.
            with suppress(pa.ArrowInvalid):
                times = cells.texts.cast(pa.timestamp("us", time_zone))
                return date_column(cells.name, times.take(cells.codes))

    readings = []
    for date_format, time_format in product(DATE_FORMATS, TIME_FORMATS):
        with suppress(pa.ArrowInvalid):
            pc.strptime(sample, date_format + time_format, "s")  # A wrong format fails sooner here.
            readings.append(pc.strptime(cells.texts, date_format + time_format, "s"))
    if len(readings) == 1 and matches(sample, FULL_YEAR).all():
        return date_column(cells.name, readings[0].take(cells.codes))

    column = read_labels(cells)
    column.unusable_reason = (
        f"its dates, such as '{sample[0]}', are ambiguous or uneven; write them as YYYY-MM-DD"
    )
    return column
