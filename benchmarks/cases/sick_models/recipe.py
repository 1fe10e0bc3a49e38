"""A recipe is a sound training script; a case is a recipe with some of its fields changed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from . import BATCH_SIZE, Case, Loss, Setup, Step
from .data import IGNORE, Task

Predict = Callable[[nn.Module, Tensor], Tensor]


def call(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)


def first_output(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)[0]


@dataclass(frozen=True)
class Test:
    """Accuracy, or R² with a floor of −1. Outputs that are not finite get the lowest score."""

    task: Task
    predict: Predict

    def __call__(self, model: nn.Module) -> float:
        training = model.training
        with torch.no_grad():
            output = self.predict(model.eval(), self.task.test_x.clone())
        model.train(training)
        kind, y = self.task.kind, self.task.test_y
        if kind == "classes":  # a log-probability of −inf is still an answer
            if output.isnan().any():
                return 0.0
            return self._accuracy(output.argmax(-1 if output.shape[:-1] == y.shape else 1))
        if not output.isfinite().all():
            return 0.0 if kind == "binary" else -1.0
        output = output.reshape(y.shape)
        bounded = bool(output.min() >= 0 and output.max() <= 1)
        if kind == "binary":
            return self._accuracy(output > (0.5 if bounded else 0))
        if kind == "pixels" and not bounded:  # either intensities or their logits
            return max(self._r2(output), self._r2(output.sigmoid()))
        return self._r2(output)

    @property
    def chance(self) -> float:
        """The score of guessing the commonest training label, or the mean training target."""
        y = self.task.y
        if self.task.kind in ("classes", "binary"):
            return self._accuracy(y[y != IGNORE].mode().values)
        return self._r2(y.mean(0))

    def _accuracy(self, guess: Tensor) -> float:
        y = self.task.test_y
        return (guess == y)[y != IGNORE].float().mean().item()

    def _r2(self, guess: Tensor) -> float:
        y = self.task.test_y
        return max(-1.0, 1 - ((guess - y).square().sum() / (y - y.mean(0)).square().sum()).item())


@dataclass(frozen=True)
class Recipe:
    build: str
    model: Callable[[], nn.Module]
    task: Callable[[], Task]
    feed: Literal["loader", "list", "pair"]
    opt: Callable[..., torch.optim.Optimizer]
    lr: float
    steps: int
    loss: Callable[[], Loss] | None = None  # a class, so that each setup has its own instance
    step: Step | None = None
    pack: Callable[[Tensor, Tensor], Any] | None = None  # turns x and y into the step's batch
    predict: Predict = call
    decay: float = 0.0
    init: Callable[[nn.Module], None] | None = None
    params: Callable[[nn.Module], Iterable[nn.Parameter]] = nn.Module.parameters

    def setup(self, seed: int) -> Setup:
        torch.manual_seed(seed)
        task, model = self.task(), self.model()
        if self.init:
            self.init(model)
        optimizer = self.opt(self.params(model), lr=self.lr, weight_decay=self.decay)
        loss = self.loss() if self.loss else None
        test = Test(task, self.predict)
        return Setup(model, self._data(task), loss, self.step, optimizer, self.steps, test)

    def case(self, name: str, fault: str, cured_at: float, **changes: Any) -> Case:
        """The case whose twin is this recipe and whose sick model has `changes`."""
        make = partial(_make, self, replace(self, **changes))
        return Case(name, self.build, fault, make, cured_at)

    def _data(self, task: Task) -> Any:
        x, y = task.x, task.y
        if self.feed == "pair":
            return x, y
        if self.feed == "loader":
            rows = list(map(self.pack, x, y)) if self.pack else TensorDataset(x, y)
            return DataLoader(rows, batch_size=BATCH_SIZE, shuffle=True)
        pairs = [(x[rows], y[rows]) for rows in torch.randperm(len(x)).split(BATCH_SIZE)]
        return [self.pack(*pair) for pair in pairs] if self.pack else pairs


def _make(twin: Recipe, faulty: Recipe, seed: int, sick: bool) -> Setup:
    return (faulty if sick else twin).setup(seed)
