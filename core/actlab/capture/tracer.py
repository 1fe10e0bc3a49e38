"""Turns the modules and torch functions that are called into forward passes."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from actlab import private_torch
from actlab.capture import sites
from actlab.capture.expressions import ELEMENTWISE
from actlab.capture.finder import Finder, Place, Step
from actlab.capture.hooks import Hooks
from actlab.capture.modules import ModuleIndex
from actlab.capture.passes import Call, Detail, ForwardPass, Guard
from actlab.capture.provenance import PreActivation
from actlab.capture.tensors import tensors_in

P = TypeVar("P", bound=ForwardPass)

IN_PLACE = frozenset({"setitem", "iadd", "isub", "imul", "itruediv", "ipow"})
UNSEEN = frozenset({"grad", "shape", "size", "dim", "ndim", "dtype", "device"})  # asked very often
WAITING = 16  # passes that may still get a gradient


def _untraced(function: Callable) -> Callable:
    return partial(private_torch.untraced, function)


class Tracer(Generic[P]):
    """While open, it adds an entry to `passes` each time that a batch goes through the model.

    A subclass can choose which passes count, and act on `backward()`.
    """

    def __init__(self, index: ModuleIndex, guard: Guard = _untraced) -> None:
        self.index, self.detail = index, Detail()
        self.passes: deque[P] = deque(maxlen=WAITING)
        self.distributed = False  # whether the model has been called through DDP or FSDP
        self.compiled = False  # or through `torch.compile`
        self._finder: Finder | None = None  # of the latest pass
        self._nonlinear = False  # whether any activation has been met
        self._guard = guard
        self._hooks = Hooks(guard(self._enter), guard(self._leave), self._call)
        self._before, self._after = guard(self._before_call), guard(self._after_call)
        self._stack: list[nn.Module] = []  # the model's own modules that are running
        self._others: list[nn.Module] = []  # wrappers, loss modules and other networks
        self._opaque: tuple[nn.Module, PreActivation | None] | None = None  # not to look inside
        self._thread: int | None = None

    def __enter__(self) -> Self:
        self.open(Detail(gradients=True, rank=True))
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._hooks.is_open

    def open(self, detail: Detail) -> None:
        self.detail = detail
        self._hooks.open()

    def close(self) -> None:
        self._hooks.close()
        self.reset()
        self._guard(self.finish_pass)()
        self._finder = None

    def reset(self) -> None:
        """Forget where the model was: Ctrl-C leaves a module without calling any hook."""
        self._hooks.trace_functions(False)
        self._stack, self._others, self._opaque, self._thread = [], [], None, None

    def new_pass(self, first: nn.Module) -> P:
        return cast(P, ForwardPass(first, self.index, self.detail, self._guard))

    def wants_pass(self) -> bool:
        return True

    def on_unwanted(self, args: tuple) -> None:
        """The model is called for a pass that does not count."""

    def finish_pass(self) -> None:
        """Measure what the latest pass has made, and nothing has consumed yet."""
        if self._finder:
            self._finder.finish()
            self._nonlinear |= self._finder.nonlinear

    def before_backward(self) -> None:
        self.finish_pass()
        for waiting in self.passes:
            waiting.on_backward()

    def after_backward(self, total: Tensor | None) -> None:
        """`total` is the tensor that was backpropagated."""

    def _elsewhere(self) -> bool:
        """Another thread, or a checkpoint recomputing its forward pass inside backward."""
        return self._thread not in (None, threading.get_ident()) or private_torch.in_backward()

    def _enter(self, module: nn.Module, args: tuple) -> None:
        if self._elsewhere():
            return
        if module in self._stack[:1] or module in self._others[:1]:
            self.reset()
        if self._opaque:
            return
        if module not in self.index.paths:
            self._others.append(module)
            self.distributed |= self.index.is_wrapped_by(module)
            self.compiled |= hasattr(module, private_torch.COMPILED)
            if self.index.runs_fused(module):
                self._skip(module)
            return
        self._stack.append(module)
        self.distributed |= self.index.sharded
        if len(self._stack) == 1:
            if not self.wants_pass():
                self.on_unwanted(args)
                self._skip(module)
                return
            self._begin(module, args)
        current = self.passes[-1]
        if not (self.detail.layers and self._finder):
            self._skip(module)
            return
        current.padding.enter(module, args, len(self._stack) - 1)
        if self.index.runs_fused(module):
            current.unobserved += self.index.fused_sentence(module)
            self._skip(module)
        elif len(args) == 1 and isinstance(args[0], Tensor) and current.provenance.get(args[0]):
            self._opaque = module, None  # trying a module out calls its children
            found, self._opaque = self.index.activation(module), None
            if found:
                place = Place(self.index.paths[module], dedicated=True)
                self._skip(module, self._finder.pre_activation(found, args[0], place, copy=True))

    def _skip(self, module: nn.Module, pre: PreActivation | None = None) -> None:
        self._opaque = module, pre
        self._hooks.trace_functions(False)

    def _begin(self, module: nn.Module, args: tuple) -> None:
        """A pass starts with the model, or with a part of it if `forward` was called directly."""
        latest = self.passes[-1] if self.passes else None
        continues = latest and any(latest.provenance.get(tensor) for tensor in tensors_in(args))
        if not latest or (not continues and (latest.ended or module is latest.first)):
            self.finish_pass()
            if latest:
                latest.measure_output()
            self.passes.append(self.new_pass(module))
            self._finder = Finder(self.index, self.passes[-1], self._nonlinear)
        self.passes[-1].on_enter(args)
        self._thread = threading.get_ident()
        self._hooks.trace_functions(True)

    def _leave(self, module: nn.Module, args: tuple, kwargs: Any, result: Any = None) -> None:
        """After an exception torch passes no `kwargs`, and the result is None either way."""
        if self._elsewhere() or (self._opaque and self._opaque[0] is not module):
            return
        stack = self._stack if module in self.index.paths else self._others
        if module not in stack:
            return
        del stack[stack.index(module) :]
        opaque, self._opaque = self._opaque, None
        if opaque and self.passes:
            self._hooks.trace_functions(True)
        skipped = opaque and not (self._stack or self.wants_pass())
        if stack is self._others or not self.passes or skipped:
            return
        current, outputs = self.passes[-1], tensors_in(result)
        if opaque and opaque[1] and outputs and self._finder:
            self._finder.applied(opaque[1], args[0], outputs[0])
        for output in outputs[:1]:
            if not current.provenance.get(output):  # it was made where nothing is traced
                weight, given = self.index.weight_of(module), tensors_in(args)
                current.provenance.start(output, weight, -1, pre_activation=False, inputs=given)
        if module is self.index.model:
            self.finish_pass()
        if self._stack or module is self.index.model:  # a part's mask holds until the next part
            current.padding.leave(len(self._stack))
        if not self._stack and outputs:
            current.ended = module is self.index.model
            current.on_return(Call("module", module, args, kwargs, result))

    def _call(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        spelt = getattr(func, "__name__", "")
        name = spelt.strip("_")
        if name == "get":  # a property, such as .T or .shape
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name in UNSEEN:
            return func(*args, **kwargs)
        if name == "backward":
            self._guard(self.before_backward)()
            result = func(*args, **kwargs)
            self._guard(self.after_backward)(next(iter(tensors_in((args, kwargs))), None))
            return result
        in_place = spelt == f"{name}_" or name in IN_PLACE or bool(kwargs.get("inplace"))
        step = None
        if self.detail.layers and (in_place or name in ELEMENTWISE):
            step = self._before(Call(name, func, args, kwargs, None), in_place)
        result = func(*args, **kwargs)
        made = args[0] if name == "setitem" else result
        if isinstance(made, Tensor | tuple | list) and not isinstance(made, torch.Size):
            self._after(Call(name, func, args, kwargs, made), step)
        return result

    def _before_call(self, call: Call, in_place: bool) -> Step | None:
        if not (self.passes and self._finder) or self._elsewhere():
            return None
        if not self._stack and (self.passes[-1].ended or self._others):
            return None
        return self._finder.before(call, self._place(), in_place=in_place)

    def _after_call(self, call: Call, step: Step | None) -> None:
        inputs = tensors_in((call.args, call.kwargs))
        current = self._pass_of(inputs)
        if not current or not (outputs := tensors_in(call.result)) or self._elsewhere():
            return
        if self._finder and current is self.passes[-1]:
            self._finder.after(call, inputs, outputs, self._place(), step)
        else:
            current.provenance.carry(call.name, inputs, outputs)
        current.on_function(call, inside_model=bool(self._stack))

    def _place(self) -> Place:
        if not self._stack:
            return Place(None)
        return Place(self.index.paths[self._stack[-1]], sites.is_plain(self._stack[-1]))

    def _pass_of(self, inputs: list[Tensor]) -> P | None:
        if self._stack:
            return self.passes[-1] if self.passes else None
        knowing = (p for p in reversed(self.passes) if any(map(p.provenance.origin, inputs)))
        return next(knowing, None)
