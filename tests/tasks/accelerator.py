"""Trains tasks on the CPU and on a make-believe accelerator, and prints how each ended."""

import json
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import actlab
from actlab.tasks.task import Task
from testbed.accelerator import DEVICE

Pair = namedtuple("Pair", "x y")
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
on_device = {"device": str(DEVICE)}  # not a name that `replace` accepts
print(
    json.dumps(
        {
            name: [outcome(task), outcome(task.model_copy(update=on_device))]
            for name, task in tasks().items()
        }
    )
)
