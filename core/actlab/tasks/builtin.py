"""The Lab's CNN and transformer: ordinary tasks, on the 8×8 digits."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from actlab import data
from actlab.settings.task import BUILT_IN_RATE
from actlab.tasks.task import Task

SIDE, CLASSES = 8, 10


class CNN(nn.Module):
    """Four convolutions and a hidden linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 2, 1)
        self.fc, self.head = nn.Linear(32 * 2 * 2, 32), nn.Linear(32, CLASSES)
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:  # (rows, 8, 8)
        x = x[:, None]
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = self.activation(conv(x))
        return self.head(self.activation(self.fc(x.flatten(1))))


class Transformer(nn.Module):
    """Two blocks of four heads. Each row of pixels is a token."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(SIDE, width)
        self.position = nn.Parameter(0.5 * torch.randn(SIDE, width))
        block = partial(nn.TransformerEncoderLayer, width, 4, 2 * width, 0.0, batch_first=True)
        self.blocks = nn.Sequential(block(), block())
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:  # (rows, 8, 8)
        return self.head(self.blocks(self.embed(x) + self.position).mean(1))


BUILDERS: dict[str, Callable[[], nn.Module]] = {"cnn": CNN, "transformer": Transformer}


@cache
def built_in(network: str) -> Task:
    split = data.load("digits", None, "auto", normalize=False, seed=0)
    centre, scale = split.x_train.mean(), split.x_train.std()
    train, val = (
        (torch.tensor((x - centre) / scale).view(-1, SIDE, SIDE), torch.tensor(y))
        for x, y in ((split.x_train, split.y_train), (split.x_val, split.y_val))
    )
    optimizer = partial(torch.optim.Adam, lr=BUILT_IN_RATE)
    task = Task(BUILDERS[network], train, nn.CrossEntropyLoss(), optimizer, val_data=val)
    return task.replace(network=network).sampled()
