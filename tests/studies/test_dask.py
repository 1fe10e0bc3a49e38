"""Sweeps on a real Dask scheduler with two worker processes."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from actlab import Experiment, InputError, Task, sweep
from actlab.studies import parallel

distributed = pytest.importorskip("distributed")

BASE = Experiment(dataset="sine", activation="elu", depth=2, steps=100, optimizer="sgd")
AXES = {"width": range(3, 13), "lr": [0.1, 1e6]}


@pytest.mark.slow
@patch.dict(os.environ)  # Dask sets OMP_NUM_THREADS and others in this process too
def test_dask_gives_the_local_table_even_when_a_worker_is_killed(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    local = sweep(BASE, **AXES)
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster:
        assert sweep(BASE, scheduler=cluster.scheduler_address, **AXES).equals(local)
        x = torch.randn(200, 4)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        task = Task(model, (x, x.argmax(1)), lambda *pair: F.cross_entropy(*pair), steps=10)
        there = sweep(task, scheduler=cluster.scheduler_address, bias=[None, -9])
        assert there.equals(sweep(task, bias=[None, -9]))
        victims = [cluster.workers[0].pid]

        def kill_one(done, total):
            if done and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        table = sweep(BASE, scheduler=cluster.scheduler_address, progress=kill_one, **AXES)
    assert not victims and table.equals(local)


def test_an_address_that_is_none_is_a_clear_error():
    with pytest.raises(InputError, match="scheduler: cannot reach"):
        sweep(BASE, scheduler="nonsense://", lr=[0.1])
