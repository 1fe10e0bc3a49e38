"""How people write numbers and missing values. The patterns suit both `re` and Arrow."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Missing in any column. By exact spelling, since "Na" and "Nan" are names.
MISSING = (
    *("", "?", "NA", "na", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", r"\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
# Missing among numbers only: elsewhere "None" and "-" are good labels.
GAP = r"(?i)^(none|null|nan|n\.?/?a\.?|missing|unknown|[-+]?inf(inity)?|[-–—.]+|#[a-z/0]+[!?]?)$"
CURRENCY = "[$€£¥₹]"
GROUPING = "[ '’]"  # between thousands, whichever the decimal mark


def _number(mark: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(({thousands}\d{{3}})+|({GROUPING}\d{{3}})+)"
    return rf"^[-+]?((\d+|{grouped})({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?$"


POINT = _number(r"\.", ",")
COMMA = _number(",", r"\.")
_point, _comma, _gap = re.compile(POINT), re.compile(COMMA), re.compile(GAP)


@dataclass(frozen=True)
class Notation:
    """What the rest of a file says about a column in which 1.234 could be read either way."""

    mark: str = ""  # the decimal mark of its other numbers, if they show one
    semicolons: bool = False  # as saved where the comma is the usual decimal mark


def is_number(cell: str) -> bool:
    return bool(_point.match(cell) or _comma.match(cell))


def is_word(cell: str) -> bool:
    return not (is_number(cell) or cell in MISSING or _gap.match(cell))


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark in those cells that can be read one way only, or "" if none or both appear."""
    readings = {(bool(_point.match(cell)), bool(_comma.match(cell))) for cell in set(cells)}
    point, comma = (True, False) in readings, (False, True) in readings
    return "" if point == comma else "." if point else ","
