"""Built-in data sets and users' files, split and scaled for training.

Arrow, pandas and scikit-learn are imported only by the calls that need them.
"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from threading import Lock
from typing import TYPE_CHECKING

from cachetools import LRUCache, cached

from actlab.data.builtin import BUILT_IN
from actlab.data.files import SUFFIXES, Source, digest, locate, read
from actlab.data.split import Split, split
from actlab.data.summary import Preview, summarise
from actlab.errors import InputError

if TYPE_CHECKING:
    from actlab.data.encoding import Target, Use
    from actlab.data.table import Table

__all__ = ["BUILT_IN", "SUFFIXES", "TASKS", "Preview", "Split", "columns", "load", "preview"]

TASKS = ("auto", "classes", "numbers")
USES = ("number", "category", "leave_out")

Pairs = tuple[tuple[str, str], ...]
Choices = Mapping[str, str] | Pairs  # one of USES, by a column's name

CACHE_BYTES = 100_000_000  # of tables, and again of splits
CACHE_ENTRIES = 256


def _cache(budget: int = CACHE_BYTES) -> LRUCache:
    """Holds many small values, or one of any size."""
    return LRUCache(budget, lambda value: min(max(value.nbytes, budget // CACHE_ENTRIES), budget))


def load(
    dataset: str | PathLike[str],
    target: str | None = None,
    task: str = "auto",
    *,
    columns: Choices = (),
    normalize: bool = True,
    seed: int = 0,
) -> Split:
    """The rows of a built-in set or a file. The arrays are shared: do not write to them."""
    _check_task(task)
    source = dataset if isinstance(dataset, str) and dataset in BUILT_IN else locate(dataset)
    return _split(source, target, task, choices(columns), normalize, seed)


def preview(
    path: str | PathLike[str], target: str | None = None, task: str = "auto", columns: Choices = ()
) -> Preview:
    """What `load` reads from a file with these settings, and what it does with each column."""
    _check_task(task)
    return summarise(*_plan(locate(path), target, task, choices(columns)))


def columns(path: str | PathLike[str]) -> list[str]:
    """The names that `target` can take for a file. The last is the default."""
    return [column.name for column in _table(locate(path), False).columns]


def version(dataset: str) -> str:
    """Changes when a file's content does, and only then."""
    return "" if dataset in BUILT_IN else digest(locate(dataset))


def choices(columns: Choices) -> Pairs:
    """What a user has said of some columns, checked and in order."""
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


def _built_in(name: str, target: str | None, task: str, normalize: bool, seed: int) -> Split:
    if target:
        raise InputError(f"'{name}' is built in and has its own target. Remove target '{target}'.")
    x, y = BUILT_IN[name].make()
    classes = tuple(map(str, range(y.max() + 1))) if y.dtype.kind == "i" else ()
    if task not in ("auto", own := "classes" if classes else "numbers"):
        raise InputError(f"'{name}' has {own} to predict, not {task}. Set the task to 'auto'.")
    return split([x], y, classes, normalize=normalize, seed=seed)


@cached(_cache(), lock=Lock())
def _split(
    source: str | Source, target: str | None, task: str, columns: Pairs, normalize: bool, seed: int
) -> Split:
    if isinstance(source, str):
        if columns:
            raise InputError(f"'{source}' is built in, and has no columns to choose among.")
        return _built_in(source, target, task, normalize, seed)
    _, chosen, uses = _plan(source, target, task, columns)
    blocks = [use.block() for use in uses if use.inputs]
    made = split(blocks, chosen.y, chosen.classes, normalize=normalize, seed=seed, rows=chosen.rows)
    return replace(made, target=chosen.column.name)


@cached(_cache(), lock=Lock())
def _table(source: Source, spelt: bool) -> "Table":
    return read(source, spelt)


def _plan(
    source: Source, target: str | None, task: str, columns: Pairs
) -> "tuple[Table, Target, list[Use]]":
    from actlab.data.encoding import choose_inputs, choose_target
    from actlab.data.overrule import with_choices

    table = with_choices(_table(source, any(use == "category" for _, use in columns)), columns)
    chosen = choose_target(table, target, task)
    return table, chosen, choose_inputs(table, chosen)
