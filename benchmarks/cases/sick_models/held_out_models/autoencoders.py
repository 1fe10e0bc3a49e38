"""Plain, denoising, tied and variational autoencoders."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Hourglass(nn.Module):
    def __init__(self, act: type[nn.Module] = nn.Tanh, dropout: float = 0) -> None:
        super().__init__()
        sizes = (20, 32, 16, 6, 16, 32)
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))
        self.act = act()
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(32, 20)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.dropout(self.act(layer(x)))
        return self.output(x)


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(True), nn.Conv2d(16, 12, 2, 2), nn.ReLU(True)
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(12, 16, 2, 2), nn.ReLU(True), nn.ConvTranspose2d(16, 1, 2, 2)
        )
        self.squash = nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return self.squash(self.decoder(self.encoder(x)))


class TiedAutoencoder(nn.Module):
    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__()
        self.encode = nn.Linear(64, 24)
        self.out_bias = nn.Parameter(torch.zeros(64))
        self.sigmoid = sigmoid

    def forward(self, x: Tensor) -> Tensor:
        x = F.linear(F.softplus(self.encode(x)), self.encode.weight.t(), self.out_bias)
        return x.sigmoid() if self.sigmoid else x


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, 64)
        self.fc21 = nn.Linear(64, 8)
        self.fc22 = nn.Linear(64, 8)
        self.fc3 = nn.Linear(8, 64)
        self.fc4 = nn.Linear(64, 64)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = F.relu(self.fc1(x))
        mu, logvar = self.fc21(hidden), self.fc22(hidden)
        z = mu + torch.exp(0.5 * logvar) * torch.randn_like(mu) if self.training else mu
        return self.fc4(F.relu(self.fc3(z))), mu, logvar


def elbo_step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    x, _ = batch
    logits, mu, logvar = model(x)
    reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    return (reconstruction + 0.1 * kld) / len(x)
