"""How much data is accepted. Each limit is checked before the memory for it is taken."""

from actlab.errors import InputError

MAX_BYTES = 2_000_000_000  # of a file, and of what it unpacks to
MAX_CELLS = 500_000_000  # rows × inputs after encoding, which is 2 GB of float32
MAX_CLASSES = 1000  # of a target
MIN_ROWS = 10  # so that two are left for validation, which is the fewest that have an R²
MAX_VALUE = 3.4e38  # the range of float32 ends just above this


def check_bytes(size: int, file_name: str) -> None:
    """Refuse a file whose size, or unpacked size, is over the limit."""
    if size > MAX_BYTES:
        raise InputError(
            f"{file_name} holds more than the limit of {MAX_BYTES / 1e9:g} GB, counted unpacked. "
            "Use a sample of its rows."
        )


def check_cells(rows: int, inputs: int, file_name: str) -> None:
    """Refuse a file whose matrix of inputs would be over the limit."""
    if rows * inputs > MAX_CELLS:
        raise InputError(
            f"{file_name} makes {rows:,} rows of {inputs:,} inputs, more than the limit of "
            f"{MAX_CELLS:,} values. Use fewer rows or columns."
        )
