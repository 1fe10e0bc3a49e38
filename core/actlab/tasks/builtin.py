"""The Lab's CNN and transformer: ordinary tasks, on the 8×8 digits."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from actlab import data
from actlab.settings.task import BUILT_IN_LEARNING_RATE
from actlab.tasks.task import Task

SIDE = 8  # pixels along each edge of a digit
CLASSES = 10


class CNN(nn.Module):
    """Four convolutions and a hidden linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, kernel_size=3, padding=1)
        self.conv2 = nn.Conv2d(16, 16, kernel_size=3, stride=2, padding=1)  # to 4×4
        self.conv3 = nn.Conv2d(16, 32, kernel_size=3, padding=1)
        self.conv4 = nn.Conv2d(32, 32, kernel_size=3, stride=2, padding=1)  # to 2×2
        self.fc = nn.Linear(32 * 2 * 2, 32)
        self.head = nn.Linear(32, CLASSES)
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:  # (examples, 8, 8)
        x = x[:, None]  # (examples, 1, 8, 8)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = self.activation(conv(x))
        x = self.activation(self.fc(x.flatten(1)))
        return self.head(x)


class Transformer(nn.Module):
    """Two blocks of four heads. Each row of pixels is a token."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(SIDE, width)
        self.position = nn.Parameter(0.5 * torch.randn(SIDE, width))
        make_block = partial(
            nn.TransformerEncoderLayer,
            d_model=width,
            nhead=4,
            dim_feedforward=2 * width,
            dropout=0.0,
            batch_first=True,
        )
        self.blocks = nn.Sequential(make_block(), make_block())
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:  # (examples, 8, 8)
        tokens = self.embed(x) + self.position  # (examples, 8, width)
        return self.head(self.blocks(tokens).mean(1))


BUILDERS: dict[str, Callable[[], nn.Module]] = {"cnn": CNN, "transformer": Transformer}


@cache
def built_in(network: str) -> Task:
    """The task for one of `BUILDERS`. All pixels share one mean and standard deviation."""
    split = data.load("digits", None, "auto", normalize=False, seed=0)
    mean, std = split.x_train.mean(), split.x_train.std()

    def as_images(pixels: np.ndarray) -> Tensor:
        return torch.tensor((pixels - mean) / std).view(-1, SIDE, SIDE)

    task = Task(
        model=BUILDERS[network],
        data=(as_images(split.x_train), torch.tensor(split.y_train)),
        loss=nn.CrossEntropyLoss(),
        optimizer=partial(torch.optim.Adam, lr=BUILT_IN_LEARNING_RATE),
        val_data=(as_images(split.x_val), torch.tensor(split.y_val)),
    )
    return task.replace(network=network).sampled()
