"""Experts, and units that lie where sizes alone would mislead."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


class Net(nn.Module):
    def __init__(self, how, **parts):
        super().__init__()
        self.how = how
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.how(self, x)


def sizes(run):
    return {layer.name: layer.units for layer in run.recording.setup.layers}


def routed(expert):
    def how(m, x):
        shares, chosen = m.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for index in chosen.unique():
            rows, place = torch.where(chosen == index)
            total.index_add_(0, rows, expert(m, index, x[rows]) * shares[rows, place, None])
        return m.out(total)

    return how


EXPERTS = {
    "up[{}]": lambda m, index, x: F.linear(F.relu(F.linear(x, m.up[index])), m.down[index]),
    "experts.{}.1": lambda m, index, x: m.experts[index](x),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_each_expert_is_a_layer_and_one_that_gets_no_rows_is_named(name):
    blocks = [nn.Sequential(nn.Linear(4, 6, False), nn.ReLU(), nn.Linear(6, 4)) for _ in range(4)]
    model = Net(
        routed(EXPERTS[name]),
        router=nn.Linear(4, 4),
        experts=nn.ModuleList(blocks),
        up=nn.Parameter(torch.randn(4, 6, 4)),
        down=nn.Parameter(torch.randn(4, 4, 6)),
        out=nn.Linear(4, 2),
    )
    model.up.data[1, 5] = blocks[1][0].weight.data[5] = model.router.bias.data[:] = 0
    run = actlab.inspect(model, x := torch.randn(2048, 4))
    assert sizes(run) == {name.format(index): 6 for index in range(4)}
    assert (run.verdict, 5 in run.dead_units[name.format(1)]) == ("healthy", True)
    model.router.bias.data[3] = -99
    run = actlab.inspect(model, x)
    assert run.verdict == "undetermined"
    assert f"No row reached {name.format(3).removesuffix('.1')}" in run.diagnosis.summary


def test_experts_in_one_operation_are_said_to_be_measured_together():
    def how(m, x):
        return torch.einsum("beh,ehd->bd", torch.einsum("bd,edh->beh", x, m.up).relu(), m.down)

    up, down = (nn.Parameter(torch.randn(4, 8, 8)) for _ in range(2))
    run = actlab.inspect(Net(how, up=up, down=down), torch.randn(64, 8))
    assert (run.verdict, "experts in up" in run.diagnosis.summary) == ("undetermined", True)


def test_a_dead_squeeze_and_excitation_blocks_nothing():
    def how(m, x):
        return m.out((h := m.first(x).relu()) * m.excite(m.squeeze(h).relu()).sigmoid())

    model = Net(how, **{name: nn.Linear(8, 8) for name in ("first", "squeeze", "excite", "out")})
    model.squeeze.bias.data -= 50
    run = actlab.inspect(model, torch.randn(64, 8))
    assert [(own.severity, own.layers) for own in run.findings] == [("warning", ("squeeze",))]


def after_cat(m, x):
    return m.last(F.relu(m.norm(torch.cat([m.first(x), m.second(x)], 1))))


@pytest.mark.parametrize(
    ("how", "units", "dead"),
    [
        (lambda m, x: m.last(F.pixel_shuffle(m.first(x), 2).relu().repeat(1, 8, 1, 1)), 2, [0]),
        (after_cat, 16, [0, 1, 2, 3]),
        (
            lambda m, x: m.out((m.out.weight @ x[:, 0] + m.first.bias[:, None]).relu().mT),
            8,
            [0, 1, 2, 3],
        ),
    ],
    ids=["pixel shuffle", "concatenation", "weights first"],
)
@pytest.mark.parametrize("width", [4, 5, 8])
def test_units_are_not_mistaken_for_as_many_positions(how, units, dead, width):
    convolutions = {"first": nn.Conv2d(1, 8, 1), "second": nn.Conv2d(1, 8, 1)}
    norm = nn.BatchNorm2d(16)
    model = Net(how, **convolutions, norm=norm, last=nn.Conv2d(16, 2, 1), out=nn.Linear(8, 8))
    model.first.bias.data[:4], norm.bias.data[:4] = -99, -99
    model.first.bias.data[4:] = 0
    run = actlab.inspect(model, torch.randn(32, 1, 8, width))
    assert (list(sizes(run).values()), list(run.dead_units.values())) == ([units], [dead])


def test_what_attention_does_to_its_scores_and_keys_is_no_layer():
    """As many positions as units, with a norm of the keys, a soft cap, and a masked bias."""

    def how(m, x):
        q, k, v = (own(x).unflatten(-1, (2, 4)) for own in (m.q, m.k, m.v))
        k = k * k.pow(2).mean(-1, keepdim=True).rsqrt()
        q, k, v = (own.transpose(1, 2) for own in (q, k, v))
        capped = (torch.tanh(q @ k.mT / 5) * 5).softmax(-1) @ v
        bias = torch.where(torch.ones(8, 8).tril() > 0, m.bias(torch.arange(8)), -1e9)
        mixed = F.scaled_dot_product_attention(q, k, v, bias)
        return m.out(m.up(m.o((capped + mixed).transpose(1, 2).flatten(2))).relu())

    parts = {name: nn.Linear(8, 8) for name in ("q", "k", "v", "o", "up", "out")}
    run = actlab.inspect(Net(how, bias=nn.Embedding(8, 8), **parts), torch.randn(32, 8, 8))
    assert (sizes(run), run.recording.setup.unobserved) == ({"up": 8}, ())
