"""Built-in data sets and users' files, split and scaled for training.

A user's file goes through these modules in turn:

    files      chooses a reader (`delimited`, `workbook`, `arff` or `binary`), which makes a table
    overrule   applies what the user has said about single columns
    target     chooses the column to predict
    inputs     decides what each of the other columns becomes
    split      sets the validation data aside, fills gaps and scales

Arrow, pandas and scikit-learn are slow to import, so only the calls that need them import them.
"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from threading import Lock
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached

from actlab.data.builtin import BUILT_IN
from actlab.data.files import SUFFIXES, DataFile, content_digest, locate, read_table
from actlab.data.split import Split, make_split
from actlab.data.summary import Preview, summarise
from actlab.errors import InputError

if TYPE_CHECKING:
    from actlab.data.inputs import ColumnEncoding
    from actlab.data.table import FileTable
    from actlab.data.target import Target

__all__ = ["BUILT_IN", "SUFFIXES", "TASKS", "Preview", "Split", "columns", "load", "preview"]

TASKS = ("auto", "classes", "numbers")
USES = ("number", "category", "leave_out")  # what a user can say that a column is

# Pairs of a column's name and one of USES. Unlike a mapping, they can be part of a cache's key.
UsePairs = tuple[tuple[str, str], ...]
UsesByColumn = Mapping[str, str] | UsePairs

CACHE_BYTES = 100_000_000  # for the parsed tables, and as much again for the splits
CACHE_ENTRIES = 256  # the most values in one cache, however small they are


def load(
    dataset: str | PathLike[str],
    target: str | None = None,
    task: str = "auto",
    *,
    columns: UsesByColumn = (),
    normalize: bool = True,
    seed: int = 0,
) -> Split:
    """Return the training and validation examples of a built-in set or a file.

    The result is cached and its arrays are shared between callers, so do not write to them.
    """
    _check_task(task)
    if isinstance(dataset, str) and dataset in BUILT_IN:
        return _cached_split(dataset, target, task, check_uses(columns), normalize, seed)
    return _cached_split(locate(dataset), target, task, check_uses(columns), normalize, seed)


def preview(
    path: str | PathLike[str],
    target: str | None = None,
    task: str = "auto",
    columns: UsesByColumn = (),
) -> Preview:
    """Describe what `load` reads from a file with these settings, and what each column becomes."""
    _check_task(task)
    table, chosen_target, encodings = _interpret(locate(path), target, task, check_uses(columns))
    return summarise(table, chosen_target, encodings)


def columns(path: str | PathLike[str]) -> list[str]:
    """List the names that `target` can take for a file. The last is the default."""
    table = _cached_table(locate(path), keep_spelling=False)
    return [column.name for column in table.columns]


def version(dataset: str) -> str:
    """Return a text that changes when a file's content does, and only then."""
    return "" if dataset in BUILT_IN else content_digest(locate(dataset))


def check_uses(columns: UsesByColumn) -> UsePairs:
    """Check what a user has said about some columns, and sort it by the columns' names."""
    try:
        uses = {str(name): use.lower().replace(" ", "_") for name, use in dict(columns).items()}
    except (TypeError, ValueError, AttributeError):
        raise InputError('should map names to uses, as in {"t": "number"}') from None
    for name, use in uses.items():
        if use not in USES:
            raise InputError(
                f"'{name[:40]}' should be number, category or leave_out, not '{use[:40]}'"
            )
    return tuple(sorted(uses.items()))


def _check_task(task: str) -> None:
    if task not in TASKS:
        raise InputError(f"The task must be 'auto', 'classes' or 'numbers', not '{task}'.")


def _new_cache(budget_bytes: int = CACHE_BYTES) -> LRUCache:
    """Make a cache that holds many small values, or a single value of any size."""

    def charged_bytes(value: Any) -> int:
        # The cache would refuse a value that is charged more than its whole budget.
        return min(max(value.nbytes, budget_bytes // CACHE_ENTRIES), budget_bytes)

    return LRUCache(budget_bytes, charged_bytes)


@cached(_new_cache(), lock=Lock())
def _cached_table(file: DataFile, *, keep_spelling: bool) -> "FileTable":
    return read_table(file, keep_spelling)


@cached(_new_cache(), lock=Lock())
def _cached_split(
    dataset: str | DataFile,
    target: str | None,
    task: str,
    uses: UsePairs,
    normalize: bool,
    seed: int,
) -> Split:
    """Split a file, or the built-in set that a string names."""
    if isinstance(dataset, str):
        if uses:
            raise InputError(f"'{dataset}' is built in, and has no columns to choose among.")
        return _split_built_in(dataset, target, task, normalize, seed)
    _, chosen_target, encodings = _interpret(dataset, target, task, uses)
    split = make_split(
        [encoding.encode() for encoding in encodings if encoding.input_count],
        chosen_target.y,
        chosen_target.classes,
        normalize=normalize,
        seed=seed,
        rows=chosen_target.rows,
    )
    return replace(split, target=chosen_target.column.name)


def _split_built_in(name: str, target: str | None, task: str, normalize: bool, seed: int) -> Split:
    if target:
        raise InputError(f"'{name}' is built in and has its own target. Remove target '{target}'.")
    x, y = BUILT_IN[name].make()
    has_classes = y.dtype.kind == "i"
    true_task = "classes" if has_classes else "numbers"
    if task not in ("auto", true_task):
        raise InputError(
            f"'{name}' has {true_task} to predict, not {task}. Set the task to 'auto'."
        )
    classes = tuple(map(str, range(y.max() + 1))) if has_classes else ()
    return make_split([x], y, classes, normalize=normalize, seed=seed)


def _interpret(
    file: DataFile, target: str | None, task: str, uses: UsePairs
) -> "tuple[FileTable, Target, list[ColumnEncoding]]":
    """Read a file, and decide which column is the target and what the others become."""
    from actlab.data.inputs import choose_inputs
    from actlab.data.overrule import overrule_columns
    from actlab.data.target import choose_target

    # Numbers that are to be categories need their text, since 1.1 and 1.10 are different labels.
    keep_spelling = any(use == "category" for _, use in uses)
    table = overrule_columns(_cached_table(file, keep_spelling=keep_spelling), uses)
    chosen_target = choose_target(table, target, task)
    return table, chosen_target, choose_inputs(table, chosen_target)
