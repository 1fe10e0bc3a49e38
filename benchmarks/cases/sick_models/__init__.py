"""Sick models, each with a sound twin, for measuring whether a fix cures them.

The cases are model-labelled: a model wrote them and named their faults, without sight of the code
that looks for fixes. Tune on `tuning.CASES`; `held_out.CASES` shares no model class with it
beyond torch's own layers and is for reporting only.

One rule sets every `cured_at`: chance + 0.9 × (the twin's worst seed − chance), rounded to two
decimals, where chance is the score of the best constant guess from the training rows. A case is
valid if, under `plain_train` on seeds 0, 1 and 2, the twin is always above `cured_at` and the sick
model is always at least 0.05 below it.
`python -m benchmarks.cases.sick_models tuning` checks both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCH_SIZE = 64

Loss = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[nn.Module, Any], Tensor]


class Setup(NamedTuple):
    """The objects a user holds just before training. One of `loss` and `step` is None."""

    model: nn.Module
    data: Any  # a shuffling DataLoader, a list of batches, or a tuple of tensors (x, y)
    loss: Loss | None
    step: Step | None
    optimizer: torch.optim.Optimizer
    steps: int
    test: Callable[[nn.Module], float]  # accuracy or R² on rows that are not in `data`


@dataclass(frozen=True)
class Case:
    """A sick model. `make(seed, sick)` seeds torch and builds it, or its twin if not `sick`."""

    name: str
    build: str  # "mlp", "cnn", "residual", "transformer", "recurrent" or "autoencoder"
    fault: str
    make: Callable[[int, bool], Setup]
    cured_at: float


def batches(data: Any) -> Iterator[Any]:
    """Batches without end; a pair of tensors is shuffled anew for each epoch."""
    while True:
        if isinstance(data, tuple):
            x, y = data
            for rows in torch.randperm(len(x)).split(BATCH_SIZE):
                yield x[rows], y[rows]
        else:
            yield from data


def plain_train(setup: Setup) -> nn.Module:
    """Train the setup's model in place with the textbook loop."""
    model = setup.model.train()
    for batch in islice(batches(setup.data), setup.steps):
        setup.optimizer.zero_grad()
        loss = setup.step(model, batch) if setup.step else setup.loss(model(batch[0]), batch[1])
        loss.backward()
        setup.optimizer.step()
    return model
