"""A task trains as a plain loop does, and touches nothing of the user's."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, TensorDataset

import actlab
from actlab import InputError, Task
from actlab.studies import parallel
from actlab.tasks.builtin import built_in


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.01, betas=(0.8, 0.9)),
    "groups": lambda model: torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[3].parameters()}],
        lr=0.05, momentum=0.9, nesterov=True,
    ),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, weight_decay=0.01),
}  # fmt: skip


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_gives_the_weights_of_a_plain_loop(name, listed, plain):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = OPTIMIZERS[name](model)
    run = actlab.train(Task(model, listed, F.cross_entropy, optimizer, 40, val_data=listed[:2]))
    assert_same(run.model(), plain(model, optimizer, listed, 40))
    x, y = (torch.cat(side) for side in zip(*listed[:2], strict=True))
    last, output = run.history.iloc[-1], model.eval()(x).detach()
    assert last.val_score == (output.argmax(1) == y).double().mean()
    assert last.val_loss == pytest.approx(float(F.cross_entropy(output, y)))


def test_dead_units_are_those_of_the_final_weights(mlp, rows):
    run = actlab.train(Task(mlp, rows, F.cross_entropy, steps=30, lr=0.5))
    model = run.model()
    dead = {
        str(end - 1): (model[:end](rows[0]) == 0).all(0).nonzero().flatten().tolist()
        for end in (2, 4)
    }
    assert run.dead_units == dead and dead["3"]


@pytest.mark.slow
def test_nothing_of_the_users_is_touched(mlp, rows):
    model, generator = mlp(nn.Dropout(0.1)), torch.Generator().manual_seed(3)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(*rows), 32, shuffle=True, generator=generator)

    def state():
        numbers = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return numbers, random.getstate(), np.random.get_state()[1].tolist()

    before, start = state(), copy.deepcopy(model)
    task = Task(model, loader, F.cross_entropy, optimizer, 20)
    one, other = (actlab.train(task.replace(init="he", norm="batch")) for _ in range(2))
    actlab.sweep(task, seed=[0, 1])
    assert_same(one.model(), other.model())
    assert state() == before and not optimizer.state
    assert_same(model, start)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 6


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.frozen = nn.BatchNorm1d(8).eval()
        self.body = lambda x: self.norm(self.fc(self.frozen(x))).relu()

    def forward(self, x):
        return self.head(self.body(x.div_(2)))


def test_a_lambda_a_part_in_eval_mode_and_work_in_place_on_the_input(listed, plain):
    model, data = Tangled(), copy.deepcopy(listed)
    start = copy.deepcopy(model.state_dict())
    run = actlab.train(Task(model, listed, F.cross_entropy, steps=16))
    torch.testing.assert_close((model.state_dict(), listed), (start, data), rtol=0, atol=0)
    assert_same(run.model(), plain(model, torch.optim.Adam(model.parameters()), data, 16))


@pytest.mark.slow
def test_frames_and_other_threads_do_not_change_the_result(mlp, rows):
    task, found = Task(mlp(nn.Dropout(0.2)), rows, F.cross_entropy, steps=30), {}

    def train(frames):
        found[frames] = actlab.train(task, frames=frames)

    threads = [threading.Thread(target=train, args=(frames,)) for frames in (2, 30)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_same(found[2].model(), found[30].model())


def test_another_seed_keeps_the_distribution_of_the_users_own_start(mlp, rows):
    nn.init.orthogonal_((model := mlp())[2].weight, gain=3)
    weight = actlab.train(Task(model, rows, F.cross_entropy, steps=0, seed=1)).model()[2].weight
    assert not torch.equal(weight, model[2].weight)
    torch.testing.assert_close(weight @ weight.T, 9 * torch.eye(24), atol=1e-4, rtol=0)


def test_a_rate_and_a_revival_in_mid_run(mlp, listed, plain):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    task = Task(model, listed, F.cross_entropy, optimizer, 24)
    run = actlab.train(task.replace(events=[{"step": 16, "lr": 0.01}]))
    plain(model, optimizer, listed, 16)
    assert_same(run.model(), plain(model, torch.optim.SGD(model.parameters(), 0.01), listed, 8))
    revived = actlab.train(task.replace(bias=-20, events=[{"step": 4, "revive": True}]))
    assert revived.layers.groupby("step").dead.max()[[4, 5]].tolist() == [
        1,
        pytest.approx(0, abs=0.5),
    ]


def test_a_step_takes_any_batch_and_a_score_is_the_users_own(mlp, listed):
    data = [{"x": x, "y": y} for x, y in listed]
    task = Task(
        mlp, data, step=lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
        score=lambda model, batch: -7.0, steps=150, lr=0.01,
    )  # fmt: skip
    row = actlab.sweep(task, bias=[None]).iloc[0]
    assert (row.val_score, row.verdict) == (-7, "healthy")


def written_out(p, y):
    return -(F.one_hot(y, 3) * p.log()).sum(1).mean()


def test_a_nan_ends_the_run_and_is_traced(mlp, rows):
    x, y = rows
    run = actlab.train(Task(mlp(nn.Softmax(1)), (x * 3000, y), written_out))
    assert (run.status, run.verdict) == ("diverged", "wrong_loss")
    binary = Task(mlp(nn.Sigmoid()), (x, F.one_hot(y).float()), nn.BCELoss(), lr=1e6, steps=30)
    assert actlab.train(binary.replace(optimizer="sgd", init_scale=1e6)).verdict != "healthy"


def test_an_error_names_the_users_line(mlp, rows):
    with pytest.raises(InputError, match=r"test_training.py, line \d+: ZeroDivisionError.*1 / 0"):
        actlab.train(Task(mlp, rows, lambda output, y: 1 / 0))


def test_bad_arguments_are_refused_with_the_cause(mlp, rows, listed):
    model, (x, y) = mlp(), rows
    for message, arguments in {
        "pass either": {"loss": None},
        "as many rows": {"data": (x, y[:5])},
        "read only once": {"data": iter(listed)},
        "wrap it in a DataLoader": {"data": TensorDataset(x, y)},
        "is empty": {"data": []},
        "each batch is a pair": {"data": [(x, y, y)]},
        "not the model's": {"optimizer": torch.optim.SGD(mlp().parameters())},
        "one number": {"loss": nn.CrossEntropyLoss(reduction="none")},
        "not part of the copy": {"loss": lambda *pair: F.cross_entropy(*pair) + model(x).sum()},
        "a scheduler has changed": {
            "optimizer": LinearLR(torch.optim.SGD(model.parameters())).optimizer
        },
        "expected a torch.nn.Module": {"model": lambda: None},
        "depth: cannot be changed": {"depth": 3},
        "lr: should be greater": {"lr": -1},
        "comes in batches already": {"data": listed, "batch_size": 8},
        "no GPU": {"device": "cuda:9"},
    }.items():
        with pytest.raises(InputError, match=message):
            actlab.train(
                Task(**{"model": model, "data": rows, "loss": F.cross_entropy} | arguments)
            )
    assert model[0].weight.grad is None


@pytest.mark.slow
@pytest.mark.parametrize("can_be_sent", [True, False])
def test_helper_processes_give_the_same_table(can_be_sent, mlp, rows, monkeypatch):
    held = None if can_be_sent else (number for number in range(3))
    task = Task(mlp, rows, lambda out, y: (held, F.cross_entropy(out, y))[1], steps=20)
    alone = actlab.sweep(task, lr=[0.01, 1], activation=["tanh", None])
    assert task.sampled().source.can_be_sent == can_be_sent
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    assert actlab.sweep(task, lr=[0.01, 1], activation=["tanh", None]).equals(alone)


@pytest.mark.slow
def test_a_saved_run_has_its_changes_and_weights_but_no_code(mlp, rows, tmp_path):
    run = actlab.train(Task(mlp, rows, F.cross_entropy, steps=10, activation="tanh"))
    opened = actlab.load(run.export(tmp_path / "run.zip"))
    assert opened.name == "Sequential, activation Tanh, steps 10"
    assert opened.layers.equals(run.layers) and opened.weights.keys() == run.weights.keys()
    assert "Tanh" in opened.export(tmp_path / "run.html").read_text()
    with pytest.raises(InputError, match="code of Sequential is not kept"):
        opened.model()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["cnn", "transformer"])
def test_the_built_in_networks_learn(network, tmp_path):
    run = actlab.train(built_in(network), frames=2, folder=tmp_path / "run")
    assert run.state == "healthy" and run.history.val_score.iloc[-1] > 0.95
    assert_same(actlab.load(tmp_path / "run").model(), run.model())


def test_the_stress_test_keeps_to_what_can_be_changed(mlp, rows):
    found = actlab.stress(Task(mlp, rows, F.cross_entropy, steps=100, lr=0.01), ["relu"], seeds=1)
    verdicts = found.table.set_index("condition").verdict
    assert list(verdicts.index) == ["ordinary", "large_steps", "large_weights", "negative_bias"]
    assert (verdicts["ordinary"], verdicts["negative_bias"]) == ("healthy", "dying_units")
    assert "Large steps" in found._repr_html_()


def test_frames_leave_a_model_alone_whose_forward_pass_changes_its_weights(listed, plain):
    class Shrinking(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.99)
            return super().forward(x)

    model = nn.Sequential(Shrinking(8, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = actlab.train(Task(model, listed, F.cross_entropy, optimizer, steps=20))
    plain(model, optimizer, listed, 20)
    torch.testing.assert_close(run.model().state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_step_may_draw_on_a_generator(mlp, listed):
    weights = (1.0 for _ in range(10_000))

    def step(model, batch):
        return next(weights) * F.cross_entropy(model(batch[0]), batch[1])

    assert actlab.train(Task(mlp, listed, step=step, steps=5), frames=2).status == "finished"
