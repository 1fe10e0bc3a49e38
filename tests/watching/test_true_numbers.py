"""Loops and machines on which the watcher once counted wrongly, or got in the way."""

import contextlib
import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import actlab
from actlab.isolation import tensors
from actlab.watching.last_frame import Replay

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Forgiving(torch.optim.AdamW):
    def step(self, closure=None):
        with contextlib.suppress(ValueError):
            super().step(closure)


@pytest.mark.parametrize(
    ("kind", "steps"), [(torch.optim.AdamW, 110), (Subclassed, 110), (Forgiving, 111)]
)
def test_steps_are_counted_after_an_exception_inside_one(kind, steps, mlp, loop):
    def fail():
        raise ValueError

    model = mlp()
    torch.optim.AdamW(model.parameters())  # PyTorch now wraps the step of the base class too
    optimizer = kind(model.parameters(), 0.02)
    with actlab.watch(model) as run:
        loop(model, optimizer, 10)
        with contextlib.suppress(ValueError):
            optimizer.step(fail)
        loop(model, optimizer, 100)
    assert (run.history.step.iloc[-1], run.verdict) == (steps, "healthy")


@pytest.mark.parametrize(
    ("finish", "recorded"),
    [
        (lambda loss: torch.div(loss, other=4), lambda loss: loss),
        (lambda loss: torch.mul(input=loss, other=0.5), lambda loss: loss),
        (lambda loss: torch.tensor(0.25) * loss, lambda loss: loss),
        (lambda loss: torch.tensor(2.0) / loss, lambda loss: 2 / loss),
    ],
)
def test_only_a_constant_factor_is_taken_off_a_written_loss(finish, recorded, mlp, batch):
    model = mlp()
    with actlab.watch(model) as run:
        loss = model(batch()[0]).exp().mean()
        finish(loss).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert run.history.loss[0] == pytest.approx(recorded(loss.item()))


def test_the_number_of_gpus_makes_no_difference(mlp, batch, monkeypatch):
    def by_hand():
        torch.manual_seed(0)
        with actlab.watch(model := mlp()) as run:
            for step in range(60):
                x, y = batch()
                F.cross_entropy(model(x * torch.nan if step == 59 else x), y).backward()
                for weight in model.parameters():
                    weight.data -= 0.3 * weight.grad
                model.zero_grad()
        return run.recording.steps.tolist(), [
            seen.kind for seen in run.recording.setup.observations
        ]

    with_one = by_hand()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert by_hand() == with_one
    assert len(with_one[0]) > 5 and with_one[1] == ["nan_inputs"]


def test_a_replica_of_data_parallel_calls_itself_and_not_the_watched_model():
    model = nn.Linear(2, 2, bias=False)
    with actlab.watch(model):
        replica = model._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.zeros(2, 2), None
        assert not replica(torch.ones(2)).any()


def test_nothing_is_measured_while_a_cuda_graph_is_captured(mlp, loop, monkeypatch):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, every=1) as run:
        loop(model, optimizer, 3)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            for reading in ("item", "cpu", "numpy", "__float__", "__bool__"):
                patch.setattr(torch.Tensor, reading, None)  # each would break a capture
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    assert run.history.step.iloc[-1] == 3
    assert "CUDA graph" in run.recording.setup.unobserved[0]


@pytest.mark.parametrize("steps", [None, 55])
def test_a_model_that_fills_the_memory_is_not_run_again(steps, mlp, loop, monkeypatch, capsys):
    monkeypatch.setattr(tensors, "memory_left", lambda: 1000)
    with actlab.watch(model := mlp(), steps=steps) as run:
        loop(model, torch.optim.Adam(model.parameters(), 0.02), 55)
    said, last = capsys.readouterr().err, run.recording.steps[-1]
    assert last == (54 if steps else 32)
    assert "too little free memory" in said and f"verdict rests on step {last}." in said
    assert actlab.inspect(model, torch.randn(64, 8)).verdict == "healthy"


def test_saving_a_model_that_holds_its_output_gives_no_warning(mlp, batch, tmp_path):
    model = mlp()
    with actlab.watch(model), warnings.catch_warnings(action="error"):
        model.last_output = model(batch()[0])
        torch.save(model, tmp_path / "model.pt")


def test_nothing_of_the_script_is_held_once_its_run_is_dropped(loop):
    """A script's globals that outlived it would leave its open files unflushed."""

    class Swish(nn.Module):
        def forward(self, x):
            return x * x.sigmoid()

    model = nn.Sequential(nn.Linear(8, 16), Swish(), nn.Linear(16, 3))
    with actlab.watch(model) as run:
        loop(model, torch.optim.Adam(model.parameters()), 10)
    actlab.inspect(model, torch.randn(32, 8))
    forward = weakref.ref(Swish.forward)
    del run, model, Swish
    gc.collect()
    assert forward() is None


def test_the_scripts_last_loss_leads_to_nothing_of_ours(mlp, batch):
    """The garbage collector cannot see a cycle through a graph, so it would last past the exit."""
    model = mlp()
    with actlab.watch(model):
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and loss.grad_fn is not None


class Metric(nn.Module):
    """As in torchmetrics, its hash changes as it runs, and `==` is always true."""

    calls = 0

    def __hash__(self):
        return hash((id(self), self.calls))

    def __eq__(self, other):
        return True

    def forward(self, output, y):
        self.calls += 1
        return (output.argmax(1) == y).float().mean()


def test_a_model_may_hold_a_metric(mlp, batch):
    model = nn.ModuleDict({"net": mlp(), "accuracy": Metric()})
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with actlab.watch(model) as run:
        for _ in range(120):
            x, y = batch()
            model.accuracy(output := model.net(x), y)
            optimizer.zero_grad()
            F.cross_entropy(output, y).backward()
            optimizer.step()
    assert (run.verdict, run.history.step.iloc[-1], model.accuracy.calls) == ("healthy", 120, 120)


def test_passes_inside_a_transform_are_listed_as_unseen(mlp, batch):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

    with actlab.watch(model) as run:
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss_of), (None, 0, 0))(weights, *batch())
        for name, weight in model.named_parameters():
            weight.grad = gradients[name].mean(0)
        optimizer.step()
    assert run.status == "finished" and "No training pass" in run.recording.setup.unobserved[-1]


class Overwrites(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


@pytest.mark.parametrize("halved_by", ["a pre-hook", "forward, in place"])
def test_an_input_that_the_model_changes_is_changed_once_in_the_last_frame(halved_by, mlp, batch):
    model, (x, y) = mlp(), batch()
    if halved_by == "a pre-hook":
        model.register_forward_pre_hook(lambda _, args: args[0] * 0.5)
    else:
        model = Overwrites(*model)
    with actlab.watch(model) as run:
        F.cross_entropy(model(x.clone()), y).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    first_loss, last_loss = run.history.loss
    assert last_loss == pytest.approx(F.cross_entropy(model(x), y).item())
    assert run.history.loss_change.iloc[-1] == pytest.approx(last_loss / first_loss)


class Conditioned(nn.Sequential):
    def forward(self, x):
        return super().forward(x + self.context)


def test_a_replay_that_lacks_what_the_loop_gave_the_model_is_not_believed(mlp, batch):
    model = Conditioned(*mlp())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with actlab.watch(model) as run:
        for _ in range(200):
            model.context, y = batch()
            optimizer.zero_grad()
            F.cross_entropy(model(0.01 * torch.randn(64, 8)), y).backward()
            optimizer.step()
    assert run.verdict == "undetermined" and run.history.loss.iloc[-1] < 0.3
    assert "did not repeat the loss" in run.recording.setup.unobserved[-1]


class Flexible(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.fc, self.head = attend, nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.fc(self.attend(x, x, x)).relu()).mean((1, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_listed_as_unobserved():
    run = actlab.inspect(Flexible(flex_attention), torch.randn(8, 1, 4, 16))
    assert run.recording.names == ["fc"]
    assert run.recording.setup.unobserved == (
        "Nothing inside the call of flex_attention in the model can be seen.",
    )


@pytest.mark.slow
def test_compiled_code_that_is_not_the_model_stays_compiled(mlp, batch):
    def counting(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    calls, model = [], mlp()
    teacher = torch.compile(copy.deepcopy(model), backend=counting, fullgraph=True)
    penalty = torch.compile(lambda out: out.square().mean(), backend=counting, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model) as run, warnings.catch_warnings(record=True) as warned:
        for _ in range(20):
            x, y = batch()
            with torch.no_grad():
                teacher(x)
            optimizer.zero_grad()
            (F.cross_entropy(out := model(x), y) + 0.01 * penalty(out + 0).detach()).backward()
            optimizer.step()
    assert (len(calls), run.recording.names) == (40, ["1", "3"])
    assert not any("global hooks" in str(warning.message) for warning in warned)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole graph", "in place", "one part"])
def test_each_way_to_compile_the_model_gives_the_frames_of_the_plain_one(how, mlp, loop):
    torch.compiler.reset()
    model = nn.Sequential(mlp())
    plain, called = copy.deepcopy(model), model
    if how == "whole graph":
        called = torch.compile(model, backend="eager", fullgraph=True)
    elif how == "in place":
        model.compile(backend="eager")
    else:
        model[0] = torch.compile(model[0], backend="eager")
    runs = []
    for trained in (called, plain):
        torch.manual_seed(1)
        with actlab.watch(trained) as run:
            loop(trained, torch.optim.SGD(trained.parameters(), 0.1), 40)
        runs.append(run)
    assert runs[0].layers.equals(runs[1].layers)
    assert (model._compiled_call_impl is not None) == (how == "in place")


def test_the_last_frame_replays_no_more_batches_than_it_needs(monkeypatch):
    """Two linear layers come before the first activation. 256 examples have 4,096 rows here."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    windows = []
    monkeypatch.setattr(Replay, "got_worse", lambda _, window: windows.append(window))
    with actlab.watch(model, optimizer, every=1, quiet=True):
        for _ in range(60):
            optimizer.zero_grad()
            F.mse_loss(model(torch.randn(16, 16, 4)).mean(1), torch.randn(16, 1)).backward()
            optimizer.step()
    (window,) = windows
    assert window.batches == 16
