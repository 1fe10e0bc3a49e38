"""Reads what a piece of Python code may do, without running it."""

import dis
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]),
    "<frozen ",
)

# The names of functions and methods that print, write to a file or send something away.
OUTPUT_FUNCTIONS = frozenset({
    "print", "input", "open", "write", "writelines", "writerow", "writerows", "write_text",
    "write_bytes", "tofile", "save", "serialize_file", "send", "sendall", "sendto", "connect",
    "execute", "executemany", "fork_exec", "start_new_thread", "start_joinable_thread", "exit",
})  # fmt: skip

# The methods that change a list, a dict, a set or a deque. A tensor's all end in an underscore.
CHANGING_METHODS = frozenset({
    "append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft",
    "popitem", "remove", "discard", "clear", "sort", "reverse",
})  # fmt: skip
STORES_INTO_OBJECT = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}


def is_library_code(code: CodeType) -> bool:
    """Whether this code belongs to Python, an installed package or us, and not to the user."""
    return code.co_filename.startswith(LIBRARY_FOLDERS)


def with_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of each function, lambda or comprehension written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested_code(constant)


@lru_cache(maxsize=1024)
def global_names(code: CodeType) -> frozenset[str]:
    """Return the names of the global variables and built-ins that a function uses."""
    names = set()
    for part in with_nested_code(code):
        for instruction in dis.get_instructions(part):
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                names.add(instruction.argval)
    return frozenset(names)


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function has from the functions around it."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    return variables


def returns_a_value(code: CodeType) -> bool:
    """Whether a function has a `return` statement with anything but None."""
    previous = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "RETURN_VALUE":
            returns_none = previous and previous.opname == "LOAD_CONST" and previous.argval is None
            if not returns_none:
                return True
        previous = instruction
    return False


@lru_cache(maxsize=1024)
def changed_outer_names(code: CodeType) -> frozenset[str]:
    """Return the global and enclosing variables that some code assigns to, or changes in place.

    For `log.append(x)`, `cache[key] = x` and `Net.calls += 1`, those are log, cache and Net. The
    variable behind such a change is the one that starts at the same place in the source.
    """
    changed = set()
    outer_name_at: dict[tuple, str] = {}
    for instruction in dis.get_instructions(code):
        operation, name, span = instruction.opname, instruction.argval, instruction.positions
        start = (span.lineno, span.col_offset) if span else ()
        is_outer = operation.endswith("_GLOBAL") or (
            operation.endswith("_DEREF") and name in code.co_freevars
        )
        if is_outer and operation.startswith("LOAD"):
            outer_name_at[start] = name
        elif is_outer:
            changed.add(name)
        elif start in outer_name_at and _changes_its_object(instruction):
            changed.add(outer_name_at[start])
    return frozenset(changed)


def _changes_its_object(instruction: dis.Instruction) -> bool:
    if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.opname in STORES_INTO_OBJECT
    name = instruction.argval
    works_in_place = name.endswith("_") and hasattr(torch.Tensor, name) and "__" not in name
    return works_in_place or name in CHANGING_METHODS
