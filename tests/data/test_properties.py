"""What holds for any file."""

import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from actlab.data import load, preview
from actlab.data.split import make_split
from actlab.errors import InputError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
shapes = st.tuples(st.integers(10, 30), st.integers(1, 4))
CELLS = [
    *("1", "2", "0.5", "1,5", "1.234", "-1e9", "1e999", "5%", "٣", "2024-01-31", "a", "A", "é"),
    *("", "", " ", "?", "-", "#", '"', '"a,b"', "\n", "\r", "\0", "Total", "\t", ";"),
]


@pytest.mark.slow
@seeded
@given(
    x=arrays(np.float64, shapes, elements=st.floats(-1e30, 1e30)),
    separator=st.sampled_from(",;\t| "),
    mark=st.sampled_from(".,"),
    header=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_written_numbers_come_back(save, x, separator, mark, header, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    if header:
        writer.writerow([*(f"x{index}" for index in range(x.shape[1])), "y"])
    for number, row in enumerate(x):
        writer.writerow([f"{value:.17e}".replace(".", mark) for value in (*row, number + 0.5)])
    data = load(save(text.getvalue()), normalize=False)
    rows = np.vstack([data.y_train, data.y_val]).ravel().astype(int)
    assert sorted(rows) == list(range(len(x)))
    with np.errstate(under="ignore"):
        np.testing.assert_array_equal(np.vstack([data.x_train, data.x_val]), np.float32(x[rows]))


@pytest.mark.slow
@seeded
@given(
    choices=st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=5), max_size=4),
    rows=st.integers(0, 25),
    separator=st.sampled_from(",;\t "),
)
def test_any_text_is_read_or_refused_in_words(table, choices, rows, separator):
    path = table(rows, separator, **{f"x{index}": cells for index, cells in enumerate(choices)})
    try:
        data, summary = load(path), preview(path)
    except InputError as error:
        assert "damaged" not in str(error)  # the words for a fault in a library's reader
    else:
        assert np.isfinite(data.x_train).all() and np.isfinite(data.x_val).all()
        assert (summary.rows, summary.inputs) == (len(data.x_train) + len(data.x_val), data.inputs)


@seeded
@given(
    x=arrays(np.float64, shapes, elements=st.floats(-3e38, 3e38) | st.just(np.nan)),
    seed=st.integers(0, 2**32),
)
def test_scaled_inputs_are_finite_and_standard(x, seed):
    data = make_split([x], np.arange(len(x)), ("any",), normalize=True, seed=seed)
    assert np.isfinite(data.x_val).all()
    np.testing.assert_allclose(data.x_train.mean(axis=0), 0, atol=1e-5)
    assert set(data.x_train.astype(float).std(axis=0).round(3)) <= {0, 1}
