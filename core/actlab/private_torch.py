"""Every use of PyTorch's private API. When a new release breaks something, look here first."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

COMPILED = "_orig_mod"  # the name of the module inside `torch.compile`'s wrapper
DYNAMO = "torch._dynamo"  # imported once anything has been compiled

Dropout = nn.modules.dropout._DropoutNd  # the base of every dropout module
fused_adamw = torch._fused_adamw_  # the kernel behind torch.optim.AdamW(fused=True)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in float32 by oneDNN, where PyTorch itself would call MKL."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def untraced(function: Callable, *args: Any) -> Any:
    """Call it where no mode sees its operations: selective checkpointing counts those it does."""
    with torch._C.DisableTorchFunction():
        if not torch._C._len_torch_dispatch_stack():
            return function(*args)
        with _disable_current_modes():
            return function(*args)


def no_function_modes() -> AbstractContextManager[Any]:
    """Among them the one behind `torch.set_default_device`."""
    return torch._C.DisableTorchFunction()


def traced() -> AbstractContextManager[Any]:
    """Lets a torch function mode work again, inside `untraced`."""
    return torch._C._EnableTorchFunction()


def no_autocast() -> AbstractContextManager[Any]:
    """On every device at once."""
    return torch._C._DisableAutocast()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Unlike `no_grad`, an `autograd.Function` switches off forward mode as well."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def version(tensor: Tensor) -> int:
    """Counts the writes in place."""
    return 0 if tensor.is_inference() else tensor._version


def replace_buffers(module: nn.Module, change: Callable[[Any], Any]) -> None:
    """In a new dict, which leaves the old one as it was."""
    module._buffers = {name: change(value) for name, value in module._buffers.items()}


def set_mode(mode: TorchFunctionMode, active: bool) -> None:
    """The mode goes under the user's own, whose `with` blocks pop the top of the stack."""
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    stack = [other for other in stack if other is not mode]
    if active:
        # Only the mode of `set_default_device` has this, and it insists on the bottom.
        stack.insert(sum(hasattr(other, "old_device") for other in stack[:1]), mode)
    for other in stack:
        _push_mode(other)


@contextmanager
def global_forward_hook(hook: Callable) -> Iterator[None]:
    """With keyword arguments, and called after an exception too."""
    with modules.register_module_forward_hook(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:  # the handle forgets this entry, and torch would then believe that a hook remains
            modules._global_forward_hooks_with_kwargs.pop(handle.id, None)


class _Reporting:
    """Calls a module. In a copy or a pickle it is None, whatever the module's `__getstate__`."""

    def __init__(self, module: nn.Module, report: Callable[[tuple, dict], None]) -> None:
        self.module, self.report = module, report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.report(args, kwargs)
        return self.module._call_impl(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return type(None), ()


@contextmanager
def calls_reported(module: nn.Module, report: Callable[[tuple, dict], None]) -> Iterator[None]:
    """Report each call of one module, at a fraction of a hook's cost.

    It uses the slot of `Module.compile`, which copies and pickles leave out. The replicas of
    `DataParallel` do not, so with several GPUs nothing is reported.
    """
    taken = module._compiled_call_impl is not None or isinstance(module, torch.jit.ScriptModule)
    if taken or torch.cuda.device_count() > 1:
        yield
        return

    module._compiled_call_impl = call = _Reporting(module, report)
    try:
        yield
    finally:
        if module._compiled_call_impl is call:
            del module._compiled_call_impl


def hooked_kwargs() -> dict[str, Any]:
    """Inside a global forward pre-hook, which is not given them: the call's keyword arguments."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals is not vars(modules):
        frame = frame.f_back
    return frame.f_locals.get("kwargs", {}) if frame else {}


def own_loader(loader: DataLoader) -> DataLoader:
    """With persistent workers, a loader has one iterator, which another reader would reset."""
    other = copy.copy(loader)
    other._iterator = None
    return other


def default_store() -> "torch.distributed.Store":
    """Where the ranks of the default process group meet."""
    return torch.distributed.distributed_c10d._get_default_store()
