"""Networks of one spec, stacked on a leading axis and trained together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine.activations import activation_table
from actlab.engine.backward import bind_backward
from actlab.engine.batches import PopulationBatches
from actlab.engine.forward import bind_forward
from actlab.engine.kernels import BoundCall, bind, run_calls
from actlab.engine.network import Network
from actlab.engine.optimizers import OPTIMIZERS
from actlab.engine.spec import PopulationSpec
from actlab.engine.weights import initial_params
from actlab.settings.experiment import Experiment

CLIP_EPSILON = 1e-6  # added to the gradient's norm, as in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that a frame needs of one member at one step. Snapshots compare by identity."""

    step: int
    experiment: Experiment
    split: Split
    params: Tensor  # (size,)
    direction: Tensor  # (size,): the last update, at a learning rate of 1
    scalars: Tensor  # (3,): `lr`, `applied_lr` and the largest of `peak_logits`

    def copy(self) -> Self:
        """Return a snapshot that keeps its values while training goes on."""
        return replace(self, params=self.params.clone(), direction=self.direction.clone())


class Population:
    """Holds the members' weights and optimizer state, and trains them a step at a time.

    A step is `forward()` and then `update()`, and both must run inside `kernels.one_thread()`. A
    `member` here is an index along the first axis, so `keep` renumbers the members.
    """

    def __init__(
        self,
        spec: PopulationSpec,
        experiments: Sequence[Experiment],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.spec = spec
        self.experiments = list(experiments)
        self.splits = [experiment.split() for experiment in experiments]
        self.step = 0
        device = torch.device(spec.device)

        # These are (members, size). `spec.views` splits them into layers.
        each_member = [initial_params(experiment, spec, dtype) for experiment in experiments]
        self.params = torch.cat(each_member).to(device)
        self.grads = torch.zeros_like(self.params)
        self._optimizer = OPTIMIZERS[spec.optimizer]
        self.optimizer_state = [
            torch.zeros_like(self.params) for _ in range(self._optimizer.state_buffers)
        ]
        self._update_count = torch.zeros((), dtype=torch.float32, device=device)

        # These are (members, 1).
        self.lr = self._setting("lr")  # without warm-up; events may change it
        self.applied_lr = torch.zeros_like(self.lr)  # in the last update, with warm-up
        self._lr_changes_until = 0  # the step after which `applied_lr` stays as it is

        # Each logit's largest size since the last frame, so that no blow-up falls between frames.
        self.peak_logits = self.params.new_zeros(len(experiments), spec.outputs, spec.batch_size)

        seeds = [experiment.seed for experiment in experiments]
        self._batches = PopulationBatches(spec, self.splits, seeds)
        self._dropout_generators = []
        if spec.has_dropout:
            self._dropout_generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._bind()

    @property
    def direction(self) -> Tensor:
        """What the last update would have subtracted at a learning rate of 1: (members, size)."""
        return self.optimizer_state[0] if self.optimizer_state else self.grads

    def forward(self) -> None:
        """Run the forward pass on the next batch."""
        x, y = next(self._batches)
        self.network.x.copy_(x)
        self.network.y.copy_(y)
        run_calls(self._forward_calls)

    def diverged(self) -> list[int]:
        """Return the members whose logits are no longer finite. This waits for a GPU."""
        if math.isfinite(self.peak_logits.max()):
            return []
        is_finite = self.peak_logits.amax((1, 2)).isfinite().tolist()
        return [member for member, finite in enumerate(is_finite) if not finite]

    def update(self) -> None:
        """Run the backward pass and the optimizer."""
        self.step += 1
        if self.step <= self._lr_changes_until:
            # applied_lr = min(step / warmup_steps, 1) · lr. Writing `step / tensor` would multiply
            # by the reciprocal, which can end the warm-up just short of 1.
            self.applied_lr.fill_(self.step).div_(self._warmup_steps).clamp_(max=1).mul_(self.lr)
        run_calls(self._update_calls)

    def snapshots(self, members: Sequence[int]) -> list[Snapshot]:
        """Return views of these members, which hold only until the next update unless copied."""
        peaks = self.peak_logits.amax((1, 2))[:, None]
        scalars = torch.cat([self.lr, self.applied_lr, peaks], dim=1)
        return [
            Snapshot(
                step=self.step,
                experiment=self.experiments[member],
                split=self.splits[member],
                params=self.params[member],
                direction=self.direction[member],
                scalars=scalars[member],
            )
            for member in members
        ]

    def set_lr(self, member: int, lr: float) -> None:
        self.lr[member] = lr
        self._lr_changes_until = max(self._lr_changes_until, self.step + 1)

    def keep(self, members: list[int]) -> None:
        """Drop all other members, so that no more time is spent on them."""
        self.experiments = [self.experiments[member] for member in members]
        self.splits = [self.splits[member] for member in members]
        self.params = self.params[members]
        self.grads = self.grads[members]
        self.optimizer_state = [values[members] for values in self.optimizer_state]
        self.lr = self.lr[members]
        self.applied_lr = self.applied_lr[members]
        self.peak_logits = self.peak_logits[members]
        self._batches.keep(members)
        if self.spec.has_dropout:
            self._dropout_generators = [self._dropout_generators[member] for member in members]
        self._bind()

    def _setting(self, name: str) -> Tensor:
        """Return each member's value of a setting, as (members, 1)."""
        values = [getattr(experiment, name) for experiment in self.experiments]
        return self.params.new_tensor(values)[:, None]

    def _bind(self) -> None:
        """Allocate the network and bind a step's calls. Do this again if a buffer is replaced."""
        spec = self.spec
        self.network = Network(spec, self.params, spec.batch_size, dropout=spec.has_dropout)
        self._warmup_steps = self._setting("warmup").clamp_(min=1)
        longest_warmup = max(experiment.warmup for experiment in self.experiments)
        self._lr_changes_until = max(self.step + 1, longest_warmup)

        activations = activation_table(self.experiments)
        self._forward_calls: list[BoundCall] = [
            *self._bind_dropout_masks(),
            *chain(*bind_forward(self.network, activations)),
            *self._bind_peak_logits(),
        ]
        self._update_calls: list[BoundCall] = [
            *chain(*reversed(bind_backward(self.network, activations, self.grads))),
            *self._bind_clipping(),
            *self._bind_direction(),
            # params −= direction · applied_lr
            partial(self.params.addcmul_, self.direction, self.applied_lr, value=-1),
        ]

    def _bind_dropout_masks(self) -> list[BoundCall]:
        masks = self.network.dropout_masks
        if masks is None:
            return []
        draws = [
            partial(mask.uniform_, generator=generator)
            for mask, generator in zip(masks, self._dropout_generators, strict=True)
        ]
        # Worked out in Python's floats, since in float32 a dropout next to 1 would round to 1.
        scales = [1 / (1 - experiment.dropout) for experiment in self.experiments]
        return [
            *draws,
            partial(masks.ge_, self._setting("dropout")),
            partial(masks.mul_, masks.new_tensor(scales)[:, None]),
        ]

    def _bind_peak_logits(self) -> list[BoundCall]:
        sizes = torch.empty_like(self.peak_logits)
        return [
            partial(torch.abs, self.network.logits, out=sizes),
            partial(torch.maximum, self.peak_logits, sizes, out=self.peak_logits),
        ]

    def _bind_clipping(self) -> list[BoundCall]:
        """Return the calls that multiply each member's gradient by min(clip / norm, 1)."""
        if not self.spec.clips_gradients:
            return []
        scale = torch.empty_like(self.lr)
        return [
            *bind(torch.linalg.vector_norm, scale, self.grads, dim=1, keepdim=True),
            partial(scale.add_, CLIP_EPSILON),
            partial(torch.div, self._setting("clip"), scale, out=scale),
            partial(scale.clamp_, max=1),
            partial(self.grads.mul_, scale),
        ]

    def _bind_direction(self) -> list[BoundCall]:
        """Return the calls that turn the gradients into `direction`, weight decay included."""
        calls = self._optimizer.bind(self.grads, self._update_count, *self.optimizer_state)
        if not any(experiment.weight_decay for experiment in self.experiments):
            return calls
        weight_decay = self._setting("weight_decay")
        if self._optimizer.decoupled_decay:
            return [*calls, partial(self.direction.addcmul_, self.params, weight_decay)]
        return [partial(self.grads.addcmul_, self.params, weight_decay), *calls]
