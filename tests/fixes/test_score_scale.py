"""The search and its ranking are the same on any scale of a task's own score."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import actlab
from actlab.fixes.ranking import ScoreScale, ranked
from actlab.fixes.trials import SeedResult, Trial
from actlab.report import tables

CHANGES = [{}, {"lr": 0.01}, {"lr": 0.1}, {"norm": "batch"}, {"lr": 0.01, "bias": 0.1}]


def trials_of(rows, start, scale=1.0, shift=0.0):
    """Each row holds one change's scores, seed by seed."""

    def result(score):
        return SeedResult(
            verdict="exploding_gradients" if math.isnan(score) else "healthy",
            score=score * scale + shift,
            starting_score=start * scale + shift,
            score_has_scale=False,
            generalises=True,
        )

    return [
        Trial(changes, dict(enumerate(map(result, scores))), faults_undone="bias" in changes)
        for changes, scores in zip(CHANGES, rows, strict=False)
    ]


def ranking(trials):
    return ranked(trials, ScoreScale.of(trials))


# Shares of a few examples, so that exact ties are common.
SCORES = st.integers(0, 200).map(lambda right: right / 200)
SEEDS = st.lists(SCORES | st.sampled_from([0.99, 0.995, 1.0, math.nan]), min_size=3, max_size=3)


@settings(max_examples=60)
@given(
    rows=st.lists(SEEDS, min_size=2, max_size=len(CHANGES)),
    start=SCORES | st.just(math.nan),
    scale=st.floats(-9, 9).map(lambda exponent: 10**exponent),
    shift_in_units=st.floats(-1000, 1000),
)
def test_any_positive_scale_and_any_shift_give_one_ranking(rows, start, scale, shift_in_units):
    shift = shift_in_units * scale
    plain, moved = ranking(trials_of(rows, start)), ranking(trials_of(rows, start, scale, shift))
    assert [(fix.label, fix.works) for fix in moved] == [(fix.label, fix.works) for fix in plain]
    moved_back = [(fix.val_score - shift) / scale for fix in moved]
    assert moved_back == pytest.approx([fix.val_score for fix in plain], abs=1e-9, nan_ok=True)


def test_small_losses_do_not_tie_even_beside_one_that_exploded():
    rows = [[-0.004] * 3, [-0.003] * 3, [-1e9] * 3, [-0.001] * 3]
    fixes = ranking(trials_of(rows, start=-0.011))
    assert [fix.changes for fix in fixes] == [{"norm": "batch"}, {"lr": 0.01}, {}, {"lr": 0.1}]
    assert [fix.works for fix in fixes] == [True, True, True, False]
    assert "within 0.00015 of the best" in tables.conclusion(fixes)
    assert "level with the best" not in str(tables.fix_table(fixes).rows)


@pytest.mark.slow
def test_a_whole_search_is_the_same_in_percent_and_as_a_small_negative_number(mlp, rows):
    def search(scale, shift):
        def score(output, y):
            return (output.argmax(1) == y).float().mean() * scale + shift

        data = tuple(tensor[:300] for tensor in rows)
        task = actlab.Task(mlp, data, F.cross_entropy, torch.optim.SGD, 30, score=score, lr=20)
        fixes = actlab.try_fixes(actlab.train(task, frames=2))
        return [(fix.label, fix.works, fix.note, len(fix.scores)) for fix in fixes]

    in_percent = search(100, 0)
    assert in_percent[0][1]
    assert search(0.001, -0.001) == in_percent
