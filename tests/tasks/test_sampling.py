"""No row that scores a trial is trained on, however the data comes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from actlab.tasks import batches, sampling


def ids(data):
    listed = [data.tensors] if isinstance(data, batches.Rows) else data
    assert all(torch.equal(x[:, 0].long(), y) for x, y in listed)
    return {number for _, y in listed for number in y.tolist()}


@pytest.mark.slow
@settings(max_examples=60)
@given(
    rows=st.integers(60, 900),
    size=st.sampled_from([1, 7, 64, 1000]),
    steps=st.integers(50, 200),
    form=st.sampled_from(["pair", "list", "shuffled", "with replacement"]),
)
def test_held_out_rows_are_never_trained_on(rows, size, steps, form):
    y = torch.arange(rows)
    x = torch.stack([y.float(), torch.randn(rows)], 1)
    given = {
        "pair": (x, y),
        "list": list(zip(x.split(size), y.split(size), strict=True)),
        "shuffled": DataLoader(TensorDataset(x, y), size, shuffle=True),
        "with replacement": [
            (x[picks], y[picks]) for picks in torch.randint(rows, (3 * steps, size))
        ],
    }[form]
    trained, held = sampling.sample(batches.checked("data", given, paired=True), None, steps)
    distinct = len(ids(trained) | ids(held))
    if distinct >= sampling.LEAST_ROWS:
        assert ids(trained).isdisjoint(ids(held))
        assert 0.05 * distinct <= len(ids(held)) <= 0.21 * distinct


def _padded(rows):
    return pad_sequence([torch.full((1 + row % 7,), row + 1) for row in rows.tolist()], True)


# A batch of some rows, and the rows that are in a batch.
LAYOUTS = {
    "class weights": (lambda rows: (rows[:, None] * 1.0, rows % 2, torch.ones(2)), lambda b: b[0]),
    "sequence first": (lambda rows: (rows.expand(5, -1), rows % 2), lambda b: b[0][0]),
    "a target at each time": (
        lambda rows: (rows + 1000 * torch.arange(5)[:, None],) * 2, lambda b: b[0][0],
    ),
    "padded": (lambda rows: {"x": _padded(rows), "y": rows % 2}, lambda b: b["x"][:, 0]),
    "flattened targets": (lambda rows: (rows[:, None], rows.repeat(3)), lambda b: b[0]),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_later_epoch_leaks_nothing_in_any_layout(name):
    make, rows_of = LAYOUTS[name]
    data = [make(rows) for _ in range(4) for rows in torch.randperm(400).split(8)]
    trained, held = (
        {row for batch in side for row in rows_of(batch).flatten().tolist()}
        for side in sampling.sample(data, None, 300)
    )
    assert trained.isdisjoint(held) and len(held) >= 60 and len(trained) >= 300


def test_oversampled_rows_stay_on_one_side():
    y = torch.arange(100).repeat(6)
    trained, held = sampling.sample(batches.Rows((y[:, None].float(), y)), None, 100)
    assert ids(trained).isdisjoint(ids(held)) and len(ids(held)) == 20


def test_sorted_data_has_every_class_on_both_sides():
    y = torch.arange(2000) // 500
    data = list(zip(torch.randn(2000, 3).split(20), y.split(20), strict=True))
    for side in sampling.sample(data, None, 300):
        assert {int(y[0]) for _, y in side} == {0, 1, 2, 3}


def test_a_graph_is_not_cut_into_rows():
    graph = torch.randn(80, 4), torch.eye(80), torch.arange(80)
    trained, held = sampling.sample([graph], None, 100)
    torch.testing.assert_close((trained, held), ([graph], []))


def test_a_sample_is_bounded(monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 100_000)
    endless = DataLoader(TensorDataset(torch.randn(9000, 50), torch.zeros(9000)), 10)
    assert batches.size_of(sampling.sample(endless, None, 10_000)) < 103_000
