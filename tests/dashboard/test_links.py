"""Links and typed values: anything is either understood or refused with a reason."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.data import BUILT_IN
from actlab.settings.grid import NAMED_VALUES, RANGES, Grid, parse_values, usual_values
from actlab.settings.task import BUILT_IN_TASKS
from ui.common import link

NAMES = st.sampled_from(sorted(link.KNOWN_PARAMETERS))
TEXTS = st.text(max_size=20) | st.text("0123456789.,/[]e-", max_size=12)


@pytest.mark.slow
@given(st.dictionaries(NAMES | TEXTS, TEXTS, max_size=3))
def test_any_link_is_refused_or_names_built_in_data(settings):
    with suppress(actlab.InputError):
        assert link.parse_experiment(settings).dataset in BUILT_IN


def test_a_link_finds_an_upload_and_nothing_else(home):
    upload = home / "uploads" / "abc" / "mine.csv"
    upload.parent.mkdir(parents=True)
    for path in (upload, home / "private.csv"):
        path.touch()
    assert link.parse_experiment({"dataset": "mine.csv", "upload": "abc"}).dataset == str(upload)
    for digest, name in [("..", "private.csv"), ("abc", "../../private.csv"), ("*", "mine.csv")]:
        with pytest.raises(actlab.InputError, match="a link cannot open a file"):
            link.parse_experiment({"dataset": name, "upload": digest})


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("lr", "0.001..1/4", [0.001, 0.01, 0.1, 1]),
        ("bias", "-1..1/5", [-1, -0.5, 0, 0.5, 1]),
        ("depth", "1..3", [1, 2, 3]),
        ("activation", "relu, max(x, 0),", ["relu", "max(x, 0)"]),
        ("width", "8, [8, 4]", ["8", "[8, 4]"]),
    ],
)
def test_values_as_people_type_them(name, text, values):
    assert parse_values(name, text) == values


@given(st.sampled_from([*RANGES, *NAMED_VALUES]), TEXTS)
def test_any_values_are_refused_or_make_a_grid(name, text):
    with suppress(actlab.InputError):
        assert len(Grid(actlab.Experiment(), {name: parse_values(name, text)}, most=100)) > 0


@pytest.mark.parametrize("name", [*RANGES, *NAMED_VALUES])
def test_the_usual_values_are_valid(name):
    base = actlab.Experiment() if name in actlab.Experiment.offered else BUILT_IN_TASKS["cnn"]
    assert len(Grid(base, {name: parse_values(name, usual_values(name))}, most=16)) >= 2
