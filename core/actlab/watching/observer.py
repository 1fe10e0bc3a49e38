"""Turns the modules and torch functions that a sampled step calls into passes."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actlab.watching import losses, sites
from actlab.watching.anatomy import Anatomy
from actlab.watching.flow import FUSED, LAYERS, Origin
from actlab.watching.passes import Before, Detail, Guard, Pass
from actlab.watching.sites import Activation, Site
from actlab.watching.taps import Taps
from actlab.watching.tensors import tensors_in

WAITING = 16  # passes that may still get a gradient


class Observer:
    """`around` is told of each `backward()`: with None before it, and with its tensor after."""

    def __init__(
        self, anatomy: Anatomy, guard: Guard, around: Callable[[Tensor | None], None]
    ) -> None:
        self.anatomy, self.detail = anatomy, Detail()
        self.passes: deque[Pass] = deque(maxlen=WAITING)
        self.nonlinear = False  # whether any activation has been met
        self.distributed = False  # whether the model has been called through DDP
        self._guard, self._around = guard, guard(around)
        self.taps = Taps(guard(self._enter), guard(self._leave), self._call)
        self._before, self._after = guard(self._before_call), guard(self._after_call)
        self._stack: list[nn.Module] = []  # the model's own modules that are running
        self._others: list[nn.Module] = []  # wrappers, loss modules and other networks
        self._closed: tuple[nn.Module, Before | None] | None = None  # one not to look inside
        self._thread: int | None = None
        self._versions: list[int] = []  # of the model's arguments

    def close(self) -> None:
        self.taps.close()
        self.passes.clear()
        self.rest()

    def rest(self) -> None:
        """Forget where the model was: Ctrl-C leaves a module without calling any hook."""
        self.taps.listen(False)
        self._stack, self._others, self._closed, self._thread = [], [], None, None

    def _elsewhere(self) -> bool:
        """Another thread, or a checkpoint recomputing its forward pass inside backward."""
        other = self._thread not in (None, threading.get_ident())
        return other or torch._C._current_graph_task_id() != -1

    def _enter(self, module: nn.Module, args: tuple) -> None:
        if self._elsewhere():
            return
        if module in self._stack[:1] or module in self._others[:1]:
            self.rest()
        if self._closed:
            return
        if module not in self.anatomy.paths:
            self._others.append(module)
            self.distributed |= self.anatomy.is_wrapped_by(module)
            if self.anatomy.runs_fused(module):
                self._skip(module)
            return
        self._stack.append(module)
        if len(self._stack) == 1:
            if not _may_train():
                self._skip(module)
                return
            self._begin(module, args)
        current = self.passes[-1]
        if self.anatomy.runs_fused(module):
            current.unobserved += self.anatomy.fused_sentence(module)
            self._skip(module)
        elif len(args) == 1 and isinstance(args[0], Tensor) and current.flow.get(args[0]):
            self._closed = module, None  # trying a module out calls its children
            found, self._closed = self.anatomy.activation(module), None
            if found:
                self._skip(module, self._prepare(current, found, args[0], True, copy=True))

    def _skip(self, module: nn.Module, before: Before | None = None) -> None:
        self._closed = module, before
        self.taps.listen(False)

    def _begin(self, module: nn.Module, args: tuple) -> None:
        """A pass starts with the model, or with a part of it if `forward` was called directly."""
        latest = self.passes[-1] if self.passes else None
        continues = latest and any(latest.flow.get(tensor) for tensor in tensors_in(args))
        if not latest or (not continues and (latest.ended or module is latest.first)):
            if latest:
                latest.measure_output()
            self.passes.append(Pass(module, self.anatomy.parameters, self.detail, self._guard))
        self._versions = _versions(args)
        current = self.passes[-1]
        current.ended = False
        for given in filter(current.flow.is_stray, tensors_in(args)):
            current.flow.start(given, "", -1, fresh=False)
        self._thread = threading.get_ident()
        self.taps.listen(True)

    def _leave(self, module: nn.Module, args: tuple, kwargs: Any, result: Any = None) -> None:
        """After an exception torch passes no `kwargs`, and the result is None either way."""
        if self._elsewhere() or (self._closed and self._closed[0] is not module):
            return
        stack = self._stack if module in self.anatomy.paths else self._others
        if module not in stack:
            return
        del stack[stack.index(module) :]
        closed, self._closed = self._closed, None
        if closed and self.passes:
            self.taps.listen(True)
        if stack is self._others or not self.passes or (closed and not self._in_training()):
            return
        current, outputs = self.passes[-1], tensors_in(result)
        if closed and closed[1] and outputs:
            self._sight(current, closed[1], outputs[0])
        for output in outputs[:1]:
            if not current.flow.get(output):  # it was made where torch functions are not heard
                current.flow.start(output, self.anatomy.weight_of(module), -1, fresh=False)
        if not self._stack and outputs:
            current.tape.add("module", module, (args, kwargs), result)
            current.tape.spoilt |= _versions(args) != self._versions
            current.ended = module is self.anatomy.model
            if not current.examples:
                given = tensors_in((args, kwargs))
                current.examples = next((len(tensor) for tensor in given if tensor.ndim), 1)
            for output in outputs:
                current.await_training(output)
                if current.ended:
                    current.reach_output(output)

    def _in_training(self) -> bool:
        return bool(self._stack) or _may_train()

    def _call(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "get":  # a property, such as .T or .shape
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "grad":  # `zero_grad` and clipping read it of every parameter
            return func(*args, **kwargs)
        if name == "backward":
            self._around(None)
            result = func(*args, **kwargs)
            self._around(next(iter(tensors_in((args, kwargs))), None))
            return result
        before = None
        if name in sites.FUNCTIONS or name in sites.OCCASIONAL:
            before = self._before(name, func, args, kwargs)
        result = func(*args, **kwargs)
        made = args[0] if name == "setitem" else result
        if isinstance(made, Tensor | tuple | list) and not isinstance(made, torch.Size):
            self._after(name, func, args, kwargs, made, before)
        return result

    def _before_call(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Before | None:
        if not self.passes or self._elsewhere():
            return None
        current = self.passes[-1]
        if not self._stack and (current.ended or self._others):
            return None
        if not args:
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        origin = current.flow.get(args[0])
        if not origin or not origin.order or (name in sites.OCCASIONAL and not origin.fresh):
            return None
        in_place = func.__name__.endswith("_") or bool(kwargs.get("inplace"))
        found = sites.of_function(name, func, args, kwargs)
        dedicated = bool(self._stack) and sites.is_plain(self._stack[-1])
        return self._prepare(current, found, args[0], dedicated, copy=in_place) if found else None

    def _prepare(
        self, current: Pass, found: Activation, pre: Tensor, dedicated: bool, *, copy: bool
    ) -> Before | None:
        if not (pre.ndim and pre.numel() and pre.is_floating_point()):
            return None
        origin = current.flow.get(pre) or Origin()
        path = self.anatomy.paths[self._stack[-1]] if self._stack else ""
        axis = self.anatomy.axis(path, origin.weight, pre.ndim) or origin.axis_in(pre)
        site = Site(path, found.name, origin.weight, pre.shape[axis], dedicated)
        values = pre.detach().clone() if copy else pre.detach()
        return Before(site, found, origin, axis, values, pre.grad_fn)

    def _sight(self, current: Pass, before: Before, result: Tensor) -> None:
        site, origin = before.site, before.origin
        if before.activation is not sites.identity():
            current.flow[result] = origin._replace(
                axis=before.axis,
                fresh=False,
                sites=origin.sites | {site},
                suspect="",
                squashed=True,
            )
        if not self._stack:  # the loop's own, unless a layer goes on to read it
            current.final.add(site)
        if self.anatomy.wanted(site):
            current.sight(before, result)
        else:
            current.left_out.add(site)

    def _after_call(
        self, name: str, func: Callable, args: tuple, kwargs: dict, made: Any, before: Before | None
    ) -> None:
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(made)
        current = self._pass_of(inputs)
        if not current or not outputs or self._elsewhere():
            return
        if before:
            self._sight(current, before, made)
        elif name in LAYERS and (weight := current.flow.weight_among(inputs)):
            self._read_by_layer(current, inputs)
            if self._stack and current.output_weight and any(map(current.flow.is_stray, inputs)):
                current.unobserved.append(
                    f"The input of {self.anatomy.layer_of(weight[0])} comes from code that cannot "
                    "be followed, such as a TorchScript function."
                )
            axis = 1 - weight[1].ndim if name.startswith("conv") else -1
            current.flow.start(outputs[0], weight[0], axis)
            current.output, current.output_weight = outputs[0], weight[0]
        else:
            current.flow.carry(name, inputs, outputs)
            if name in FUSED and self._stack:
                self._read_by_layer(current, inputs)
                place = self.anatomy.place(self._stack[-1])
                current.unobserved.append(f"The activations inside {name} in {place} are fused.")
            elif getattr(func, "__name__", "") in losses.LOSSES and made.requires_grad:
                score, prediction = losses.read(func, args, kwargs, made)
                current.add_score(score, prediction, made)
            elif name in ("sub", "rsub") and not self._stack:
                current.note_difference(inputs)
        if not self._stack:
            current.tape.add(name, func, (args, kwargs), made)

    def _pass_of(self, inputs: list[Tensor]) -> Pass | None:
        if self._stack:
            return self.passes[-1] if self.passes else None
        knowing = (p for p in reversed(self.passes) if any(map(p.flow.origin, inputs)))
        return next(knowing, None)

    def _read_by_layer(self, current: Pass, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            origin = current.flow.get(tensor)
            if not origin or not origin.order:
                continue
            current.fed |= origin.sites
            self.nonlinear |= bool(origin.sites)
            if origin.suspect:
                current.unobserved.append(
                    f"The activation after {self.anatomy.layer_of(origin.weight)} is written with "
                    f"{origin.suspect}; put it in a module of its own to have it measured."
                )
            elif origin.fresh and not self.nonlinear:
                before = self._prepare(current, sites.identity(), tensor, False, copy=False)
                if before:
                    current.fed.add(before.site)
                    self._sight(current, before, tensor)


def _versions(args: tuple) -> list[int]:
    return [tensor._version for tensor in tensors_in(args) if not tensor.is_inference()]


def _may_train() -> bool:
    """A reentrant checkpoint runs without gradients too, but switches off forward mode as well."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or in_function
