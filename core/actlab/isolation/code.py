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
    "popitem", "remove", "discard", "clear", "sort", "reverse", "__setitem__", "__setattr__",
})  # fmt: skip
VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
COMPUTING = ("BINARY_", "UNARY_", "BUILD_")  # instructions that make a new value of others
STORES_INTO_OBJECT = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}


def is_library_code(code: CodeType) -> bool:
    """Whether this code belongs to Python, an installed package or us, and not to the user."""
    return code.co_filename.startswith(LIBRARY_FOLDERS)


def users_classes(kind: type) -> list[type]:
    """Return a class and its bases, as far as they have a method that the user wrote."""
    return [base for base in kind.__mro__ if users_methods(base)]


def users_methods(kind: type) -> list[FunctionType]:
    methods = [value for value in vars(kind).values() if isinstance(value, FunctionType)]
    return [method for method in methods if not is_library_code(method.__code__)]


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


def variable_behind_returned_call(code: CodeType) -> str | None:
    """For a lambda that ends in a call, such as `log.append(x)`, return "log"."""
    instructions = list(dis.get_instructions(code))
    calls = [each for each in instructions if each.opname.startswith("CALL")]
    after_last_call = instructions[instructions.index(calls[-1]) + 1 :] if calls else instructions
    if not calls or any(each.opname.startswith(COMPUTING) for each in after_last_call):
        return None
    last = calls[-1]
    for instruction in instructions:
        if instruction.opname.startswith(VARIABLE_LOADS) and _start_of(instruction) == _start_of(
            last
        ):
            return _variable_of(instruction)
    return None


@lru_cache(maxsize=1024)
def changed_variables(code: CodeType) -> frozenset[str]:
    """Return the variables whose objects some code changes, and the outer ones that it assigns to.

    For `log.append(x)`, `cache[key] = x` and `Net.calls += 1`, those are log, cache and Net. The
    variable behind such a change is the one that starts at the same place in the source.
    """
    changed = set()
    variable_at: dict[tuple, str] = {}
    for instruction in dis.get_instructions(code):
        operation, start = instruction.opname, _start_of(instruction)
        if operation.startswith(VARIABLE_LOADS):
            variable_at[start] = _variable_of(instruction)
        elif operation in ("STORE_GLOBAL", "STORE_DEREF"):
            changed.add(instruction.argval)
        elif start in variable_at and _changes_its_object(instruction):
            changed.add(variable_at[start])
    return frozenset(changed)


def changed_outer_variables(code: CodeType) -> frozenset[str]:
    """Return those of `changed_variables` that are global, or belong to an enclosing function."""
    return changed_variables(code).difference(code.co_varnames, code.co_cellvars)


def _start_of(instruction: dis.Instruction) -> tuple:
    span = instruction.positions
    return (span.lineno, span.col_offset) if span else ()


def _variable_of(instruction: dis.Instruction) -> str:
    """From Python 3.13 on, one instruction may load two variables. It starts at the first."""
    return instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval


def _changes_its_object(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")  # such as `*=`
    if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.opname in STORES_INTO_OBJECT
    name = instruction.argval
    works_in_place = name.endswith("_") and hasattr(torch.Tensor, name) and "__" not in name
    return works_in_place or name in CHANGING_METHODS
