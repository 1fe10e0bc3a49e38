"""Regions derived from each curve, against figures worked out by other means."""

import math

import pytest
import torch

from actlab import InputError
from actlab.engine.modules import curve_of
from actlab.measure.layer import REGIONS
from actlab.measure.reduce import count_below, count_regions

ZERO, OFF = {"zero", "flat", "off"}, {"flat", "off"}
SATURATED, SLOPED = {"flat", "saturated"}, set()


def regions(activation, x, leak=0.01):
    curve = curve_of(activation, leak)
    below = count_below(torch.full((1, 1, 1, 1), float(x)), curve, torch.empty(1, 1, 1, 1))
    counts = count_regions(curve, below.numpy(), 1).ravel()
    return {name for name, count in zip(REGIONS, counts, strict=True) if count}


@pytest.mark.parametrize(
    ("activation", "edges", "tolerance"),
    [
        ("tanh", [-math.acosh(20**0.5), math.acosh(20**0.5)], 1e-6),
        ("sigmoid", [-2 * math.acosh(20**0.5), 2 * math.acosh(20**0.5)], 1e-6),
        ("softsign", [1 - 20**0.5, 20**0.5 - 1], 1e-6),
        ("elu", [math.log(0.05)], 1e-6),
        ("softplus", [-math.log(19)], 1e-3),
        ("swish", [-1.06], 0.01),
        ("gelu", [-0.63], 0.01),
        ("relu", [0], 0),
        ("leaky_relu", [0], 0),
        ("relu6", [0, 6], 0),
        ("linear", [], 0),
        ("max(x - 1, 0)", [1], 0),
    ],
)
def test_where_the_flat_regions_end(activation, edges, tolerance):
    ends = [segment.end for segment in curve_of(activation).segments[:-1]]
    assert ends == pytest.approx(edges, abs=tolerance)


@pytest.mark.parametrize(
    ("activation", "below", "above"),
    [
        ("relu", ZERO, SLOPED),
        ("relu6", ZERO, SATURATED),
        ("step", {"zero", "flat"}, {"flat"}),
        ("linear", SLOPED, SLOPED),
        ("abs(x)", SLOPED, SLOPED),
        *((name, SATURATED, SATURATED) for name in ("sigmoid", "tanh", "softsign")),
        *((name, SATURATED | OFF, SLOPED) for name in ("elu", "selu")),
        *((name, OFF, SLOPED) for name in ("leaky_relu", "swish", "gelu", "mish", "softplus")),
    ],
)
def test_far_out_on_each_side(activation, below, above):
    """At −200 GELU and sigmoid round to 0, yet have no zero region."""
    assert (regions(activation, -200), regions(activation, 200)) == (below, above)


def test_at_exactly_zero():
    assert regions("relu", 0) == ZERO and regions("relu", 1e-30) == SLOPED
    assert "zero" not in regions("step", 0) and "zero" in regions("step", -1e-30)
    assert regions("tanh", 0) == SLOPED


def test_the_leak_decides_whether_the_negative_side_is_flat():
    assert [regions("leaky_relu", -1, leak) for leak in (0, 0.04, 0.06)] == [ZERO, OFF, SLOPED]


@pytest.mark.parametrize("formula", ["log(x)", "1 / x", "sqrt(abs(x))", "exp(exp(x))"])
def test_a_curve_with_holes_is_refused(formula):
    with pytest.raises(InputError, match="no finite value and slope at x ="):
        curve_of(formula)
