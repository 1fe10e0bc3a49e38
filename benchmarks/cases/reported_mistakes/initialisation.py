"""Reported mistakes in how the weights start. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    above,
    accuracy,
    digits,
    loop,
    mlp,
    r2,
    rings,
    sampled,
    sentences,
    surface,
    weighted,
)


def output_off_from_the_start(fixed=False):
    """A ReLU keeps densities positive, and an unlucky start has it off for every row.

    https://github.com/jvargasmu/population_estimation/issues/68
    """
    x, y = surface()
    y, model = F.softplus(y), mlp(6, 32, 32, 1)
    while (model(x) > 0).any():  # The report saw this on some starts only: draw one of them.
        model = mlp(6, 32, 32, 1)
    model.append(nn.Softplus() if fixed else nn.ReLU())
    return loop(model, Adam(model.parameters(), 3e-3), sampled(x, y, 400), F.l1_loss, r2, (x, y))


def all_zero_start(fixed=False):
    """Every weight and bias starts at zero.

    https://community.deeplearning.ai/t/why-dont-weights-get-adjusted-when-initialized-to-0/431799
    """
    x, y = rings(300)
    y, model = y.float()[:, None], mlp(2, 10, 5, 1).append(nn.Sigmoid())
    for layer in weighted(model):
        (nn.init.kaiming_normal_ if fixed else nn.init.zeros_)(layer.weight)
        nn.init.zeros_(layer.bias)
    optimizer = SGD(model.parameters(), 0.1)
    return loop(model, optimizer, [(x, y)] * 800, nn.BCELoss(), above(0.5), (x, y))


def unit_uniform_weights(fixed=False):
    """Wide tanh layers draw their weights from -1 to 1, whatever their width.

    https://github.com/HuwCampbell/grenade/issues/51
    """
    x, y = digits()
    model = mlp(64, *[128] * 6, 10, act=nn.Tanh)
    for weight in [] if fixed else model.parameters():
        nn.init.uniform_(weight, -1, 1)
    optimizer = SGD(model.parameters(), 0.02, 0.9)
    return loop(model, optimizer, sampled(x, y, 400, 32), F.cross_entropy, accuracy, (x, y))


def narrow_gaussian_start(fixed=False):
    """A deep network starts from a narrow Gaussian where it needs Xavier's scale.

    https://github.com/andyzeng/3dmatch-toolbox/issues/11
    """
    x, y = digits()
    model = mlp(64, *[48] * 6, 10)
    for layer in weighted(model):
        nn.init.zeros_(layer.bias)
        if fixed:
            nn.init.xavier_normal_(layer.weight)
        else:
            nn.init.normal_(layer.weight, std=0.01)
    optimizer = SGD(model.parameters(), 0.02, 0.9)
    return loop(model, optimizer, sampled(x, y, 500), F.cross_entropy, accuracy, (x, y))


def unit_normal_weights(fixed=False):
    """Every parameter of a residual token model is filled by `randn`, at a variance of 1.

    https://github.com/pytorch-tpu/transformers/pull/26
    """

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.EmbeddingBag(60, 32), nn.Linear(32, 6)
            self.blocks = nn.ModuleList(mlp(32, 64, 32, act=nn.SiLU) for _ in range(5))

        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = x + block(x)
            return self.head(x)

    (x, y), model = sentences(), Net()
    for weight in model.parameters():
        weight.data = (
            torch.empty_like(weight).uniform_(-0.1, 0.1) if fixed else torch.randn_like(weight)
        )
    optimizer = AdamW(model.parameters(), 1e-3)
    return loop(model, optimizer, sampled(x, y, 400, 32), F.cross_entropy, accuracy, (x, y))


CASES = (
    ReportedMistake(
        output_off_from_the_start, FIRST_SET, verdicts={"dying_units", "output_activation"}
    ),
    ReportedMistake(all_zero_start, FIRST_SET, verdicts={"symmetric_units"}),
    ReportedMistake(unit_uniform_weights, SECOND_SET, verdicts={"saturation"}),
    ReportedMistake(narrow_gaussian_start, SECOND_SET, verdicts={"vanishing_gradients"}),
    ReportedMistake(unit_normal_weights, SECOND_SET, verdicts={"exploding_gradients"}),
)
