"""Each part of a task gets to the device that it needs, and no kernel's assert is set off."""

import json
import subprocess
import sys
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from actlab import InputError, Task
from actlab.capture.tensors import tensors_in
from actlab.tasks import batches, devices

META = torch.device("meta")
Named = namedtuple("Named", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: object


class Encoding(UserDict):
    """As a tokenizer's output does, it moves itself in place."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


CONTAINERS = {
    "namedtuple": Named,
    "dataclass": Frozen,
    "nested": lambda x, y: [{"inner": Frozen(x, Named(y, "text"))}],
    "ordered": lambda x, y: OrderedDict(x=x, y=y),
    "read-only": lambda x, y: MappingProxyType({"x": x, "y": y}),
    "encoding": lambda x, y: Encoding(x=x, y=y),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_container_is_moved_and_copied_and_the_original_is_left(name):
    x, y = torch.ones(3), torch.zeros(3)
    batch = CONTAINERS[name](x, y)
    moved, copied = batches.moved(batch, META), batches.copied(batch)
    assert type(moved) is type(copied) is type(batch)
    assert [tensor.device for tensor in tensors_in(moved)] == [META, META]
    tensors_in(copied)[0].zero_()
    assert x.sum() == 3
    assert [id(tensor) for tensor in tensors_in(batch)] == [id(x), id(y)]


def test_what_the_user_keeps_on_the_cpu_stays_there():
    x, lengths = batches.moved((torch.ones(3, device=META), torch.ones(3)), META)
    assert x.is_meta and lengths.is_cpu
    packed, y = batches.moved((pack_sequence([torch.ones(2, 1)]), torch.ones(1)), META)
    assert packed.data.is_meta and y.is_meta and packed.batch_sizes.is_cpu


def test_cross_entropy_is_not_tried_on_a_class_that_has_no_output(mlp, rows):
    x, y = rows
    task = Task(mlp, (x, y + 1), lambda output, y: (output.sum(1) - y).square().mean())
    with pytest.raises(InputError, match="not all classes from 0 to 2"):
        task.replace(loss="auto").edit()


def test_a_loss_module_goes_to_the_device_with_its_weights(mlp, rows):
    loss = nn.CrossEntropyLoss(torch.ones(3))
    task = Task(mlp, rows, loss)
    assert devices.step_on(task.source.step, META).loss.weight.is_meta
    assert loss.weight.is_cpu and task.source.step.loss.weight.is_cpu


@pytest.mark.slow
def test_tasks_train_on_an_accelerator_as_on_the_cpu(pytestconfig):
    command = [sys.executable, "-m", "tests.tasks.accelerator"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for name, (on_cpu, on_device) in outcomes.items():
        assert on_device == on_cpu, name  # it computes on the CPU too
    assert "between 0 and 1" in outcomes["no sigmoid before BCELoss"][1]
    assert outcomes["NaN before BCELoss"][1] == "diverged"
