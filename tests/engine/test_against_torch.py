"""From the same weights and batches, the engine follows torch.nn with torch.optim."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from actlab import Experiment
from actlab.engine.training import Training
from actlab.settings.experiment import choices
from testbed import plain
from tests.engine.reference import FORMULA, FixedDropout, settings_of, twin

BASE = {"dataset": "wine", "width": [7, 7, 5], "batch_size": 12, "steps": 6, "lr": 0.02}
EVERYTHING = {
    "weight_decay": 0.1,
    "clip": 0.5,
    "warmup": 3,
    "dropout": 0.25,
    "residual": True,
    "bias": 0.1,
    # Before batch norm a bias's gradient is rounding noise, which decay and Adam amplify from 0.
    "init": "torch_default",
    "events": [{"step": 2, "lr": 0.05}, {"step": 4, "lr": 0.003}],
}
CASES = [
    *({"activation": name, "init_scale": 2} for name in (*choices("activation"), FORMULA)),
    {"activation": "leaky_relu", "leak": 0.3},
    {"activation": ["tanh", "relu", "elu"]},
    *({"optimizer": name} for name in choices("optimizer")),
    *({"optimizer": "sgd", name: value} for name, value in EVERYTHING.items()),
    *(
        {"optimizer": optimizer, "norm": norm, **EVERYTHING}
        for optimizer, norm in product(choices("optimizer"), choices("norm"))
    ),
    *(
        {"output": output, "loss": loss}
        for output, loss in product(choices("output"), choices("loss"))
    ),
    *({"dataset": "diabetes", "output": name} for name in choices("output")),
    {"dataset": "moons", "width": [2, 2, 2], "residual": True, "activation": "tanh"},
]


@pytest.mark.parametrize("changes", CASES, ids=lambda case: "-".join(map(str, case.values()))[:40])
def test_the_engine_follows_torch(changes):
    experiment = Experiment(**BASE | changes)
    settings = settings_of(experiment)
    training = Training([experiment], frames=2, dtype=torch.float64)
    training.advance()
    member, network = training.members[0], training.population.network
    model = twin(experiment, training.weights(member))
    optimizer = plain.optimizer(settings, model)
    masks = [module for module in model.modules() if isinstance(module, FixedDropout)]
    lr = experiment.lr
    for step in range(experiment.steps):
        training.advance(steps=1)
        for mask, hidden in zip(masks, network.hidden, strict=False):
            mask.kept = hidden.dropout_mask[0].clone() > 0
        x, y = network.x[0].clone(), network.y[0].T.clone()
        lr = {event.step: event.lr for event in experiment.events}.get(step, lr)
        optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / (experiment.warmup or 1))
        optimizer.zero_grad()
        plain.loss(settings, model(x), y.argmax(1) if y.shape[1] > 1 else y).backward()
        if experiment.clip:
            nn.utils.clip_grad_norm_(model.parameters(), experiment.clip)
        optimizer.step()
    ours = twin(experiment, member.weights)
    torch.testing.assert_close(
        dict(ours.named_parameters()), dict(model.named_parameters()), rtol=1e-8, atol=1e-9
    )


def test_an_epoch_shows_each_row_once_with_its_own_target():
    experiment = Experiment(dataset="moons", depth=1, width=2, batch_size=200, steps=8)
    training = Training([experiment], frames=2)
    training.advance()
    network, examples = training.population.network, []
    while not training.done:
        training.advance(steps=1)
        examples += torch.column_stack([network.x[0], network.y[0].argmax(0)]).tolist()
    x, y, _, _ = plain.rows({"dataset": "moons"}, seed=0)
    rows = sorted(torch.column_stack([x, y]).tolist())
    assert sorted(examples[:800]) == sorted(examples[800:]) == rows
    assert examples[:800] != examples[800:]


def test_dropout_silences_its_share_afresh_in_each_step():
    training = Training([Experiment(depth=2, dropout=0.3, steps=2)], frames=2)
    training.advance()
    draws = []
    for _ in range(2):
        training.advance(steps=1)
        draws.append(training.population.network.dropout_masks.numpy() == 0)
    assert np.mean(draws) == pytest.approx(0.3, abs=0.015)
    assert np.mean(draws[0] & draws[1]) == pytest.approx(0.09, abs=0.015)
