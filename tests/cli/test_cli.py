"""The commands, run in this process."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

import actlab
from actlab.cli import app
from actlab.store import home

SMALL = ["--dataset", "wine", "--depth", "2", "--width", "8", "--steps", "150", "--lr", "0.01"]


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.slow
def test_help_names_every_setting_and_imports_nothing_heavy():
    text = run("train", "--help").output
    assert all(f"--{name.replace('_', '-')}" in text for name in actlab.Experiment.model_fields)
    script = "import sys, actlab.cli; print({'torch', 'pandas', 'streamlit'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
def test_train_keeps_its_run_and_exports_it(tmp_path):
    result = run("train", *SMALL, "--export", tmp_path / "a.json", "--export", tmp_path / "a.csv")
    assert "Verdict: healthy" in result.output
    (folder,) = home.folders()
    kept = actlab.load(folder)
    assert json.loads((tmp_path / "a.json").read_text())["experiment"] == kept.experiment.settings()
    assert pd.read_csv(tmp_path / "a.csv").dead.tolist() == kept.layers.dead.tolist()
    assert run("report", folder.name, "--check", "--strict").exit_code == 0


def test_flags_override_a_file_and_check_fails_a_failing_run(tmp_path):
    actlab.Experiment(dataset="wine", width=[8, 4], steps=60).save(tmp_path / "e.toml")
    result = run("train", tmp_path / "e.toml", "--bias", "-5", "--no-normalize", "--normalize")
    assert "Verdict: dying_units" in result.output
    (folder,) = home.folders()
    assert actlab.load(folder).experiment.widths == (8, 4)
    assert [run("report", folder, *flag).exit_code for flag in ([], ["--check"])] == [0, 1]


def test_strict_fails_on_a_warning():
    result = run("train", "--dataset", "diabetes", "--steps", "150")
    assert "Verdict: healthy, but it learns with damage" in result.output
    (folder,) = home.folders()
    flags = ["--check"], ["--check", "--strict"]
    assert [run("report", folder, *checks).exit_code for checks in flags] == [0, 1]


@pytest.mark.slow
def test_fix_ranks_changes_and_the_report_lists_them(tmp_path):
    result = run("train", *SMALL, "--bias", "-5", "--fix", "--export", tmp_path / "a.html")
    best = actlab.load(home.folders()[0]).fixes[0]
    assert best.works
    assert best.label in result.output
    assert best.label in (tmp_path / "a.html").read_text()


def test_sweep_varies_lists_and_ranges(tmp_path):
    varied = ["--activation", "relu,max(x, 0.1 * x)", "--init-scale", "0.1..10/3"]
    assert run("sweep", *SMALL, *varied, "--export", tmp_path / "s.csv").exit_code == 0
    table = pd.read_csv(tmp_path / "s.csv")
    assert table.init_scale.tolist() == [0.1, 1, 10] * 2
    assert table.activation.unique().tolist() == ["relu", "max(x, 0.1 * x)"]


def test_sweep_takes_lists_of_widths_and_a_range_of_one(tmp_path):
    varied = ["--width", "[4,4],[8,2]", "--lr", "0.01..1/1", "--export", tmp_path / "s.csv"]
    assert run("sweep", *SMALL, *varied).exit_code == 0
    assert pd.read_csv(tmp_path / "s.csv").width.tolist() == ["(4, 4)", "(8, 2)"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "--lr", "fast"], "lr: should be a valid number"),
        (["train", "--export", "run.pdf"], ".html"),
        (["train", "--export", "nowhere/run.csv"], "does not exist"),
        (["train", "--dataset", "nowhere.csv"], "nowhere.csv"),
        (["train", "nowhere.toml"], "nowhere.toml"),
        (["sweep", "--lr", "1..x"], "LOW..HIGH"),
        (["report", "nowhere.zip"], "nowhere.zip"),
    ],
)
def test_bad_input_names_its_cause_before_training(arguments, cause):
    result = run(*arguments)
    assert (result.exit_code, home.folders()) == (2, [])
    assert cause in result.output
