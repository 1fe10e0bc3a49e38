"""Data, models, loops and scores that the rebuilt public reports share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

Pair = tuple[Tensor, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
Case = tuple[nn.Module, Optimizer, Callable[..., float]]


def standard(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0).clamp(min=1e-6)


def digits() -> Pair:
    x, y = datasets.load_digits(return_X_y=True)
    return torch.tensor(x).float() / 16, torch.tensor(y)


def images() -> Pair:
    x, y = digits()
    return x.view(-1, 1, 8, 8), y


def masks() -> Pair:
    """Noisy digits, and 1 at each pixel that is inked."""
    x, _ = images()
    return x + 0.15 * torch.randn_like(x), (x > 0.5).float()


def tumours() -> Pair:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return standard(torch.tensor(x).float()), torch.tensor(y).float()[:, None]


def rings(n: int = 600) -> Pair:
    """A noisy circle inside another."""
    y, angle = torch.randint(2, (n,)), torch.rand(n) * 2 * torch.pi
    x = torch.stack([angle.cos(), angle.sin()], 1) * (0.7 + y[:, None])
    return x + 0.15 * torch.randn(n, 2), y


def surface(n: int = 1000, d: int = 6) -> Pair:
    """A smooth target with a straight and a curved part, standardised."""
    x = torch.randn(n, d)
    y = x[:, 0] + (2 * x[:, 1]).tanh() + 0.7 * x[:, 2] * x[:, 3] + 0.1 * torch.randn(n)
    return x, standard(y[:, None])


def tones(n: int = 800) -> Pair:
    """Clips of 32 samples at one of four pitches."""
    y = torch.randint(4, (n,))
    x = (0.4 * (1 + y[:, None]) * torch.arange(32) + 6.3 * torch.rand(n, 1)).sin()
    return (x + 0.3 * torch.randn(n, 32))[:, None], y


def sentences(n: int = 1000) -> Pair:
    """Eight tokens out of 60, about half of them from the ten that belong to one of six topics."""
    y = torch.randint(6, (n,))
    topical = 10 * y[:, None] + torch.randint(10, (n, 8))
    return torch.where(torch.rand(n, 8) < 0.6, topical, torch.randint(60, (n, 8))), y


def ratings(n: int = 3000) -> Pair:
    """Pairs of ids, 30 users then 30 items, and a rating of low rank."""
    x = torch.randint(30, (n, 2)) + torch.tensor([0, 30])
    taste, bias = torch.randn(60, 2), torch.randn(60)
    return x, standard(taste[x].prod(1).sum(1) + bias[x].sum(1))[:, None]


def mlp(*sizes: int, act: Callable[[], nn.Module] = nn.ReLU, dropout: float = 0) -> nn.Sequential:
    parts: list[nn.Module] = []
    for a, b in pairwise(sizes[:-1]):
        parts += [nn.Linear(a, b), act(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*parts, nn.Linear(*sizes[-2:]))


def segmenter(channels: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, channels, 1))


class ConvNet(nn.Module):
    """Two convolutions and two dense layers for 8 × 8 images, with functional activations."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3)
        self.fc1, self.fc2 = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


class Transformer(nn.Module):
    """A classifier of `sentences` that reads its answer off the first position."""

    def __init__(self, depth: int = 1) -> None:
        super().__init__()
        self.embed = nn.Embedding(60, 24)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True) for _ in range(depth))
        )
        self.head = nn.Linear(24, 6)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x))[:, 0])


def weighted(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    return [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def sampled(x: Tensor, y: Tensor, steps: int, size: int = 64) -> Iterator[Pair]:
    for _ in range(steps):
        rows = torch.randint(len(x), (size,))
        yield x[rows], y[rows]


def loader(x: Tensor, y: Tensor, size: int = 64) -> DataLoader:
    return DataLoader(TensorDataset(x, y), size, shuffle=True)


def epochs(x: Tensor, y: Tensor, count: int, size: int = 64) -> Iterator[Pair]:
    batches = loader(x, y, size)
    for _ in range(count):
        yield from batches


def fit(model: nn.Module, optimizer: Optimizer, batches: Iterable[Sequence], loss: Loss) -> None:
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, score: Loss, x: Tensor, y: Tensor) -> float:
    model.eval()
    return score(model(x), y).item()


def loop(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Sequence],
    loss: Loss,
    score: Loss,
    test: Pair,
) -> Case:
    """The textbook loop over `batches`, then `score` on `test`."""

    def train() -> float:
        fit(model, optimizer, batches, loss)
        return evaluate(model, score, *test)

    return model, optimizer, train


def accuracy(out: Tensor, y: Tensor) -> Tensor:
    return (out.argmax(1) == y).float().mean()


def above(cut: float) -> Loss:
    """Accuracy of yes-or-no outputs, with both answers weighing the same."""

    def score(out: Tensor, y: Tensor) -> Tensor:
        return ((out[y > 0.5] > cut).float().mean() + (out[y <= 0.5] <= cut).float().mean()) / 2

    return score


def matches(cut: float) -> Loss:
    """Accuracy of calling two rows one class when their embeddings lie within `cut`."""
    return lambda out, y: above(-cut)(-torch.cdist(out, out), (y[:, None] == y).float())


def r2(out: Tensor, y: Tensor) -> Tensor:
    return 1 - (out.view_as(y) - y).square().sum() / (y - y.mean(0)).square().sum()
