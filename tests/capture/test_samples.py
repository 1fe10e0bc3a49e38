"""Every sampled figure against a direct count, on a wide model whose positions differ."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import actlab
from actlab.recording import HISTOGRAM_BINS, PRE_ACTIVATION_LIMIT

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

SIZE, HEADS, WIDTH = 32, 4, 1536
# Batches of (examples, positions) in which common strides meet the same position again and again.
SHAPES = [(8, 48), (16, 64), (128, 4)]


class SequenceModel(nn.Module):
    """Token 0 is the same in every example, and sharpness depends on whether a position is odd."""

    def __init__(self, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.attend = attend
        self.query, self.key = nn.Linear(SIZE, SIZE, False), nn.Linear(SIZE, SIZE, False)
        self.up, self.out = nn.Linear(SIZE, WIDTH, False), nn.Linear(WIDTH, 600)

    def heads(self, x):
        return [t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in (self.query(x), self.key(x))]

    def forward(self, x):
        query, key = self.heads(x)
        self.attend(query, key, key)
        return self.out(F.relu(self.up(x)))


def sequences(examples, positions):
    x = torch.randn(examples, positions, SIZE)
    x[:, 1::2] *= 5
    x[:, 0] = 0
    return x


def histogram_shares(values):
    counts, _ = np.histogram(
        values.detach().clamp(-PRE_ACTIVATION_LIMIT, PRE_ACTIVATION_LIMIT),
        HISTOGRAM_BINS,
        (-PRE_ACTIVATION_LIMIT, PRE_ACTIVATION_LIMIT),
    )
    return counts / counts.sum()


def measured_shares(run):
    counts = run.recording.frames[-1].pictures["pre_histogram"][0]
    return counts / counts.sum()


def largest_gap(shares, other):
    """The most that the two distributions' shares below any value differ."""
    return np.abs(np.cumsum(shares - other)).max()


def effective_rank(rows):
    singular = torch.linalg.svdvals(rows.detach())
    return math.exp(torch.special.entr(singular / singular.sum()).sum())


def rank_of_128(rows):
    return np.mean([effective_rank(rows[torch.randperm(len(rows))[:128]]) for _ in range(3)])


@pytest.mark.parametrize("shape", SHAPES)
def test_histogram_rank_and_duplicates(shape):
    model, x = SequenceModel(), sequences(*shape)
    model.up.weight.data[:100] = model.up.weight.data[100:200]
    run = actlab.inspect(model, [x])
    pre, (layer,) = model.up(x).flatten(0, 1), run.layers.itertuples()
    assert largest_gap(measured_shares(run), histogram_shares(pre)) < 0.02
    assert layer.rank == pytest.approx(rank_of_128(pre.relu()), rel=0.1)
    assert layer.duplicates == pytest.approx(1 - pre.unique(dim=1).shape[1] / WIDTH)


def test_the_histogram_of_images_whose_rows_differ():
    model = nn.Sequential(nn.Conv2d(1, 512, 1, bias=False), nn.ReLU(), nn.Conv2d(512, 2, 1))
    x = torch.randn(4, 1, 15, 15) * torch.linspace(0, 2, 15)[:, None] ** 3
    x[0] = 0
    run = actlab.inspect(model, [x])
    assert largest_gap(measured_shares(run), histogram_shares(model[0](x))) < 0.02


def test_the_histogram_of_a_wide_layer_in_the_engine():
    run = actlab.train(actlab.Experiment(dataset="xor", depth=1, width=4096, steps=0))
    pre = run.model()[0][0](run.data()[0])
    assert largest_gap(measured_shares(run), histogram_shares(pre)) < 0.02


@pytest.mark.parametrize("examples", [16, 40])
def test_a_layer_in_a_loop_is_sampled_from_every_time_step(examples):
    class Stepping(SequenceModel):
        def forward(self, x):
            return torch.stack([self.out(F.relu(self.up(now))) for now in x.unbind(1)])

    model, x = Stepping(), sequences(examples, 48)
    x[:, 44:] = 0
    run, pre = actlab.inspect(model, [x]), model.up(x).flatten(0, 1)
    assert largest_gap(measured_shares(run), histogram_shares(pre)) < 0.02
    assert run.layers["rank"][0] == pytest.approx(rank_of_128(pre.relu()), rel=0.1)


def test_the_duplicates_of_a_sparse_code_are_missing():
    class Autoencoder(SequenceModel):
        def forward(self, x):
            pre = self.up(x)
            return self.out(torch.zeros_like(pre).scatter(-1, *pre.topk(4)[::-1]))

    assert actlab.inspect(Autoencoder(), torch.randn(64, SIZE)).layers.duplicates.isna().all()


def test_the_output_cosine_is_of_all_examples():
    model, x = SequenceModel(), sequences(16, 48)
    x[::4] = x[0].clone()
    run = actlab.inspect(model, [x], loss=lambda output, _: output.square().mean())
    directions = F.normalize(model(x).flatten(1).double())
    cosines = (directions @ directions.T)[~torch.eye(16, dtype=torch.bool)]
    assert run.history.output_cosine[0] == pytest.approx(cosines.mean().item(), rel=1e-5)


def written_attention(query, key, value):
    return (query @ key.mT / math.sqrt(SIZE / HEADS)).softmax(-1) @ value


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, written_attention])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_entropy_and_largest_logit(attend, shape):
    model, x = SequenceModel(attend), sequences(*shape)
    x[1::2] *= 0.5  # examples take turns too
    table = actlab.inspect(model, [x]).attention
    query, key = model.heads(x)
    logits = (query @ key.mT).detach() / math.sqrt(SIZE / HEADS)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean((0, 2))
    most = math.log(shape[1])
    assert table.entropy.tolist() == pytest.approx(entropy.tolist(), abs=0.06 * most)
    assert table.relative_entropy.tolist() == pytest.approx((entropy / most).tolist(), abs=0.06)
    # It is the largest of some query, and hardly any other query has a larger one.
    by_query = logits.amax(-1).transpose(0, 1).flatten(1)
    gaps = by_query - torch.tensor(table.max_logit.tolist())[:, None]
    assert gaps.abs().amin(1).max() < 1e-4
    assert (gaps > 1e-4).float().mean(1).max() < 0.02


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 6)])
def test_a_causal_bias_is_a_mask(bias, diagonal, loop):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query[:, :, :4], key, value, bias(4, 10))

    model, x = SequenceModel(attend), sequences(4, 10)
    query, key = model.heads(x)
    is_open = torch.ones(4, 10).tril(diagonal).bool()
    logits = (query[:, :, :4] @ key.mT / math.sqrt(SIZE / HEADS)).masked_fill(~is_open, -math.inf)
    logits = logits[:, :, is_open.sum(1) > 1]
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean((0, 2))
    with actlab.watch(model) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0)
        loop(model, optimizer, 2, lambda: (x, None), lambda output, _: output.square().mean())
    table = run.attention.query("step == 0")
    assert table.entropy.tolist() == pytest.approx(entropy.tolist(), rel=1e-4)
    assert table.max_logit.tolist() == pytest.approx(logits.amax((0, 2, 3)).tolist(), rel=1e-4)
    assert (run.status, run.recording.setup.unobserved) == ("finished", ())


def test_a_mask_that_cannot_be_read_is_unobserved():
    class Window(torch.Tensor):
        """It stands for a mask, and has no values."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                return func(*args[:3])
            return super().__torch_function__(func, types, args, kwargs)

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, torch.empty(0).as_subclass(Window))

    model = SequenceModel(attend)
    run = actlab.inspect(model, [sequences(4, 10)])
    assert (run.recording.names, len(run.attention)) == (["up"], 0)
    assert "attention in the model has a mask" in run.recording.setup.unobserved[0]
