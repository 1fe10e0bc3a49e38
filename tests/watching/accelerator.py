"""Watches models on a make-believe accelerator that, like Apple's, has no float64. It prints how
often it was read. Registering a device cannot be undone, so this is a process of its own."""

import itertools
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import actlab

_setup_privateuseone_for_python_backend("pretend")
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
torch.pretend.get_rng_state = torch.pretend.set_rng_state = lambda *_: None
reads = itertools.count()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = kwargs.get("device", DEVICE).type == "cpu"
        leaves |= func is aten.copy_.default and not isinstance(args[0], cls)
        outer = {id(own.inner): own for own in tree_leaves((args, kwargs)) if isinstance(own, cls)}
        args, kwargs = tree_map_only(cls, lambda own: own.inner, (args, kwargs))
        result = func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if leaves or func is aten.nonzero.default or isinstance(result, bool | int | float):
            next(reads)
        if leaves:
            return result
        return tree_map_only(
            torch.Tensor, lambda own: outer[id(own)] if id(own) in outer else cls(own), result
        )


def made_on_host(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **kwargs | {"device": "cpu"}))


library = torch.library.Library("aten", "IMPL")
for name, func in {
    "empty.memory_format": aten.empty.memory_format,
    "empty_strided": aten.empty_strided.default,
}.items():
    library.impl(name, made_on_host(func), "PrivateUse1")


def train(depth, device):
    torch.manual_seed(0)
    hidden = (part for _ in range(depth) for part in (nn.Linear(300, 300), nn.ReLU()))
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), *hidden, nn.Linear(300, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    reads_before = next(reads)
    with actlab.watch(model, quiet=True) as run:
        for _ in range(12):
            x = torch.randn(64, 8)
            loss = F.cross_entropy(model(x.to(device)), x[:, :3].argmax(1).to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    measures = run.layers[["sparsity", "act_std", "pre_grad_rms", "weight_norm"]]
    return {
        "reads": next(reads) - reads_before - 1,
        "steps": run.history.step.tolist(),
        "measures": measures.to_numpy().tolist(),
    }


print(json.dumps([train(4, "cpu"), train(4, DEVICE), train(16, DEVICE)]))
