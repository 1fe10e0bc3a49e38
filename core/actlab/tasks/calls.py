"""Tells the function calls in a model's `forward` apart by where they stand, and replaces some."""

import dis
import inspect
import linecache
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

PASSED_THROUGH = (
    str(Path(torch.__file__).parent),
    __file__,
    str(Path(__file__).with_stem("survey")),
    str(Path(__file__).with_stem("devices")),
)


class CallSite(NamedTuple):
    """One call in the source. A loop over it stays one site, and two on a line are two."""

    function: str  # torch's name for it, less the underscore of its in-place form
    file: str
    line: int
    columns: tuple[int, int]
    dropped: bool  # whether its result is thrown away, as it can be of work in place

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}, line {self.line}"

    @property
    def text(self) -> str:
        """The call as it is written, if its source is at hand."""
        line = linecache.getline(self.file, self.line).encode()
        return line[slice(*self.columns)].decode(errors="ignore").strip() or self.function


def name_of(func: Callable) -> str:
    return getattr(func, "__name__", "").strip("_")


def site_of(name: str) -> CallSite:
    """Of the call that a function mode has been given."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(PASSED_THROUGH):
        frame = frame.f_back
    return CallSite(name, frame.f_code.co_filename, *_position(frame.f_code, frame.f_lasti))


@lru_cache(maxsize=1024)
def _position(code: CodeType, offset: int) -> tuple[int, tuple[int, int], bool]:
    line, last, start, end = place = next(islice(code.co_positions(), offset // 2, None))
    steps = dis.get_instructions(code)
    dropped = any(own.opname == "POP_TOP" and own.positions == place for own in steps)
    return line or 0, (start or 0, (end or 0) if last == line else 1000), dropped


class Replacing(TorchFunctionMode):
    """While it is open, the calls at some sites go to other functions of their input."""

    def __init__(self, replacements: Mapping[CallSite, Callable[[Tensor], Tensor]]) -> None:
        self._replacements = replacements
        self._names = {site.function for site in replacements}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := name_of(func)) not in self._names:
            return func(*args, **kwargs)
        if (replacement := self._replacements.get(site_of(name))) is None:
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        if func.__name__.endswith("_") or kwargs.get("inplace"):  # the result may be dropped
            return x.copy_(replacement(x.clone()))
        return replacement(x)


class Forward:
    """Stands in for one module's `forward`, and runs it with some calls replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replacements: dict[CallSite, Callable[[Tensor], Tensor]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Replacing(self.replacements):
            return type(self.module).forward(self.module, *args, **kwargs)


def replace_call(module: nn.Module, site: CallSite, function: Callable[[Tensor], Tensor]) -> None:
    """In `module`, whose `forward` makes that call."""
    forward = vars(module).get("forward")
    if not isinstance(forward, Forward):
        forward = vars(module)["forward"] = Forward(module)
    forward.replacements[site] = function
