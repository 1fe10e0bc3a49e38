"""Tasks and their fixes against plain loops, side by side.

python -m benchmarks.speed.tasks [FOLDER]   # with Fashion-MNIST's four IDX files, for one more row
"""

import gzip
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import actlab
from actlab.tasks import batches
from actlab.tasks.builtin import CNN, Transformer, built_in
from benchmarks.speed import timing

STEPS = 2000


def mlp() -> nn.Module:
    hidden = [part for _ in range(3) for part in (nn.Linear(128, 128), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), *hidden, nn.Linear(128, 10))


class Recurrent(nn.Module):
    """A GRU that reads a digit row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


class Fashion(nn.Module):
    """A small CNN for Fashion-MNIST."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
        self.fc, self.head = nn.Linear(32 * 5 * 5, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.head(F.relu(self.fc(x.flatten(1))))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP, 4×128": mlp, "GRU": Recurrent, "CNN": CNN, "Transformer": Transformer,
}  # fmt: skip


def plain(model: nn.Module, optimizer: torch.optim.Optimizer, data: object, steps: int) -> None:
    for x, y in islice(batches.stream(data, 0), steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def training(name: str, data: list[tuple[Tensor, Tensor]]) -> None:
    def theirs() -> None:
        model = MODELS[name]()
        plain(model, torch.optim.Adam(model.parameters()), data, STEPS)

    def ours() -> None:
        actlab.train(actlab.Task(MODELS[name], data, F.cross_entropy, torch.optim.Adam, STEPS))

    times = timing.side_by_side({"plain": theirs, "ours": ours})
    more = f"{times['ours'] / times['plain'] - 1:+.0%}"
    timing.row(name, f"{times['plain']:.2f} s", f"{times['ours']:.2f} s", more)


def one_after_another(task: actlab.Task, trainings: list[tuple[dict, int]]) -> None:
    """Runs the same trainings as `try_fixes` in a plain loop, which measures nothing."""
    for changes, seed in trainings:
        parts = task.replace(**changes, seed=seed).parts()
        plain(parts.model, parts.optimizer, task.source.data, task.steps)


def fixing(name: str, model: nn.Module, data: object, steps: int = 300) -> None:
    """Times `try_fixes` on a watched run whose learning rate is far too high."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    task = actlab.Task(model, data, F.cross_entropy, optimizer, steps)
    with actlab.watch(model, quiet=True) as run:
        plain(model, optimizer, data, steps)
    ours = timing.seconds(partial(actlab.try_fixes, run, progress=lambda done, total: None))
    tried = [fix for fix in run.fixes if fix.verdict != "refused"]
    same = [(fix.changes, seed) for fix in tried for seed in range(max(len(fix.scores), 1))]
    theirs = timing.seconds(partial(one_after_another, task, same))
    best = f"{run.fixes[0].label}: {run.fixes[0].val_score:.0%}"
    timing.row(name, len(same), f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.1f}×", best)


def fashion(folder: Path) -> DataLoader:
    x, y = (
        torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=offset))
        for path, offset in (
            (folder / "train-images-idx3-ubyte.gz", 16),
            (folder / "train-labels-idx1-ubyte.gz", 8),
        )
    )
    return DataLoader(TensorDataset(x.view(-1, 1, 28, 28) / 255, y.long()), 64, shuffle=True)


def main() -> None:
    os.environ["ACTLAB_HOME"] = tempfile.mkdtemp()
    torch.manual_seed(0)
    data = list(islice(batches.stream(built_in("cnn").source.data, 0), 22))
    timing.heading([f"{STEPS:,} steps", "Plain loop", "`train(task)`", "Difference"])
    for name in MODELS:
        training(name, data)
    timing.heading(["Model", "Trainings", "Plain loop", "`try_fixes`", "Ratio", "Best"])
    for folder in sys.argv[1:]:  # first, so that it pays for starting the helper process
        fixing("CNN on Fashion-MNIST", Fashion(), fashion(Path(folder)))
    for name, build in MODELS.items():
        fixing(name, build(), data)


if __name__ == "__main__":
    main()
