from functools import cache

import pytest

from actlab import Experiment
from actlab.studies.train import train_together

SMALL = {"dataset": "circles", "depth": 3, "width": 16, "lr": 0.01, "steps": 200}


@cache
def _train(experiment, frames):
    return train_together([experiment], frames=frames, verdict_only=True)[0]


@pytest.fixture
def trained():
    """A small healthy network with some settings changed. Runs are shared: leave them unchanged."""
    return lambda frames=20, **changes: _train(Experiment(**SMALL | changes), frames)
