"""Small data sets. Each has a generator of its own, so no row depends on torch's seed."""

import math
from typing import Literal, NamedTuple

import torch
from sklearn import datasets
from torch import Tensor

Kind = Literal["classes", "binary", "values", "pixels"]  # pixels are values in [0, 1]
Scale = Literal["unit", "standard", "bytes"]

IMAGE, ROWS = (1, 8, 8), (8, 8)
ROW_COUNT = 2048
PAD, IGNORE = 0, -100


class Task(NamedTuple):
    kind: Kind
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor


def _rng(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _split(kind: Kind, x: Tensor, y: Tensor, standardise: bool = False) -> Task:
    train, test = torch.randperm(len(x), generator=_rng(0)).tensor_split([len(x) * 3 // 4])
    if standardise:
        x = (x - x[train].mean(0)) / x[train].std(0)
    return Task(kind, x[train], y[train], x[test], y[test])


def _digits(shape: tuple[int, ...], scale: Scale) -> tuple[Tensor, Tensor]:
    x, y = datasets.load_digits(return_X_y=True)
    x = torch.tensor(x).float().view(-1, *shape) / 16
    return {"unit": x, "standard": (x - 0.305) / 0.376, "bytes": x * 255}[scale], torch.tensor(y)


def digits(shape: tuple[int, ...] = (64,), scale: Scale = "standard") -> Task:
    return _split("classes", *_digits(shape, scale))


def odd_digits(shape: tuple[int, ...] = (64,), scale: Scale = "standard") -> Task:
    x, y = _digits(shape, scale)
    return _split("binary", x, (y % 2).float()[:, None])


def copied_digits(shape: tuple[int, ...] = (64,), scale: Scale = "unit", noise: float = 0) -> Task:
    """The target is the clean input."""
    x, _ = _digits(shape, scale)
    noisy = x + noise * torch.randn(x.shape, generator=_rng(1))
    return _split("pixels" if scale == "unit" else "values", noisy, x)


def cancer(raw: bool = False) -> Task:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _split("binary", torch.tensor(x).float(), torch.tensor(y).float()[:, None], not raw)


def wine(raw: bool = False) -> Task:
    x, y = datasets.load_wine(return_X_y=True)
    return _split("classes", torch.tensor(x).float(), torch.tensor(y), not raw)


def friedman(flat: bool = False) -> Task:
    """Standardised targets in a column, or in a vector if `flat`."""
    x, y = datasets.make_friedman1(ROW_COUNT, noise=0.5, random_state=0)
    y = torch.tensor((y - y.mean()) / y.std()).float()
    return _split("values", torch.tensor(x).float(), y if flat else y[:, None], True)


def houses(raw_x: bool = False, raw_y: bool = False) -> Task:
    """Prices in thousands from area, rooms, year, distance, local income and plot."""
    u = torch.rand(ROW_COUNT, 6, generator=_rng(2))
    x = u * torch.tensor([3000, 5, 120, 40, 9e4, 1]) + torch.tensor([500, 1, 1900, 0, 2e4, 0])
    y = 80 + 300 * u[:, 0] * (0.5 + u[:, 4]) + 40 * u[:, 1] + 200 * (-4 * u[:, 3]).exp()
    y = y + 300 * (u[:, 2] - 0.5) ** 2 + 10 * torch.randn(ROW_COUNT, generator=_rng(3))
    return _split("values", x, (y if raw_y else (y - y.mean()) / y.std())[:, None], not raw_x)


def churn(raw: bool = False) -> Task:
    """Twelve columns, in units from fractions to thousands if `raw`."""
    x, y = datasets.make_classification(
        ROW_COUNT, 12, n_informative=7, n_clusters_per_class=3, class_sep=1.3, random_state=4
    )
    x = (torch.tensor(x).float() + 5) * torch.logspace(-1, 3, 12)
    return _split("binary", x, torch.tensor(y).float()[:, None], not raw)


def spirals() -> Task:
    rng = _rng(5)
    y, radius = torch.arange(ROW_COUNT) % 3, 0.1 + torch.rand(ROW_COUNT, generator=rng)
    angle = 5 * radius + y * 2 * math.pi / 3 + 0.2 * torch.randn(ROW_COUNT, generator=rng)
    return _split("classes", 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), y)


def sensors() -> Task:
    """Twenty channels driven by three factors; the target is the input."""
    rng = _rng(6)
    factors = torch.randn(ROW_COUNT, 3, generator=rng)
    x = torch.tanh(factors @ torch.randn(3, 20, generator=rng) / 2)
    x = x / x.std(0) + 0.1 * torch.randn(x.shape, generator=rng)
    return _split("values", x, x)


def tones(shape: tuple[int, ...] = (1, 32), raw: bool = False) -> Task:
    """Which of four pitches a noisy signal has; `raw` gives a 12-bit converter's counts."""
    rng, y = _rng(7), torch.arange(ROW_COUNT) % 4
    phase = 2 * math.pi * torch.rand(ROW_COUNT, 1, generator=rng)
    x = torch.sin((0.3 + 0.25 * y[:, None]) * torch.arange(math.prod(shape)) + phase)
    x = 1.2 * x + 0.5 * torch.randn(x.shape, generator=rng)
    return _split("classes", (2048 + 200 * x if raw else x).view(-1, *shape), y)


def forecast(length: int = 12, flat: bool = False, raw: bool = False) -> Task:
    """A wave's value two steps after the window; `raw` gives the inputs as air pressure."""
    rng = _rng(8)
    pitch, phase, height = torch.rand(3, ROW_COUNT, 1, generator=rng)
    wave = (1 + height) * torch.sin((0.3 + 0.6 * pitch) * torch.arange(length + 2) + 7 * phase)
    x = wave[:, :length, None] + 0.05 * torch.randn(ROW_COUNT, length, 1, generator=rng)
    return _split("values", 1013 + 8 * x if raw else x, wave[:, -1] if flat else wave[:, -1:])


def _spots() -> tuple[Tensor, Tensor, Tensor]:
    rng = _rng(9)
    centre = 1 + 5 * torch.rand(ROW_COUNT, 2, generator=rng)
    grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
    clean = (-(grid - centre[:, None]).square().sum(-1) / 5).exp().view(-1, *IMAGE)
    return clean + 0.2 * torch.randn(clean.shape, generator=rng), clean, centre


def spot_centres() -> Task:
    x, _, centre = _spots()
    return _split("values", x, (centre - 3.5) / 1.5)


def spot_masks() -> Task:
    x, clean, _ = _spots()
    return _split("binary", x, (clean > 0.2).float())


def _tokens(length: int, padded: bool = False) -> Tensor:
    """Random words from 1 to 11, followed by `PAD` if `padded`."""
    rng = _rng(10)
    x = torch.randint(1, 12, (ROW_COUNT, length), generator=rng)
    lengths = torch.randint(length // 2 + 1, length + 1, (ROW_COUNT, 1), generator=rng)
    return x.masked_fill(torch.arange(length) >= lengths, PAD) if padded else x


def reviews() -> Task:
    """Whether a padded sentence has more good words (1 to 6) than bad ones."""
    x = _tokens(9, padded=True)
    good, bad = ((x > PAD) & (x <= 6)).sum(1), (x > 6).sum(1)
    return _split("binary", x, (good > bad).float()[:, None])


def tags(padded: bool = False) -> Task:
    """A tag for each word, from the word and the one before it."""
    x = _tokens(8, padded)
    before = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
    return _split("classes", x, (x % 3 + 3 * (before % 2)).masked_fill(x == PAD, IGNORE))


def reversal() -> Task:
    x = _tokens(6)
    return _split("classes", x, x.flip(1))


def first_word() -> Task:
    x = _tokens(8)
    return _split("classes", x, x[:, 0])
