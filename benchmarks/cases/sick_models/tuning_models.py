"""The models and training steps of the tuning set."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(
        self,
        sizes: list[int],
        act: type[nn.Module] = nn.ReLU,
        dropout: float = 0,
        last: type[nn.Module] | None = None,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise(sizes[:-1]):
            layers += [nn.Linear(n_in, n_out), act()]
            if dropout:
                layers.append(nn.Dropout(dropout))
        layers.append(nn.Linear(*sizes[-2:]))
        self.net = nn.Sequential(*layers, *([last()] if last else []))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class Regressor(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(features, 64)
        self.fc2 = nn.Linear(64, 32)
        self.fc3 = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


class ConvNet(nn.Module):
    def __init__(self, softmax: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.fc1 = nn.Linear(256, 32)
        self.fc2 = nn.Linear(32, 10)
        self.softmax = softmax

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        x = self.fc2(F.relu(self.fc1(torch.flatten(x, 1))))
        return F.softmax(x, dim=1) if self.softmax else x


class SignalNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(1, 8, 5, stride=2), nn.ReLU(True), nn.Conv1d(8, 16, 5), nn.ReLU(True)
        )
        self.head = nn.Linear(16, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean(-1))


class SkipMLP(nn.Module):
    def __init__(self, features: int, outputs: int, depth: int = 5) -> None:
        super().__init__()
        self.stem = nn.Linear(features, 48)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48)) for _ in range(depth)
        )
        self.head = nn.Linear(48, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class RowEncoder(nn.Module):
    def __init__(self, dropout: float = 0) -> None:
        super().__init__()
        self.embed = nn.Linear(16, 32)
        self.position = nn.Parameter(torch.randn(4, 32) * 0.5)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(self.embed(x) + self.position).mean(1))


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.word = nn.Embedding(12, 24)
        self.position = nn.Embedding(6, 24)
        self.qkv = nn.Linear(24, 72)
        self.head = nn.Linear(24, 12)

    def forward(self, x: Tensor) -> Tensor:
        x = self.word(x) + self.position.weight
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.head(x + torch.softmax(q @ k.transpose(1, 2) / 24**0.5, -1) @ v)


class RowRNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.RNN(8, 48, nonlinearity="relu", batch_first=True)
        self.fc = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.rnn(x)[0][:, -1])


class Forecaster(nn.Module):
    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, 24, batch_first=True)
        self.fc = nn.Linear(24, 1)
        self.sigmoid = sigmoid

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc(self.lstm(x)[0][:, -1])
        return torch.sigmoid(x) if self.sigmoid else x


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(12, 16, padding_idx=0)
        self.gru = nn.GRU(16, 24, batch_first=True)
        self.fc = nn.Linear(24, 6)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.gru(self.embed(x))[0])


class Autoencoder(nn.Module):
    def __init__(
        self, features: int, act: type[nn.Module] = nn.ReLU, last: type[nn.Module] = nn.Identity
    ) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 48), act(), nn.Linear(48, 12))
        self.decoder = nn.Sequential(nn.Linear(12, 48), act(), nn.Linear(48, features), last())

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x))


class SmallVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 48), nn.ReLU(), nn.Linear(48, 20))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_var = self.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_var / 2).exp() if self.training else mean
        return self.decoder(z), mean, log_var


def vae_step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    output, mean, log_var = model(batch[0])
    divergence = (mean**2 + log_var.exp() - 1 - log_var).mean() / 2
    return F.mse_loss(output, batch[0]) + 0.05 * divergence


def as_dict(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {"inputs": x, "labels": y}


def dict_step(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch["inputs"]), batch["labels"])


def masked_step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    words, tags = batch
    real = words != 0
    return F.cross_entropy(model(words)[real], tags[real])
