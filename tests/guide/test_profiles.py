import math
import subprocess
import sys
import time

import altair as alt
import numpy as np
import pytest
import torch

from actlab.charts import guide as charts
from actlab.errors import InputError
from actlab.guide import softmax
from actlab.guide.profiles import ROWS, UNITS, nanoseconds, profiles
from actlab.settings.activations import ACTIVATIONS


@pytest.fixture(scope="module")
def measured():
    return profiles([*ACTIVATIONS, "2 * x", "0.1 * tanh(x)"])


def test_tanh_matches_its_closed_form(measured):
    tanh, edge = measured["tanh"], math.atanh(math.sqrt(0.95))
    np.testing.assert_allclose(tanh.values, np.tanh(tanh.x))
    np.testing.assert_allclose(tanh.slopes, np.cosh(tanh.x) ** -2, atol=1e-12)
    np.testing.assert_allclose(tanh.flat, [(-math.inf, -edge), (edge, math.inf)])
    assert tanh.facts["Range"] == "−1 to 1"


def test_flat_regions_are_put_in_words(measured):
    words = [measured[name].facts["Flat"] for name in ("step", "linear", "relu6")]
    assert words == ["everywhere", "nowhere", "below 0, above 6"]


def test_a_formula_is_described_from_its_shape(measured):
    assert measured["2 * x"].goes_wrong == "It is a straight line, so depth adds nothing."
    assert "may vanish" in measured["0.1 * tanh(x)"].goes_wrong
    with pytest.raises(InputError, match="no finite value"):
        profiles(["log(x)"])


def test_cost_is_the_time_for_one_value():
    cost = nanoseconds({"slow": lambda: time.sleep(0.001), "idle": lambda: None})
    assert cost["idle"] < 1e6 / (ROWS * UNITS) <= cost["slow"]


@pytest.mark.parametrize("logits", [[2.0, 1.0, 0.0], [1000.0, -10.0, 0.0]])
def test_softmax_matches_torch(logits):
    x = torch.tensor(logits, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda z: z.softmax(0), x)
    np.testing.assert_allclose(softmax.probabilities(logits), x.softmax(0))
    np.testing.assert_allclose(softmax.slopes(logits), jacobian.diagonal())


def test_the_charts_are_valid(measured):
    relu, amounts = measured["relu"], charts.Amounts({"a": 0.1}, ["#000000"])
    trace = charts.Trace(relu.x, relu.values, relu.flat, "#000000")
    for chart in (charts.CURVE, charts.SLOPE):
        alt.LayerChart.validate(chart.spec())
    for chart in (charts.COST, charts.PROBABILITIES, charts.SOFTMAX_SLOPES):
        alt.LayerChart.validate(chart.spec())
        assert chart.tables(amounts)
    assert charts.CURVE.tables(trace)["flat"].to_pylist() == [{"x": -8, "x2": 0}]


@pytest.mark.slow
def test_what_the_page_imports_needs_no_torch():
    code = (
        "import sys, actlab.charts.guide; from actlab.guide import claims, softmax; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
