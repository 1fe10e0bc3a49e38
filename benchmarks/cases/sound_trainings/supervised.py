"""Sound supervised trainings with varied loops and data. The labels are model-labelled."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.cases.records import FIRST_SET, SECOND_SET, SoundTraining
from testbed import parts


def character_gpt():
    """A small GPT learns English letters, with warm-up, a cosine decay and clipping."""
    model, text, steps = parts.GPT(28, 48, depth=2), parts.prose(), 250
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))

    def train():
        for step in range(steps):
            cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
            for group in optimizer.param_groups:
                group["lr"] = 3e-3 * min((step + 1) / 20, cosine)
            parts.descend(optimizer, parts.token_loss(model, *parts.windows(text, 16)), clip=1.0)
        with parts.evaluating(model):  # letter frequencies alone give 2.9
            return parts.token_loss(model, *parts.windows(text, 128)).item() < 2.4

    return model, optimizer, train


def resnet_with_label_smoothing():
    """A residual CNN trains on smoothed labels through one cycle of Nesterov SGD."""
    model, data = parts.resnet(10), parts.digits(images=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200)

    def train():
        for x, y in data.batches(200, 48):
            parts.descend(optimizer, F.cross_entropy(model(x), y, label_smoothing=0.1))
            schedule.step()
        return parts.score(model, data) > 0.95

    return model, optimizer, train


def forty_steps_of_a_cnn():
    """A CNN with PyTorch's own initialisation is stopped soon after it has begun to learn."""
    model, data = parts.cnn(10, width=16), parts.digits(images=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    def train():
        parts.fit(model, optimizer, data, 40)
        return parts.score(model, data) > 0.65

    return model, optimizer, train


def many_classes_with_accumulation():
    """A classifier of 150 classes steps once for every four small batches."""
    data = parts.clusters(torch.ones(150), 12_000, 32, 0.9)
    model = nn.Sequential(
        *(nn.Linear(32, 128), nn.LayerNorm(128), nn.GELU()),
        *(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 150)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def train():
        for count, (x, y) in enumerate(data.batches(1200, 16), 1):
            (F.cross_entropy(model(x), y) / 4).backward()
            if count % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return parts.score(model, data) > 0.88

    return model, optimizer, train


def rare_positives():
    """A detector with one logit and a weighted loss finds a class of three rows in a hundred."""
    data = parts.clusters(torch.tensor([97.0, 3.0]), 8000, 20, 1.5)
    model = nn.Sequential(
        nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.2), parts.mlp(64, 32, 1), nn.Flatten(0)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(20.0))

    def train():
        for x, y in data.batches(400, 128):
            parts.descend(optimizer, criterion(model(x), y.float()))
        with parts.evaluating(model):
            right = (model(data.x_val) > 0) == data.y_val
        return all(right[data.y_val == label].float().mean() > 0.8 for label in (0, 1))

    return model, optimizer, train


def noisy_regression():
    """A regression in which half of the variance is noise, so the loss can only halve."""
    model, data = parts.mlp(10, 64, 64, 1), parts.friedman(10_000, noise=1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def train():
        parts.fit(model, optimizer, data, 800)
        return parts.score(model, data) > 0.4

    return model, optimizer, train


def lbfgs_curve():
    """LBFGS with a line search fits a curve, calling its closure many times a step."""
    model = parts.mlp(1, 24, 24, 1, activation=nn.Tanh)
    x = 4 * torch.rand(400, 1) - 2
    data = parts.split(x, (3 * x).sin() + 0.3 * x + 0.05 * torch.randn_like(x))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(data.x), data.y)
        loss.backward()
        return loss

    def train():
        for _ in range(25):
            optimizer.step(closure)
        return parts.score(model, data) > 0.98

    return model, optimizer, train


def gated_language_model():
    """A decoder with RMSNorm and SwiGLU learns a Markov chain, accumulating two batches a step."""

    class SwiGLU(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(32, 88, bias=False), nn.Linear(32, 88, bias=False)
            self.down = nn.Linear(88, 32, bias=False)

        def forward(self, x):
            return self.down(F.silu(self.gate(x)) * self.up(x))

    branches = parts.Attention(32), SwiGLU(), parts.Attention(32), SwiGLU()
    model = nn.Sequential(
        nn.Embedding(64, 32),
        *(parts.Skip(nn.RMSNorm(32), branch) for branch in branches),
        *(nn.RMSNorm(32), nn.Linear(32, 64, bias=False)),
    ).apply(parts.small_normal)
    successors, chain = torch.randint(64, (64, 4)).tolist(), [0]
    for choice in torch.randint(4, (20_000,)).tolist():
        chain.append(successors[chain[-1]][choice])
    text, held_out = torch.tensor(chain).split(18_000)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = parts.warm_then_linear(optimizer, 15, 160)

    def train():
        for _ in range(160):
            for _ in range(2):
                (parts.token_loss(model, *parts.windows(text, 8)) / 2).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad()
        with parts.evaluating(model):  # a guess gives 4.2, and the chain itself 1.4
            return parts.token_loss(model, *parts.windows(held_out, 64)).item() < 1.6

    return model, optimizer, train


def preactivation_resnet_with_mixup():
    """A residual CNN with norms first trains on blended images, under a cosine decay to zero."""

    def half():
        return nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, bias=False)

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        *(parts.Skip(*half(), *half()) for _ in range(3)),
        *(nn.GroupNorm(4, 16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)),
    )
    data, blend = parts.digits(images=True), torch.distributions.Beta(1.0, 1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

    def train():
        for x, y in data.batches(300, 32):
            share, others = blend.sample(), torch.randperm(len(x))
            logits = model(share * x + (1 - share) * x[others])
            first, other = F.cross_entropy(logits, y), F.cross_entropy(logits, y[others])
            parts.descend(optimizer, share * first + (1 - share) * other)
            schedule.step()
        return parts.score(model, data) > 0.94

    return model, optimizer, train


def one_epoch_of_a_transformer():
    """PyTorch's own encoder reads digits row by row for thirty steps, and has begun to learn."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(
        *(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32), nn.TransformerEncoder(layer, 2)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    data = parts.digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        parts.fit(model, optimizer, data, 30, 47)
        return parts.score(model, data) > 0.6

    return model, optimizer, train


def long_tail_with_focal_loss():
    """Sixty classes, the commonest sixty times the rarest, are learnt with a focal loss."""
    data = parts.clusters(1 / torch.arange(1, 61), 10_000, 24, 0.8)
    model = nn.Sequential(
        *(nn.Linear(24, 96), nn.BatchNorm1d(96), nn.PReLU(), nn.Dropout(0.1)),
        *(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.PReLU(), nn.Linear(96, 60)),
    )
    optimizer = torch.optim.RAdam(model.parameters(), lr=5e-3)

    def train():
        for x, y in data.batches(500, 128):
            errors = F.cross_entropy(model(x), y, reduction="none")
            parts.descend(optimizer, ((1 - (-errors).exp()) ** 2 * errors).mean())
        rare = data.y_val >= 30
        tail = data._replace(x_val=data.x_val[rare], y_val=data.y_val[rare])
        return parts.score(model, tail) > 0.8

    return model, optimizer, train


def diabetes_with_early_stopping():
    """A small network fits a noisy table with a Huber loss, until the held-out score stalls."""
    model, data = parts.mlp(10, 32, 16, 1), parts.table("diabetes")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-3)

    def train():
        scores = []
        while len(scores) < 60 and (len(scores) < 6 or max(scores[-3:]) == max(scores)):
            for x, y in data.batches(11, 32):
                parts.descend(optimizer, F.huber_loss(model(x), y))
            scores.append(parts.score(model, data))
        return scores[-1] > 0.28

    return model, optimizer, train


def recommender_with_two_optimizers():
    """Sparse embeddings under SparseAdam and a tower under Adam predict noisy ratings."""
    pairs, tastes = torch.randint(100, (12_000, 2)) + torch.tensor([0, 100]), torch.randn(200, 3)
    ratings = tastes[pairs].prod(1).sum(1, keepdim=True) / 2 + 0.3 * torch.randn(12_000, 1)
    data = parts.split(pairs, ratings)
    embedding, tower = nn.Embedding(200, 16, sparse=True), parts.mlp(32, 64, 32, 1)
    nn.init.normal_(embedding.weight, std=0.1)
    model = nn.Sequential(embedding, nn.Flatten(), tower)
    optimizer = torch.optim.Adam(tower.parameters(), lr=3e-3)
    sparse = torch.optim.SparseAdam(embedding.parameters(), lr=1e-2)

    def train():
        for x, y in data.batches(700, 128):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            sparse.step()
            optimizer.step()
        return parts.score(model, data) > 0.7

    return model, optimizer, train


def lbfgs_classifier():
    """Full-batch LBFGS takes a penalised sigmoid classifier to its optimum."""
    model, data = parts.mlp(13, 16, 3, activation=nn.Sigmoid), parts.table("wine")
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=4, history_size=10)

    def closure():
        optimizer.zero_grad()
        penalty = sum(layer.weight.square().sum() for layer in model[::2])
        loss = F.cross_entropy(model(data.x), data.y) + 1e-3 * penalty
        loss.backward()
        return loss

    def train():
        for _ in range(30):
            optimizer.step(closure)
        return parts.score(model, data) > 0.9

    return model, optimizer, train


CASES = (
    SoundTraining(character_gpt, FIRST_SET),
    SoundTraining(resnet_with_label_smoothing, FIRST_SET),
    SoundTraining(forty_steps_of_a_cnn, FIRST_SET),
    SoundTraining(many_classes_with_accumulation, FIRST_SET),
    SoundTraining(rare_positives, FIRST_SET),
    SoundTraining(noisy_regression, FIRST_SET),
    SoundTraining(lbfgs_curve, FIRST_SET),
    SoundTraining(gated_language_model, SECOND_SET),
    SoundTraining(preactivation_resnet_with_mixup, SECOND_SET),
    SoundTraining(one_epoch_of_a_transformer, SECOND_SET),
    SoundTraining(long_tail_with_focal_loss, SECOND_SET),
    SoundTraining(diabetes_with_early_stopping, SECOND_SET),
    SoundTraining(recommender_with_two_optimizers, SECOND_SET),
    SoundTraining(lbfgs_classifier, SECOND_SET),
)
