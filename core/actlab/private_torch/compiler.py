"""Decides, call by call, whether compiled code runs as compiled or as plain Python.

Nothing can be measured inside compiled code, so a compiled model has to run eagerly while a pass is
traced. `torch.compiler.set_stance` would do that to every thread and every function, and it breaks
`torch.cond`. So we wrap the function with which each compiled call looks up the stance.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

import torch

from actlab.private_torch.hooks import Listeners
from actlab.private_torch.required import check_compiler

COMPILED_CHILD = "_orig_mod"  # the name of the module inside `torch.compile`'s wrapper
COMPILED_CALL = "compile_wrapper"  # the function through which every compiled call goes
# The homes of operators such as `torch.cond` and `flex_attention`, which work only when compiled.
OPERATOR_PACKAGES = ("torch._higher_order_ops.", "torch.nn.attention.")
OPERATOR_CODE = "torch._higher_order_ops.utils"  # the module whose code each of them runs first


class CompilerListener(Protocol):
    """Hears of each call of compiled code, on any thread."""

    def wants_eager(self) -> bool:
        """Whether the compiled code that is about to be called should run as plain Python."""

    def on_operator(self, name: str) -> None:
        """An operator such as "cond" is about to run. It always stays compiled."""


def is_imported() -> bool:
    """Whether the compiler has been imported. Until then, nothing can have been compiled."""
    return hasattr(sys.modules.get("torch._dynamo"), "reset")  # defined at the end of its import


def has_compiled_anything() -> bool:
    return is_imported() and torch._dynamo.convert_frame.FRAME_COUNTER > 0


def is_inside_compiled_call() -> bool:
    """Whether a compiled function is running further up this thread's stack, eagerly or not."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != COMPILED_CALL:
        frame = frame.f_back
    return frame is not None


def uncompiled(function: Callable) -> Callable:
    """Return the function that `torch.compile` was given, or the function itself."""
    if getattr(function, "__code__", None) and function.__code__.co_name == COMPILED_CALL:
        return vars(function)["_torchdynamo_orig_callable"]
    return function


def _install(uninstall: ExitStack) -> None:
    check_compiler()
    eval_frame: Any = torch._dynamo.eval_frame
    follow_stance = eval_frame._callback_from_stance

    def choose_compiler(compiler: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == COMPILED_CALL and _runs_eagerly(caller.f_locals["fn"]):
            _excuse_from_fullgraph(eval_frame)
            return None
        return follow_stance(compiler)

    uninstall.callback(setattr, eval_frame, "_callback_from_stance", follow_stance)
    eval_frame._callback_from_stance = choose_compiler


def _runs_eagerly(function: Callable) -> bool:
    home = getattr(function, "__module__", None) or ""
    if not home.startswith(OPERATOR_PACKAGES):
        return any(listener.wants_eager() for listener in compiler_listeners.all)
    for listener in compiler_listeners.all:
        listener.on_operator(home.rpartition(".")[2])
    return False


def _excuse_from_fullgraph(eval_frame: Any) -> None:
    """With `fullgraph=True`, newer releases raise an error if a call ran no compiled frame."""
    set_count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    # A count of -1 means that nobody is counting, and only then can another be set.
    if set_count and set_count(-1) >= 0:
        set_count(1)


compiler_listeners = Listeners[CompilerListener](_install)
