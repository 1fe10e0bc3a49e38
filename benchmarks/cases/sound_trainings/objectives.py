"""Sound trainings with losses other than a plain fit. The labels are model-labelled."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.cases.records import FIRST_SET, SECOND_SET, SoundTraining
from testbed import parts


def simclr():
    """SimCLR pulls together two noisy, masked views of each digit."""
    data, encoder = parts.digits(), parts.mlp(64, 128, 64)
    model = nn.Sequential(encoder, nn.BatchNorm1d(64), nn.ReLU(), parts.mlp(64, 64, 32))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-6)
    partners = torch.arange(128).roll(64)

    def similarities(x):
        views = F.dropout(x.repeat(2, 1), 0.15) + 0.1 * torch.randn(128, 64)
        z = F.normalize(model(views))
        return (z @ z.T / 0.5).masked_fill(torch.eye(128, dtype=torch.bool), -torch.inf)

    def train():
        for x, _ in data.batches(400):
            parts.descend(optimizer, F.cross_entropy(similarities(x), partners))
        with parts.evaluating(model):
            rank = similarities(data.x_val[:64]).topk(5).indices
        matched = (rank == partners[:, None]).any(1).float().mean().item()
        return matched > 0.8 and parts.neighbour_score(encoder, data) > 0.9

    return model, optimizer, train


def triplets():
    """One encoder runs on anchors, positives and negatives; most triplets end with no loss."""
    data, model = parts.clusters(torch.ones(12), 2400, 16, 0.8), parts.mlp(48, 64, 64, 16)
    data = data.map(lambda x: torch.cat([x, torch.randn(len(x), 32)], 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.TripletMarginLoss(margin=1.0)

    def train():
        for x, y in data.batches(600, 96):
            same = (y[:, None] == y).float()
            positive, negative = (torch.multinomial(w, 1)[:, 0] for w in (same, 1 - same))
            parts.descend(optimizer, criterion(model(x), model(x[positive]), model(x[negative])))
        return parts.neighbour_score(model, data) > 0.85

    return model, optimizer, train


def distillation():
    """A small student learns from the labels and a wide teacher's softened outputs."""
    data = parts.digits()
    teacher = parts.pretrained(parts.mlp(64, 256, 128, 10), data, 300).eval()
    model = parts.mlp(64, 32, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    def train():
        for x, y in data.batches(700):
            with torch.no_grad():
                soft = F.softmax(teacher(x) / 4, dim=1)
            logits = model(x)
            imitation = 16 * F.kl_div(F.log_softmax(logits / 4, dim=1), soft, reduction="batchmean")
            parts.descend(optimizer, 0.7 * imitation + 0.3 * F.cross_entropy(logits, y))
        return parts.score(model, data) > 0.91

    return model, optimizer, train


def three_tasks_two_optimizers():
    """A trunk under AdamW feeds three heads under SGD; the small losses are computed first."""
    data = parts.digits()
    trunk = nn.Sequential(parts.mlp(64, 96, 64), nn.ReLU())
    heads = nn.ModuleList([nn.Linear(64, 10), nn.Linear(64, 1), parts.mlp(64, 32, 64)])
    digit, parity, pixels = heads
    model = nn.ModuleDict({"trunk": trunk, "heads": heads})
    optimizer = torch.optim.AdamW(trunk.parameters(), lr=2e-3)
    for_heads = torch.optim.SGD(heads.parameters(), lr=0.02, momentum=0.9)

    def train():
        for x, y in data.batches(700):
            features = trunk(x)
            rebuilding = (pixels(features) - x).square().sum(1).mean()
            oddness = F.binary_cross_entropy_with_logits(parity(features)[:, 0], y % 2.0)
            loss = 0.05 * rebuilding + 0.3 * oddness + F.cross_entropy(digit(features), y)
            model.zero_grad()
            loss.backward()
            optimizer.step()
            for_heads.step()
        return parts.score(nn.Sequential(trunk, digit), data) > 0.93

    return model, optimizer, train


def pinn_oscillator():
    """A tanh network solves a damped oscillator from its equation and starting state."""
    model = parts.mlp(1, 32, 32, 32, 1, activation=nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    t = torch.linspace(0, 4, 64)[:, None].requires_grad_()

    def train():
        for _ in range(900):
            u = model(t - 2)
            speed = parts.derivative(u, t)
            residual = parts.derivative(speed, t) + speed + 4.25 * u
            start = (u[0, 0] - 1) ** 2 + (speed[0, 0] + 0.5) ** 2
            parts.descend(optimizer, residual.square().mean() + start)
        with torch.no_grad():
            return (model(t - 2) - (-t / 2).exp() * (2 * t).cos()).abs().max().item() < 0.08

    return model, optimizer, train


def two_towers():
    """Two towers and a learnt temperature match two views of the same thing, as in CLIP."""

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left = parts.mlp(24, 64, 16, activation=nn.GELU)
            self.right = parts.mlp(40, 64, 64, 16, activation=nn.GELU)
            self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

        def forward(self, pairs):
            left, right = self.left(pairs[:, :24]), self.right(pairs[:, 24:])
            return self.log_scale.exp() * F.normalize(left) @ F.normalize(right).T

    model, mixing, matches = Towers(), torch.randn(8, 64) / 2, torch.arange(64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)

    def pairs():
        return (torch.randn(64, 8) @ mixing).tanh() + 0.2 * torch.randn(64, 64)

    def train():
        for _ in range(400):
            logits = model(pairs())
            loss = F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)
            parts.descend(optimizer, loss / 2)
        with parts.evaluating(model):
            return (model(pairs()).argmax(1) == matches).float().mean().item() > 0.85

    return model, optimizer, train


def mined_triplets():
    """A CNN embeds digits on a sphere, from all the triplets of a batch that break the margin."""
    model, data = parts.cnn(16), parts.digits(images=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        for x, y in data.batches(300, 48):
            z = F.normalize(model(x))
            distance, same = 2 - 2 * z @ z.T, y[:, None] == y
            valid = (same & ~torch.eye(48, dtype=torch.bool))[:, :, None] & ~same[:, None]
            losses = F.relu(distance[:, :, None] - distance[:, None] + 0.2) * valid
            parts.descend(optimizer, losses.sum() / losses.count_nonzero().clamp(min=1))
        return parts.neighbour_score(model, data) > 0.95

    return model, optimizer, train


def distillation_with_hints():
    """A student copies the features and logits of a frozen teacher kept in the same module."""
    data = parts.digits(images=True)
    teacher = parts.pretrained(parts.cnn(10), data, 250).requires_grad_(False)
    student = nn.Sequential(nn.Flatten(), *parts.mlp(64, 48, 32, 10, activation=nn.Mish))
    adapter = nn.Linear(32, 64)
    model = nn.ModuleDict({"teacher": teacher, "student": student, "adapter": adapter})
    optimizer = torch.optim.Adam([*student.parameters(), *adapter.parameters()], lr=3e-3)

    def train():
        for x, _ in data.batches(600):
            with torch.no_grad():
                hint = teacher[:-1](x)
                soft = F.softmax(teacher[-1](hint) / 2, dim=1)
            features = student[:-1](x)
            imitation = F.cross_entropy(student[-1](features) / 2, soft)
            parts.descend(optimizer, imitation + 0.05 * F.mse_loss(adapter(features), hint))
        return parts.score(student, data) > 0.91

    return model, optimizer, train


def tasks_weighted_by_uncertainty():
    """A regression and a classification learn their own weights, and the loss goes negative."""

    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Linear(10, 64), nn.LeakyReLU())
            self.amount, self.kind = parts.mlp(64, 32, 1), parts.mlp(64, 32, 2)
            self.log_vars = nn.Parameter(torch.zeros(2))

        def forward(self, x):
            features = self.trunk(x)
            return self.amount(features), self.kind(features)

    model, data = TwoTasks(), parts.friedman(5000, noise=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def losses(x, y):
        amount, kind = model(x)
        label = (x[:, 5] * x[:, 6] > 0).long()
        return torch.stack([F.mse_loss(amount, y), F.cross_entropy(kind, label)])

    def train():
        for x, y in data.batches(700):
            weighted = losses(x, y) * (-model.log_vars).exp() + model.log_vars
            parts.descend(optimizer, weighted.sum())
        with parts.evaluating(model):
            return losses(data.x_val, data.y_val).max().item() < 0.15

    return model, optimizer, train


def pinn_heat():
    """A network solves the heat equation from fresh points inside and on the edges each step."""
    model = parts.mlp(2, 40, 40, 40, 1, activation=nn.Tanh)
    for layer in model[::2]:
        nn.init.xavier_normal_(layer.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.997)

    def points(rows):
        return torch.column_stack([2 * torch.rand(rows) - 1, torch.rand(rows)])

    def exact(p):
        return (math.pi * p[:, :1]).sin() * (-0.1 * math.pi**2 * p[:, 1:]).exp()

    def train():
        for _ in range(700):
            inside, edge = points(96).requires_grad_(), points(64)
            edge[:32, 1], edge[32:, 0] = 0, edge[32:, 0].sign()
            slopes = parts.derivative(model(inside), inside)
            residual = slopes[:, 1] - 0.1 * parts.derivative(slopes[:, 0], inside)[:, 0]
            loss = residual.square().mean() + 5 * F.mse_loss(model(edge), exact(edge))
            parts.descend(optimizer, loss)
            schedule.step()
        probe = points(500)
        with torch.no_grad():
            return F.l1_loss(model(probe), exact(probe)).item() < 0.03

    return model, optimizer, train


CASES = (
    SoundTraining(simclr, FIRST_SET),
    SoundTraining(triplets, FIRST_SET),
    SoundTraining(distillation, FIRST_SET),
    SoundTraining(three_tasks_two_optimizers, FIRST_SET),
    SoundTraining(pinn_oscillator, FIRST_SET),
    SoundTraining(two_towers, SECOND_SET),
    SoundTraining(mined_triplets, SECOND_SET),
    SoundTraining(distillation_with_hints, SECOND_SET),
    SoundTraining(tasks_weighted_by_uncertainty, SECOND_SET),
    SoundTraining(pinn_heat, SECOND_SET),
)
