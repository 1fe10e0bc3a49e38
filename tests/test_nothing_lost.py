"""Users' files, results and privacy outlast whatever goes wrong."""

import io
import os
import shutil
import stat
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import actlab
from actlab import Experiment, InputError
from actlab.cli import app
from actlab.report import export
from actlab.store import folder as folders
from actlab.store import format
from actlab.studies import parallel

SMALL = Experiment(dataset="xor", depth=1, width=4, steps=5)


def write_data(path, seed=0):
    x = np.random.default_rng(seed).normal(size=(40, 2)).round(3)
    pd.DataFrame({"t": range(40), "a": x[:, 0], "y": x[:, 1] > 0}).to_csv(path, index=False)
    return path


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    return write_data(tmp_path / "private" / "mine.csv")


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--steps", "5", "--depth", "1"])


@pytest.mark.parametrize("name", ["train", "sweep", "stress"])
def test_an_export_never_replaces_the_data(mine, home, name):
    before = mine.read_bytes()
    Path("link.csv").symlink_to(mine)
    result = command(name, "--dataset", mine, "--export", "link.csv")
    assert (result.exit_code, "it is the data file" in result.output) == (2, True)
    assert not list(home.glob("*/*"))  # nothing was trained
    with pytest.raises(InputError, match="it is the data file"):
        actlab.train(SMALL.replace(dataset=mine)).export(mine)
    assert mine.read_bytes() == before


def test_an_export_follows_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "real.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    actlab.train(SMALL).export(tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert stat.S_IMODE((tmp_path / "real.csv").stat().st_mode) == 0o600
    assert "sparsity" in (tmp_path / "real.csv").read_text()


def test_a_zip_names_no_folder_and_a_copy_of_the_data_is_recognised(mine, tmp_path):
    run = actlab.train(SMALL.replace(dataset=mine, columns={"t": "number"}))
    (theirs := tmp_path / "theirs").mkdir()
    with zipfile.ZipFile(run.export(theirs / "run.zip")) as archive:
        assert not any(b"private" in archive.read(name) for name in archive.namelist())
    assert run.experiment.dataset == str(mine)
    with pytest.raises(InputError, match=r"trained on mine.csv, which is not here"):
        actlab.load(theirs / "run.zip").data()
    shutil.copy(mine, theirs)
    assert actlab.load(theirs / "run.zip").data()[0].equal(run.data()[0])
    assert run.data()[0].shape[1] == 2


def test_columns_are_chosen_on_the_command_line_and_in_files(mine):
    assert "of 2 inputs" in command("train", "--dataset", mine, "--columns", "t=number").output
    experiment = SMALL.replace(dataset=mine, columns={"t": "number", "a, b": "leave out"})
    experiment.save("e.toml")
    assert Experiment.load("e.toml") == Experiment.from_text(experiment.to_text()) == experiment


def test_fixes_and_sweeps_refuse_data_that_has_changed(mine):
    experiment = SMALL.replace(dataset=mine)
    run = actlab.train(experiment)
    write_data(mine, seed=1)
    with pytest.raises(InputError, match="has changed since this run"):
        actlab.try_fixes(run)

    def change(done, total):
        if done:
            write_data(mine, seed=done + 1)

    with pytest.raises(InputError, match="has changed since this study"):
        actlab.sweep(experiment, width=range(1, 9), progress=change)
    write_data(mine)
    saved_again = actlab.sweep(experiment, width=range(1, 9), progress=lambda *_: os.utime(mine))
    assert saved_again.loss[3] == run.history.loss.iloc[-1]


def test_a_sweep_outlasts_an_export_that_fails(mine, home, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "write_whole", full)
    result = command("sweep", "--dataset", "xor", "--lr", "0.1,0.2", "--export", "map.csv")
    (spare,) = home.glob("sweeps/*.csv")
    assert (result.exit_code, str(spare) in result.output) == (2, True)
    assert pd.read_csv(spare).lr.tolist() == [0.1, 0.2]


def test_of_two_writers_that_race_for_a_folder_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "iterdir", lambda _: iter(()))  # both have found it empty
    actlab.train(SMALL, folder=tmp_path / "run")
    with pytest.raises(InputError, match="not empty"):
        actlab.train(SMALL.replace(seed=1), folder=tmp_path / "run")
    assert actlab.load(tmp_path / "run").experiment == SMALL


def test_no_flipped_bit_in_a_zip_opens_as_something_else():
    files = {name: name.encode() * 3 for name in (format.NAME, format.FRAMES, format.HEADER)}
    files |= {"history.csv": b"unread", format.WEIGHTS: b"weights"}
    whole = format.encode_zip(files)
    del files["history.csv"]
    opened = 0
    for bit in range(8 * len(whole)):
        raw = bytearray(whole)
        raw[bit // 8] ^= 1 << bit % 8
        with suppress(InputError):
            assert format.decode_zip(io.BytesIO(raw)) == files, bit
            opened += 1
    assert 0 < opened < 4 * len(whole)  # dates and the like


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.chdir(tmp_path)
    actlab.train(SMALL, folder="~/a").save("~/b")
    SMALL.save("~/e.toml")
    assert Experiment.load("~/e.toml") == actlab.load("~/b").experiment
    assert sorted(path.name for path in (tmp_path / "me").iterdir()) == ["a", "b", "e.toml"]
    assert not Path("~").exists()


def test_escape_codes_do_not_reach_the_terminal(mine, tmp_path):
    run = actlab.train(SMALL)
    run.name = "\x1b[2Jgone\x9b"
    mine.write_text("\x1b]0;title\x07,y\n" + "1,a\nword,b\n2,a\n" * 9)
    outputs = [
        CliRunner()
        .invoke(app, ["report", str(run.export(tmp_path / "run.zip"))], color=True)
        .output,
        command("train", "--dataset", mine).output,
        command("train", "--dataset", mine, "--target", "nothing").output,
    ]
    assert [set(text) & set("\x1b\x9b\x07") for text in outputs] == [set()] * 3
    assert "\\x1b[2Jgone" in outputs[0] and "\\x1b]0;title" in outputs[2]


def test_a_file_that_windows_holds_for_a_moment_is_tried_again(tmp_path, monkeypatch):
    def busy_at_first(real):
        refusals = iter([True, True])

        def call(*arguments):
            if next(refusals, False):
                raise PermissionError(13, "being used by another process")
            return real(*arguments)

        return call

    monkeypatch.setattr(Path, "replace", busy_at_first(Path.replace))
    monkeypatch.setattr(Path, "read_bytes", busy_at_first(Path.read_bytes))
    actlab.train(SMALL, folder=tmp_path / "run")
    assert folders.FolderReader(tmp_path / "run").header().status == "finished"
