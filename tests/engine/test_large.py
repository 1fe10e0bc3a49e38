"""A large network's products may go to another library, and stay right."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from actlab import Experiment, train
from actlab.engine import onednn
from actlab.engine.training import Training
from actlab.threads import threads
from testbed import plain
from tests.engine.reference import assert_same_run, train_members, twin

LARGE = Experiment(depth=3, width=333, steps=5, lr=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation": "swish", "norm": "batch", "clip": 1, "batch_size": 200},
        {"depth": 12, "width": 160, "init_scale": 3e-4},  # denormal outputs and gradients
    ],
)
def test_the_callers_thread_count_changes_no_bit(changes):
    alone = train(LARGE.replace(**changes))
    with threads(3):
        assert_same_run(train_members([LARGE.replace(**changes)])[0], alone)
        assert_same_run(train(LARGE.replace(**changes)), alone)  # with frames on a second thread


def test_a_large_network_is_the_same_in_a_population():
    assert_same_run(train_members([LARGE.replace(seed=1), LARGE])[1], train_members([LARGE])[0])


@pytest.mark.parametrize("use_onednn", [False, torch.backends.mkldnn.is_available()])
def test_either_library_follows_torch(monkeypatch, use_onednn):
    monkeypatch.setattr(onednn, "suits_this_cpu", lambda: use_onednn)
    product = Mock(wraps=onednn.product)
    monkeypatch.setattr(onednn, "product", product)
    experiment = LARGE.replace(optimizer="sgd", activation="tanh", bias=0.1, steps=1)
    training = Training([experiment])
    model = twin(experiment, training.weights(training.members[0]))
    while not training.done:
        training.advance()
    network = training.population.network
    plain.loss({}, model(network.x[0].double()), network.y[0].argmax(0)).backward()
    torch.optim.SGD(model.parameters(), experiment.lr).step()
    ours = twin(experiment, training.members[0].weights)
    torch.testing.assert_close([*ours.parameters()], [*model.parameters()], rtol=0, atol=1e-7)
    assert product.called == use_onednn


def test_the_optimizer_state_of_dead_units_never_turns_denormal():
    training = Training([LARGE.replace(depth=2, bias=-50, steps=100)], frames=2)
    with torch.inference_mode():
        mean = training.population.optimizer_state[1].fill_(1e-34)
    while not training.done:
        training.advance(steps=10)
        assert not ((mean != 0) & (mean.abs() < np.finfo(np.float32).tiny)).any()
