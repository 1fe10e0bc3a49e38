"""How much data is accepted. Each limit is checked before the memory for it is taken."""

from actlab.errors import InputError

MAX_BYTES = 2_000_000_000  # of a file, and of what it unpacks to
MAX_CELLS = 500_000_000  # rows × inputs after encoding: 2 GB of float32
MAX_CLASSES = 1000
MIN_ROWS = 10  # so that two are held out, the fewest that have an R²
MAX_VALUE = 3.4e38  # float32 ends just above


def check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_BYTES / 1e9:g} GB, counted unpacked. "
            "Use a sample of its rows."
        )


def check_cells(rows: int, inputs: int, name: str) -> None:
    if rows * inputs > MAX_CELLS:
        raise InputError(
            f"{name} makes {rows:,} rows of {inputs:,} inputs, more than the limit of "
            f"{MAX_CELLS:,} values. Use fewer rows or columns."
        )
