"""Data, small models and environments that the sound trainings and the tests share.

Everything random is drawn from torch's global generator, so one seed fixes a whole case.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from testbed import plain

PAD = 0
CLS = 1
MASK = 2
WORDS = 43  # Four topics of ten words follow the three special tokens.


class Data(NamedTuple):
    """Training and validation examples."""

    x: Tensor
    y: Tensor
    x_val: Tensor
    y_val: Tensor

    def batches(self, steps: int, size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in islice(plain.batches(len(self.x), size), steps):
            yield self.x[rows], self.y[rows]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Data":
        return Data(change(self.x), self.y, change(self.x_val), self.y_val)

    def standardised(self) -> "Data":
        return self.map(lambda x: (x - self.x.mean(0)) / self.x.std(0))


def split(x: Tensor, y: Tensor) -> Data:
    """Hold out a random fifth."""
    validation, training = torch.randperm(len(x)).tensor_split([len(x) // 5])
    return Data(x[training], y[training], x[validation], y[validation])


def digits(classes: range = range(10), images: bool = False) -> Data:
    """Pixels from 0 to 1, with the chosen classes numbered from 0."""
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    chosen = (y >= classes.start) & (y < classes.stop)
    x = x[chosen].float() / 16
    return split(x.view(-1, 1, 8, 8) if images else x, y[chosen] - classes.start)


def table(name: str) -> Data:
    """One of scikit-learn's bundled tables, standardised, as is a numeric target."""
    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    if y.is_floating_point():
        y = ((y - y.mean()) / y.std()).float()[:, None]
    return split(x.float(), y).standardised()


def clusters(shares: Tensor, rows: int, features: int, noise: float) -> Data:
    """Gaussian classes, as common as their `shares`."""
    y = torch.multinomial(shares, rows, replacement=True)
    centres = torch.randn(len(shares), features)
    return split(centres[y] + noise * torch.randn(rows, features), y).standardised()


def friedman(rows: int, noise: float) -> Data:
    """Friedman's first problem: five of ten inputs matter. The signal's deviation is about 1."""
    x = torch.rand(rows, 10)
    x1, x2, x3, x4, x5 = x.T[:5]
    y = (10 * (math.pi * x1 * x2).sin() + 20 * (x3 - 0.5) ** 2 + 10 * x4 + 5 * x5 - 14.4) / 4.9
    return split(x, (y + noise * torch.randn(rows))[:, None]).standardised()


def ring(rows: int) -> Tensor:
    angle = 2 * math.pi * torch.rand(rows)
    return 1.5 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(rows, 2)


def moons(rows: int) -> Tensor:
    angle, side = math.pi * torch.rand(rows), 2.0 * torch.randint(2, (rows, 1)) - 1
    arc = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], 1)
    return 1.3 * side * arc + 0.05 * torch.randn(rows, 2)


def sentences(rows: int, length: int = 12) -> Data:
    """Padded token sequences, most of whose words come from the topic that is their label."""
    y = torch.randint(4, (rows,))
    stray = torch.rand(rows, length) < 0.3
    topics = torch.where(stray, torch.randint(4, (rows, length)), y[:, None])
    x = MASK + 1 + 10 * topics + torch.randint(10, (rows, length))
    x[torch.arange(length) >= torch.randint(length // 2, length + 1, (rows, 1))] = PAD
    x[:, 0] = CLS
    return split(x, y)


def prose() -> Tensor:
    """The descriptions of scikit-learn's bundled sets, as tokens below 28."""
    names = ("iris", "wine", "digits", "diabetes", "breast_cancer", "linnerud")
    text = " ".join(getattr(datasets, f"load_{name}")().DESCR for name in names).lower()
    words = [word for word in text.split() if word.isascii() and word.rstrip(".").isalpha()]
    return torch.tensor([" .abcdefghijklmnopqrstuvwxyz".index(c) for c in " ".join(words)])


def windows(tokens: Tensor, rows: int, length: int = 16) -> tuple[Tensor, Tensor]:
    """Random stretches of `tokens`, and the same one place later."""
    spans = tokens[torch.randint(len(tokens) - length, (rows, 1)) + torch.arange(length + 1)]
    return spans[:, :-1], spans[:, 1:]


def mlp(*sizes: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def cnn(outputs: int, width: int = 8) -> nn.Sequential:
    """For 8×8 images. The last layer has 64 inputs."""
    return nn.Sequential(
        *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(32 * width, 64), nn.ReLU(), nn.Linear(64, outputs)),
    )


def conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    """A ResNet block, with an in-place ReLU and an in-place addition as in torchvision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = conv_norm(width, width), conv_norm(width, width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.second(self.relu(self.first(x)))
        out += x
        return self.relu(out)


def resnet(outputs: int, width: int = 8) -> nn.Sequential:
    return nn.Sequential(
        *(conv_norm(1, width), nn.ReLU(), BasicBlock(width)),
        *(conv_norm(width, 2 * width, stride=2), nn.ReLU(), BasicBlock(2 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, outputs)),
    )


class Skip(nn.Sequential):
    """Modules with a skip connection round them."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Attention(nn.Module):
    """Causal, unless it is given a mask."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


def small_normal(module: nn.Module) -> None:
    """The initialisation of BERT and GPT-2, for `Module.apply`."""
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)


class BertLayer(nn.Module):
    """An encoder layer that normalises after each addition."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.attention_norm = Attention(width), nn.LayerNorm(width)
        self.feed = mlp(width, 4 * width, width, activation=nn.GELU)
        self.feed_norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, mask)))
        return self.feed_norm(x + self.dropout(self.feed(x)))


class Bert(nn.Module):
    """An encoder of `sentences`, with a state for each token."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(32, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(BertLayer(width) for _ in range(depth))
        self.apply(small_normal)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.words(tokens) + self.places(torch.arange(tokens.shape[1])))
        for layer in self.layers:
            x = layer(x, (tokens != PAD)[:, None, None])
        return x


def pretrained_bert(width: int, depth: int, steps: int) -> Bert:
    """Trained to fill in masked words."""
    bert, head = Bert(width, depth), nn.Linear(width, WORDS)
    optimizer = torch.optim.AdamW([*bert.parameters(), *head.parameters()], lr=2e-3)
    for x, _ in sentences(4000).batches(steps, 32):
        hidden = (torch.rand(x.shape) < 0.25) & (x > MASK)
        logits = head(bert(x.masked_fill(hidden, MASK)))
        descend(optimizer, F.cross_entropy(logits[hidden], x[hidden]), clip=1.0)
    optimizer.zero_grad()
    return bert


class GPT(nn.Module):
    """A decoder with norms first and tied embeddings."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(32, width)
        self.blocks = nn.Sequential()
        for _ in range(depth):
            feed = mlp(width, 4 * width, width, activation=nn.GELU)
            self.blocks.append(Skip(nn.LayerNorm(width), Attention(width)))
            self.blocks.append(Skip(nn.LayerNorm(width), feed))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight
        self.apply(small_normal)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class LoRA(nn.Module):
    """A frozen layer plus an update of low rank that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int, scale: float = 2.0) -> None:
        super().__init__()
        self.base, self.scale = base.requires_grad_(False), scale
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * self.up(self.down(x))


def orthogonal(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    """A tanh branch, initialised as is usual for PPO."""
    branch = mlp(*sizes, activation=nn.Tanh)
    for layer in branch[::2]:
        nn.init.orthogonal_(layer.weight, last_gain if layer is branch[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return branch


class CartPole:
    """Carts that restart on their own. Random pushes last about 22 steps; 200 is the cap."""

    def __init__(self, count: int = 1) -> None:
        self.state = 0.1 * torch.rand(count, 4) - 0.05
        self.ages = [0] * count
        self.lengths: list[int] = []

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards, and which episodes have ended."""
        states, ended = [], []
        for cart, (state, push) in enumerate(
            zip(self.state.tolist(), actions.tolist(), strict=True)
        ):
            place, speed, angle, spin = state
            sin, cos = math.sin(angle), math.cos(angle)
            thrust = ((10 if push else -10) + 0.05 * spin**2 * sin) / 1.1
            tipping = (9.8 * sin - cos * thrust) / (2 / 3 - 0.05 * cos**2 / 1.1)
            rates = speed, thrust - 0.05 * tipping * cos / 1.1, spin, tipping
            state = [value + 0.02 * rate for value, rate in zip(state, rates, strict=True)]
            self.ages[cart] += 1
            ended.append(abs(place) > 2.4 or abs(angle) > 0.21 or self.ages[cart] == 200)
            if ended[-1]:
                self.lengths.append(self.ages[cart])
                self.ages[cart], state = 0, (0.1 * torch.rand(4) - 0.05).tolist()
            states.append(state)
        self.state = torch.tensor(states)
        return torch.ones(len(states)), torch.tensor(ended)

    def recent(self, episodes: int = 10) -> float:
        """The mean length of the last episodes."""
        return sum(self.lengths[-episodes:]) / episodes


def advantages(rewards: Tensor, values: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates, time first. `values` has one more row, for the end."""
    carried = gamma * ~ended
    estimates = rewards + carried * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        estimates[t] += lam * carried[t] * estimates[t + 1]
    return estimates


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    ratio, advantage = log_ratio.exp(), (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()


def descend(optimizer: Optimizer, loss: Tensor, clip: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if clip:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, clip)
    optimizer.step()


def fit(model: nn.Module, optimizer: Optimizer, data: Data, steps: int, size: int = 64) -> None:
    """The usual loop, with cross-entropy for classes and squared error for numbers."""
    for x, y in data.batches(steps, size):
        descend(optimizer, plain.loss({}, model(x), y))


def pretrained(model: nn.Sequential, data: Data, steps: int) -> nn.Sequential:
    fit(model, torch.optim.Adam(model.parameters(), lr=3e-3), data, steps)
    model.zero_grad()
    return model


def warm_then_linear(optimizer: Optimizer, warmup: int, steps: int) -> LambdaLR:
    """A rate that climbs from zero, and falls back to it."""
    return LambdaLR(optimizer, lambda step: min(step / warmup, (steps - step) / (steps - warmup)))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


def score(model: nn.Module, data: Data) -> float:
    """Held-out accuracy or R²."""
    with evaluating(model):
        return plain.score(model(data.x_val), data.y_val)


def neighbour_score(encoder: nn.Module, data: Data) -> float:
    """The held-out accuracy of the nearest training row, by the cosine of the embeddings."""
    with evaluating(encoder):
        similarity = F.normalize(encoder(data.x_val)) @ F.normalize(encoder(data.x)).T
    return (data.y[similarity.argmax(1)] == data.y_val).float().mean().item()


def token_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


def mismatch(fake: Tensor, real: Tensor) -> float:
    """The distance from a point to its nearest in the other set: the mean over both directions."""
    distances = torch.cdist(fake.flatten(1), real.flatten(1))
    return (distances.amin(0).mean() + distances.amin(1).mean()).item() / 2


def logistic(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def derivative(y: Tensor, x: Tensor) -> Tensor:
    """Of each row of `y` by its row of `x`, itself differentiable."""
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]
