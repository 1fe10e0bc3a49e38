"""DDP, with two real processes. The second runs this file as a script."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn

import actlab
from actlab.store import home

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


def train(rank, watched):
    """Unit 0 fires only on rank 0's rows, unit 1 only on rank 1's, and unit 2 on neither."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1))
    model[0].weight.data = torch.tensor([[1.0], [-1], [0], [0]])
    model[0].bias.data = torch.tensor([0.0, 0, -1, 1])
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.01)
    run = actlab.watch(wrapped, optimizer, quiet=True) if watched else None
    losses = []
    for _ in range(20):
        x = (1 + torch.rand(16, 1)) * (1 - 2 * rank)
        loss = F.mse_loss(wrapped(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if not run:
        return {"losses": losses}
    run.close()
    return {
        "losses": losses,
        "dead": run.dead_units["1"],
        "loss": run.history.loss[0],
        "rows": int(run.layers.rows[0]),
        "steps": run.recording.steps.tolist(),
        "unobserved": list(run.recording.setup.unobserved),
        "writes": run.folder is not None,
    }


def work(rank, meeting):
    wait = timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{meeting}", wait, world_size=2, rank=rank)
    try:
        found = {"both": train(rank, True), "neither": train(rank, False)}
        found["one"] = train(rank, rank == 0)
        distributed.barrier()
        return found
    finally:
        distributed.destroy_process_group()


def test_ranks_are_added_up_and_one_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, __file__, str(tmp_path / "meeting")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ) as other:
        try:
            first = work(0, tmp_path / "meeting")
            second = json.loads(other.communicate(timeout=120)[0].splitlines()[-1])
        finally:
            other.kill()

    for rank in (first, second):
        both = rank["both"]
        assert both["losses"] == rank["neither"]["losses"] == rank["one"]["losses"]
        assert (both["dead"], both["rows"], both["unobserved"]) == ([2], 32, [])
        assert both["steps"][-1] == 20
        mean = (first["both"]["losses"][0] + second["both"]["losses"][0]) / 2
        assert both["loss"] == pytest.approx(mean)
    assert (first["both"]["writes"], second["both"]["writes"]) == (True, False)
    assert first["one"]["dead"] == [1, 2]
    assert "Not every rank" in first["one"]["unobserved"][0]
    assert len(home.folders()) == 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(work(1, sys.argv[1])))
