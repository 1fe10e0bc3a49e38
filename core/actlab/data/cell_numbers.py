"""Reads text cells as numbers, with the units, signs and decimal marks that people write."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cell_labels import read_labels
from actlab.data.notation import (
    MISSING_AMONG_NUMBERS,
    NUMBER_WITH_COMMA,
    NUMBER_WITH_POINT,
    THOUSANDS_GAP,
)
from actlab.data.table import DistinctCells, FileColumn, is_present, matches, numeric_column, quoted

CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|INR)"
# The start of a number that may have a sign, a bracket or a currency in front, as in "($3".
AMOUNT_START = rf"^[-+(<>~]?({CURRENCY} ?)?-?[.,]?\d"
# A currency anywhere, or "%" or a word of up to five letters at the end.
UNIT = rf" ?{CURRENCY} ?| ?(?:%|[\pL°][\pL°/]{{0,4}})$"

# How spreadsheets and ledgers write numbers, and what is meant. They are replaced in this order.
LEDGER_SPELLINGS = {
    r"""^(?:'|=")(.*?)'?$""": r"\1",  # '0.5 is quoted to keep it as text.
    r"\s+": " ",
    r"[−–]": "-",
    rf"^({CURRENCY}) ?-$": r"\10",  # "$ -" is $0.
    rf"^- ?({CURRENCY})$": r"0\1",  # "- €" is 0€.
    r"^(\D{0,4}?)\( ?([^()]*\d[^()]*?) ?\)(\D{0,4})$": r"-\1\2\3",  # (1.5) is -1.5.
    r"^([^-]*\d) ?-( ?\D{0,3})$": r"-\1\2",  # 1.5- is -1.5.
}
# One quick test for all of those, so that most texts are spared the replacements.
MAYBE_LEDGER_SPELLING = r"^['=]|\s\s|[−–(]|[^e].*-\D*$|^- ?\D"

# A column of numbers and words with at most this many different values can be a scale: 1, 2, 3+.
MAX_SCALE_VALUES = 12
# Words among numbers are slips if they fill at most this many rows,
MAX_SLIP_ROWS = 2
# or at most one row for this many rows of numbers,
NUMBERS_PER_SLIP = 20
# or, in a column that is no scale, if there are at most this many different words.
MAX_DIFFERENT_SLIPS = 3


@dataclass(frozen=True)
class _MarkChoice:
    """The decimal mark that was chosen for a column, or the reason why none could be."""

    mark: str = ""
    note: str = ""  # for the user, if the column itself did not settle the mark
    error: str = ""


def read_numbers(cells: DistinctCells, *, words_are_missing: bool = False) -> FileColumn:
    """Read a column as numbers, or as labels if it has none or has words among them.

    A column that holds numbers and is not read as numbers always says why.
    """
    texts, unit = _drop_shared_unit(_respell_ledger_numbers(cells.texts))
    fits_point = matches(texts, NUMBER_WITH_POINT)
    fits_comma = matches(texts, NUMBER_WITH_COMMA)
    is_number = fits_point | fits_comma
    if not is_number.any():
        return _read_without_numbers(cells, texts)

    is_missing = matches(texts, MISSING_AMONG_NUMBERS)
    is_word = is_present(texts) & ~is_number & ~is_missing
    if is_word.any() and not words_are_missing:
        return _read_numbers_among_words(cells, is_number, is_word)
    is_missing |= is_word

    choice = _choose_decimal_mark(cells, fits_point, fits_comma, has_mark=matches(texts, "[.,]"))
    if choice.error:
        placeholder = np.full(len(cells.codes), np.nan)
        return FileColumn(cells.name, "number", placeholder, error=choice.error)

    numbers = _parse_floats(pc.if_else(pa.array(is_number), texts, None), choice.mark)
    column = numeric_column(cells.name, numbers[cells.codes], cells.locate_row)
    if choice.note:
        column.notes.append(choice.note)
    if unit:
        column.notes.append(f"In '{cells.name}', the unit '{unit}' is dropped from the numbers.")
    if is_missing.any():
        spellings = quoted(cells.texts.filter(is_missing).to_pylist())
        column.notes.append(f"In '{cells.name}', these count as missing: {spellings}.")
    return column


def _respell_ledger_numbers(texts: pa.Array) -> pa.Array:
    needs_respelling = matches(texts, MAYBE_LEDGER_SPELLING)
    respelt = texts.filter(needs_respelling)
    for pattern, replacement in LEDGER_SPELLINGS.items():
        respelt = pc.replace_substring_regex(respelt, pattern, replacement)
    return pc.replace_with_mask(texts, needs_respelling, respelt)


def _drop_shared_unit(texts: pa.Array) -> tuple[pa.Array, str]:
    """Drop a currency sign, % or short unit if all the numbers have the same one, and name it."""
    is_amount = matches(texts, AMOUNT_START)
    extracted = pc.extract_regex(texts.filter(is_amount), f"(?P<unit>{UNIT})")
    units = pc.unique(pc.utf8_trim_whitespace(extracted.field("unit")))
    if extracted.null_count or len(units) != 1:
        return texts, ""
    without_unit = pc.replace_substring_regex(texts, UNIT, "")
    return pc.if_else(is_amount, without_unit, texts), units[0].as_py()


def _parse_floats(texts: pa.Array, decimal_mark: str) -> np.ndarray:
    thousands_mark = "," if decimal_mark == "." else r"\."
    ungrouped = pc.replace_substring_regex(texts, f"{THOUSANDS_GAP}|{thousands_mark}", "")
    with_points = pc.replace_substring(ungrouped, ",", ".")
    return with_points.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _choose_decimal_mark(
    cells: DistinctCells, fits_point: np.ndarray, fits_comma: np.ndarray, has_mark: np.ndarray
) -> _MarkChoice:
    """Take the mark from the column's own numbers or, failing that, from the rest of the file."""
    only_point = fits_point & ~fits_comma
    only_comma = fits_comma & ~fits_point
    if only_point.any() and only_comma.any():
        return _MarkChoice(
            error=f"'{cells.name}' mixes decimal marks: {cells.first_example(only_point)} and "
            f"{cells.first_example(only_comma)}. Use one of them throughout."
        )
    if only_comma.any():
        return _MarkChoice(",")
    ambiguous = fits_point & fits_comma & has_mark  # such as 1.234
    if only_point.any() or not ambiguous.any():
        return _MarkChoice(".")

    example = cells.first_example(ambiguous)
    mark = cells.notation.decimal_mark
    if not mark:
        might_be_thousands = cells.notation.has_semicolons or matches(cells.texts, ",").any()
        if might_be_thousands:
            return _MarkChoice(
                error=f"'{cells.name}' has {example}, which could be a decimal or a number in the "
                "thousands. Save the file without thousands separators, with decimal points and "
                "commas between fields."
            )
        mark = "."
    thousands_mark = "," if mark == "." else "."
    note = (
        f"In '{cells.name}', {example} is read with '{mark}' as the decimal mark and "
        f"'{thousands_mark}' between thousands."
    )
    return _MarkChoice(mark, note=note)


def _read_without_numbers(cells: DistinctCells, respelt_texts: pa.Array) -> FileColumn:
    """Read labels, with a note if most of them look like amounts, such as "1 kg" and "2 g"."""
    column = read_labels(cells)
    is_amount = matches(respelt_texts, AMOUNT_START)
    if is_amount.sum() > len(respelt_texts) / 2:
        example = cells.first_example(is_amount)
        column.notes.append(f"'{cells.name}' is read as text: {example} is not a plain number.")
    return column


def _read_numbers_among_words(
    cells: DistinctCells, is_number: np.ndarray, is_word: np.ndarray
) -> FileColumn:
    """Tell apart a slip that must be corrected, codes such as tickets, and a short scale."""
    number_rows = cells.counts[is_number].sum()
    word_rows = cells.counts[is_word].sum()
    different_numbers = is_number.sum()
    different_words = is_word.sum()
    could_be_scale = different_numbers + different_words <= MAX_SCALE_VALUES
    words_are_rare = word_rows <= max(MAX_SLIP_ROWS, number_rows / NUMBERS_PER_SLIP)
    words_are_markers = not could_be_scale and different_words <= MAX_DIFFERENT_SLIPS

    column = read_labels(cells)
    example = cells.first_example(is_word)
    if number_rows > word_rows and (words_are_rare or words_are_markers):
        column.error = (
            f"'{cells.name}' holds numbers, but has {example}. "
            "Correct the value, or leave the cell empty if it is missing."
        )
    elif not could_be_scale and different_numbers > different_words:
        column.unusable_reason = f"it mixes numbers with text such as {example}"
    else:
        column.notes.append(f"'{cells.name}' is read as text: beside numbers, it has {example}.")
    return column
