"""Networks of one spec, stacked on a leading axis and stepped together, and their batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine import weights
from actlab.engine.kernels import Call, bind, run
from actlab.engine.network import Network
from actlab.engine.optimizers import OPTIMIZERS
from actlab.engine.spec import PopulationSpec
from actlab.settings.experiment import Experiment

BLOCK_VALUES = 1 << 17  # batches are gathered many steps ahead, as far as stays in the cache


class Stream:
    """The endless order of rows that one seed gives."""

    def __init__(self, split: Split, seed: int, device: torch.device) -> None:
        self.x = torch.from_numpy(split.x_train).to(device)
        self.y = torch.from_numpy(split.y_train).to(device)
        self._random = np.random.default_rng([seed, 1])
        self._order = np.empty(0, dtype=np.int64)

    def take(self, count: int) -> tuple[Tensor, Tensor]:
        if count > len(self._order):
            epochs = range(-(-(count - len(self._order)) // len(self.x)))
            shuffles = [self._random.permutation(len(self.x)) for _ in epochs]
            self._order = np.concatenate([self._order, *shuffles])
        rows, self._order = torch.from_numpy(self._order[:count]), self._order[count:]
        if self.x.is_cuda:  # an ordinary copy would wait for the GPU
            rows = rows.pin_memory()
        rows = rows.to(self.x.device, non_blocking=True)
        return self.x.index_select(0, rows), self.y.index_select(0, rows)


class Batches:
    """Yields x as (members, rows, inputs) and y as (members, outputs, rows).

    Members with the same data and seed share a stream; if all do, the first axis has length 1.
    """

    def __init__(self, spec: PopulationSpec, streams: Sequence[Stream]) -> None:
        self._spec = spec
        self._streams = list(streams[:1] if len(set(streams)) == 1 else streams)
        self._ahead: list[tuple[Tensor, Tensor]] = []

    def __next__(self) -> tuple[Tensor, Tensor]:
        if not self._ahead:
            self._gather()
        return self._ahead.pop()

    def keep(self, members: list[int]) -> None:
        if len(self._streams) > 1:
            self._streams = [self._streams[member] for member in members]
            self._ahead = [(x[members], y[members]) for x, y in self._ahead]

    def _gather(self) -> None:
        spec = self._spec
        per_step = len(self._streams) * spec.batch * (spec.inputs + spec.outputs)
        steps = min(max(1, BLOCK_VALUES // per_step), 128)
        taken = {stream: stream.take(steps * spec.batch) for stream in set(self._streams)}
        x, y = (
            torch.stack([taken[s][part].view(steps, spec.batch, -1) for s in self._streams], dim=1)
            for part in (0, 1)
        )
        ahead = zip(x.unbind(), as_targets(y, spec).unbind(), strict=True)
        self._ahead = list(ahead)[::-1]


def as_targets(y: Tensor, spec: PopulationSpec) -> Tensor:
    """(..., rows, 1) classes or numbers as (..., outputs, rows), classes one-hot."""
    if not spec.classes:
        return y.mT
    targets = torch.zeros(*y.shape[:-2], spec.outputs, y.shape[-2], device=y.device)
    return targets.scatter_(-2, y.mT, 1.0)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that a frame needs of one member at one step."""

    step: int
    experiment: Experiment
    split: Split
    params: Tensor
    direction: Tensor
    scalars: Tensor  # `lr`, `rate` and the largest of `peaks`

    def copy(self) -> Self:
        """One that stays as it is while training goes on."""
        return replace(self, params=self.params.clone(), direction=self.direction.clone())


class Population:
    """A step is `forward()` and then `update()`. Call both inside `kernels.one_thread()`."""

    def __init__(
        self,
        spec: PopulationSpec,
        experiments: Sequence[Experiment],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.spec, self.experiments, self.step = spec, list(experiments), 0
        device = torch.device(spec.device)
        self.params = torch.cat([weights.initial(e, spec, dtype) for e in experiments]).to(device)
        self._optimizer = OPTIMIZERS[spec.optimizer]
        self.state = [torch.zeros_like(self.params) for _ in range(self._optimizer.slots)]
        self._count = torch.zeros((), dtype=torch.float32, device=device)
        self.grads = torch.zeros_like(self.params)
        self.lr = self._column("lr")  # before warm-up; events change it
        self.rate = torch.zeros_like(self.lr)  # of the last step
        # Each logit's largest size since the last frame, so that no blow-up falls between frames.
        self.peaks = self.params.new_zeros(len(experiments), spec.outputs, spec.batch)
        self.splits = [e.split() for e in experiments]
        sources = list(zip(self.splits, (e.seed for e in experiments), strict=True))
        streams = {source: Stream(*source, device) for source in set(sources)}
        self._batches = Batches(spec, [streams[source] for source in sources])
        self._generators = [
            torch.Generator(device).manual_seed(e.seed) for e in experiments if spec.dropout
        ]
        self._rate_changes_until = 0
        self._bind()

    @property
    def direction(self) -> Tensor:
        """The last step at rate 1: (members, size)."""
        return self.state[0] if self.state else self.grads

    def forward(self) -> None:
        x, y = next(self._batches)
        self.network.x.copy_(x)
        self.network.y.copy_(y)
        run(self._forward)

    def diverged(self) -> list[int]:
        """The members whose outputs are no longer finite. On a GPU this waits for the device."""
        if math.isfinite(self.peaks.max()):
            return []
        return self.peaks.flatten(1).amax(1).isfinite().logical_not().nonzero().flatten().tolist()

    def update(self) -> None:
        self.step += 1
        if self.step <= self._rate_changes_until:
            # `step / tensor` multiplies by the reciprocal, which can end warm-up just short of 1.
            self.rate.fill_(self.step).div_(self._warmup).clamp_(max=1).mul_(self.lr)
        run(self._update)

    def snapshots(self, members: Sequence[int]) -> list[Snapshot]:
        """They hold until the next step."""
        scalars = torch.cat([self.lr, self.rate, self.peaks.amax((1, 2))[:, None]], dim=1)
        parts = self.experiments, self.splits, self.params, self.direction, scalars
        return [Snapshot(self.step, *(own[member] for own in parts)) for member in members]  # type: ignore[arg-type]

    def set_lr(self, member: int, lr: float) -> None:
        self.lr[member] = lr
        self._rate_changes_until = max(self._rate_changes_until, self.step + 1)

    def keep(self, members: list[int]) -> None:
        """Drop all other members, so that nothing more is spent on them."""
        self.experiments = [self.experiments[member] for member in members]
        self.splits = [self.splits[member] for member in members]
        self._generators = [self._generators[member] for member in members if self.spec.dropout]
        self.params, self.grads, self.lr, self.rate, self.peaks, *self.state = (
            values[members]
            for values in (self.params, self.grads, self.lr, self.rate, self.peaks, *self.state)
        )
        self._batches.keep(members)
        self._bind()

    def _column(self, setting: str) -> Tensor:
        return self.params.new_tensor([[getattr(e, setting)] for e in self.experiments])

    def _bind(self) -> None:
        spec, kinds = self.spec, weights.kinds_of(self.experiments)
        self.network = Network(spec, self.params, spec.batch, dropout=spec.dropout)
        self._warmup = self._column("warmup").clamp_(min=1)
        self._rate_changes_until = max(self.step + 1, *(e.warmup for e in self.experiments))
        sizes = torch.empty_like(self.peaks)
        self._forward: list[Call] = [
            *self._draw_masks(),
            *chain(*self.network.forward(kinds)),
            partial(torch.abs, self.network.logits, out=sizes),
            partial(torch.maximum, self.peaks, sizes, out=self.peaks),
        ]
        optimize = self._optimizer.calls(self.grads, self._count, *self.state)
        if any(e.weight_decay for e in self.experiments):
            decayed = self.direction if self._optimizer.decoupled_decay else self.grads
            decay = partial(decayed.addcmul_, self.params, self._column("weight_decay"))
            optimize.insert(len(optimize) if self._optimizer.decoupled_decay else 0, decay)
        self._update: list[Call] = [
            *chain(*reversed(self.network.backward(kinds, self.grads))),
            *self._clip(),
            *optimize,
            partial(self.params.addcmul_, self.direction, self.rate, value=-1),
        ]

    def _draw_masks(self) -> list[Call]:
        if not self.spec.dropout:
            return []
        masks, dropout = self.network.masks, self._column("dropout")
        scale = dropout.new_tensor([[1 / (1 - e.dropout)] for e in self.experiments])
        draws = zip(masks, self._generators, strict=True)
        return [
            *(partial(own.uniform_, generator=generator) for own, generator in draws),
            partial(masks.ge_, dropout),
            partial(masks.mul_, scale),
        ]

    def _clip(self) -> list[Call]:
        if not self.spec.clip:
            return []
        scale = torch.empty_like(self.lr)
        return [
            *bind(torch.linalg.vector_norm, scale, self.grads, dim=1, keepdim=True),
            partial(scale.add_, 1e-6),  # as clip_grad_norm_ does
            partial(torch.div, self._column("clip"), scale, out=scale),
            partial(scale.clamp_, max=1),
            partial(self.grads.mul_, scale),
        ]
