"""A run's network outside actlab: as a module, and as the zip's script."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

from actlab import Experiment, InputError, load, train
from actlab.settings.experiment import choices
from testbed import plain
from tests.engine.reference import FORMULA

BASE = Experiment(dataset="wine", depth=3, width=8, steps=20, lr=0.01)
CASES = [
    {"activation": [*choices("activation"), FORMULA], "residual": True, "leak": 0.2},
    {"norm": "batch", "dropout": 0.2, "optimizer": "momentum", "clip": 1, "warmup": 5},
    {"norm": "layer", "loss": "mse"},
    {"output": "sigmoid", "loss": "mse"},
    {"dataset": "sine", "output": "tanh"},
]
# Blocks the import of actlab, prints each script's validation loss, then trains a new network.
DRIVER = """
import runpy, sys
sys.modules["actlab"] = None
for path in sys.argv[1:]:
    script = runpy.run_path(path, run_name="__main__")
    script["train"](script["build"](), script["data"]["x_train"], script["data"]["y_train"], 2)
"""


@pytest.fixture(scope="module")
def runs():
    return [train(BASE.replace(**changes), frames=2) for changes in CASES]


def test_the_model_reproduces_the_score(runs):
    for run in runs:
        _, _, x, y = run.data()
        score = plain.score(run.model()(x), y)
        assert score == pytest.approx(run.history.val_score.iloc[-1], abs=1e-5)


@pytest.mark.slow
def test_the_script_runs_without_actlab(runs, tmp_path):
    for number, run in enumerate(runs):
        with zipfile.ZipFile(run.export(tmp_path / "run.zip")) as archive:
            archive.extractall(tmp_path / str(number))
    command = [sys.executable, "-c", DRIVER, *sorted(tmp_path.glob("*/network.py"))]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
    losses = [float(line.split()[-1]) for line in printed if line.startswith("validation loss")]
    assert losses == pytest.approx([run.history.val_loss.iloc[-1] for run in runs], rel=1e-4)


def test_a_changed_data_file_is_noticed_and_never_exported(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 3))
    np.savez(tmp_path / "own.npz", x=x, y=np.arange(50) % 2)
    train(BASE.replace(dataset=tmp_path / "own.npz"), frames=2).export(tmp_path / "run.zip")
    np.savez(tmp_path / "own.npz", x=x[:40], y=np.arange(40) % 2)
    run = load(tmp_path / "run.zip")
    assert run.model()[0][0].in_features == 3
    with pytest.raises(InputError, match="has changed"):
        run.data()
    with zipfile.ZipFile(tmp_path / "run.zip") as archive:
        assert "data.safetensors" not in archive.namelist()
