"""A make-believe accelerator that computes on the CPU, and is as strict as the real ones.

As CUDA does, it refuses to mix its tensors with the CPU's, and does not survive binary
cross-entropy outside 0 to 1. Like Apple's, it has no float64.
Importing this module registers the device, which cannot be undone: do so in a process of its own.
"""

import os
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_rng_state = torch.pretend.set_rng_state = lambda *_: None

aten = torch.ops.aten
DEVICE = torch.device("pretend", 0)
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten._pack_padded_sequence.default)


class OnDevice(torch.Tensor):
    """A tensor on the device. Its values are in `inner`, a tensor on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    reads = 0  # operations so far for which the CPU would have had to wait for the device

    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        _refuse_as_cuda_does(func, args, tensors)
        copies_to_cpu = func is aten.copy_.default and not isinstance(args[0], cls)
        goes_to_cpu = copies_to_cpu or kwargs.get("device", DEVICE).type == "cpu"

        # An operation in place has to return the very wrapper that it was given.
        wrappers = {id(tensor.inner): tensor for tensor in tensors if isinstance(tensor, cls)}
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)

        if goes_to_cpu or func is aten.nonzero.default or isinstance(result, bool | int | float):
            cls.reads += 1
        if goes_to_cpu:
            return result
        if func is aten._pack_padded_sequence.default:
            values, batch_sizes = result
            return cls(values), batch_sizes

        def wrap(inner):
            return wrappers[id(inner)] if id(inner) in wrappers else cls(inner)

        return tree_map_only(torch.Tensor, wrap, result)


def _refuse_as_cuda_does(func, args, tensors):
    if func not in MAY_MIX and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    if func is aten._pack_padded_sequence.default and not args[1].is_cpu:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    if func is aten.binary_cross_entropy.default:
        probabilities = args[0].inner
        if not probabilities.equal(probabilities.clamp(0, 1)):
            print("device-side assert triggered", file=sys.stderr, flush=True)
            os._exit(1)


def _made_on_cpu(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **kwargs | {"device": "cpu"}))


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _made_on_cpu(aten.empty.memory_format), "PrivateUse1")
_library.impl("empty_strided", _made_on_cpu(aten.empty_strided.default), "PrivateUse1")
