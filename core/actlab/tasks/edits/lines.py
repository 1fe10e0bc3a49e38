"""Writes a model's names and a task's numbers as Python.

The result is executed, and a module's name can be any string. So a name appears only as a checked
identifier or as a `repr` literal, and a number only as a number.
"""

import keyword
import math
import textwrap
from collections.abc import Iterable

from torch import nn

INDEXABLE = (nn.Sequential, nn.ModuleList, nn.ParameterList)
LONGEST_INLINE_LIST = 72  # characters; a longer list gets lines of its own
WRAPPED_WIDTH = 84  # characters in each of those lines, before the indent


def number(value: float) -> str:
    """The value as short as it can be written without rounding it."""
    value = float(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    short = f"{value:g}"
    return short if float(short) == value else repr(value)


def expression(model: nn.Module, path: str) -> str:
    """The expression for a module, parameter or attribute: `model.features[3]` for "features.3"."""
    text, owner = "model", model
    for name in filter(None, path.split(".")):
        text = _attribute_or_item(text, owner, name) or f"getattr({text}, {name!r})"
        owner = getattr(owner, name)
    return text


def assignment(model: nn.Module, path: str, value: str) -> str:
    """The statement that puts `value`, which is code, at this path."""
    owner_path, _, name = path.rpartition(".")
    owner_text = expression(model, owner_path)
    target = _attribute_or_item(owner_text, model.get_submodule(owner_path), name)
    if target is None:
        return f"setattr({owner_text}, {name!r}, {value})"
    return f"{target} = {value}"


def list_of(model: nn.Module, paths: Iterable[str]) -> str:
    """A list of the model's modules or parameters, on several lines if it is long."""
    items = [expression(model, path) for path in paths]
    inline = ", ".join(items)
    if len(inline) <= LONGEST_INLINE_LIST:
        return f"[{inline}]"
    # Lines are broken between items only: a quoted name may hold spaces.
    rows = [f"{items[0]},"]
    for item in items[1:]:
        if len(f"{rows[-1]} {item}") <= WRAPPED_WIDTH:
            rows[-1] += f" {item},"
        else:
            rows.append(f"{item},")
    indented = textwrap.indent("\n".join(rows), "    ")
    return f"[\n{indented}\n]"


def for_each(model: nn.Module, variable: str, paths: list[str], statement: str) -> str:
    """A loop over some of the model's modules or parameters, or nothing if there are none."""
    if not paths:
        return ""
    return f"for {variable} in {list_of(model, paths)}:\n    {statement}"


def add_to_optimizer(parameters: str) -> str:
    """The statement that trains these parameters too, with the settings of the first group."""
    return f'optimizer.add_param_group({{**optimizer.param_groups[0], "params": {parameters}}})'


def _attribute_or_item(owner_text: str, owner: nn.Module, name: str) -> str | None:
    """`owner.name` or `owner[name]`, if either is a way to write it."""
    if _is_plain_identifier(name):
        return f"{owner_text}.{name}"
    if _is_position(owner, name):
        return f"{owner_text}[{int(name)}]"
    return None


def _is_plain_identifier(name: str) -> bool:
    """Python normalises identifiers that are not ASCII, and mangles `__name` inside a class."""
    if not (name.isascii() and name.isidentifier()):
        return False
    return not keyword.iskeyword(name) and not name.startswith("__")


def _is_position(owner: nn.Module, name: str) -> bool:
    """A slice of a `Sequential` keeps its modules' names, so "3" need not be the fourth."""
    if not (isinstance(owner, INDEXABLE) and name.isdecimal()):
        return False
    return int(name) < len(owner) and owner[int(name)] is getattr(owner, name)
