"""Dense, convolutional and residual networks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, dropout: float = 0.1, log_softmax: bool = True) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, 96)
        self.fc2 = nn.Linear(96, 48)
        self.fc3 = nn.Linear(48, 10)
        self.p, self.log_softmax = dropout, log_softmax

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(self.fc1(x.flatten(1)).relu(), self.p, self.training)
        x = self.fc3(F.dropout(self.fc2(x).relu(), self.p, self.training))
        return F.log_softmax(x, dim=1) if self.log_softmax else x


class Stack(nn.Module):
    def __init__(self, act: Callable[[Tensor], Tensor] = torch.tanh) -> None:
        super().__init__()
        self.first = nn.Linear(2, 32)
        self.hidden = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))
        self.out = nn.Linear(32, 3)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.first(x))
        for layer in self.hidden:
            x = self.act(layer(x))
        return self.out(x)


class Diagnosis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer_1 = nn.Linear(30, 32)
        self.layer_2 = nn.Linear(32, 16)
        self.layer_out = nn.Linear(16, 1)
        self.relu = nn.ReLU()
        self.sigmoid = nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.layer_2(self.relu(self.layer_1(x))))
        return self.sigmoid(self.layer_out(x))


class PriceModel(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Linear(6, 48), nn.LeakyReLU(), nn.Linear(48, 48), nn.LeakyReLU(), nn.Linear(48, 1)
        )


class WineModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(13, 24)
        self.output = nn.Linear(24, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.elu(self.hidden(x)))


class LeNet(nn.Module):
    def __init__(self, act: type[nn.Module] = nn.ReLU, softmax: bool = False) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 6, 3, padding=1), act(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 3), act()
        )
        self.classifier = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 48), act(), nn.Linear(48, 32), act(), nn.Linear(32, 10)
        )
        if softmax:
            self.classifier.append(nn.Softmax(dim=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class Locator(nn.Module):
    def __init__(self, final_relu: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3)
        self.conv2 = nn.Conv2d(8, 12, 3, stride=2)
        self.fc = nn.Linear(48, 2)
        self.final_relu = final_relu

    def forward(self, x: Tensor) -> Tensor:
        x = torch.relu(self.conv2(torch.relu(self.conv1(x))))
        x = self.fc(x.view(x.size(0), -1))
        return torch.relu(x) if self.final_relu else x


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Conv2d(1, 8, 4, stride=2, padding=1)
        self.middle = nn.Conv2d(8, 8, 3, padding=1)
        self.up = nn.ConvTranspose2d(8, 1, 2, stride=2)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.act(self.middle(self.act(self.down(x)))))


class PitchNet(nn.Module):
    def __init__(self, dropout: float = 0.1) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(1, 12, 7, stride=2)
        self.conv2 = nn.Conv1d(12, 12, 3, stride=2)
        self.drop = nn.Dropout(dropout)
        self.fc = nn.Linear(72, 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.drop(F.leaky_relu(self.conv1(x)))
        return self.fc(self.drop(F.leaky_relu(self.conv2(x))).flatten(1))


class BasicBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.ReLU())
        self.layer1 = BasicBlock(12)
        self.fc = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(F.avg_pool2d(self.layer1(self.stem(x)), 2).flatten(1))


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inp = nn.Linear(10, 40)
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(8))
        self.out = nn.Linear(40, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.inp(x)
        for layer in self.layers:
            x = x + F.gelu(layer(x))
        return self.out(x)


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class TabularResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(12, 32)
        self.blocks = nn.Sequential(GatedBlock(32), GatedBlock(32))
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x)))


class TCN(nn.Module):
    def __init__(self, final_tanh: bool = False) -> None:
        super().__init__()
        self.lift = nn.Linear(1, 12)
        self.convs = nn.ModuleList(nn.Conv1d(12, 12, 2, dilation=d) for d in (1, 2, 4))
        self.head = nn.Sequential(nn.Linear(12, 1), nn.Tanh() if final_tanh else nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x).transpose(1, 2)
        for conv in self.convs:
            x = x[..., conv.dilation[0] :] + conv(x).relu()
        return self.head(x[..., -1])


def as_sample(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {"image": x, "mask": y}


def dice_step(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    logits, mask = model(batch["image"]), batch["mask"]
    p = logits.sigmoid()
    dice = (2 * (p * mask).sum() + 1) / (p.sum() + mask.sum() + 1)
    return F.binary_cross_entropy_with_logits(logits, mask) + 1 - dice
