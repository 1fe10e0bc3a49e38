"""A private copy computes what the model computes, and shares nothing that a pass can change."""

import gc
import pickle
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import actlab
from actlab.isolation import sending, tensors
from actlab.isolation.copies import Blueprint, model_copy

logged = []
SHIFT = torch.ones(4)
MASKS = {"fc": torch.tensor([1.0, 0, 1, 0])}


def shift_input(module, args):
    return args[0] + SHIFT


def silence_unit(module, args, output):
    output[:, 0] = 0


def mask_in_place(module, args, output):
    output *= MASKS["fc"]


def masked(output):
    return output * MASKS["fc"]


def scale_by(factor, module, args, output):
    logged.append("scaled")
    return factor * output


def log_output(module, args, output):
    logged.append(output)


def save_output(module, args, output):
    torch.save(output, "output.pt")


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_pre_hook(shift_input),
        lambda layer: layer.register_forward_hook(silence_unit),
        lambda layer: layer.register_forward_hook(partial(scale_by, 3)),
        lambda layer: layer.register_forward_hook(lambda _, x, y: torch.tanh(y)),
        lambda layer: layer.register_forward_hook(mask_in_place),
        lambda layer: layer.register_forward_hook(lambda _, x, y: y * MASKS["fc"]),
        lambda layer: layer.register_forward_hook(lambda _, x, y: y.mul(MASKS["fc"])),
        lambda layer: layer.register_forward_hook(lambda _, x, y: torch.mul(y, MASKS["fc"])),
        lambda layer: layer.register_forward_hook(lambda _, x, y: masked(y)),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.spectral_norm,
    ],
)
def test_a_hook_that_changes_values_is_part_of_the_copy(attach):
    layer, x = nn.Linear(4, 4), torch.randn(5, 4)
    without_hook = layer(x)
    attach(layer)
    copied = model_copy(layer)
    logged.clear()
    of_copy = copied(x)
    assert logged == []
    assert torch.equal(of_copy, layer(x)) and not torch.equal(of_copy, without_hook)


@pytest.mark.parametrize(
    "hook",
    [
        log_output,
        save_output,
        lambda *_: logged.append(1),
        lambda *_: print("hello"),
        lambda *args: log_output(*args),
        lambda _, x, y: torch.save(y, "output.pt"),
        lambda _, x, y: logged.append(y) or None,
        lambda _, x, y: y.ndim and print(y),
    ],
)
def test_a_hook_that_only_looks_is_left_out(hook):
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(hook)
    assert list(model_copy(layer)._forward_hooks) == []


class CollectsFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), {}
        self.body[1].register_forward_hook(self.collect)

    def collect(self, module, args, output):
        self.features["hidden"] = output

    def forward(self, x):
        return self.body(x) + self.features["hidden"]


def test_a_hook_through_which_the_model_feeds_itself_is_kept():
    model, x = CollectsFeatures(), torch.randn(5, 4)
    of_copy = model_copy(model)(x)
    assert model.features == {}
    assert torch.equal(of_copy, model(x))


features = {}


class ReadsGlobalFeatures(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + features["hidden"]


def test_a_hook_that_passes_features_through_a_global_is_kept():
    model = ReadsGlobalFeatures(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].register_forward_hook(lambda _, x, y: features.update(hidden=y))
    model(torch.randn(5, 4))
    x = torch.randn(5, 4)
    assert torch.equal(model_copy(model)(x), model(x))


class RefusesPickling:
    """As Accelerate's wrapper of `forward` under mixed precision does."""

    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)

    def __getstate__(self):
        raise pickle.PicklingError


class Habits(nn.Linear):
    seen = []  # noqa: RUF012

    def forward(self, x):
        self.seen.append(len(x))
        self.writer.add_scalar("size", len(x))
        return self.parent.weight.sum() + super().forward(x)


@pytest.mark.parametrize("sent", [False, True])
def test_class_variables_proxies_writers_and_wrappers_belong_to_the_copy(sent):
    model = Habits(2, 2)
    model.writer = type("SummaryWriter", (), {"add_scalar": lambda *_: logged.append(1)})()
    vars(model)["parent"] = weakref.proxy(model)
    model.forward = RefusesPickling(model.forward)
    copied = model_copy(model)
    if sent:
        copied = sending.from_bytes(sending.to_bytes({"model": copied}))["model"]
    logged.clear()
    for parameter in copied.parameters():
        parameter.data.zero_()
    assert not copied(torch.ones(3, 2)).any()
    assert (copied.seen, Habits.seen, logged) == ([3], [], [])


containers = st.recursive(
    st.just("tensor") | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@given(containers)
def test_whatever_a_model_holds_is_copied_and_keeps_its_ties(shape):
    def build(part, tensor):
        if isinstance(part, dict):
            return {key: build(value, tensor) for key, value in part.items()}
        if isinstance(part, list):
            return [build(value, tensor) for value in part]
        return tensor[1] if part == "tensor" else part

    model = nn.Linear(2, 2)
    model.held = build(shape, model.weight.data)
    before = repr(model.held)
    copied = model_copy(model)
    copied.weight.data.add_(1)
    assert repr(copied.held) == repr(build(shape, copied.weight.data))
    assert repr(model.held) == before


def test_a_compiled_part_is_copied_as_plain_code():
    model = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"))
    model.extra = torch.compile(lambda x: model[0].weight * x, backend="eager")
    copied = model_copy(model)
    assert type(copied[0]) is nn.Linear
    copied[0].weight.data.zero_()
    assert not copied.extra(1).any() and model[0].weight.all()


def test_an_optimizer_that_the_model_holds_steps_only_the_copy():
    model = nn.Linear(2, 2)
    model.optimizer = torch.optim.Adam(model.parameters(), 1)
    before, copied = model.weight.clone(), model_copy(model)
    model(torch.ones(2)).sum().backward()
    copied(torch.ones(2)).sum().backward()
    copied.optimizer.step()
    assert torch.equal(model.weight, before) and not torch.equal(copied.weight, before)


def test_what_cannot_be_copied_is_named_when_it_is_used():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + next(self.noise)

    model = Noisy(2, 2)
    model.noise = (number for number in range(9))
    with pytest.raises(actlab.InputError, match="uses a generator, which cannot be copied"):
        actlab.inspect(model, torch.ones(3, 2))
    assert next(model.noise) == 0


@pytest.mark.parametrize("memory", ["own", "numpy's", "numpy's, with no room", "shared"])
def test_a_borrowed_copy_leaves_the_weights_and_their_address_alone(memory, monkeypatch, tmp_path):
    model = nn.Linear(1024, 512)
    if memory == "shared":
        model.share_memory()
    view = model.weight.detach().numpy() if "numpy" in memory else None
    if "no room" in memory:
        monkeypatch.setattr(tensors, "memory_left", lambda: 0)
        monkeypatch.setattr(tensors.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    before, address = model.weight.clone(), model.weight.data_ptr()
    gc.disable()  # the copy lingers, and must not make the next update copy the weights
    try:
        for writes in (True, False):
            with Blueprint(model).borrowed_copy() as (copied, _):
                assert torch.equal(copied.weight, before)
                if writes:
                    copied.weight.data.add_(1)
            assert torch.equal(model.weight, before) and model.weight.data_ptr() == address
    finally:
        gc.enable()
    assert view is None or np.array_equal(view, before.detach().numpy())


LARGE_MODEL = """
import resource, torch, actlab
from torch import nn
actlab.inspect(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(32, 4), quiet=True)
model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(4096, 4096), nn.ReLU())))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
run = actlab.inspect(model, torch.randn(32, 4096), quiet=True)
print(len(run.layers), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory as Linux reports it")
def test_inspecting_512_mb_of_weights_takes_little_more_memory():
    printed = subprocess.run([sys.executable, "-c", LARGE_MODEL], capture_output=True, text=True)
    layers, megabytes = map(int, printed.stdout.split())
    assert layers == 8 and megabytes < 150
