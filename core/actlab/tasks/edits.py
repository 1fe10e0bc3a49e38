"""A change to a task has two forms, which stand side by side: one is applied, one is pasted."""

import textwrap
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from actlab.errors import InputError
from actlab.tasks.source import Parts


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


def expression(path: str) -> str:
    """Such as `model.features[3]` for "features.3"."""
    text = "model"
    for part in filter(None, path.split(".")):
        key = int(part) if part.isdecimal() else part
        text += f".{part}" if part.isidentifier() else f"[{key!r}]"
    return text


def for_each(variable: str, paths: Iterable[str], *body: str) -> str:
    """A loop over some of the model's modules or parameters, or nothing if there is none."""
    listed = ", ".join(map(expression, paths))
    if len(listed) > 72:
        listed = f"\n{textwrap.indent(textwrap.fill(listed, 84), '    ')},\n"
    lines = [f"for {variable} in [{listed}]:", *(f"    {line}" for line in body)]
    return "\n".join(lines) if listed else ""


def assign(model: nn.Module, path: str, value: object) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)


def aliases(model: nn.Module, path: str) -> list[str]:
    """Every path to a module that may be shared. Any other attribute has only its own."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return [name for name, own in modules.items() if own is modules.get(path)] or [path]
