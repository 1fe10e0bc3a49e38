"""Built-in sets, splitting and scaling, caching and limits."""

import gzip
import os
import subprocess
import sys

import numpy as np
import pytest
from cachetools import cached
from sklearn.datasets import load_digits

import actlab.data
from actlab.data import BUILT_IN, limits, load
from actlab.data.split import make_split
from actlab.errors import InputError


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_sets_match_a_plain_split(name):
    x, y = load_digits(return_X_y=True) if name == "digits" else BUILT_IN[name].make()
    val, train = np.split(np.random.default_rng(3).permutation(len(x)), [round(len(x) / 5)])
    mean, std = x[train].mean(axis=0), x[train].std(axis=0)
    data = load(name, seed=3)
    np.testing.assert_allclose(data.x_val, (x[val] - mean) / np.where(std, std, 1), atol=1e-5)
    raw = load(name, normalize=False, seed=3)
    np.testing.assert_array_equal(raw.y_train.ravel(), y[train].astype(raw.y_train.dtype))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("digits", "y"), "has its own target"),
        (("digits", None, "numbers"), "has classes to predict"),
        (("sine", None, "classes"), "has numbers to predict"),
        (("Digit",), "Did you mean 'digits'"),
        (("nowhere.csv",), "neither a file nor a built-in"),
        (("",), "neither a file nor a built-in"),
    ],
)
def test_wrong_requests(arguments, message):
    with pytest.raises(InputError, match=message):
        load(*arguments)


@pytest.mark.slow
def test_digits_load_without_heavy_imports():
    code = "import sys, actlab.data; actlab.data.load('digits'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pyarrow", "sklearn", "torch"} & set(modules)


def prepared(x, normalize=True):
    return make_split([x[:, None]], np.arange(len(x)), ("any",), normalize=normalize, seed=0)


def test_held_out_rows_do_not_reach_the_filling():
    x = np.arange(50.0)
    rows = prepared(x)
    x[rows.y_val] = 1e6
    x[[rows.y_train[0], rows.y_val[0]]] = np.nan
    data = prepared(x, normalize=False)
    assert data.x_train[0, 0] == data.x_val[0, 0] == np.float32(rows.y_train[1:].mean())


def test_a_large_offset_loses_nothing():
    x = np.arange(5000.0)
    np.testing.assert_array_equal(prepared(x + 1.7e15).x_train, prepared(x).x_train)


def test_a_constant_with_gaps_becomes_zero():
    assert not prepared(np.tile([0.1, 0.1, np.nan], 333)).x_train.any()


def test_a_file_is_parsed_once_until_it_changes(table, monkeypatch):
    reads, read = [], actlab.data.read_table
    monkeypatch.setattr(
        actlab.data, "read_table", lambda source, spelt: reads.append(source) or read(source, spelt)
    )
    path = table(x=[1.5, 2.5])
    assert load(path) is load(str(path))
    assert load(path, seed=1) is not load(path)
    actlab.data.preview(path, "x")
    assert len(reads) == 1

    before = path.stat()
    table(x=[1.5, 2.5], y=["c", "d"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(path).classes == ("c", "d")


def test_the_cache_keeps_many_small_values_or_one_large():
    made = []
    make = cached(actlab.data._new_cache(100))(
        lambda size: made.append(size) or np.zeros(size, np.uint8)
    )
    for size in (40, 50, 40, 30, 40, 50, 500, 500, 40):
        make(size)
    assert made == [40, 50, 30, 50, 500, 40]


def test_size_limits_count_unpacked_bytes(tmp_path, save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 5000)
    text = "x,y\n" + "1,a\n2,b\n" * 1000
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(1000), y=np.zeros(1000))
    for path in (save(text), save(gzip.compress(text.encode()), "a.csv.gz"), tmp_path / "a.npz"):
        with pytest.raises(InputError, match="more than the limit"):
            load(path)


def test_the_cell_limit_counts_encoded_inputs(table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 79)
    with pytest.raises(InputError, match="20 rows of 4 inputs"):
        load(table(x="pqrs"))
