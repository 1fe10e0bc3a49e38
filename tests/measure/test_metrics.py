"""The table of metrics, and users' logged values beside it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import actlab
from actlab.measure.task import TaskStats
from actlab.recording import Frame, Recording


def test_an_unknown_name_is_an_error_to_write_and_to_read():
    frame = Frame(0, {"loss": 1.0}, {}, {})
    assert math.isnan(frame.value("val_loss"))
    for typo in (
        lambda: Frame(0, {"los": 1.0}, {}, {}),
        lambda: Frame(0, {}, {"ded": 1.0}, {}),
        lambda: frame.value("los"),
        lambda: Recording(frames=[frame]).overall("los"),
        lambda: Recording(frames=[frame]).by_layer("ded"),
        lambda: TaskStats().add({"los": 1.0}),
    ):
        with pytest.raises(KeyError, match=r"los|ded"):
            typo()


@given(st.lists(st.tuples(st.floats(-9, 9), st.integers(1, 99)), min_size=1), st.integers(0, 9))
def test_batches_merge_as_the_table_says_however_they_are_grouped(batches, cut):
    first, second = TaskStats(), TaskStats()
    for index, (value, rows) in enumerate(batches):
        names = "loss", "output_min", "output_max", "lr"
        (first if index < cut else second).add(dict.fromkeys(names, value), rows)
    first.merge(second)
    values, rows = zip(*batches, strict=True)
    mean = sum(value * count for value, count in batches) / sum(rows)
    expected = {
        "loss": mean,
        "output_min": min(values),
        "output_max": max(values),
        "lr": values[-1],
    }
    assert first.values == pytest.approx(expected, abs=1e-9)


def test_logged_values_never_replace_measured_ones():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].bias.data -= 50
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer, quiet=True) as run:
        for step in range(30):
            x = torch.randn(64, 4)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
            optimizer.step()
            run.log(score=12, step=1000 + step, tokens=5)
    for own in (run, actlab.load(run.folder)):
        last = own.history.iloc[-1]
        assert (last.step, last.logged_step, last.logged_score, last.tokens) == (30, 1029, 12, 5)
        assert last.score < 0.6 and own.verdict == "dying_units"
