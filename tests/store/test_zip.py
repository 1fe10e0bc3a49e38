"""Zips: those that must open, and those that must be refused without a byte being written."""

import io
import json
import random
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from actlab import Experiment, InputError, load, train
from actlab.report.export import table_csv
from actlab.store import format
from testbed import plain

FORMAT_1 = Path(__file__).with_name("format-1.zip")
WATCHED_1 = Path(__file__).with_name("format-1-watched.zip")


def packed(files, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return out.getvalue()


@pytest.fixture(scope="module")
def files():
    return train(Experiment(dataset="wine", depth=2, width=3, steps=2)).files()


def header(files, **changes):
    return files | {"run.json": json.dumps(json.loads(files["run.json"]) | changes)}


def test_format_1_opens_whole(tmp_path):
    """The tables in the zip were written with it, and `load` does not read them."""
    with zipfile.ZipFile(FORMAT_1) as zipped:
        zipped.extractall(tmp_path / "run")
    for run in (load(FORMAT_1), load(tmp_path / "run")):
        assert (run.name, run.status) == ("Format 1", "finished")
        assert run.experiment == Experiment.load(tmp_path / "run" / "experiment.toml")
        assert [mark.step for mark in run.recording.setup.marks] == [10]
        assert [fix.changes for fix in run.fixes] == [{"lr": 0.01}]
        assert {"fit", "responses", "pre_histogram"} <= set(run.recording.frames[-1].pictures)
        for name in ("history", "layers", "units"):
            saved = pd.read_csv(tmp_path / "run" / f"{name}.csv")
            pd.testing.assert_frame_equal(getattr(run, name)[list(saved)], saved, check_dtype=False)
        _, _, x, y = run.data()
        assert plain.score(run.model()(x), y) == run.history.val_score.iloc[-1]


def test_a_watched_run_of_format_1_opens_whole(tmp_path):
    with zipfile.ZipFile(WATCHED_1) as zipped:
        zipped.extractall(tmp_path / "run")
    findings = json.loads((tmp_path / "run" / "findings.json").read_text("utf-8"))
    for run in (load(WATCHED_1), load(tmp_path / "run"), load(load(WATCHED_1).save())):
        assert (run.name, run.status, run.experiment) == ("Watched, format 1", "finished", None)
        assert run.dead_units == findings["dead_units"] == {"conv": [1], "fc": []}
        assert "after mix" in run.recording.setup.unobserved[0]
        assert run.history.tokens.iloc[-1] == 32 * 39  # logged by the user
        for name in ("history", "layers", "units"):
            saved = pd.read_csv(tmp_path / "run" / f"{name}.csv")
            pd.testing.assert_frame_equal(getattr(run, name)[list(saved)], saved, check_dtype=False)


def test_format_2_opens_whole(tmp_path):
    with zipfile.ZipFile(FORMAT_1.with_name("format-2.zip")) as zipped:
        zipped.extractall(tmp_path)
    run = load(FORMAT_1.with_name("format-2.zip"))
    setup = run.recording.setup
    assert (setup.watched, setup.optimizer, setup.layers[0].residual) == (True, "sgd", True)
    assert [observation.kind for observation in setup.observations] == ["never_cleared"]
    assert (run.history.tokens.iloc[-1], run.history.logged_score.iloc[-1]) == (320, 12)
    for name in ("history", "layers", "units"):
        saved = pd.read_csv(tmp_path / f"{name}.csv", dtype={"layer": str})
        pd.testing.assert_frame_equal(getattr(run, name)[list(saved)], saved, check_dtype=False)


def test_format_3_opens_whole(tmp_path):
    with zipfile.ZipFile(FORMAT_1.with_name("format-3.zip")) as zipped:
        zipped.extractall(tmp_path)
    run = load(FORMAT_1.with_name("format-3.zip"))
    wiring = run.recording.setup.layers[0].wiring
    assert (wiring.fed_by, wiring.read_by) == (("0.linear1.weight",), ("0.linear2.weight",))
    assert run.units.rows_since_fired.max() > 0
    for name in ("history", "layers", "units", "attention"):
        saved = pd.read_csv(tmp_path / f"{name}.csv", dtype={"layer": str})
        pd.testing.assert_frame_equal(getattr(run, name)[list(saved)], saved, check_dtype=False)


def test_format_4_opens_whole(tmp_path):
    with zipfile.ZipFile(FORMAT_1.with_name("format-4.zip")) as zipped:
        zipped.extractall(tmp_path)
    run = load(FORMAT_1.with_name("format-4.zip"))
    assert (run.experiment.network, run.experiment.changes) == (
        "Sequential",
        {"bias": -9, "lr": 0.02},
    )
    assert run.weights["0.bias"].tolist() == [-9] * 8
    assert run.fixes[0].undoes_fault and run.fixes[-1].note.startswith("Dropped")
    for name in ("history", "layers", "units"):
        saved = pd.read_csv(tmp_path / f"{name}.csv", dtype={"layer": str})
        pd.testing.assert_frame_equal(getattr(run, name)[list(saved)], saved, check_dtype=False)


def keys_in(value):
    """The path of every key in some JSON."""
    if isinstance(value, list):
        return set().union(*map(keys_in, value))
    if not isinstance(value, dict):
        return set()
    below = {f"{key}.{path}" for key, inner in value.items() for path in keys_in(inner)}
    return below.union(value)


@pytest.mark.parametrize("name", ["format-2.zip", "format-3.zip", "format-4.zip"])
def test_a_run_that_is_saved_again_keeps_every_key_of_its_setup(name):
    """A field may be renamed in the code, but earlier releases must still find its key."""
    path = FORMAT_1.with_name(name)
    with zipfile.ZipFile(path) as zipped:
        before = json.loads(zipped.read("run.json"))["setup"]
    after = json.loads(load(path).files()["run.json"])["setup"]
    assert keys_in(before) <= keys_in(after)


def test_a_data_file_keeps_the_checksum_that_format_1_saved():
    """Otherwise `run.data()` would take the file for a changed one."""
    run = train(Experiment(dataset=FORMAT_1.with_name("format-1-data.csv"), steps=0))
    assert run.data_checksum == 130920060


REFUSALS = {
    "only a whole .zip": lambda files: packed(files)[:-30],
    "only a whole": lambda files: b"step,layer\n0,1\n",
    "not a run": lambda files: packed({"notes.txt": "hello"}),
    "not written by Activation Lab": lambda files: packed(files | {"run.json": "[]"}),
    "format 99.*Upgrade": lambda files: packed(header(files, format=99)),
    "damaged at experiment": lambda files: packed(header(files, experiment={"lr": -1})),
    "does not fit the layers": lambda files: packed(header(files, setup={})),
    "cut short": lambda files: packed(files | {"frames.bin": files["frames.bin"][:-1]}),
    "weights.safetensors is damaged": lambda files: packed(files | {"weights.safetensors": "x"}),
    "fixes.json is damaged": lambda files: packed(files | {"fixes.json": "{"}),
    "'../notes.txt', a path outside": lambda files: packed(files | {"../notes.txt": "hello"}),
    "'/notes.txt', a path outside": lambda files: packed(files | {"/notes.txt": "hello"}),
    "not packed with deflate": lambda files: packed(files, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_zip_is_refused_and_writes_nothing(files, message, tmp_path, monkeypatch):
    path = tmp_path / "inbox" / "run.zip"
    path.parent.mkdir()
    path.write_bytes(REFUSALS[message](files))
    monkeypatch.chdir(path.parent)
    with pytest.raises(InputError, match=f"^cannot open run.zip: .*{message}"):
        load(path)
    assert set(tmp_path.rglob("*")) == {path, path.parent}


def test_the_size_limit_at_its_edge(files, monkeypatch):
    size = sum(map(len, files.values()))
    monkeypatch.setattr(format, "MAX_ZIP_BYTES", size)
    assert load(io.BytesIO(packed(files))).status == "finished"
    monkeypatch.setattr(format, "MAX_ZIP_BYTES", size - 1)
    with pytest.raises(InputError, match="unpacks to more than"):
        load(io.BytesIO(packed(files)))


def test_a_damaged_byte_is_refused_or_harmless(files):
    whole, draws = packed(files), random.Random(0)
    expected = load(io.BytesIO(whole)).layers
    for place in [*range(60), *range(len(whole) - 260, len(whole)), *range(60, len(whole), 97)]:
        damaged = bytearray(whole)
        damaged[place] ^= draws.randrange(1, 256)
        try:
            run = load(io.BytesIO(damaged))
        except InputError:
            continue
        assert run.layers.equals(expected)


@pytest.mark.parametrize("name", ["missing.zip", "a" * 5000, "a\0b"], ids=["gone", "long", "nul"])
def test_a_path_that_leads_nowhere(name):
    with pytest.raises(InputError, match="cannot open"):
        load(name)


def test_names_stay_text_in_csv():
    names = ["=1+1", "+a", "-a", "@a", " =1", "a.b", 'a,"b"', "</script>"]
    table = pd.read_csv(io.BytesIO(table_csv(pd.DataFrame({"layer": names, "mean": -1.5}))))
    assert list(table.layer) == [f"'{name}" for name in names[:5]] + names[5:]
    assert set(table["mean"]) == {-1.5}
