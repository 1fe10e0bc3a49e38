import pytest
import torch
import torch.nn.functional as F
from torch import nn

from actlab.studies import parallel


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(parallel, "cores", lambda: 1)


@pytest.fixture
def rows():
    x = torch.randn(1024, 8, generator=torch.Generator().manual_seed(1))
    return x, x[:, :3].argmax(1)


@pytest.fixture
def listed(rows):
    return list(zip(*(tensor.split(64) for tensor in rows), strict=True))


@pytest.fixture
def mlp():
    def mlp(*last):
        hidden = nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(24, 3), *last)

    return mlp


@pytest.fixture
def plain():
    def plain(model, optimizer, batches, steps, loss=F.cross_entropy):
        for step in range(steps):
            x, y = batches[step % len(batches)]
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        return model

    return plain
