"""Each change against the same thing written by hand, and against its own pasted lines."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab import InputError, Task


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.ReLU(inplace=True))
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.w1, self.b1 = nn.Parameter(torch.randn(16, 12) / 4), nn.Parameter(torch.ones(12))
        self.fc, self.act, self.head = nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3)
        self.squash = nn.LogSoftmax(1)
        self.features[0].requires_grad_(False)

    def forward(self, x):
        x = self.block(self.features(x.view(-1, 2, 4))).flatten(1)
        return self.squash(self.head(self.act(self.fc(self.act(x @ self.w1 + self.b1)))))


CHANGES = [
    {"lr": 0.02, "weight_decay": 0.1},
    {"optimizer": "momentum", "lr": 0.1},
    {"warmup": 5, "clip": 0.01},
    {"init": "he"},
    {"init": "torch_default", "init_scale": 0.5, "bias": -0.5},
    {"init": "orthogonal", "unfreeze": True},
    {"unfreeze": True, "optimizer": "rmsprop"},
    {"activation": "leaky_relu", "leak": 0.2},
    {"output": "linear", "loss": "auto"},
    {"output": "tanh"},
    {"normalize": True},
    {"dropout": 0.3},
    {"norm": "batch"},
    {"norm": "layer", "activation": "gelu"},
]


@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_the_pasted_lines_train_as_the_change_does(changes, listed, plain):
    model, data = Mixed(), [(3 * x + 1, y) for x, y in listed]
    optimizer = torch.optim.Adam([*model.parameters()][1:], 0.01)
    task = Task(model, data, F.nll_loss, optimizer, 8)
    ours = actlab.train(task.replace(**changes), frames=2).model()
    unchanged = plain(*copy.deepcopy((model, optimizer)), data, 8, F.nll_loss).eval()
    names = {"torch": torch, "nn": nn, "model": model, "optimizer": optimizer}
    torch.manual_seed(0)
    exec(task.replace(**changes).edit().code, names)
    bound = {name for name in names if not name.startswith("_")}
    assert bound <= {"torch", "nn", "model", "optimizer", "loss_fn"}  # and none of the user's
    plain(model, names["optimizer"], data, 8, names.get("loss_fn", F.nll_loss))
    with torch.no_grad():  # in which a transformer layer takes its fast path
        x = data[0][0]
        torch.testing.assert_close(ours(x), model.eval()(x), rtol=0, atol=0)
        assert not torch.allclose(ours(x), unchanged(x), atol=1e-3)


class Functional(nn.Module):
    """One function as a hidden activation, as a gate and on the output."""

    def __init__(self, hidden=None, rate=0.5):
        super().__init__()
        self.a, self.b, self.gate, self.c, self.d = (nn.Linear(8, 8) for _ in range(5))
        self.squash, self.hidden, self.rate = nn.Sigmoid(), hidden, rate

    def forward(self, x):
        if self.hidden:
            x = self.hidden(self.b(self.hidden(self.a(x))))
            x = F.dropout(
                self.hidden(self.c(x * torch.sigmoid(self.gate(x)))), self.rate, self.training
            )
            return self.squash(self.d(x))
        x = self.a(x)
        x.relu_()
        x = torch.sigmoid(self.b(x))
        x = F.dropout(self.squash(self.c(x * torch.sigmoid(self.gate(x)))), 0.5, self.training)
        return self.squash(self.d(x))


def test_only_hidden_calls_are_replaced(listed, plain):
    model, by_hand = Functional(), Functional(F.elu, rate=0.0)
    by_hand.load_state_dict(model.state_dict())
    task = Task(model, listed, F.cross_entropy, steps=40, activation="elu", dropout=0)
    run = actlab.train(task)
    plain(by_hand, torch.optim.Adam(by_hand.parameters()), listed, 40)
    for trained in (run.model(), copy.deepcopy(run.model())):
        torch.testing.assert_close(trained(listed[0][0]), by_hand(listed[0][0]))
    assert [layer.activation for layer in run.recording.setup.layers].count("elu") == 3
    assert "use nn.ELU() in place of sigmoid: torch.sigmoid(self.b(x))" in task.edit().code
    linear = actlab.train(task.replace(output="linear", steps=0)).model()
    torch.testing.assert_close(
        linear(listed[0][0]).sigmoid(), actlab.train(task.replace(steps=0)).model()(listed[0][0])
    )


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.head = nn.Linear(8, 8), nn.ReLU(True), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.fc(x)
        self.act(hidden)
        return self.head(hidden)


def test_an_activation_whose_result_is_dropped_is_still_replaced(rows):
    model = InPlace()
    task = Task(model, rows, F.cross_entropy, steps=0, activation="tanh")
    wanted = model.head(model.fc(rows[0]).tanh())
    torch.testing.assert_close(actlab.train(task).model()(rows[0]), wanted)
    assert "assign its result" in task.edit().code


def test_pasted_lines_find_modules_whose_names_are_no_positions(mlp, rows):
    inner = nn.Sequential(nn.Identity(), *mlp())[1:]
    model = nn.Sequential()
    model.add_module("in", inner)
    task = Task(model, rows, F.cross_entropy, steps=0, activation="tanh", bias=1, dropout=0.1)
    exec(task.edit().code, {"nn": nn, "model": model})
    torch.testing.assert_close(model.eval()(rows[0]), actlab.train(task).model()(rows[0]))


@pytest.mark.slow
def test_standardised_inputs_and_targets_stay_in_the_users_units(rows):
    x = rows[0] * torch.logspace(-1, 3, 8) + 500
    y = 9000 + 300 * rows[0][:, :1]
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    trained = actlab.train(Task(model, (x, y), F.mse_loss, lr=0.01, normalize=True)).model()
    assert F.mse_loss(trained(x), y) < 0.01 * y.var()
    seen = []
    trained[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    trained(x)
    torch.testing.assert_close(seen[0], (x - x.mean(0)) / x.std(0), atol=0.01, rtol=0)


def test_dropout_is_put_in_where_there_is_none(mlp, rows):
    model = actlab.train(Task(mlp, rows, F.cross_entropy, steps=1, dropout=0.25)).model()
    assert [layer.p for layer in model.modules() if isinstance(layer, nn.Dropout)] == [0.25, 0.25]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(5, 8), nn.LSTM(8, 8), nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens.T))[0][-1])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"activation": "relu"}, "no hidden activation"),
        ({"norm": "batch"}, "no plain linear layer"),
        ({"normalize": True}, "not a tensor of real numbers"),
        ({"unfreeze": True}, "trained already"),
        ({"init": "lsuv"}, "only for the built-in MLP"),
        ({"loss": "mse"}, "call for cross_entropy"),
        ({"leak": 0.1}, "not Leaky ReLU"),
    ],
)
def test_a_change_that_cannot_apply_says_why(changes, reason):
    task = Task(Recurrent, (torch.randint(5, (64, 6)), torch.randint(3, (64,))), F.cross_entropy)
    with pytest.raises(InputError, match=f"^{next(iter(changes))}: .*{reason}"):
        actlab.train(task.replace(**changes))


class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.fc(x.view(-1, self.fc.in_features)).relu())


def test_a_norm_that_would_break_the_model_is_refused(rows):
    with pytest.raises(InputError, match=r"norm: the model does not run .*in_features"):
        actlab.train(Task(Peeking, rows, F.cross_entropy, norm="layer"))


def test_numbers_reach_the_model_unrounded(mlp, rows):
    task = Task(mlp().double(), (rows[0].double(), rows[1]), F.cross_entropy)
    parts = task.replace(bias=1 / 3, lr=1 / 7, dropout=1 / 9).parts()
    assert parts.model[0].bias[0].item() == 1 / 3
    assert parts.optimizer.param_groups[0]["lr"] == 1 / 7
    assert parts.model[2][0].p == 1 / 9


@pytest.mark.parametrize(
    "name",
    [
        "x = 1 / 0; y",
        "a\nraise SystemExit",
        'it\'s "so"',
        "{0}",
        "ﬁ",
        "٠",
        "__debug__",
        "a b " * 30,
    ],
    ids=ascii,
)
def test_a_modules_name_is_never_run_as_code(name, rows):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(8, 3))
    model.add_module(f"{name}2", nn.ReLU())
    model.add_module("head", nn.Linear(3, 3))
    task = Task(model, rows, F.cross_entropy, bias=2, activation="tanh", norm="layer", init="he")
    (layer, _), activation, _ = task.parts().model
    assert layer.bias.tolist() == [2, 2, 2] and isinstance(activation, nn.Tanh)


def test_the_name_of_the_users_file_stays_inside_a_comment(rows):
    source = "def forward(self, x):\n    return self.head(self.fc(x).relu())"
    names = {}
    exec(compile(source, "model\nraise SystemExit #.py", "exec"), names)
    model = type("Odd", (Peeking,), {"forward": names["forward"]})()
    task = Task(model, rows, F.cross_entropy, activation="tanh")
    assert all(line.startswith("#") for line in task.edit().code.splitlines())
    torch.testing.assert_close(task.parts().model(rows[0]), model.head(model.fc(rows[0]).tanh()))


def test_a_typed_formula_is_applied_and_left_to_the_user(mlp, rows):
    model = mlp()
    task = Task(model, rows, F.cross_entropy, activation="x * tanh(x)")
    x = torch.randn(5)
    torch.testing.assert_close(task.parts().model[1](x), x * x.tanh())
    assert "model[1] = ...  # a module that computes" in task.edit().code


@pytest.mark.slow
def test_a_model_with_pasted_hooks_can_be_copied_saved_and_trained_again(mlp, rows):
    x, y = 50 * rows[0] + 9, 1000 * rows[0][:, :3]
    task = Task(mlp(), (x, y), F.mse_loss, steps=0, normalize=True, output="tanh")
    model = task.trained({})
    saved_twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    for other in (copy.deepcopy(model), saved_twice, Task(model, (x, y), F.mse_loss).trained({})):
        assert torch.equal(other(x), model(x))
    assert model(x).std() > 10


def test_a_changed_copy_is_freed_without_the_garbage_collector(mlp, rows):
    changes = {"init": "he", "normalize": True, "norm": "batch", "warmup": 3, "clip": 1, "lr": 0.1}
    task = Task(mlp(), rows, F.cross_entropy, **changes).check()
    gc.disable()
    try:
        parts = task.parts()
        references = [weakref.ref(parameter) for parameter in parts.model.parameters()]
        del parts
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def _flat_cross_entropy(output, y):
    return F.cross_entropy(output.reshape(-1, 3), y.flatten())


# The shape of the outputs, a target for them, and the loss that they call for.
USUAL_LOSSES = {
    "classes": ((3,), lambda y: y, F.cross_entropy),
    "classes last": ((4, 3), lambda y: y[:, None].repeat(1, 4), _flat_cross_entropy),
    "classes of pixels": ((3, 2, 2), lambda y: y[:, None, None].repeat(1, 2, 2), F.cross_entropy),
    "one-hot": ((3,), lambda y: F.one_hot(y).float(), F.cross_entropy),
    "one-hot last": (
        (4, 3),
        lambda y: F.one_hot(y[:, None].repeat(1, 4)).float(),
        lambda output, y: _flat_cross_entropy(output, y.argmax(-1)),
    ),
    "binary": ((1,), lambda y: (y[:, None] > 0).float(), F.binary_cross_entropy_with_logits),
    "numbers": ((1,), lambda y: y[:, None] * 0.7, F.mse_loss),
}


@pytest.mark.parametrize("name", USUAL_LOSSES)
def test_the_usual_loss_follows_the_targets(name, rows):
    shape, make_target, expected = USUAL_LOSSES[name]
    x, y = rows[0][:100], make_target(rows[1][:100])
    model = nn.Sequential(nn.Linear(8, math.prod(shape)), nn.Unflatten(1, shape))
    parts = Task(model, (x, y), lambda output, y: output.mean()).replace(loss="auto").parts()
    torch.testing.assert_close(parts.step(parts.model, (x, y)), expected(model(x), y))
