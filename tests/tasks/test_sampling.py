"""No row that scores a trial is trained on, however the data comes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from actlab.tasks import batches, sampling


def ids(data):
    listed = [data.tensors] if isinstance(data, batches.Rows) else data
    assert all(torch.equal(x[:, 0].long(), y) for x, y in listed)
    return {number for _, y in listed for number in y.tolist()}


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
        "with replacement": [(x[own], y[own]) for own in torch.randint(rows, (3 * steps, size))],
    }[form]
    trained, held = sampling.sample(batches.checked("data", given, paired=True), None, steps)
    distinct = len(ids(trained) | ids(held))
    if distinct >= sampling.LEAST_ROWS:
        assert ids(trained).isdisjoint(ids(held))
        assert 0.05 * distinct <= len(ids(held)) <= 0.21 * distinct


def test_sorted_data_has_every_class_on_both_sides():
    y = torch.arange(2000) // 500
    data = list(zip(torch.randn(2000, 3).split(20), y.split(20), strict=True))
    for side in sampling.sample(data, None, 300):
        assert {int(own[1][0]) for own in side} == {0, 1, 2, 3}


def test_a_graph_is_not_cut_into_rows():
    graph = torch.randn(80, 4), torch.eye(80), torch.arange(80)
    trained, held = sampling.sample([graph], None, 100)
    torch.testing.assert_close((trained, held), ([graph], [graph]))


def test_a_sample_is_bounded(monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 100_000)
    endless = DataLoader(TensorDataset(torch.randn(9000, 50), torch.zeros(9000)), 10)
    assert batches.size_of(sampling.sample(endless, None, 10_000)) < 103_000
