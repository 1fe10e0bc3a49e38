"""Trains tasks on the CPU and on a make-believe accelerator, and prints how each ended.

As CUDA does, the device refuses to mix its tensors with the CPU's, and does not survive binary
cross-entropy outside 0 to 1. Registering a device cannot be undone, so it has its own process.
"""

import json
import os
import sys
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import actlab
from actlab.tasks.task import Task

_setup_privateuseone_for_python_backend("pretend")
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
torch.pretend.get_rng_state = torch.pretend.set_rng_state = lambda *_: None
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten._pack_padded_sequence.default)
Pair = namedtuple("Pair", "x y")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if func not in MAY_MIX and any(t.is_cpu and t.ndim for t in tensors):
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        packs = func is aten._pack_padded_sequence.default
        if packs and not args[1].is_cpu:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        leaves = kwargs.get("device", DEVICE).type == "cpu"
        leaves |= func is aten.copy_.default and not isinstance(args[0], cls)
        outer = {id(tensor.inner): tensor for tensor in tensors if isinstance(tensor, cls)}
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs))
        if func is aten.binary_cross_entropy.default and not args[0].equal(args[0].clamp(0, 1)):
            print("device-side assert triggered", file=sys.stderr, flush=True)
            os._exit(1)
        result = func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if leaves:
            return result
        if packs:
            return cls(result[0]), result[1]
        return tree_map_only(
            torch.Tensor, lambda t: outer[id(t)] if id(t) in outer else cls(t), result
        )


def made_on_host(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **kwargs | {"device": "cpu"}))


library = torch.library.Library("aten", "IMPL")
library.impl("empty.memory_format", made_on_host(aten.empty.memory_format), "PrivateUse1")
library.impl("empty_strided", made_on_host(aten.empty_strided.default), "PrivateUse1")
# PyTorch has no generator for such a device, and nothing here draws from one.
Generator = torch.Generator


class HostGenerator(Generator):
    def __new__(cls, device="cpu"):
        return Generator()


torch.Generator = HostGenerator


def mlp(*last):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), *last)


class Packing(nn.Module):
    """It needs the lengths on the CPU to pack, and on the device to divide by."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True)
        return self.body(packed.data[: len(x)]) / lengths[:, None]


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, output, y):
        return F.cross_entropy(output * self.alpha, y)


def tasks():
    x, y, weights = torch.randn(32, 4), torch.arange(32) % 3, torch.tensor([1.0, 2.0, 3.0])
    sgd = partial(torch.optim.SGD, lr=0.1, foreach=False)
    task = partial(Task, optimizer=sgd, steps=3)
    binary = [(x, F.one_hot(y).float())]
    sequences = [(torch.randn(32, 2, 4), 2 - torch.arange(32) // 16, y)]
    return {
        "namedtuple": task(mlp(), [Pair(x, y)], F.cross_entropy),
        "weights in a module": task(mlp(), [(x, y)], nn.CrossEntropyLoss(weights)),
        "weights in a function": task(mlp(), [(x, y)], partial(F.cross_entropy, weight=weights)),
        "weights of the user's own": task(mlp(), [(x, y)], Focal()),
        "lengths": task(
            Packing(), sequences, step=lambda model, b: F.cross_entropy(model(*b[:2]), b[2])
        ),
        "no sigmoid before BCELoss": task(mlp(nn.Sigmoid()), binary, nn.BCELoss(), output="linear"),
        "NaN before BCELoss": task(
            mlp(nn.Sigmoid()), binary, nn.BCELoss(), optimizer=partial(sgd, lr=1e30)
        ),
    }


def outcome(task):
    try:
        run = actlab.train(task, frames=2)
    except actlab.InputError as error:
        return str(error)
    return run.history.loss.tolist() if run.status == "finished" else run.status


torch.manual_seed(0)
on_device = {"device": "pretend:0"}  # not a name that `replace` accepts
print(
    json.dumps(
        {
            name: [outcome(task), outcome(task.model_copy(update=on_device))]
            for name, task in tasks().items()
        }
    )
)
