"""Watching changes nothing, and whatever goes wrong in it, training goes on."""

import copy
import errno
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.capture import meter
from actlab.store.folder import FolderWriter
from actlab.watching import keeper

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class Stateful(nn.Module):
    """Uses every random generator, and remembers things in every way."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        self.total += 1
        return x + 0.01 * (random.random() + np.random.rand() + torch.rand(()))


class Frozen(nn.Module):
    """A transformer that takes its fused path, which rounds differently."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.layer = layer.eval().requires_grad_(False)

    def forward(self, x):
        return self.layer(x.view(-1, 4, 8)).view(-1, 8)


@pytest.fixture
def watching(mlp):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, lambda **options: actlab.watch(model, optimizer, **options)


def test_training_is_bit_identical(mlp, loop):
    def train(watched):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        stateful, teacher = Stateful(), Frozen()

        def distilled(out, y):
            return F.cross_entropy(out, y) + (out * teacher(torch.randn(64, 8))[:, :3]).mean()

        model = nn.Sequential(
            Frozen(), mlp(nn.BatchNorm1d(16), nn.RReLU(), nn.Dropout(0.3), stateful)
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        run = watched and actlab.watch(model, optimizer)
        losses = loop(model, optimizer, 25, loss=distilled)
        if run:
            run.close()
            assert run.recording.steps[-1] == 25
        grads = [p.grad for p in model[1].parameters()]
        tensors = [*model.state_dict().values(), *grads, torch.get_rng_state()]
        rest = random.random(), np.random.rand(), stateful.calls, stateful.seen
        return losses, [t.tolist() for t in tensors], rest, [m.training for m in model.modules()]

    assert train(watched=True) == train(watched=False)


def test_the_model_pickles_and_copies_as_if_unwatched(watching, loop, batch):
    model, optimizer, watch = watching
    with watch() as run:
        loop(model, optimizer, 2)
        x, y = batch()
        loss = F.cross_entropy(model(x), y)  # in the middle of a sampled step
        saved = pickle.dumps((model, optimizer))
        twin = copy.deepcopy(model)
        F.cross_entropy(twin(x[:5]), y[:5]).backward()
        loss.backward()
        optimizer.step()
    assert b"actlab" not in saved
    assert run.recording.by_layer("rows")[2].tolist() == [64, 64]
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


class Raises(nn.Module):
    error = None

    def forward(self, x):
        if self.error:
            raise self.error
        return x


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_passes_through_and_ends_the_run(error, mlp, loop):
    model = mlp(Raises())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(error), actlab.watch(model, optimizer) as run:
        loop(model, optimizer, 3)
        model[2].error = error
        loop(model, optimizer, 1)
    saved = actlab.load(run.folder)
    assert (saved.status, saved.recording.steps.tolist()) == ("stopped", [0, 1, 2])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_watching_recovers_when_the_loop_carries_on(error, mlp, loop):
    model = mlp(Raises())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        model[2].error = error
        with pytest.raises(error):
            loop(model, optimizer, 1)
        model[2].error = None
        loop(model, optimizer, 3)
    assert run.recording.by_layer("rows")[:3].tolist() == [[64, 64]] * 3


def test_watching_again_ends_a_run_that_was_left_open(watching, loop):
    model, optimizer, watch = watching
    forgotten = watch()
    loop(model, optimizer, 2)
    with watch() as run:
        loop(model, optimizer, 5)
    assert (forgotten.status, run.status, run.recording.steps[-1]) == ("stopped", "finished", 5)


def test_the_users_own_modes_nest(watching, loop):
    model, optimizer, watch = watching
    with watch() as run:
        for _ in range(3):
            with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
                loss = model(torch.randn(4, 8)).sum()
            loss.backward()
            optimizer.step()
    assert (run.recording.names, run.status) == (["1", "3"], "finished")


def test_a_fault_is_reported_once_and_training_goes_on(watching, loop, monkeypatch, capsys):
    model, optimizer, watch = watching
    with watch() as run:
        loop(model, optimizer, 6)
        monkeypatch.setattr(meter, "reduce_layers", lambda *args, **kwargs: 1 / 0)
        assert loop(model, optimizer, 60)[-1] < 0.3
        assert not nn.modules.module._global_forward_hooks
    assert capsys.readouterr().err.count("stopped watching at step 6: ZeroDivisionError") == 1
    saved = actlab.load(run.folder)
    assert (saved.status, saved.recording.steps.tolist()) == ("stopped", [0, 1, 2, 3, 4])
    assert saved.verdict != "healthy"


def test_a_full_disk_is_reported_and_caught_up_with(watching, loop, monkeypatch, capsys):
    def full(self, frame):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, optimizer, watch = watching
    with watch() as run:
        with monkeypatch.context() as patch:
            patch.setattr(FolderWriter, "append", full)
            loop(model, optimizer, 30)
        loop(model, optimizer, 30)
    assert capsys.readouterr().err.count("No space left on device") == 1
    assert actlab.load(run.folder).layers.equals(run.layers)
    assert run.verdict == "healthy"


def test_a_home_that_cannot_be_made_leaves_the_run_in_memory(watching, loop, home, capsys):
    home.write_text("a file where the folder should be")
    model, optimizer, watch = watching
    with watch() as run:
        loop(model, optimizer, 60)
    assert "cannot write the run" in capsys.readouterr().err
    assert (run.folder, run.verdict) == (None, "healthy")


def test_no_activation_outlives_its_step(watching, loop, batch):
    model, optimizer, watch = watching
    made = []
    for module in model:
        module.register_forward_hook(lambda module, args, out: made.append(weakref.ref(out)))
    with watch():
        for _ in range(40):  # validation that forgets no_grad, inside a sampled step
            model(batch()[0])
        assert sum(ref() is not None for ref in made) <= len(model)
        loop(model, optimizer, 20)
        assert not any(ref() is not None for ref in made)


@pytest.mark.slow
def test_memory_is_flat_and_a_closed_run_lets_go_of_the_model(mlp, loop, batch, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_BATCHES", 30)  # so that its bound is reached

    def tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        loop(model, optimizer, 35, lambda: batch(256))
        early = tensors()
        loop(model, optimizer, 300, lambda: batch(256))
        assert tensors() <= early
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None
    assert run.verdict == "healthy"


def test_wrong_arguments_are_named(watching, mlp):
    model, optimizer, _ = watching
    with pytest.raises(actlab.InputError, match="model: expected"):
        actlab.watch(optimizer, model)
    with pytest.raises(actlab.InputError, match="none of this model's parameters"):
        actlab.watch(mlp(), optimizer)
