"""Reads a column of text cells as whichever of numbers, dates or labels it holds."""

from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actlab.data.cell_dates import read_dates
from actlab.data.cell_numbers import read_numbers
from actlab.data.notation import MISSING_ANYWHERE, Notation
from actlab.data.table import DistinctCells, FileColumn, RowLocator, numeric_column

# White space, NUL, stray quotes, zero-width spaces and byte-order marks.
TRIMMED_CHARACTERS = ' \t\r\n\x00"\u200b\ufeff'
# A cast that fails is slow, so the first few rows of a long column are tried before the whole.
LONG_COLUMN_ROWS = 5000
TRIAL_ROWS = 100


def read_cells(
    name: str,
    strings: pa.ChunkedArray,
    locate_row: RowLocator,
    notation: Notation,
    keep_spelling: bool = False,
) -> FileColumn:
    """Make a typed column from text.

    The column keeps its text in `cells`, in case the user overrules its type. A column of plain
    numbers does so only with `keep_spelling`, since collecting its different texts is slow.
    """
    numbers = _plain_numbers(strings, notation.decimal_mark)
    if numbers is not None and not keep_spelling:
        return numeric_column(name, numbers, locate_row)
    cells = _distinct_cells(name, strings, locate_row, notation)
    if numbers is not None:
        column = numeric_column(name, numbers, locate_row)
    else:
        column = read_dates(cells) or read_numbers(cells)
    column.cells = cells
    return column


def _distinct_cells(
    name: str, strings: pa.ChunkedArray, locate_row: RowLocator, notation: Notation
) -> DistinctCells:
    """Collect a column's different texts, normalised and trimmed, with missing values as null."""
    whole_column = strings.cast(pa.large_string()).combine_chunks()
    encoded = pc.dictionary_encode(whole_column, null_encoding="encode")
    texts = encoded.dictionary
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        # Before release 26, Arrow's own normalisation leaves accents apart.
        normalised = [normalize("NFKC", text) if text else text for text in texts.to_pylist()]
        texts = pa.array(normalised, texts.type)
    texts = pc.utf8_trim(texts, TRIMMED_CHARACTERS)
    is_missing = pc.is_in(texts, pa.array(MISSING_ANYWHERE, texts.type))
    codes = encoded.indices.to_numpy()
    return DistinctCells(
        name=name,
        texts=pc.if_else(is_missing, None, texts),
        codes=codes,
        counts=np.bincount(codes, minlength=len(texts)),
        locate_row=locate_row,
        notation=notation,
    )


def _plain_numbers(strings: pa.ChunkedArray, decimal_mark: str) -> np.ndarray | None:
    """Read the usual column quickly: bare numbers that agree with the file's decimal mark.

    Return None for any other column, which then has to be matched against patterns.
    """
    try:
        if len(strings) > LONG_COLUMN_ROWS:
            _cast_to_floats(strings[:TRIAL_ROWS], decimal_mark)
        floats = _cast_to_floats(strings, decimal_mark)
    except pa.ArrowInvalid:
        return None
    return floats.to_numpy()


def _cast_to_floats(strings: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray:
    if decimal_mark != ".":
        chunks = [_translate_marks(chunk, decimal_mark) for chunk in strings.chunks]
        strings = pa.chunked_array(chunks, strings.type)
    if len(strings):
        # Trimming costs a copy, so it is skipped if the last cell shows that there is no padding.
        last_cell = strings[-1].as_py()
        if not last_cell or last_cell.startswith(" "):
            strings = pc.ascii_trim_whitespace(strings)
    return strings.cast(pa.float64())


def _translate_marks(strings: pa.Array, decimal_mark: str) -> pa.Array:
    """Prepare for the cast where the decimal mark is a comma, or is not known.

    A point might then stand between thousands, so it becomes "!", which makes the cast fail.
    A decimal comma becomes a point. Translating the buffer is much faster than replacing by value.
    """
    validity, offsets, characters = strings.buffers()
    translation = bytes.maketrans(b".,", b"!." if decimal_mark == "," else b"!,")
    translated = pa.py_buffer(characters.to_pybytes().translate(translation))
    return pa.Array.from_buffers(
        strings.type, len(strings), [validity, offsets, translated], offset=strings.offset
    )
