"""Small models of the usual kinds, written as their users would write them."""

import torch.nn.functional as F
from torch import Tensor, nn


class MLP(nn.Module):
    """For MNIST, with functional ReLUs."""

    def __init__(self, inputs: int = 784, width: int = 256) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))))


class CNN(nn.Module):
    """For MNIST, with batch norm and one in-place ReLU that is used three times."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, width, 3, 2, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = nn.Conv2d(2 * width, 4 * width, 3, 2, 1), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.head = nn.Linear(4 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.relu(self.bn2(self.conv2(x)))
        x = self.relu(self.bn3(self.conv3(x)))
        return self.head(x.mean((2, 3)))


class Transformer(nn.Module):
    """Classifies sequences of tokens."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(tokens)).mean(1))


class Gated(nn.Module):
    """Residual SwiGLU blocks."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gates, self.ups = (
            nn.ModuleList(nn.Linear(width, 256) for _ in range(3)) for _ in "ab"
        )
        self.downs = nn.ModuleList(nn.Linear(256, width) for _ in range(3))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for gate, up, down in zip(self.gates, self.ups, self.downs, strict=True):
            x = x + down(F.silu(gate(x)) * up(x))
        return self.head(x)


class Recurrent(nn.Module):
    """Classifies sequences by an LSTM's last state."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.lstm, self.fc = nn.LSTM(16, width, batch_first=True), nn.Linear(width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.fc(self.lstm(x)[0][:, -1])))
