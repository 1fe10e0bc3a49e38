"""Each claim's experiment, against closed forms or plain PyTorch where they exist."""

import json
import math
from functools import cache

import altair as alt
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import actlab
from actlab.charts import guide as charts
from actlab.guide import basics, dying, flaws, squashing, strengths, trials
from actlab.guide.claims import CLAIMS
from actlab.guide.results import ClaimResult
from actlab.recording import Frame, Recording
from actlab.run import Run

pytestmark = pytest.mark.xdist_group("guide")  # so that each experiment runs once


@cache
def result(name):
    """As the page receives it."""
    return ClaimResult(**json.loads(json.dumps(CLAIMS[name].run().model_dump())))


def medians(name):
    return {(series, place): value for series, place, _, value, _ in result(name).plot.points}


def held(name):
    return [check.holds for check in result(name).checks]


def rerun(name, label, **changes):
    """What the claim offers to the Lab, on each seed alone."""
    experiment = actlab.Experiment(**result(name).experiments[label] | changes)
    return [actlab.train(experiment.replace(seed=seed), frames=2) for seed in range(trials.SEEDS)]


@torch.no_grad()
def layer_outputs(run):
    x, outputs = run.data()[0], []
    for block in run.model()[:-1]:
        outputs.append(x := block(x))
    return torch.stack(outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_every_claim_gives_finite_figures_and_a_valid_chart(name):
    plot = result(name).plot
    for *_, least, median, most in plot.points:
        assert -math.inf < least <= median <= most < math.inf
    chart = charts.evidence(plot.question, plot.scale, plot.along, len(plot.points))
    alt.LayerChart.validate(chart.spec())
    assert chart.tables(plot.points)["points"]["middle"].null_count == 0


@pytest.mark.slow
def test_linear_layers_collapse_and_relu_layers_do_not():
    assert result("linear").outcome == "holds"
    assert basics.gap_to_one_layer(rerun("linear", "ReLU", steps=0)[0]) > 0.01
    assert medians("linear")["Linear", "9 deep"] < 0.7  # no line parts two rings


@pytest.mark.slow
def test_only_the_output_layer_learns_behind_a_step():
    moved = medians("step")
    assert [moved["Step", f"layer {n}"] for n in (1, 2, 3)] == [0, 0, 0]
    assert min(moved["Step", "output"], moved["Sigmoid", "layer 2"]) > 0.9
    assert result("step").outcome == "holds"


@pytest.mark.slow
def test_the_sigmoid_unit_is_logistic_regression_and_is_calibrated():
    x = torch.randn(300, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] + torch.linspace(-2, 2, 300) > 0).double()
    reference = LogisticRegression(C=1e12, fit_intercept=False, tol=1e-10).fit(x, y)
    np.testing.assert_allclose(basics.fitted_unit(x, y), reference.coef_[0], atol=1e-5)
    assert [medians("probability")["Step", group] for group in (1, 5)] == [0, 1]
    assert result("probability").outcome == "holds"


@pytest.mark.slow
def test_gradients_share_a_sign_for_one_example_only():
    share = medians("one_sign")
    assert (share["Sigmoid", "one example"], share["Tanh", "one example"]) == (1, 0)
    assert share["Sigmoid", "a batch of 64"] < 0.5


@pytest.mark.slow
def test_the_race_is_timed_between_frames_at_rates_inside_the_grid():
    frames = [Frame(step, {"loss": 2 * math.exp(-step / 20)}, {}, {}) for step in (0, 10, 100)]
    expected = 20 * math.log(2 / squashing.LEARNT)
    assert squashing.steps_to_learn(Run(Recording(frames=frames))) == pytest.approx(expected)
    assert squashing.steps_to_learn(Run(Recording(frames=frames[:2]))) == math.inf
    for settings in result("tanh_faster").experiments.values():
        assert settings["lr"] in squashing.RATES["sgd"][1:-1]
    assert result("tanh_faster").outcome == "holds"


@pytest.mark.slow
def test_saturation_is_where_tanh_has_a_twentieth_of_its_slope():
    outputs = map(layer_outputs, rerun("saturation", "Tanh", steps=0))
    expected = np.median([float((1 - y**2 <= 0.05).float().mean()) for y in outputs])
    assert medians("saturation")["Tanh", "weights × 30"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "series", "factor"),
    [  # the typical slope, times the root of fan-in × the weights' variance
        ("vanishing", "Sigmoid", 0.235),
        ("vanishing", "Tanh, PyTorch's weights", 3**-0.5),
        ("keeps_gradient", "ReLU", 1),
        ("keeps_gradient", "ReLU, Xavier weights", 2**-0.5),
        ("keeps_gradient", "ReLU, PyTorch's weights", 6**-0.5),
    ],
)
def test_each_layer_scales_the_gradient_as_theory_says(name, series, factor):
    assert medians(name)[series, 1] ** (1 / 19) == pytest.approx(factor, rel=0.06)


@pytest.mark.slow
def test_the_outcome_follows_the_figures_against_the_textbook():
    assert held("vanishing") == [True, False, True]
    assert held("keeps_gradient") == [True, False, False]
    assert result("vanishing").outcome == "partly"


@pytest.mark.slow
def test_sparsity_is_the_share_of_zeros():
    zeros = [float((layer_outputs(run) == 0).float().mean()) for run in rerun("sparse", "ReLU")]
    assert medians("sparse")["ReLU", "after training"] == pytest.approx(np.median(zeros), abs=1e-3)
    assert medians("sparse")["Tanh", "after training"] == 0


def test_cheapness_is_decided_by_the_clock(monkeypatch):
    times = {"ReLU": 3.0, "Sigmoid": 2.0, "Tanh": 1.0, "Swish": 2.0, "sums": 8.0}
    monkeypatch.setattr(strengths.profiles, "nanoseconds", lambda passes: times)
    assert strengths.cheap().outcome == "fails"


@pytest.mark.slow
def test_generalisation_is_accuracy_on_unseen_rows():
    right = []
    for run in rerun("generalises", "ReLU"):
        *_, x, y = run.data()
        right.append(float((run.model()(x).argmax(1) == y).float().mean()))
    assert medians("generalises")["ReLU", "digits"] == pytest.approx(np.median(right))


@pytest.mark.slow
def test_pruning_removes_exactly_the_silent_units():
    run = rerun("pruning", "ReLU")[0]
    firing = (layer_outputs(run) > 0).any(dim=1).sum(dim=1).tolist()
    assert [len(layer.weight) for layer in trials.linear_layers(strengths.pruned(run))] == [
        *firing,
        10,
    ]
    assert min(firing) < 32
    assert held("pruning")[0]


@pytest.mark.slow
def test_relu_is_homogeneous_and_tanh_bounded():
    largest = medians("unbounded")
    assert largest["ReLU", 4] / largest["ReLU", 3] == pytest.approx(10, rel=1e-3)
    assert 0.99 < largest["Tanh", 4] <= 1


@pytest.mark.slow
def test_an_input_is_recovered_when_as_many_units_are_on_as_it_has_values():
    run = actlab.train(actlab.Experiment(dataset="wine", depth=1, width=26, steps=0))
    enough = (layer_outputs(run)[0] > 0).sum(dim=1) >= 13
    assert flaws.share_recovered(run) == pytest.approx(float(enough.float().mean()))
    assert held("discards") == [True, True, False]


@pytest.mark.slow
def test_the_slope_of_a_relu_fit_is_a_staircase():
    slopes = {label: set() for label in ("ReLU", "Swish")}
    for (label, _), value in medians("kink").items():
        slopes[label].add(round(value, 9))
    assert len(slopes["ReLU"]) < len(slopes["Swish"]) / 4
    assert result("kink").outcome == "holds"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("bad_start", "A bias of −3"),
        ("unscaled", "Raw inputs, SGD"),
        ("large_steps", "A rate of 0.3"),
    ],
)
def test_dead_units_are_those_that_never_fire(name, fault):
    dead = [float((layer_outputs(run) == 0).all(1).float().mean()) for run in rerun(name, fault)]
    assert medians(name)["ReLU", fault] == pytest.approx(np.median(dead), abs=0.01)
    assert medians(name)[dying.NO_FAULT, fault] < 0.15 < np.median(dead)


@pytest.mark.slow
def test_a_leak_or_swish_helps_a_bad_start_but_not_large_steps():
    helped = dict(zip(dying.TO_RESCUE, held("rescue"), strict=True))
    assert helped["A bias of −1"]
    assert not helped["A rate of 0.1"]


def test_one_dissenting_seed_or_a_small_gap_is_not_a_clear_difference():
    control = np.full(3, 0.5)
    assert dying.clearly_more(np.array([0.9, 0.9, 0.6]), control)
    assert not dying.clearly_more(np.array([0.9, 0.9, 0.4]), control)
    assert not dying.clearly_more(control + 0.01, control)
