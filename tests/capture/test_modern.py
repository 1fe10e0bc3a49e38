"""Gates, codes, padding, attention and recurrent layers, against the same sums done by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import actlab
from actlab.report import tables

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


def layer(run, name=None):
    table = run.layers.query("step == step.max()").set_index("layer")
    return table.iloc[0] if name is None else table.loc[name]


def silent(tensor):
    return (tensor.flatten(0, -2) == 0).all(0).nonzero().flatten().tolist()


class Gated(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.both, self.down = how, nn.Linear(8, 256, bias=False), nn.Linear(128, 3)
        self.gate, self.up = nn.Linear(8, 128, bias=False), nn.Linear(8, 128, bias=False)
        self.up.weight.data[8:] = self.both.weight.data[8:128] = 0
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        self.read = self.how(self, x)
        return self.down(self.drop(self.read))


def fused(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return up * F.gelu(gate)


PRODUCTS = {
    "gated swish": lambda self, x: F.silu(self.gate(x)) * self.up(x),
    "gated gelu": fused,
    "gated sigmoid": lambda self, x: F.glu(self.both(x)),
    "gated relu²": lambda self, x: self.up(x) * F.relu(self.gate(x)) ** 2,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gated_product_is_measured_as_the_next_layer_reads_it(name):
    model, x = Gated(PRODUCTS[name]), torch.randn(16, 32, 8)
    run = actlab.inspect(model, [x])
    model(x)
    assert [own.activation for own in run.recording.setup.layers] == [name]
    assert list(run.dead_units.values()) == [silent(model.read)] == [list(range(8, 128))]
    assert layer(run).sparsity == pytest.approx((model.read == 0).float().mean().item())
    assert layer(run).act_std == pytest.approx(model.read.std(correction=0).item(), rel=1e-5)
    assert run.verdict == "dying_units"


@pytest.mark.parametrize("square", [torch.square, lambda x: x**2, lambda x: x * x])
def test_a_squared_relu_has_the_squared_outputs(square):
    model, x = Gated(lambda self, x: square(F.relu(self.gate(x)))), 5 * torch.randn(64, 8)
    run = actlab.inspect(model, x)
    model(x)
    assert (len(run.layers), layer(run).act_max) == (1, model.read.max().item())


def scattered(z):
    values, chosen = z.topk(8)
    return torch.zeros_like(z).scatter_(-1, chosen, F.relu(values))


CODES = [
    scattered,
    lambda z: torch.where(z >= z.topk(8).values[:, -1:], z, 0),
    lambda z: F.relu(z) * torch.zeros_like(z).scatter(-1, F.relu(z).topk(8).indices, 1.0),
    lambda z: z * (z > torch.full((128,), 0.7)),
]


@pytest.mark.parametrize("code", CODES)
def test_a_sparse_code_counts_the_latents_that_are_never_chosen(code):
    model, x = Gated(lambda self, x: code(self.gate(x))), torch.randn(512, 8)
    model.gate.weight.data[30:] *= 0.01
    run = actlab.inspect(model, x)
    model(x)
    assert run.dead_units == {"gate": silent(model.read)} == {"gate": list(range(30, 128))}
    assert layer(run).sparsity == pytest.approx((model.read == 0).float().mean().item())


@pytest.mark.slow
@pytest.mark.parametrize("code", [scattered, CODES[-1]])
def test_a_code_that_lets_nothing_through_is_dead(code, loop):
    model = Gated(lambda self, x: code(self.gate(x)))
    model.gate = nn.Linear(8, 128)
    model.gate.bias.data -= 20
    with actlab.watch(model) as run:
        loop(model, torch.optim.Adam(model.parameters(), 0.01), 100)
    assert (run.verdict, "never pass" in run.diagnosis.summary) == ("dying_units", True)


class Encoder(nn.Module):
    """Half of its units fire on padding alone."""

    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.batch_first = nn.Embedding(20, 16), batch_first
        self.block = nn.TransformerEncoderLayer(
            16, 2, 32, 0, batch_first=batch_first, norm_first=True
        )
        self.embed.weight.data[:, 0], self.embed.weight.data[0, 0] = -30, 30
        self.block.linear1.weight.data[16:], self.block.linear1.bias.data[:16] = torch.eye(16)[0], 3

    def forward(self, tokens, hide=True):
        x = self.embed(tokens if self.batch_first else tokens.T)
        return self.block(x, src_key_padding_mask=(tokens == 0) if hide else None)


@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_is_left_out(batch_first):
    model, tokens = Encoder(batch_first), torch.randint(1, 20, (12, 12))
    tokens[:, 4:] = 0
    assert layer(actlab.inspect(model, [tokens])).dead == 0.5
    plain = [{"tokens": tokens, "hide": False}]
    assert layer(actlab.inspect(model, plain)).dead == 0
    assert layer(actlab.inspect(model, plain, mask=lambda tokens, hide: tokens != 0)).dead == 0.5


class Attending(nn.Module):
    def __init__(self, how, gain=1.0):
        super().__init__()
        self.how, self.gain = how, gain
        self.attention, self.head = nn.MultiheadAttention(16, 4, batch_first=True), nn.Linear(16, 3)
        self.embed, self.hidden = nn.Linear(8, 16), nn.Linear(16, 16)

    def logits(self, x):
        mixed = F.linear(self.embed(x), self.attention.in_proj_weight, self.attention.in_proj_bias)
        q, k, v = (own.unflatten(-1, (4, 4)).transpose(1, 2) for own in mixed.chunk(3, -1))
        return q * self.gain, k, v

    def forward(self, x):
        later = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        if self.how == "module":
            mixed = self.attention(*[self.embed(x)] * 3, attn_mask=later, need_weights=False)[0]
        else:
            q, k, v = self.logits(x)
            if self.how == "fused":
                mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                mixed = (q @ k.mT / 2).masked_fill(later, -math.inf).softmax(-1) @ v
            mixed = mixed.transpose(1, 2).flatten(2)
        return self.head(F.relu(self.hidden(mixed))).mean(1)


@pytest.mark.parametrize("how", ["written", "fused", "module"])
def test_each_heads_entropy_and_largest_logit(how):
    model, x = Attending(how), 4 * torch.randn(4, 10, 8)
    table = actlab.inspect(model, [x]).attention
    q, k, _ = model.logits(x)
    logits = (q @ k.mT / 2).masked_fill(torch.ones(10, 10).triu(1).bool(), -math.inf)[:, :, 1:]
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    assert table.entropy.tolist() == pytest.approx(entropy.mean((0, 2)).tolist(), rel=1e-4)
    share = (entropy / torch.arange(2, 11).log()).mean((0, 2))
    assert table.relative_entropy.tolist() == pytest.approx(share.tolist(), rel=1e-4)
    assert table.max_logit.tolist() == pytest.approx(logits.amax((0, 2, 3)).tolist(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 3000])
def test_saturated_attention_is_named_with_its_heads(gain, loop, tmp_path):
    def draw():
        x = torch.randn(32, 12, 8)
        return x, x[..., :3].mean(1).argmax(1)

    model = Attending("fused", gain)
    with actlab.watch(model) as run:
        loop(model, torch.optim.Adam(model.parameters(), 0.003), 200, draw)
    assert run.verdict == ("healthy" if gain == 1 else "saturation")
    assert ("heads 0 to 3" in run.diagnosis.summary) == (gain > 1)
    assert actlab.load(run.export(tmp_path / "run.zip")).attention.equals(run.attention)
    assert "How sharp is each" in run.export(tmp_path / "run.html").read_text()


@pytest.mark.slow
def test_saturated_attention_over_repeated_tokens_is_not_taken_for_bad_data(loop):
    def draw():
        x = torch.randint(10, (32, 8))
        return x, (x[:, 0] + x[:, 5]) % 10

    block = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    block.self_attn.in_proj_weight.data[:32] *= 30
    model = nn.Sequential(nn.Embedding(10, 16), block, nn.Flatten(), nn.Linear(128, 10))
    with actlab.watch(model) as run:
        loop(model, torch.optim.Adam(model.parameters(), 0.002), 120, draw)
    assert run.attention.relative_entropy.min() > 0.05
    assert run.verdict == "saturation"


class ByHand(nn.Module):
    """An LSTM's one layer and direction, written out."""

    def __init__(self, fused, suffix):
        super().__init__()
        self.x, self.h = nn.Linear(1, 1), nn.Linear(1, 1)
        for module, source in ((self.x, "ih"), (self.h, "hh")):
            for name in ("weight", "bias"):
                setattr(module, name, getattr(fused, f"{name}_{source}{suffix}"))

    def forward(self, x):
        h = c = x.new_zeros(len(x), self.h.weight.shape[1])
        self.seen, states = [], []
        for now in x.unbind(1):
            i, f, g, o = (self.x(now) + self.h(h)).chunk(4, 1)
            self.seen.append([i := i.sigmoid(), f := f.sigmoid(), g := g.tanh(), o := o.sigmoid()])
            c = f * c + i * g
            states.append(h := o * c.tanh())
        return torch.stack(states, 1)

    def means(self):
        return [torch.stack(gate).mean().item() for gate in zip(*self.seen, strict=True)]


def test_the_gates_of_a_deep_lstm_that_reads_both_ways():
    lstm, x = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True), 3 * torch.randn(4, 7, 5)
    run, expected = actlab.inspect(lstm, [x]), []
    for depth in range(2):
        forth, back = ByHand(lstm, f"_l{depth}"), ByHand(lstm, f"_l{depth}_reverse")
        x = torch.cat([forth(x), back(x.flip(1)).flip(1)], -1)
        expected += forth.means() + back.means()
    assert run.layers.act_mean.tolist() == pytest.approx(expected, abs=1e-6)
    assert run.recording.names[4:6] == ["l0_reverse.input", "l0_reverse.forget"]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_packed_sequences_count_as_each_alone(kind):
    rnn, x, lengths = (
        kind(5, 6, bidirectional=True, batch_first=True),
        torch.randn(3, 7, 5),
        [4, 7, 2],
    )
    packed = actlab.inspect(rnn, [pack_padded_sequence(x, lengths, True, enforce_sorted=False)])
    alone = actlab.inspect(
        rnn, [own[None, :length] for own, length in zip(x, lengths, strict=True)]
    )
    assert packed.layers.act_mean.tolist() == pytest.approx(
        alone.layers.act_mean.tolist(), abs=1e-6
    )


def test_the_gates_of_a_gru_cell():
    cell, x, h = nn.GRUCell(5, 6), torch.randn(9, 5), torch.randn(9, 6)
    run = actlab.inspect(cell, [{"input": x, "hx": h}])
    mixed = F.linear(x, cell.weight_ih, cell.bias_ih) + F.linear(h, cell.weight_hh, cell.bias_hh)
    reset, update = mixed[:, :12].sigmoid().chunk(2, 1)
    new = (cell(x, h) - update * h) / (1 - update)
    assert run.recording.names == ["reset", "update", "new"]
    assert run.layers.act_mean.tolist() == pytest.approx(
        [own.mean().item() for own in (reset, update, new)], abs=1e-5
    )


def test_each_gate_of_a_written_lstm_is_a_layer_of_its_own():
    model = ByHand(nn.LSTM(5, 6), "_l0")
    model.x.bias.data[6:12] = -20
    stuck = actlab.inspect(model, [torch.randn(8, 7, 5)]).layers.set_index("layer").stuck
    assert stuck[stuck > 0].to_dict() == {"h[6:12]": 1}
    assert len(stuck) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "verdict"), [(1, "healthy"), (300, "saturation")])
def test_an_lstm_with_saturated_gates(scale, verdict, loop):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(8, 24, batch_first=True), nn.Linear(24, 3)
            for weight in self.lstm.parameters():
                weight.data *= scale

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    def draw():
        x = torch.randn(64, 6, 8)
        return x, x[..., :3].mean(1).argmax(1)

    model = Net()
    with actlab.watch(model) as run:
        loop(model, torch.optim.Adam(model.parameters(), 0.01), 200, draw)
    assert run.state == verdict


def test_rare_is_not_dead(loop):
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 16))
    model[0].weight.data = F.normalize(model[0].weight.data)
    model[0].bias.data = torch.cat([-torch.linspace(1.3, 3.6, 250), torch.full((6,), -50)])
    model[0].requires_grad_(False)
    with actlab.watch(model) as run:
        optimizer = torch.optim.Adam(model[2].parameters())
        loop(model, optimizer, 400, lambda: (x := torch.randn(256, 16), x), F.mse_loss)
    assert run.layers.dead.iloc[:-1].max() == 0
    assert run.dead_units == {"1": list(range(250, 256))}
    since = run.units.query("step == 400").rows_since_fired.to_numpy()
    assert since[:50].max() == 0 < since[200:250].max() < 100_000 <= since[250:].min()


@pytest.mark.slow
@pytest.mark.parametrize("changing", [True, False])
def test_plasticity_that_is_lost_over_many_tasks(changing, loop):
    x, y = actlab.train(actlab.Experiment(steps=0)).data()[:2]
    model = nn.Sequential(
        nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with actlab.watch(model) as run:
        for _ in range(30):
            order = torch.randperm(64) if changing else torch.arange(64)

            def draw(order=order):
                rows = torch.randint(len(x), (16,))
                return x[rows][:, order], y[rows]

            loop(model, optimizer, 100, draw)
    assert ("lost_plasticity" in [own.kind for own in run.findings]) == changing


def test_a_product_that_is_zero_with_its_gate_open_names_the_other_factor():
    model = Gated(lambda self, x: F.silu(self.gate(x)) * self.up(x))
    run = actlab.inspect(model, torch.randn(64, 8))
    assert "what comes from up.weight is zero" in run.findings[0].message
    assert tables.layer_table(run).rows[0][-3] == "8–127"
