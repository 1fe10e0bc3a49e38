"""Reports the calls of modules and the steps of optimizers, without attaching hooks to them.

PyTorch keeps its global hooks in dicts that every thread iterates over. Changing one of those dicts
at the wrong moment raises an error in another thread's training. So each kind of hook is registered
only once, and passes its calls on to a tuple of listeners, which is replaced and never changed.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, FunctionType, MethodType
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_modules
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# The attributes in which a module keeps the hooks that run during a pass.
MODULE_HOOK_DICTS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)
CALL_SLOT = "_compiled_call_impl"  # if a module has this attribute, calling the module calls it
MODULE_CALL_CODE = nn.Module._call_impl.__code__  # runs for every call of a module

Listener = TypeVar("Listener")
CallReport = Callable[[tuple, dict], None]  # is given a call's arguments and keyword arguments


class Listeners(Generic[Listener]):
    """All who listen to one global hook. The hook is installed only while there are any."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        """`install` registers the hook, and pushes whatever removes it again onto the stack."""
        self.all: tuple[Listener, ...] = ()
        self.can_uninstall = True
        self._install = install
        self._uninstall: ExitStack | None = None
        self._lock = threading.RLock()

    def add(self, listener: Listener) -> None:
        with self._lock:
            if self._uninstall is None:
                with ExitStack() as installing:
                    self._install(installing)
                    self._uninstall = installing.pop_all()
            self.all = (*self.all, listener)

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self.all = tuple(other for other in self.all if other is not listener)
            if self._uninstall and self.can_uninstall and not self.all:
                self._uninstall.close()
                self._uninstall = None


# Calls of any module.


class ModuleListener(Protocol):
    """Hears of each call of any module, on any thread, except in compiled code."""

    def enter_module(self, module: nn.Module, args: tuple) -> None: ...

    def leave_module(self, module: nn.Module, args: tuple, kwargs: Any, result: Any) -> None: ...


def _before_module(module: nn.Module, args: tuple) -> None:
    if not is_dynamo_compiling():
        for listener in module_listeners.all:
            listener.enter_module(module, args)


def _after_module(module: nn.Module, args: tuple, kwargs: Any, result: Any = None) -> None:
    """After an exception, PyTorch passes None for `kwargs`, and no result."""
    if not is_dynamo_compiling():
        for listener in module_listeners.all:
            listener.leave_module(module, args, kwargs, result)


def _global_hook_dicts() -> dict[str, dict[int, Callable]]:
    names = [f"_global{name}" for name in MODULE_HOOK_DICTS]
    return {name: getattr(torch_modules, name) for name in names}


def _user_has_global_hooks() -> bool:
    hooks = [hook for hooks in _global_hook_dicts().values() for hook in list(hooks.values())]
    return any(hook not in (_before_module, _after_module) for hook in hooks)


def _install_module_hooks(uninstall: ExitStack) -> None:
    # A compiled module asks this function whether to warn about global hooks. Ours need no warning.
    original = torch_modules._has_any_global_hook
    uninstall.callback(setattr, torch_modules, "_has_any_global_hook", original)
    torch_modules._has_any_global_hook = _user_has_global_hooks

    uninstall.enter_context(torch_modules.register_module_forward_pre_hook(_before_module))
    handle = torch_modules.register_module_forward_hook(
        _after_module, with_kwargs=True, always_call=True
    )
    # The handle forgets this entry, and PyTorch would then believe that a hook remains.
    uninstall.callback(torch_modules._global_forward_hooks_with_kwargs.pop, handle.id, None)
    uninstall.enter_context(handle)


module_listeners = Listeners[ModuleListener](_install_module_hooks)


def hide_from_global_hooks(model: nn.Module) -> None:
    """Keep the user's global module hooks, if there are any, from seeing a model of ours.

    Its modules get a version of PyTorch's own call in which ours are the only global hooks.
    """
    if not _user_has_global_hooks():
        return
    namespace: dict[str, Any] = vars(torch_modules) | {name: {} for name in _global_hook_dicts()}
    namespace["_global_forward_pre_hooks"] = {-1: _before_module}
    namespace["_global_forward_hooks"] = {-2: _after_module}
    namespace["_global_forward_hooks_with_kwargs"] = {-2: True}
    namespace["_global_forward_hooks_always_called"] = {-2: True}
    call = FunctionType(MODULE_CALL_CODE, namespace)
    for module in model.modules():
        vars(module)[CALL_SLOT] = MethodType(call, module)


# Calls of one module.


class _ReportingCall:
    """Stands in a module's call slot. In a copy or a pickle of the module, it becomes None."""

    def __init__(self, module: nn.Module, report: CallReport) -> None:
        self.module = module
        self.report = report
        self.compiled_call = module._compiled_call_impl  # left there by `module.compile()`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            # The replicas of DataParallel are shallow copies, which share this very object.
            called = sys._getframe(1).f_locals.get("self")
            if called is not self.module and isinstance(called, nn.Module):
                return called._call_impl(*args, **kwargs)
            self.report(args, kwargs)
        return (self.compiled_call or self.module._call_impl)(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return type(None), ()


@contextmanager
def calls_reported(module: nn.Module, report: CallReport) -> Iterator[None]:
    """Report each call of one module, at a fraction of a hook's cost."""
    if isinstance(module, torch.jit.ScriptModule):
        yield
        return
    call = _ReportingCall(module, report)
    vars(module)[CALL_SLOT] = call
    try:
        yield
    finally:
        if vars(module).get(CALL_SLOT) is call:
            del vars(module)[CALL_SLOT]
            if call.compiled_call:
                vars(module)[CALL_SLOT] = call.compiled_call


# Steps of any optimizer.


class StepListener(Protocol):
    """Hears of each step of any optimizer, on any thread."""

    def enter_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None: ...

    def leave_step(self, optimizer: Optimizer) -> None: ...


def _install_step_hooks(uninstall: ExitStack) -> None:
    installing_thread = threading.get_ident()

    @torch.compiler.disable
    def announce_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if threading.get_ident() != installing_thread:
            # That thread may be iterating over the hooks at any moment, so they have to stay.
            step_listeners.can_uninstall = False
        for listener in step_listeners.all:
            listener.enter_step(optimizer, args, kwargs)

    @torch.compiler.disable
    def announce_end(optimizer: Optimizer) -> None:
        for listener in step_listeners.all:
            listener.leave_step(optimizer)

    # With no listener, these two leave a compiled step in one piece.
    def before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if step_listeners.all:
            announce_step(optimizer, args, kwargs)

    def after_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if step_listeners.all:
            announce_end(optimizer)

    uninstall.enter_context(register_optimizer_step_pre_hook(before_step))
    uninstall.enter_context(register_optimizer_step_post_hook(after_step))


step_listeners = Listeners[StepListener](_install_step_hooks)


def is_inside_step_of(optimizer: Optimizer | None) -> bool:
    """Whether a `step` method of this optimizer is running further up this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_name
        is_step = name == "step" or name.startswith("torch_dynamo_resume_in_step_")
        if is_step and frame.f_locals.get("self") is optimizer:
            return True
        frame = frame.f_back
    return False


def is_skipped_by_scaler(optimizer: Optimizer) -> bool:
    """Whether this step does nothing. GradScaler calls a fused optimizer even after an overflow."""
    return bool(getattr(optimizer, "found_inf", False))
