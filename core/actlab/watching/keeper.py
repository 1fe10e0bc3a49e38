"""Keeps a watched model's starting weights and some of its batches, so that fixes can be tried."""

from collections import Counter
from statistics import mode
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from actlab.capture import ModuleIndex
from actlab.errors import InputError
from actlab.isolation.copies import model_copy
from actlab.probe.optimizers import highest_setting
from actlab.probe.replay import Batch, CallGraph
from actlab.tasks.batches import size_of
from actlab.tasks.copies import OptimizerCopy
from actlab.tasks.source import Source
from actlab.tasks.task import device_of
from actlab.watching.portable import Program, is_input_and_target, make_portable, run_program

WEIGHT_BYTES = 256 << 20  # a larger model would take too long to train dozens of times
BATCH_BYTES = 128 << 20
MOST_BATCHES = 512
# Following a step slows it. So every step is kept only until one of these two is reached, and
# after that only the steps that are sampled anyway.
FIRST_BATCHES = 128
FIRST_EXAMPLES = 8192


class KeptBatch(NamedTuple):
    """One batch, with the portable calls that led from it to its loss."""

    step: int
    tensors: list[Tensor]
    graph: CallGraph


class Keeper:
    """Collects what a `Task` needs, in memory. `obstacle` says why none can be made, if so."""

    def __init__(self, index: ModuleIndex) -> None:
        self.obstacle = ""
        self._index: ModuleIndex | None = index  # None once nothing more is kept
        self._starting_model: nn.Module | None = None  # a copy, on the CPU
        self._device = torch.device("cpu")  # on which the user trains
        self._optimizer: OptimizerCopy | None = None
        self._highest_lr: float | None = None
        self._has_schedule = False
        self._batches: list[KeptBatch] = []
        self._offered_batches = 0
        self._kept_examples = 0
        self._kept_bytes = 0

    @property
    def wants_every_step(self) -> bool:
        if self._index is None or self._kept_bytes >= BATCH_BYTES // 2:
            return False
        return self._offered_batches < FIRST_BATCHES and self._kept_examples < FIRST_EXAMPLES

    def give_up(self, obstacle: str) -> None:
        """Drop all that was kept. The first obstacle is the one that is reported."""
        self.obstacle = self.obstacle or obstacle
        self._index = None
        self._starting_model = None
        self._batches = []

    def close(self) -> None:
        """Let go of the user's model."""
        self._index = None

    def keep(self, batch: Batch, step_graph: CallGraph) -> None:
        """Call this after a backward pass. `step_graph` has all the calls of its step so far."""
        is_full = len(self._batches) >= MOST_BATCHES or self._kept_bytes > BATCH_BYTES
        if self._index is None or is_full:
            return
        try:
            if self._starting_model is None:
                self._copy_model(self._index.model)
            self._offered_batches += 1
            # If some term of the loss cannot be replayed, one of PyTorch's losses has to do.
            graph = batch.graph if batch.graph.loss else step_graph.leading_to_loss_function()
            if graph.loss:
                tensors, graph = make_portable(graph.without_grad_scaler(), self._index)
                self._batches.append(KeptBatch(batch.step, tensors, graph))
                constants = [call.arguments for call in graph.calls.values()]
                self._kept_bytes += size_of([tensors, constants])
                self._kept_examples += batch.examples
        except InputError as error:
            self.give_up(str(error).removeprefix("model: "))

    def _copy_model(self, model: nn.Module) -> None:
        if size_of([*model.parameters(), *model.buffers()]) > WEIGHT_BYTES:
            raise InputError(f"its weights are not kept beyond {WEIGHT_BYTES >> 20} MB")
        self._device = device_of(model)
        self._starting_model = model_copy(model, torch.device("cpu"))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Its settings are kept from when the learning rate is highest, and not from a warm-up."""
        lr = highest_setting(optimizer, "lr")
        lr_has_changed = self._highest_lr not in (None, lr)
        self._has_schedule |= lr_has_changed or "initial_lr" in optimizer.param_groups[0]
        if self._index is None or self._starting_model is None:
            return
        if self._highest_lr is not None and lr <= self._highest_lr:
            return
        self._highest_lr = lr
        try:
            self._optimizer = OptimizerCopy.of(optimizer, self._index.model)
        except InputError:
            self.give_up("its optimizer also trains parameters that are not the model's")
            return
        if len(self._index.weights) != len(list(self._starting_model.parameters())):
            self.give_up("its layers changed while it was trained")

    def source(self) -> Source:
        """Return the model, data and optimizer of a task, or raise `InputError` with the reason."""
        if not self._batches:
            self.give_up("the way from a batch to its loss could not be followed")
        if self._starting_model is None or self._optimizer is None:
            reason = self.obstacle or "no optimizer stepped its parameters"
            raise InputError(
                f"this run cannot be trained again, as {reason}. Build an actlab.Task of its "
                "model and data, and train that"
            )
        batches_per_step = mode(Counter(batch.step for batch in self._batches).values())
        data = [(*kept.tensors, Program(kept.graph, batches_per_step)) for kept in self._batches]
        are_alike = len({len(batch) for batch in data}) == 1
        return Source(
            model=self._starting_model,
            data=data,
            step=run_program,
            optimizer=self._optimizer,
            paired=are_alike and is_input_and_target(data[0]),
            device=self._device,
            scheduled=self._has_schedule,
            accumulated=batches_per_step,
        )
