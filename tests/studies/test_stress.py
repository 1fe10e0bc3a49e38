"""The stress test: its cells, its sentences and its command."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import actlab
from actlab import Experiment
from actlab.cli import app
from actlab.settings.stress import StressGrid
from actlab.studies import parallel

SMALL = Experiment(dataset="wine", depth=3, width=16, steps=200, lr=0.003)


@pytest.fixture(autouse=True)
def no_helpers(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)


@pytest.mark.slow
def test_each_cell_is_the_run_that_its_column_describes():
    result = actlab.stress(SMALL, ["relu", "tanh"], seeds=2)
    table = result.table.set_index(["condition", "activation", "seed"])
    columns = {
        "ordinary": {}, "deep": {"depth": 9}, "large_steps": {"lr": 0.3},
        "large_weights": {"init_scale": 5}, "negative_bias": {"bias": -3},
        "unscaled_data": {"normalize": False},
    }  # fmt: skip
    assert len(table) == 24
    for condition, change in columns.items():
        run = actlab.train(SMALL.replace(activation="tanh", init="xavier", seed=1, **change))
        cell = table.loc[condition, "tanh", 1]
        assert (cell.state, cell.loss) == (run.state, run.history.loss.iloc[-1])
    assert [detail for _, detail in result.headings][:5] == [
        "3 layers, rate 0.003", "9 layers", "rate 0.3", "initial scale 5", "bias -3"
    ]  # fmt: skip


@pytest.mark.slow
def test_its_sentences_follow_from_its_measurements():
    result = actlab.stress(SMALL.replace(depth=5), ["relu", "step"], seeds=1)
    assert result.sentences["step"] == "It fails everywhere (no gradient gets back)."
    failures = result.sentences["relu"].split(";")[0]
    assert "a negative bias (up to 100% of a layer dead)" in failures
    assert "ordinary" not in failures
    gentle = actlab.stress(SMALL.replace(depth=5, bias=3), ["relu"], seeds=1)
    assert "negative bias" not in gentle.sentences["relu"]


@pytest.mark.slow
def test_the_command_takes_a_file_and_a_formula_and_exports(tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 2)) * 500
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x[:, 0] > 0}).to_csv(
        tmp_path / "my.csv", index=False
    )
    exports = [f"--export={tmp_path / name}" for name in ("s.html", "s.csv", "s.json")]
    flags = [
        "--dataset",
        str(tmp_path / "my.csv"),
        "--width",
        "8,4",
        "--steps",
        "30",
        "--seeds",
        "1",
    ]
    result = CliRunner().invoke(
        app, ["stress", *flags, "--activation", "relu,max(x, -1)", *exports]
    )
    assert result.exit_code == 0, result.output
    assert "max(x, -1): It " in result.output
    assert len(pd.read_csv(tmp_path / "s.csv")) == 12
    assert json.loads((tmp_path / "s.json").read_text())["experiment"]["dataset"] == "my.csv"
    page = (tmp_path / "s.html").read_text()
    assert page.count('class="al-cell') == 12
    assert (
        "8 layers" in page
        and re.search(r"inputs of about [45]\d\d<", page)
        and str(tmp_path) not in page
    )


def test_an_impossible_condition_spares_the_others_and_a_wrong_name_is_refused():
    result = actlab.stress(SMALL.replace(lr=1e5, steps=3), "relu", seeds=1)
    assert result.table.query("state == 'refused'").condition.tolist() == ["large_steps"]
    assert "cannot be trained with large steps (lr: should be less" in result.sentences["relu"]
    with pytest.raises(actlab.InputError, match="did you mean sigmoid"):
        actlab.stress(SMALL, ["sigmod"])


def test_only_the_default_settings_are_called_ordinary():
    assert StressGrid(Experiment()).heading("ordinary")[0] == "Ordinary"
    assert StressGrid(Experiment(bias=-3)).heading("ordinary")[0] == "Your settings"
