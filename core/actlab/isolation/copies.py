"""Private copies of a model, which share nothing with it that a pass could change.

`copy.deepcopy` is not enough. It leaves a lambda such as `lambda x: self.fc(x)` calling the
original, keeps every hook, refuses a model that holds a file, and cannot say beforehand how much
memory it will take. A pickler can be told what to do with each object, so we pickle the model's
structure to memory, with all that is heavy or unusual set aside, and read that back.
"""

import copy
import copyreg
import io
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from actlab.errors import InputError
from actlab.isolation import code
from actlab.isolation.hooks import HookFilter
from actlab.isolation.reducers import (
    Reduced,
    empty_instance,
    identity,
    reduce_as_usual,
    reduce_weak_reference,
)
from actlab.isolation.stand_ins import OUTLETS, Sink, Uncopied, is_outlet
from actlab.isolation.tensors import TensorCopier, has_room_for
from actlab.private_torch import compiler
from actlab.private_torch.hooks import MODULE_HOOK_DICTS

PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None), tuple, list, dict, set})
# A copy refers to the very same object if it is code, or data that is no part of the model.
SHARED_TYPES = (
    type,
    ModuleType,
    CodeType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
    property,
    torch.ScriptFunction,
    torch.fx.Graph,
    DataLoader,
    Dataset,
)
# The copy gets its own class variables of these types, and its functions their own such globals.
COPIED_VARIABLES = (Tensor, nn.Module, list, dict, set, deque)

MayShare = Callable[[Any], bool]


class Blueprint:
    """All that is needed to copy a model, together with other things that refer to it.

    In the copies of those `companions`, each of the model's modules and parameters is the copy's.
    An object that cannot be copied gets a stand-in, unless `may_share` lets the copy use the
    original. Making a blueprint copies no tensor.
    """

    def __init__(
        self, model: nn.Module, companions: Any = None, may_share: MayShare = lambda value: False
    ) -> None:
        self._pickled = io.BytesIO()
        pickler = _StructurePickler(self._pickled, HookFilter(model), may_share)
        try:
            pickler.dump((model, companions))
        except Exception as error:
            raise InputError(f"model: it cannot be copied ({error})") from None
        self._set_aside = pickler.set_aside
        self._tensors = [value for value in self._set_aside if isinstance(value, Tensor)]

    def fits_in_memory(self) -> bool:
        scripts = [value for value in self._set_aside if isinstance(value, torch.jit.ScriptModule)]
        script_weights = [weight for script in scripts for weight in script.parameters()]
        return has_room_for(self._tensors + script_weights)

    def copy(self, device: torch.device | None = None) -> tuple[nn.Module, Any]:
        """Return copies of the model and its companions, on `device` if one is given."""
        return self._build(TensorCopier(self._tensors, device, borrow=False))

    @contextmanager
    def borrowed_copy(self) -> Iterator[tuple[nn.Module, Any]]:
        """Yield copies that take next to no memory of their own, and last until the block ends."""
        copier = TensorCopier(self._tensors, None, borrow=True)
        try:
            yield self._build(copier)
        finally:
            copier.give_back()

    def _build(self, copier: TensorCopier) -> tuple[nn.Module, Any]:
        self._pickled.seek(0)
        try:
            with torch.inference_mode(False):
                copies = [_copy_set_aside(value, copier) for value in self._set_aside]
                return _StructureUnpickler(self._pickled, copies).load()
        except Exception as error:
            raise InputError(f"model: it cannot be copied ({error})") from None


def model_copy(model: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return a private copy of a model. With `device`, the copy is never whole on another one."""
    copied_model, _ = Blueprint(model).copy(device)
    return copied_model


def _copy_set_aside(value: Any, copier: TensorCopier) -> Any:
    if isinstance(value, Tensor):
        return copier.copy(value)
    if isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    if isinstance(value, torch.jit.ScriptModule):
        return _copy_script(value)
    return value.value if isinstance(value, _Shared) else value


def _copy_script(script: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """With gradients on, the copy's weights would pass their gradients back to the original's."""
    with torch.no_grad():
        copied = copy.deepcopy(script)
    for weight, original in zip(copied.parameters(), script.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    return copied


class _Shared:
    """Marks something that goes into the copy as it is, although it would usually be copied."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _StructureUnpickler(pickle.Unpickler):
    """Reads back what `_StructurePickler` wrote, given the copies of what it set aside."""

    def __init__(self, file: io.BytesIO, copies: list[Any]) -> None:
        super().__init__(file)
        self._copies = copies

    def persistent_load(self, position: int) -> Any:
        return self._copies[position]


class _StructurePickler(pickle.Pickler):
    """Pickles a model's structure. Tensors and code are `set_aside`, and named by position."""

    def __init__(self, file: io.BytesIO, hook_filter: HookFilter, may_share: MayShare) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.set_aside: list[Any] = []
        self._positions: dict[int, int] = {}  # by the id of what was set aside
        self._hook_filter = hook_filter
        self._may_share = may_share
        self._hook_dict_ids: set[int] = set()  # of the modules that have been met

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in PLAIN_TYPES or not _is_set_aside(value):
            return None
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.set_aside)
            self.set_aside.append(value)
        return self._positions[id(value)]

    def reducer_override(self, value: Any) -> Any:
        """Say how to rebuild an object, in the form that `__reduce__` returns."""
        if type(value) in weakref.ProxyTypes or type(value) is weakref.ref:
            return reduce_weak_reference(value) or _as_it_is(value)
        if isinstance(value, nn.Module):
            return self._reduce_module(value)
        if id(value) in self._hook_dict_ids:
            return self._reduce_hooks(value)
        if isinstance(value, FunctionType):
            return _reduce_function(value, self._hook_filter.globals_read_by_forward)
        if isinstance(value, MethodType):
            return MethodType, (value.__func__, value.__self__)
        if isinstance(value, Optimizer):
            return _reduce_optimizer(value)
        if is_outlet(value):
            return Sink, ()
        if type(value) in copyreg.dispatch_table:
            return NotImplemented
        return self._reduce_other(value)

    def _reduce_other(self, value: Any) -> Reduced:
        # The copy of something with a `__del__` would close or delete what the original owns.
        if not hasattr(type(value), "__del__"):
            with suppress(Exception):
                reduced = reduce_as_usual(value)
                is_global = isinstance(reduced, str)  # such as `torch.float32`
                return _as_it_is(value) if is_global else cast(Reduced, reduced)
        if self._may_share(value):
            return _as_it_is(value)
        return Uncopied, (type(value).__name__,)

    def _reduce_module(self, module: nn.Module) -> Reduced:
        uncompiled = dict(module.named_children()).get(compiler.COMPILED_CHILD)
        if uncompiled is not None:
            return identity, (uncompiled,)
        self._hook_dict_ids.update(id(getattr(module, name)) for name in MODULE_HOOK_DICTS)
        kind = type(module)
        # A module's own `__reduce__` might name a global, and a parametrised one refuses outright.
        has_own_state = kind.__reduce__ is object.__reduce__ and not is_parametrized(module)
        own_state = module.__getstate__() if has_own_state else None
        attributes = _class_variables(module) | ({} if has_own_state else vars(module))
        return empty_instance, (kind,), (own_state, attributes), None, None, _fill_module

    def _reduce_hooks(self, hooks: OrderedDict) -> Reduced:
        kept = [(key, hook) for key, hook in hooks.items() if self._hook_filter.keeps(hook)]
        return OrderedDict, (), None, None, iter(kept)


def _class_variables(module: nn.Module) -> dict[str, Any]:
    """`self.seen.append(x)` may change a list that belongs to the class, so a copy gets one too."""
    variables = {}
    for kind in reversed(code.users_classes(type(module))):
        for name, value in vars(kind).items():
            if isinstance(value, COPIED_VARIABLES) and not name.startswith("__"):
                variables[name] = value
    return {name: value for name, value in variables.items() if name not in vars(module)}


def _fill_module(module: nn.Module, state: tuple[Any, dict[str, Any]]) -> None:
    own_state, attributes = state
    if own_state is not None:
        module.__setstate__(own_state)
    vars(module).update(attributes)


def _is_set_aside(value: Any) -> bool:
    if isinstance(value, (Tensor, np.ndarray, torch.jit.ScriptModule, _Shared, *SHARED_TYPES)):
        return True
    if isinstance(value, BuiltinFunctionType):
        # A method such as `log.append` has to be bound to the copy of its list.
        return not isinstance(value.__self__, (*COPIED_VARIABLES, *OUTLETS))
    if isinstance(value, FunctionType):
        return code.is_library_code(value.__code__) and not value.__closure__
    return type(value).__module__ == "torch._ops"


def _reduce_function(function: FunctionType, shared_ids: set[int]) -> Reduced:
    """A function gets its own closure and globals, so that it refers to the copy of the model.

    `shared_ids` are of the globals that it has to go on sharing with the model's classes.
    """
    original = compiler.uncompiled(function)
    if original is not function:
        return identity, (original,)
    copied_globals = {}
    if not code.is_library_code(function.__code__):
        for name in code.global_names(function.__code__):
            value = function.__globals__.get(name)
            if isinstance(value, COPIED_VARIABLES) and id(value) not in shared_ids:
                copied_globals[name] = value
    state = code.closure_of(function), copied_globals, function.__defaults__, vars(function)
    return _empty_function, (_Shared(function),), state, None, None, _fill_function


def _empty_function(original: FunctionType) -> FunctionType:
    """Its variables are filled in afterwards, since they may refer back to the function."""
    cells = tuple(CellType() for _ in original.__closure__ or ())
    namespace = original.__globals__
    if not code.is_library_code(original.__code__):
        namespace = dict(namespace)
    function = FunctionType(original.__code__, namespace, original.__name__, None, cells)
    function.__kwdefaults__ = original.__kwdefaults__
    function.__qualname__ = original.__qualname__
    function.__module__ = original.__module__
    return function


def _fill_function(function: FunctionType, state: tuple) -> None:
    closure, copied_globals, function.__defaults__, attributes = state
    vars(function).update(attributes)
    function.__globals__.update(copied_globals)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]


def _reduce_optimizer(optimizer: Optimizer) -> Reduced:
    """The copy holds the copied parameters. It has no moments, which are larger than the model."""
    state = {
        "defaults": optimizer.defaults,
        "param_groups": optimizer.param_groups,
        "state": defaultdict(dict),
    }
    return empty_instance, (type(optimizer),), state, None, None, Optimizer.__setstate__


def _as_it_is(value: Any) -> Reduced:
    return identity, (_Shared(value),)
