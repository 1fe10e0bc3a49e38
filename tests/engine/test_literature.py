"""The quick figures of benchmarks/accuracy/literature.py, on fewer seeds."""

import pytest

from benchmarks.accuracy import literature


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "seeds"),
    [
        (literature.born_dead, 60),
        (literature.signal_by_layer, 1),
        (literature.xavier_starves_relu, 1),
        (literature.self_normalisation, 1),
        (literature.sparsity, 1),
    ],
)
def test_ours_agrees_with_theirs(check, seeds, tmp_path):
    figures = list(check(literature.gaussian(tmp_path), seeds))
    assert figures and [figure for figure in figures if not figure.agrees] == []
