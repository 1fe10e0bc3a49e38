"""How people write numbers, dates and missing values, and reading a column of such text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.limits import MAX_CLASSES
from actlab.data.table import Column, Place, numeric, quoted

# The patterns suit both `re` and Arrow.
# Missing in any column. By exact spelling, since "Na" and "Nan" are names.
MISSING = (
    *("", "?", "NA", "na", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", r"\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
# Missing among numbers only: elsewhere "None" and "-" are good labels.
GAP = r"(?i)^(none|null|nan|n\.?/?a\.?|missing|unknown|[-+]?inf(inity)?|[-–—.]+|#[a-z/0]+[!?]?)$"
CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|INR)"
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
    return bool(_point.match(cell := cell.strip("'")) or _comma.match(cell))


def is_word(cell: str) -> bool:
    return not (is_number(cell) or cell in MISSING or _gap.match(cell))


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark in those cells that can be read one way only, or "" if none or both appear."""
    readings = {(bool(_point.match(cell)), bool(_comma.match(cell))) for cell in set(cells)}
    point, comma = (True, False) in readings, (False, True) in readings
    return "" if point == comma else "." if point else ","


ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
ANY_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(\d\d)?)($|[T ])"
DATE_FORMS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),  # used where only one of a pair fits
)
AMOUNT = rf"^[-+(<>~]?({CURRENCY} ?)?-?[.,]?\d"  # how one starts
# As spreadsheets and ledgers write numbers, and what is meant, in this order.
LEDGER = {
    r"""^(?:'|=")(.*?)'?$""": r"\1",  # quoted, to keep it as text
    r"\s+": " ",
    r"[−–]": "-",
    rf"^({CURRENCY}) ?-$": r"\10",
    rf"^- ?({CURRENCY})$": r"0\1",
    r"^(\D{0,4}?)\( ?([^()]*\d[^()]*?) ?\)(\D{0,4})$": r"-\1\2\3",
    r"^([^-]*\d) ?-( ?\D{0,3})$": r"-\1\2",
}
UNIT = rf" ?{CURRENCY} ?| ?(?:%|[\pL°][\pL°/]{{0,4}})$"
TRIM = ' \t\r\n\x00"\u200b\ufeff'
FEW = 12  # so few different values, some of them words, can be a scale such as 1, 2, 3+


@dataclass(frozen=True)
class Distinct:
    """A column as its different values, so that each is examined once."""

    name: str
    texts: pa.Array  # null where missing
    codes: np.ndarray  # per row, an index into `texts`
    counts: np.ndarray
    place: Place
    notation: Notation

    def first(self, among: np.ndarray) -> str:
        row = int(among[self.codes].argmax())
        return f"{quoted([self.texts[self.codes[row]].as_py()])} on {self.place(row)}"


def read_cells(
    name: str, strings: pa.ChunkedArray, place: Place, notation: Notation, spelt: bool = False
) -> Column:
    """With `spelt`, even plain numbers keep their text: as labels, 1.1 and 1.10 differ."""
    values = _plain_numbers(strings, notation.mark)
    if values is not None and not spelt:
        return numeric(name, values, place)
    encoded = pc.dictionary_encode(strings.cast(pa.large_string()).combine_chunks(), "encode")
    texts = encoded.dictionary
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        # Before release 26, Arrow's own normalisation leaves accents apart.
        texts = pa.array([own and normalize("NFKC", own) for own in texts.to_pylist()], texts.type)
    texts = pc.utf8_trim(texts, TRIM)
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING, texts.type)), None, texts)
    codes = encoded.indices.to_numpy()
    cells = Distinct(name, texts, codes, np.bincount(codes, minlength=len(texts)), place, notation)
    plain = None if values is None else numeric(name, values, place)
    column = plain or _dates(cells) or read_numbers(cells)
    column.cells = cells
    return column


def dates(name: str, times: pa.Array) -> Column:
    microseconds = times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return Column(name, "date", microseconds.to_numpy(zero_copy_only=False) / 1e6)


def _plain_numbers(strings: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    """The usual case, without patterns: bare numbers that agree with the file's decimal mark."""
    for part in (strings[:100], strings) if len(strings) > 5000 else (strings,):  # failing is slow
        if mark != ".":
            part = pa.chunked_array([_respelt(chunk, mark) for chunk in part.chunks], part.type)
        if len(part) and (part[-1].as_py() or " ").startswith(" "):
            part = pc.ascii_trim_whitespace(part)
        try:
            numbers = part.cast(pa.float64())
        except pa.ArrowInvalid:
            return None
    return numbers.to_numpy()


def _respelt(strings: pa.Array, mark: str) -> pa.Array:
    """With `mark` as a point, and points spoilt. Much faster than replacing value by value."""
    present, offsets, text = strings.buffers()
    table = bytes.maketrans(b".,", b"!." if mark else b"!,")
    buffers = [present, offsets, pa.py_buffer(text.to_pybytes().translate(table))]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _dates(cells: Distinct) -> Column | None:
    sample = cells.texts.drop_null()[:100]
    if 2 * _matches(sample, ANY_DATE).sum() <= len(sample):
        return None
    if _matches(sample, ISO_DATE).all():
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                times = cells.texts.cast(pa.timestamp("us", zone))
                return dates(cells.name, times.take(cells.codes))
    readings = []
    for form in (date + time for date in DATE_FORMS for time in ("", " %H:%M", " %H:%M:%S")):
        with suppress(pa.ArrowInvalid):
            pc.strptime(sample, form, "s")
            readings.append(pc.strptime(cells.texts, form, "s"))
    if len(readings) == 1 and _matches(sample, r"\d{4}").all():
        return dates(cells.name, readings[0].take(cells.codes))
    column = _labels(cells)
    column.unusable = (
        f"its dates, such as '{sample[0]}', are ambiguous or uneven; write them as YYYY-MM-DD"
    )
    return column


def read_numbers(cells: Distinct, *, words_missing: bool = False) -> Column:
    """The column as numbers if it holds any, and as labels only for a stated reason."""
    texts, unit = _without_unit(_signs_in_front(cells.texts))
    point, comma = _matches(texts, POINT), _matches(texts, COMMA)
    number = point | comma
    if not number.any():
        column, amounts = _labels(cells), _matches(texts, AMOUNT)
        if 2 * amounts.sum() > len(texts):
            column.notes.append(
                f"'{cells.name}' is read as text: {cells.first(amounts)} is not a plain number."
            )
        return column
    gap = _matches(texts, GAP)
    word = texts.is_valid().to_numpy(zero_copy_only=False) & ~number & ~gap
    if word.any() and not words_missing:
        return _mixed(cells, number, word)
    gap |= word

    mark, doubt, problem = _choose_mark(cells, point, comma, _matches(texts, "[.,]"))
    if problem:
        return Column(cells.name, "number", np.full(len(cells.codes), np.nan), problem=problem)
    texts = pc.if_else(pa.array(number), texts, None)
    texts = pc.replace_substring_regex(texts, GROUPING + ("|," if mark == "." else r"|\."), "")
    values = pc.replace_substring(texts, ",", ".").cast(pa.float64())
    column = numeric(cells.name, values.to_numpy(zero_copy_only=False)[cells.codes], cells.place)
    if doubt:
        column.notes.append(doubt)
    if unit:
        column.notes.append(f"In '{cells.name}', the unit '{unit}' is dropped from the numbers.")
    if gap.any():
        gaps = quoted(cells.texts.filter(gap).to_pylist())
        column.notes.append(f"In '{cells.name}', these count as missing: {gaps}.")
    return column


def _signs_in_front(texts: pa.Array) -> pa.Array:
    odd = _matches(texts, r"^['=]|\s\s|[−–(]|[^e].*-\D*$|^- ?\D")
    respelt = texts.filter(odd)
    for pattern, meaning in LEDGER.items():
        respelt = pc.replace_substring_regex(respelt, pattern, meaning)
    return pc.replace_with_mask(texts, odd, respelt)


def _without_unit(texts: pa.Array) -> tuple[pa.Array, str]:
    """Drops a currency sign, % or short unit, if all the numbers have the same one."""
    amounts = _matches(texts, AMOUNT)
    found = pc.extract_regex(texts.filter(amounts), f"(?P<unit>{UNIT})")
    units = pc.unique(pc.utf8_trim_whitespace(found.field("unit")))
    if found.null_count or len(units) != 1:
        return texts, ""
    return pc.if_else(amounts, pc.replace_substring_regex(texts, UNIT, ""), texts), units[0].as_py()


def _choose_mark(
    cells: Distinct, point: np.ndarray, comma: np.ndarray, marked: np.ndarray
) -> tuple[str, str, str]:
    """The decimal mark, a note if the column did not settle it, and a problem if nothing did."""
    only_point, only_comma, either = point & ~comma, comma & ~point, point & comma & marked
    if only_point.any() and only_comma.any():
        problem = (
            f"'{cells.name}' mixes decimal marks: {cells.first(only_point)} and "
            f"{cells.first(only_comma)}. Use one of them throughout."
        )
        return "", "", problem
    if only_point.any() or only_comma.any() or not either.any():
        return "," if only_comma.any() else ".", "", ""
    example, notation = cells.first(either), cells.notation
    usual = not notation.semicolons and not _matches(cells.texts, ",").any()
    if mark := notation.mark or ("." if usual else ""):
        note = (
            f"In '{cells.name}', {example} is read with '{mark}' as the decimal mark and "
            f"'{',' if mark == '.' else '.'}' between thousands."
        )
        return mark, note, ""
    problem = (
        f"'{cells.name}' has {example}, which could be a decimal or a number in the thousands. "
        "Save the file without thousands separators, with decimal points and commas between fields."
    )
    return "", "", problem


def _mixed(cells: Distinct, number: np.ndarray, word: np.ndarray) -> Column:
    """Numbers among words: a slip to be corrected, a short scale, or codes such as tickets."""
    column = _labels(cells)
    numbers, words = cells.counts[number].sum(), cells.counts[word].sum()
    few = (number | word).sum() <= FEW
    if numbers > words and (words <= max(2, numbers / 20) or (not few and word.sum() <= 3)):
        column.problem = (
            f"'{cells.name}' holds numbers, but has {cells.first(word)}. "
            "Correct the value, or leave the cell empty if it is missing."
        )
    elif not few and number.sum() > word.sum():
        column.unusable = f"it mixes numbers with text such as {cells.first(word)}"
    else:
        column.notes.append(
            f"'{cells.name}' is read as text: beside numbers, it has {cells.first(word)}."
        )
    return column


def _labels(cells: Distinct) -> Column:
    """Labels in alphabetical order. Those that are nearly alike take the commonest spelling."""
    keys = pc.utf8_rtrim(pc.utf8_lower(cells.texts), ".")
    if len(keys) <= MAX_CLASSES:  # beyond that it is free text, and slow to search
        keys = pc.replace_substring_regex(keys, r"\s+", " ")
    ranks = pc.rank(keys, tiebreaker="dense").to_numpy().astype(np.int32) - 1
    order = np.lexsort((-cells.counts, ranks))[: len(keys) - keys.null_count]  # nulls rank last
    labels = cells.texts.take(order[np.diff(ranks[order], prepend=-1) > 0])
    ranks[ranks >= len(labels)] = -1
    column = Column(cells.name, "text", ranks[cells.codes], labels)
    if len(labels) < len(order):
        respelt = cells.texts.filter(pc.invert(pc.is_in(cells.texts, labels))).drop_null()
        if len(respelt):
            column.notes.append(
                f"In '{cells.name}', labels that differ only in case, spacing or a final full stop "
                f"count as one, such as {quoted(respelt[:3].to_pylist())}."
            )
    return column
