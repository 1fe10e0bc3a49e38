"""How people write numbers and missing values in a cell, and tests of single cells.

The patterns are strings that suit both `re` and Arrow, which matches whole columns with them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# These are missing in any column. The spelling must be exact, since "Na" and "Nan" are names.
MISSING_ANYWHERE = (
    *("", "?", "NA", "na", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", r"\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
# These are missing only among numbers. Elsewhere "None" and "-" are good labels.
MISSING_AMONG_NUMBERS = (
    r"(?i)^(none|null|nan|n\.?/?a\.?|missing|unknown|[-+]?inf(inity)?|[-–—.]+|#[a-z/0]+[!?]?)$"
)
THOUSANDS_GAP = "[ '’]"  # This can stand between thousands, whichever the decimal mark is.


def _number_pattern(mark: str, thousands: str) -> str:
    grouped_digits = rf"[1-9]\d{{0,2}}(({thousands}\d{{3}})+|({THOUSANDS_GAP}\d{{3}})+)"
    mantissa = rf"((\d+|{grouped_digits})({mark}\d*)?|{mark}\d+)"
    exponent = r"([eE][-+]?\d+)?"
    return rf"^[-+]?{mantissa}{exponent}$"


# Some cells, such as 12 and 1.234, match both.
NUMBER_WITH_POINT = _number_pattern(mark=r"\.", thousands=",")  # as in 1,234.5
NUMBER_WITH_COMMA = _number_pattern(mark=",", thousands=r"\.")  # as in 1.234,5

_match_with_point = re.compile(NUMBER_WITH_POINT).match
_match_with_comma = re.compile(NUMBER_WITH_COMMA).match
_match_missing = re.compile(MISSING_AMONG_NUMBERS).match


@dataclass(frozen=True)
class Notation:
    """What the rest of a file says about a column in which 1.234 could be read either way."""

    decimal_mark: str = ""  # that of the file's other numbers, if they show one
    has_semicolons: bool = False  # Files are saved so where the comma is the usual decimal mark.


def is_number(cell: str) -> bool:
    """Say whether a cell is a number, with either decimal mark."""
    unquoted = cell.strip("'")
    return bool(_match_with_point(unquoted) or _match_with_comma(unquoted))


def is_word(cell: str) -> bool:
    """Say whether a cell is neither a number nor any kind of missing value."""
    return not (is_number(cell) or cell in MISSING_ANYWHERE or _match_missing(cell))


def find_decimal_mark(cells: Iterable[str]) -> str:
    """Return the mark of the cells that can be read only one way, or "" if none or both appear."""
    marks = set()
    for cell in set(cells):
        fits_point = bool(_match_with_point(cell))
        fits_comma = bool(_match_with_comma(cell))
        if fits_point != fits_comma:
            marks.add("." if fits_point else ",")
    return marks.pop() if len(marks) == 1 else ""
