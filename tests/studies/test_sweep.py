"""Sweeps: equal to single runs, resumed, and robust to killed processes."""

import json
import subprocess
import sys
from itertools import product

import numpy as np
import psutil
import pytest

from actlab import Experiment, InputError, compare, sweep, train
from actlab.report.outcomes import outcome
from actlab.settings.grid import Grid
from actlab.studies import parallel
from actlab.studies.sweep import outcomes
from actlab.studies.train import train_for_verdicts, train_together

BASE = Experiment(dataset="sine", activation="elu", depth=2, width=5, steps=20, optimizer="sgd")
AXES = {"width": [3, 5, 8], "lr": np.array([0.1, 1e6])}

# The first chunk lasts until the helper is in its second.
# There the helper reports its id, and dies or trains for hours.
WITH_A_HELPER = """
import json, os, signal, sys, time
from pathlib import Path
from actlab import Experiment, train
from actlab.settings.grid import Grid
from actlab.studies import parallel
from actlab.studies.train import train_together

parent, fate, mark = os.getpid(), sys.argv[1], Path(sys.argv[2])
parallel.cores = lambda: 2

def work(chunk):
    if os.getpid() == parent:
        while not mark.exists():
            time.sleep(0.05)
    elif 2 in chunk:
        print(os.getpid(), flush=True)
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL) if fate == "dies" else train(Experiment(steps=10**8))
    return min(chunk), os.getpid() == parent

results = parallel.parallel_map(work, ({n: Experiment()} for n in range(4)))
if fate == "cancelled":
    while next(results)[0] != 0:
        pass
    results.close()
print(json.dumps(sorted(results)))
"""


@pytest.fixture(autouse=True)
def no_helpers(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)


def test_each_cell_equals_the_run_alone():
    table = sweep(BASE, **AXES)
    assert list(table.width) == [3, 3, 5, 5, 8, 8]
    assert set(table.status) == {"finished", "diverged"}
    for row in table.to_dict("records"):
        settings = {name: row.pop(name) for name in AXES}
        alone = outcome(train(BASE.replace(**settings)))
        np.testing.assert_equal(row | {"evidence": ""}, alone | {"evidence": ""})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"dataset": "circles", "width": 32, "steps": 300, "init_scale": 6.1, "lr": 0.036},
        {"dataset": "moons", "depth": 4, "width": 16, "optimizer": "sgd", "init_scale": 2.1},
        {"dataset": "wine", "width": 32, "activation": "tanh", "init_scale": 2.4, "lr": 0.002},
    ],
)
def test_a_cell_that_five_frames_would_misjudge_gets_the_verdict_of_its_run(settings):
    """Which seeds are such cells depends on how the CPU rounds."""
    experiment, seeds = Experiment(**settings), range(10)
    right = [run.state for run in compare(experiment, seed=seeds)]
    members = [experiment.replace(seed=seed) for seed in seeds]
    assert [run.state for run in train_together(members, frames=5, verdict_only=True)] != right
    assert sweep(experiment, seed=seeds).state.tolist() == right


def test_a_lenient_grid_refuses_only_its_impossible_cells():
    axes = {"dataset": ["xor", "sine"], "depth": ["0", "1"]}
    grid = Grid(BASE.replace(loss="cross_entropy"), axes, lenient=True)
    rows = {}
    for finished in outcomes(grid):
        rows |= finished
    table = grid.table(rows)
    assert (table.state == "refused").tolist() == [True, False, True, True]
    assert "depth: should be greater" in table.evidence[0]
    assert "cross_entropy needs classes" in table.evidence[3]


def test_an_axis_of_losses_keeps_its_column():
    table = sweep(BASE.replace(dataset="xor"), loss=["mse", "cross_entropy"])
    assert list(table.loss) == ["mse", "cross_entropy"] and (table.final_loss > 0).all()


def test_an_interrupted_sweep_resumes_without_redoing_cells(home, monkeypatch):
    expected = sweep(BASE, **AXES)
    trained = []

    def noting_cells(experiments):
        trained.extend((experiment.width, experiment.lr) for experiment in experiments)
        return train_for_verdicts(experiments)

    monkeypatch.setattr("actlab.studies.sweep.train_for_verdicts", noting_cells)

    def interrupt(done, total):
        if done >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(BASE, progress=interrupt, **AXES)
    (checkpoint,) = (home / "sweeps").iterdir()
    checkpoint.write_text(checkpoint.read_text() + '\n[[4, {"verd')
    assert sweep(BASE, **AXES).equals(expected)
    assert sorted(trained) == list(product(*AXES.values()))
    assert not checkpoint.exists()


def test_too_many_cells_are_refused():
    with pytest.raises(InputError, match="more than 1,000,000"):
        sweep(BASE, seed=range(9901), warmup=range(101))


def with_a_helper(fate, folder):
    command = [sys.executable, "-c", WITH_A_HELPER, fate, folder / "mark"]
    return psutil.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_killed_helper_loses_no_chunk(tmp_path):
    with with_a_helper("dies", tmp_path) as process:
        done = json.loads(process.communicate(timeout=120)[0].splitlines()[-1])
    assert done == [[0, True], [1, False], [2, True], [3, True]]


@pytest.mark.slow
def test_cancelling_ends_a_helpers_chunk(tmp_path):
    with with_a_helper("cancelled", tmp_path) as process:
        helper = int(process.communicate(timeout=90)[0].split()[0])
    assert not psutil.pid_exists(helper)


@pytest.mark.slow
def test_kill_9_leaves_no_process_behind(tmp_path):
    with with_a_helper("hangs", tmp_path) as process:
        helper = int(process.stdout.readline())
        children = process.children(recursive=True)
        process.kill()
    assert helper in [child.pid for child in children]
    for _ in range(300):
        _, children = psutil.wait_procs(children, timeout=0.1)
        children = [child for child in children if running(child)]
        if not children:
            break
    for child in children:
        child.kill()
    assert not children


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
