"""A change to a task has two forms, which stand side by side: one is applied, one is pasted."""

import keyword
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from actlab.errors import InputError
from actlab.tasks.source import Parts

LISTS = (nn.Sequential, nn.ModuleList, nn.ParameterList)


class Edit(NamedTuple):
    """What is done to a copy, and the lines that do the same to the user's own `model` and
    `optimizer`. An edit that cannot be made raises `InputError` when it is planned."""

    apply: Callable[[Parts], object] = lambda parts: None
    code: str = ""


def joined(edits: Iterable[Edit]) -> Edit:
    listed = list(edits)
    code = "\n".join(own.code for own in listed if own.code)
    return Edit(lambda parts: [own.apply(parts) for own in listed], code)


def refuse(setting: str, reason: str) -> InputError:
    return InputError(f"{setting}: {reason}")


def expression(model: nn.Module, path: str) -> str:
    """Such as `model.features[3]` for "features.3". A name is not always a position."""
    text, owner = "model", model
    for part in filter(None, path.split(".")):
        if part.isidentifier() and not keyword.iskeyword(part):
            text += f".{part}"
        elif isinstance(owner, LISTS) and part.isdecimal() and _is_at(owner, part):
            text += f"[{part}]"
        else:
            text = f"getattr({text}, {part!r})"
        owner = getattr(owner, part)
    return text


def _is_at(owner: nn.Sequential | nn.ModuleList | nn.ParameterList, name: str) -> bool:
    return int(name) < len(owner) and owner[int(name)] is getattr(owner, name)


def assignment(model: nn.Module, path: str, value: str) -> str:
    target = expression(model, path)
    return f"s{target[1:-1]}, {value})" if target.endswith(")") else f"{target} = {value}"


def for_each(model: nn.Module, variable: str, paths: Iterable[str], *body: str) -> str:
    """A loop over some of the model's modules or parameters, or nothing if there is none.
    Like every name that pasted lines bind, its variable gets an underscore: `b` may be in use."""
    body = tuple(re.sub(rf"(?<![\w.]){variable}\b", f"_{variable}", line) for line in body)
    listed = ", ".join(expression(model, path) for path in paths)
    if len(listed) > 72:
        listed = (
            f"\n{textwrap.indent(textwrap.fill(listed, 84, break_long_words=False), '    ')},\n"
        )
    lines = [f"for _{variable} in [{listed}]:", *(f"    {line}" for line in body)]
    return "\n".join(lines) if listed else ""


def assign(model: nn.Module, path: str, value: object) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)


def aliases(model: nn.Module, path: str) -> list[str]:
    """Every path to a module that may be shared. Any other attribute has only its own."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return [name for name, own in modules.items() if own is modules.get(path)] or [path]
