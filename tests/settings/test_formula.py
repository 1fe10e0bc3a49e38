"""Typed activations: what they compute, and what is refused."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import Experiment, InputError
from actlab.settings.activations import check
from actlab.settings.formula import FUNCTIONS, MAX_LENGTH, MAX_NESTING, Formula

X = torch.linspace(-3, 3, 25, dtype=torch.float64)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x * sigmoid(1.702 * x)", X * torch.sigmoid(1.702 * X)),
        ("−x^2 + 1", 1 - X * X),
        ("max(x, 0.1 * x)", torch.nn.functional.leaky_relu(X, 0.1)),
        ("x * (1 + erf(x / sqrt(2))) / 2", torch.nn.functional.gelu(X)),
        (" x *\n tanh(softplus(x))", torch.nn.functional.mish(X)),
        ("e ** x - sin(pi * x)", X.exp() - (torch.pi * X).sin()),
    ],
)
def test_values(text, expected):
    formula = pickle.loads(pickle.dumps(Formula(text)))
    torch.testing.assert_close(formula(X), expected)
    torch.testing.assert_close(eval(formula.source, {"torch": torch, "x": X}), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2x", "write 2x as 2"),
        ("(x", "check the brackets"),
        ("", "cannot read"),
        ("1 + 2", "does not use x"),
        ("x * sigmod(x)", r"did you mean sigmoid\? \(at character 5"),
        ("x * sigmoid", "needs brackets"),
        ("x(1 + x)", "not a function"),
        ("max(x)", "takes 2"),
        ("x + 1000001", "at most 1e"),
        ("x # 2", "use only x"),
        ("x.real", "use only x"),
        ("x + True", "use only x"),
        ("open('notes.txt')", "cannot use 'open'"),
        ("rellu", "did you mean relu"),
    ],
)
def test_refusals_point_at_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        check(text)


def test_limits_at_their_edges():
    longest = "x+0." + "1" * (MAX_LENGTH - 4)
    deepest = "-" * (MAX_NESTING - 1) + "x"
    assert [check(longest), check(deepest)] == [longest, deepest]
    for text in (longest + "1", longest.replace("+", "^"), "-" + deepest):
        with pytest.raises(InputError, match="a formula may"):
            check(text)


PIECES = st.sampled_from([*FUNCTIONS, *"x()+-*/^,.#[]'\\\0 e019", "1e999", "if", "lambda:", "1j"])
VALID = st.recursive(
    st.sampled_from(["x", "x", "2", "0", "pi"]),
    lambda inner: (
        st.builds("({}{}{})".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds("{}({})".format, st.sampled_from(list(FUNCTIONS)), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.text(max_size=30) | st.lists(PIECES, max_size=12).map("".join) | VALID)
def test_any_text_is_refused_or_survives_a_link(text):
    try:
        formula = Formula(text)
    except InputError:
        return
    assert formula(X).shape == X.shape
    experiment = Experiment(activation=formula.text)
    assert Experiment.from_text(experiment.to_text()) == experiment
