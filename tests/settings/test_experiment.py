"""Settings: their limits, their text forms, and training anywhere in their space."""

import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import actlab
from actlab import Experiment, InputError
from actlab.data import BUILT_IN
from actlab.diagnose import VERDICTS
from actlab.report.export import FORMATS
from actlab.settings.experiment import choices
from actlab.settings.fields import MAX_EVENTS
from actlab.settings.parsing import MAX_TEXT
from tests.engine.reference import FORMULA, assert_same_run

SHARES = ["sparsity", "dead", "stuck", "saturated", "dormant", "flat", "off", "always_on"]
# setting: the lowest and highest values allowed
LIMITS = {
    "depth": (1, 200),
    "width": (1, 8192),
    "leak": (0.0, 1.0),
    "init_scale": (0.0, 1e6),
    "bias": (-1e6, 1e6),
    "dropout": (0.0, float(np.nextafter(1, 0))),
    "lr": (0.0, 1e6),
    "weight_decay": (0.0, 1e3),
    "clip": (0.0, 1e9),
    "warmup": (0, 10**8),
    "batch_size": (1, 10**6),
    "steps": (0, 10**8),
    "seed": (0, 2**32 - 1),
}


@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_at_its_edge(name):
    for edge, outwards in zip(LIMITS[name], (-1, 1), strict=True):
        assert getattr(Experiment(**{name: edge}), name) == edge
        past = edge + outwards if isinstance(edge, int) else np.nextafter(edge, outwards * np.inf)
        for value in (past, float("nan"), True, "many"):
            with pytest.raises(InputError, match=f"^{name}: "):
                Experiment(**{name: value})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"learning_rate": 1}, "did you mean lr"),
        ({"optimiser": "sgd"}, "did you mean optimizer"),
        ({"init": "glorot"}, "init: should be one of he"),
        ({"width": [4, 4], "depth": 3}, "width: lists 2 layers, but depth is 3"),
        ({"width": [4, 0]}, r"width\.1: "),
        ({"norm": "batch", "batch_size": 1}, "batch_size: "),
        ({"events": [{"step": 0}] * (MAX_EVENTS + 1)}, "events: "),
        ({"events": [{"step": 1, "lr": -1}]}, r"events\.0\.lr: "),
        ({"device": "cuda:01"}, "device: "),
        ({"dataset": "diabetes", "loss": "cross_entropy"}, "loss: "),
        ({"activation": "log(x)"}, "activation: "),
    ],
)
def test_a_refusal_names_the_setting(bad, message):
    with pytest.raises(InputError, match=message):
        actlab.train(Experiment(**bad))


def test_a_network_too_large_is_refused_before_it_is_allocated():
    experiment = Experiment(dataset="xor", depth=200, width=8192, norm="batch", dropout=0.1)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="GB of memory"):
            actlab.train(experiment)
        assert tracemalloc.get_traced_memory()[1] < 8192**2  # numpy draws the weights
    finally:
        tracemalloc.stop()


def test_names_may_be_capitalised():
    typed = Experiment(optimizer="AdamW", init="LeCun", activation="Leaky ReLU", target="Adam")
    assert (typed.optimizer, typed.init, typed.activation) == ("adamw", "lecun", "leaky_relu")
    assert typed.target == "Adam"


def test_numpy_numbers_are_settings_too():
    assert Experiment(depth=np.int64(3), lr=np.float32(0.5)) == Experiment(depth=3, lr=0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"depth = 2\nlr =\xc2\xa01", r"line 2.*'lr =\\xa01'"),
        (b"", "no settings"),
        (b"lr = -1", "lr: "),
        ("lr = 1".encode("utf-16"), "UTF-8"),
        (b"#" * (MAX_TEXT + 1), "100,000 characters"),
    ],
    ids=["syntax", "empty", "value", "encoding", "size"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"^run.toml: .*{message}"):
        Experiment.load(tmp_path / "run.toml")


def test_a_file_saved_on_windows_finds_the_data_beside_it(tmp_path):
    (tmp_path / "rows.csv").touch()
    (tmp_path / "run.toml").write_bytes(b'\xef\xbb\xbfdataset = "rows.csv"\r\nlr = 0.5\r\n')
    expected = Experiment(dataset=tmp_path / "rows.csv", lr=0.5)
    assert Experiment.load(tmp_path / "run.toml") == expected


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["relu", "x", ""]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["step", "lr", "z"]), inner),
    max_leaves=5,
)
NAMES = st.sampled_from(list(Experiment.model_fields))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.dictionaries(NAMES | st.text(), st.text() | JSON.map(json.dumps), max_size=2))
@example({"events": "[" * 50_000})
@example({"seed": "9" * 5000})
@example({"width": f"[{'9' * 5000}]"})
@example({"dataset": "a" * (MAX_TEXT + 1)})
@example({"self": "1"})
def test_any_link_is_refused_briefly_or_survives(link):
    try:
        experiment = Experiment.from_text(link)
    except InputError as error:
        assert len(str(error)) < 2000
    else:
        assert Experiment.from_text(experiment.to_text()) == experiment


def among(*values):
    return st.sampled_from(values)


ANYWHERE = st.fixed_dictionaries(
    {
        "dataset": among(*BUILT_IN),
        "depth": among(1, 2, 5),
        "width": among(1, 2, 9),
        "steps": among(0, 1, 8),
        "activation": among(*choices("activation"), FORMULA, "exp(x)", "0 * x"),
    },
    optional={
        **{name: among(*choices(name)) for name in ("output", "loss", "init", "norm", "optimizer")},
        **{
            name: among(*LIMITS[name], 0.5)
            for name in ("leak", "init_scale", "bias", "dropout", "lr", "weight_decay", "clip")
        },
        **{name: among(*LIMITS[name], 2) for name in ("warmup", "batch_size", "seed")},
        "normalize": st.booleans(),
        "residual": st.booleans(),
        "events": among([{"step": 0, "revive_every": 3}], [{"step": 1, "lr": 1e3}]),
    },
)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(max_examples=50)
@given(ANYWHERE)
@example({"depth": 100, "width": 1, "steps": 2, "batch_size": 1, "lr": 1e3})
@example({"depth": 100, "width": 3, "steps": 2, "init": "normal", "init_scale": 1e3})
@example({"depth": 1, "width": 1, "steps": 3, "init": "lsuv", "init_scale": 0, "norm": "layer"})
def test_any_experiment_is_refused_or_gives_a_whole_run(given_settings):
    try:
        experiment = Experiment(**given_settings)
        run = actlab.train(experiment, frames=3)
    except InputError as error:
        assert str(error).startswith(("loss: cross_entropy", "batch_size: batch norm"))
        return
    layers = run.layers
    for shares in (layers[[*SHARES, "duplicates"]], run.units.firing_rate):
        assert not np.any((shares < 0) | (shares > 1))
    assert run.status in ("finished", "diverged") and run.verdict in VERDICTS

    exported = {suffix: FORMATS[suffix](run) for suffix in (".csv", ".json", ".zip")}
    as_json = json.loads(exported[".json"], parse_constant=pytest.fail)
    assert Experiment(**as_json["experiment"]) == experiment
    for table in (pd.read_csv(io.BytesIO(exported[".csv"])), pd.DataFrame(as_json["layers"])):
        pd.testing.assert_frame_equal(table.astype(float), layers.astype(float), rtol=1e-9, atol=0)
    reopened = actlab.load(io.BytesIO(exported[".zip"]))
    assert_same_run(reopened, run)
    assert (reopened.experiment, reopened.diagnosis) == (experiment, run.diagnosis)
