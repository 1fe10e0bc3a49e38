"""Sound fine-tunes of networks pretrained on the spot. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.cases.records import FIRST_SET, SECOND_SET, SoundTraining
from testbed import parts


def mlp_on_blurred_digits():
    """An MLP that knows sharp digits is tuned on smeared ones, at a tenth of its rate."""
    data = parts.digits()
    model = parts.pretrained(parts.mlp(64, 128, 64, 10), data, 300)
    blurred = data.map(lambda x: 0.4 * x + 0.6 * x.roll(1, dims=1))
    before = parts.score(model, blurred)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)

    def train():
        parts.fit(model, optimizer, blurred, 600, 32)
        return parts.score(model, blurred) > max(before, 0.92)

    return model, optimizer, train


def frozen_cnn_with_new_head():
    """A frozen CNN gets a new last layer, which learns whether a digit is five or more."""
    data = parts.digits(images=True)
    model = parts.pretrained(parts.cnn(10, width=16), data, 150).requires_grad_(False)
    model[-1] = nn.Linear(64, 2)
    data = data._replace(y=data.y // 5, y_val=data.y_val // 5)
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.003, momentum=0.9)

    def train():
        parts.fit(model, optimizer, data, 300, 32)
        return parts.score(model, data) > 0.85

    return model, optimizer, train


def bert_classifier():
    """A pretrained BERT learns topics through a new pooler, with warm-up and a linear decay."""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = parts.pretrained_bert(32, depth=2, steps=150)
            self.head = nn.Sequential(
                nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4)
            ).apply(parts.small_normal)

        def forward(self, tokens):
            return self.head(self.bert(tokens)[:, 0])

    model, data = Classifier(), parts.sentences(2000)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.01)
    schedule = parts.warm_then_linear(optimizer, 20, 200)

    def train():
        for x, y in data.batches(200, 16):
            parts.descend(optimizer, F.cross_entropy(model(x), y), clip=1.0)
            schedule.step()
        return parts.score(model, data) > 0.9

    return model, optimizer, train


def lora_mlp():
    """Adapters of rank 4 teach a frozen MLP to read mirrored digits."""
    data = parts.digits()
    model = parts.pretrained(parts.mlp(64, 96, 96, 10, activation=nn.GELU), data, 250)
    model.requires_grad_(False)
    model[0], model[2] = parts.LoRA(model[0], rank=4), parts.LoRA(model[2], rank=4)
    mirrored = data.map(lambda x: x.view(-1, 8, 8).flip(2).flatten(1))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

    def train():
        parts.fit(model, optimizer, mirrored, 600)
        return parts.score(model, mirrored) > 0.88

    return model, optimizer, train


def already_good_mlp():
    """A classifier that is already good trains on at a small rate, and stays good."""
    data = parts.digits()
    model = parts.pretrained(parts.mlp(64, 64, 64, 10), data, 600)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def train():
        parts.fit(model, optimizer, data, 150, 32)
        return parts.score(model, data) > 0.94

    return model, optimizer, train


def regressor_with_two_rates():
    """A regressor moves to a related target, with a smaller rate for its body than its head."""
    data = parts.friedman(4000, noise=0.2)
    model = parts.pretrained(parts.mlp(10, 64, 64, 32, 1, activation=nn.SiLU), data, 500)
    moved = data._replace(
        y=0.6 * data.y + 0.4 * data.x[:, 3:4] + 0.5,
        y_val=0.6 * data.y_val + 0.4 * data.x_val[:, 3:4] + 0.5,
    )
    optimizer = torch.optim.Adam(
        [
            {"params": model[:-1].parameters(), "lr": 1e-4},
            {"params": model[-1].parameters(), "lr": 1e-3},
        ]
    )

    def train():
        parts.fit(model, optimizer, moved, 300, 32)
        return parts.score(model, moved) > 0.9

    return model, optimizer, train


def frozen_bert_with_pooled_head():
    """A head learns topics from the mean token of a frozen BERT that stays in the optimizer."""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = parts.pretrained_bert(32, depth=3, steps=120).requires_grad_(False)
            self.head = parts.mlp(32, 32, 4)

        def forward(self, tokens):
            present = (tokens != parts.PAD)[..., None]
            return self.head((self.bert(tokens) * present).sum(1) / present.sum(1))

    model, data = Classifier(), parts.sentences(2000, length=20)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        parts.fit(model, optimizer, data, 200, 16)
        return parts.score(model, data) > 0.9

    return model, optimizer, train


def resnet_on_new_classes():
    """A residual CNN that knows six digits is tuned whole on the other four, with step decay."""
    model = parts.pretrained(parts.resnet(6), parts.digits(range(6), images=True), 120)
    model[-1] = nn.Linear(16, 4)
    data = parts.digits(range(6, 10), images=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.1)

    def train():
        for _ in range(6):
            parts.fit(model, optimizer, data, 35, 16)
            schedule.step()
        return parts.score(model, data) > 0.93

    return model, optimizer, train


def lora_gpt():
    """Adapters on a frozen GPT's attention learn a short passage, under a linear decay."""
    model, text = parts.GPT(28, 32, depth=2), parts.prose()
    pretraining = torch.optim.AdamW(model.parameters(), lr=4e-3)
    for _ in range(200):
        parts.descend(pretraining, parts.token_loss(model, *parts.windows(text[200:], 16)))
    model.requires_grad_(False).zero_grad()
    for _, attention in model.blocks[::2]:
        attention.qkv, attention.out = parts.LoRA(attention.qkv, 8), parts.LoRA(attention.out, 8)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = parts.warm_then_linear(optimizer, 10, 250)
    probe = parts.windows(text[:200], 128)
    before = parts.token_loss(model, *probe).item()

    def train():
        for _ in range(250):
            loss = parts.token_loss(model, *parts.windows(text[:200], 12))
            parts.descend(optimizer, loss, clip=1.0)
            schedule.step()
        with parts.evaluating(model):
            return parts.token_loss(model, *probe).item() < before - 0.4

    return model, optimizer, train


def already_good_cnn():
    """A good CNN is tuned on slightly noisy images at a small rate, and stays good."""
    data = parts.digits(images=True)
    model = parts.pretrained(parts.cnn(10), data, 400)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-4, momentum=0.9, weight_decay=1e-4)

    def train():
        for x, y in data.batches(120, 32):
            parts.descend(optimizer, F.cross_entropy(model(x + 0.05 * torch.randn_like(x)), y))
        return parts.score(model, data) > 0.94

    return model, optimizer, train


CASES = (
    SoundTraining(mlp_on_blurred_digits, FIRST_SET),
    SoundTraining(frozen_cnn_with_new_head, FIRST_SET),
    SoundTraining(bert_classifier, FIRST_SET),
    SoundTraining(lora_mlp, FIRST_SET),
    SoundTraining(already_good_mlp, FIRST_SET),
    SoundTraining(regressor_with_two_rates, SECOND_SET),
    SoundTraining(frozen_bert_with_pooled_head, SECOND_SET),
    SoundTraining(resnet_on_new_classes, SECOND_SET),
    SoundTraining(lora_gpt, SECOND_SET),
    SoundTraining(already_good_cnn, SECOND_SET),
)
