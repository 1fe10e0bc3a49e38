"""Padding masks of every convention are read rightly, or reported as unknown."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

POSITIONS = 10
WITH_A_FULL_EXAMPLE, ALL_PADDED = [10, 7, 4, 3, 2, 6], [8, 7, 4, 3, 2, 6]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.out = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x, attention_mask=None, padding_mask=None, key_padding_mask=None):
        return self.out(F.relu(self.up(x)))


def additive(is_open, barred=-math.inf):
    return torch.where(is_open, 0.0, barred)


def causal(real):
    return real[:, None, None] & torch.ones(POSITIONS, POSITIONS).tril().bool()


FORMS = {
    "true at real": lambda real: real,
    "true at padding": lambda real: ~real,
    "1 at real": lambda real: real.long(),
    "1 at padding": lambda real: (~real).to(torch.uint8),
    "1.0 at real": lambda real: real.float(),
    "1.0 at padding": lambda real: (~real).float(),
    "added": additive,
    "added, finite": lambda real: additive(real, -1e4).half(),
    "subtracted": lambda real: additive(real, 1e9),
    "added, by key": lambda real: additive(real)[:, None, None],
    "added, by pair": lambda real: additive(causal(real)),
    "true at open pairs": causal,
}


def padded_batch(lengths, *, left=False, filled=False):
    real = torch.arange(POSITIONS) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    x = torch.randn(len(lengths), POSITIONS, 4)
    x[~real] = 5 if filled else x[~real] + 5
    return x, real


def outcome(name, argument, x, real, **options):
    model = Net()
    run = actlab.inspect(model, [{"x": x, name: argument}], **options)
    if run.recording.setup.unobserved:
        (sentence,) = run.recording.setup.unobserved
        assert "`mask=`" in sentence and f"`{name}`" in sentence
        assert run.verdict != "healthy"
        return "unknown"
    expected = model.up(x[real]).relu().mean().item()
    return "right" if run.layers.act_mean.tolist() == pytest.approx([expected], 1e-5) else "wrong"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["attention_mask", "padding_mask"])
def test_a_full_example_or_a_filler_shows_the_convention(name, form):
    for left in (False, True):
        for lengths, filled in [(WITH_A_FULL_EXAMPLE, False), (ALL_PADDED, True)]:
            x, real = padded_batch(lengths, left=left, filled=filled)
            result = outcome(name, FORMS[form](real), x, real)
            if left and name == "attention_mask" and form.endswith("at padding"):
                assert result == "unknown"  # both its name and its layout say the opposite
            else:
                assert result == "right"


@pytest.mark.parametrize(
    ("name", "form", "expected"),
    [
        ("attention_mask", "1 at real", "right"),
        ("attention_mask", "added", "right"),
        ("key_padding_mask", "true at padding", "right"),
        ("attention_mask", "true at padding", "unknown"),
        ("key_padding_mask", "true at real", "unknown"),
        ("padding_mask", "true at real", "unknown"),
        ("padding_mask", "true at padding", "unknown"),
    ],
)
def test_without_such_evidence_the_name_and_the_layout_must_agree(name, form, expected):
    x, real = padded_batch(ALL_PADDED)
    mask = FORMS[form](real)
    assert outcome(name, mask, x, real) == expected
    assert outcome(name, mask, x, real, mask=lambda **_: real) == "right"


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_of_one_value_marks_no_padding(form):
    x, real = padded_batch([POSITIONS] * 4)
    assert outcome("padding_mask", FORMS[form](real), x, real) == "right"


def test_odd_masks_are_never_misread():
    x, real = padded_batch([8, 0, 4, 3])
    assert outcome("attention_mask", real, x, real) == "unknown"
    assert outcome("attention_mask", torch.rand(real.shape), x, real) == "unknown"
    x, real = padded_batch(WITH_A_FULL_EXAMPLE, filled=True)
    assert outcome("attention_mask", additive(~real), x, real) == "right"


def test_gradients_at_padding_are_left_out():
    model, (x, real) = Net(), padded_batch(WITH_A_FULL_EXAMPLE)
    run = actlab.inspect(
        model, [{"x": x, "attention_mask": real}], loss=lambda output, _: output.square().mean()
    )
    pre = model.up(x)
    (gradient,) = torch.autograd.grad(model.out(pre.relu()).square().mean() * len(x), pre)
    expected = gradient[real].square().mean().sqrt().item()
    assert run.layers.pre_grad_rms.tolist() == pytest.approx([expected], rel=1e-4)
