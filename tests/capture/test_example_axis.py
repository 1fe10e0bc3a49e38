"""Measures that need to know where the examples and the padding lie, against plain autograd."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

LENGTHS = torch.tensor([9, 7, 4, 3, 2, 6])


class Tagger(nn.Module):
    """It has a layer before a sequence module, and an output for each position."""

    def __init__(self, kind, *, transposes=False, flattens=False):
        super().__init__()
        self.kind, self.transposes, self.flattens = kind, transposes, flattens
        self.up, self.out = nn.Linear(4, 8), nn.Linear(8, 5)
        if kind == "transformer":
            self.body = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
        else:
            self.body = {"lstm": nn.LSTM, "cell": nn.GRUCell}[kind](8, 8)

    def forward(self, x, real=None):
        pre = self.up(x)
        hidden = pre.tanh().transpose(0, 1) if self.transposes else pre.tanh()
        if self.kind == "transformer":
            hidden = self.body(hidden, src_key_padding_mask=None if real is None else ~real)
        elif self.kind == "lstm":
            hidden = self.body(hidden)[0]
        else:
            hidden = torch.stack([self.body(step) for step in hidden])
        return self.out(hidden.flatten(0, 1) if self.flattens else hidden), pre


def loss(output, batch=None):
    return output[0].square().mean()


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def pairwise_cosine(outputs, real):
    cosines = []
    for i, j in itertools.combinations(range(len(outputs)), 2):
        both = real[i] & real[j]
        cosines.append(F.cosine_similarity(*outputs[[i, j]][:, both].flatten(1), dim=0).item())
    return sum(cosines) / len(cosines)


def gradients(model, examples, **batch):
    output, pre = model(**batch)
    return output, *torch.autograd.grad(loss((output,)) * examples, (output, pre))


@pytest.mark.parametrize(
    ("kind", "transposes", "positions"),
    [
        *itertools.product(["lstm", "transformer", "cell"], [False, True], [9]),
        ("lstm", False, 6),
        ("transformer", False, 6),
    ],
)
def test_time_first_tensors(kind, transposes, positions):
    model = Tagger(kind, transposes=transposes)
    x = torch.randn(6, positions, 4) if transposes else torch.randn(positions, 6, 4)
    run = actlab.inspect(model, [{"x": x}], loss=loss)
    output, at_output, at_pre = gradients(model, 6, x=x)
    up, last = run.layers.iloc[0], run.history.iloc[-1]
    assert up.rows == 6
    assert up.pre_grad_rms == pytest.approx(rms(at_pre), rel=1e-4)
    assert up.unit_grad_rms == pytest.approx(rms(at_pre.sum(1 if transposes else 0)), rel=1e-4)
    assert last.output_unit_grad_rms == pytest.approx(rms(at_output.sum(0)), rel=1e-4)
    expected = pairwise_cosine(output.transpose(0, 1), torch.ones(6, positions, dtype=bool))
    assert last.output_cosine == pytest.approx(expected, abs=1e-5)


def test_they_are_missing_where_examples_and_positions_cannot_be_told_apart():
    model, x = Tagger("lstm", transposes=True), torch.randn(6, 6, 4)
    run = actlab.inspect(model, [{"x": x}], loss=loss)
    up, last = run.layers.iloc[0], run.history.iloc[-1]
    assert math.isnan(up.unit_grad_rms) and math.isnan(last.output_unit_grad_rms)
    assert math.isnan(last.get("output_cosine", math.nan))
    assert up.pre_grad_rms == pytest.approx(rms(gradients(model, 6, x=x)[2]), rel=1e-4)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.out = nn.Linear(4, 8), nn.Linear(8, 5)

    def forward(self, x, attention_mask):
        pre = self.up(x)
        return self.out(pre.relu()), pre


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("only_the_encoder_gets_the_mask", [False, True])
def test_the_output_layer_leaves_padding_out(time_first, only_the_encoder_gets_the_mask):
    real = torch.arange(9) < LENGTHS[:, None]
    x = torch.randn(6, 9, 4) + 50 * ~real[..., None]
    x = x.transpose(0, 1) if time_first else x
    if only_the_encoder_gets_the_mask:
        model, batch = Tagger("transformer", transposes=not time_first), {"x": x, "real": real}
    else:
        model, batch = Plain(), {"x": x, "attention_mask": real}
    last = actlab.inspect(model, [batch], loss=loss).history.iloc[-1]
    output, gradient, _ = gradients(model, 6, **batch)
    if time_first or only_the_encoder_gets_the_mask:
        output, gradient = output.transpose(0, 1), gradient.transpose(0, 1)
    assert last.output_peak == pytest.approx(output[real].abs().max().item(), rel=1e-4)
    assert last.output_pre_grad_rms == pytest.approx(rms(gradient[real]), rel=1e-4)
    totals = (gradient * real[..., None]).sum(1)
    assert last.output_unit_grad_rms == pytest.approx(rms(totals), rel=1e-4)
    assert last.output_cosine == pytest.approx(pairwise_cosine(output, real), abs=1e-5)


def test_a_flattened_output_keeps_the_order_of_the_input():
    model, real = Tagger("transformer", flattens=True), torch.arange(9) < LENGTHS[:, None]
    batch = {"x": torch.randn(9, 6, 4), "real": real}
    last = actlab.inspect(model, [batch], loss=loss).history.iloc[-1]
    _, gradient, _ = gradients(model, 6, **batch)
    assert last.output_pre_grad_rms == pytest.approx(rms(gradient[real.T.flatten()]), rel=1e-4)
