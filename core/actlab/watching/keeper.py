"""Keeps a watched model's starting weights and some of its batches, so that fixes can be tried."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

import torch
from torch import Tensor, nn

from actlab.capture import ModuleIndex
from actlab.capture.hooks import state_restored
from actlab.capture.tensors import map_nested
from actlab.errors import InputError
from actlab.isolation.copies import model_copy
from actlab.probe.losses import LOSSES
from actlab.probe.replay import Batch, CallGraph, RecordedCall
from actlab.tasks.batches import size_of
from actlab.tasks.copies import OptimizerCopy
from actlab.tasks.source import Source
from actlab.tasks.task import device_of

WEIGHT_BYTES = 256 << 20
BATCH_BYTES = 128 << 20
MOST_BATCHES = 512
# Every step is kept until one of these is reached. After that, only those that are sampled anyway.
FIRST_BATCHES, FIRST_EXAMPLES = 128, 8192


@dataclass(frozen=True)
class Reference:
    """Stands for a tensor of the batch, or for a module or parameter of the model, by its name."""

    name: int | str

    def find(self, model: nn.Module, tensors: Sequence[Tensor]) -> Any:
        if isinstance(self.name, int):
            return tensors[self.name].clone()
        owner, _, name = self.name.rpartition(".")
        return getattr(model.get_submodule(owner), name) if name else model


class Program:
    """The calls that the loop made from one batch to its loss, to be made again on a copy. It is
    no container, so nothing that looks for a batch's tensors looks into it."""

    def __init__(self, graph: CallGraph, times: int) -> None:
        self.graph, self.times = graph, times


def replayed(model: nn.Module, batch: Sequence[Any]) -> Tensor:
    """The step of a watched task. Its batches are their tensors, followed by a `Program`."""
    *tensors, program = batch

    def found(call: RecordedCall) -> RecordedCall:
        func, arguments = map_nested(
            (call.func, call.arguments), Reference, lambda own: own.find(model, tensors)
        )
        return RecordedCall(call.name, func, arguments, call.needs, call.autocast, 0, True)

    loss = program.graph.with_calls(found).play()
    return loss if program.times == 1 else loss * program.times


class Keeper:
    """All of it stays in memory. `obstacle` says why no task can be made, if none can."""

    def __init__(self, index: ModuleIndex) -> None:
        self._index: ModuleIndex | None = index
        self._model: nn.Module | None = None
        self._optimizer: OptimizerCopy | None = None
        self._batches: list[tuple[int, list[Tensor], CallGraph]] = []  # with their steps
        self._bytes = self._examples = self._seen = 0
        self._device, self._peak = torch.device("cpu"), -1.0
        self._scheduled = False
        self.obstacle = ""

    @property
    def wants_every_step(self) -> bool:
        few = self._seen < FIRST_BATCHES and self._examples < FIRST_EXAMPLES
        return few and self._bytes < BATCH_BYTES // 2 and self._index is not None

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self._index, self._model, self._batches = None, None, []

    def close(self) -> None:
        """Lets go of the user's model."""
        self._index = None

    def keep(self, batch: Batch, graph: CallGraph) -> None:
        """After a backward pass. `graph` has all the calls of its step so far."""
        if self._index is None or len(self._batches) >= MOST_BATCHES or self._bytes > BATCH_BYTES:
            return
        try:
            if self._model is None:
                self._start(self._index)
            self._seen += 1
            reaching = batch.graph if batch.graph.reaches_loss else graph.leading_to_loss()
            if reaching.reaches_loss:
                tensors, portable = _portable(reaching.unscaled(), self._index)
                self._batches.append((batch.step, tensors, portable))
                self._bytes += size_of(
                    [tensors, [own.arguments for own in portable.calls.values()]]
                )
                self._examples += batch.examples
        except InputError as error:
            self.give_up(str(error).removeprefix("model: ").partition(";")[0])

    def note_optimizer(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        """Its settings are taken where the rate is highest, so that a warm-up does not count."""
        self._scheduled |= 0 <= self._peak != rate or "initial_lr" in optimizer.param_groups[0]
        if self._index and self._model and rate > self._peak:
            self._peak = rate
            try:
                self._optimizer = OptimizerCopy.of(optimizer, self._index.model)
            except InputError:
                self.give_up("its optimizer also trains parameters that are not the model's")
            if self._index and len(self._index.weights) != len([*self._model.parameters()]):
                self.give_up("its layers changed while it was trained")

    def source(self) -> Source:
        if not (self.obstacle or self._batches):
            self.give_up("the way from a batch to its loss could not be followed")
        if self.obstacle or self._model is None or self._optimizer is None:
            why = self.obstacle or "no optimizer stepped its parameters"
            raise InputError(
                f"this run cannot be trained again, as {why}. Build an actlab.Task of its model "
                "and data, and train that"
            )
        times = mode(Counter(step for step, _, _ in self._batches).values())  # if it accumulates
        data = [(*tensors, Program(graph, times)) for _, tensors, graph in self._batches]
        paired = len({*map(len, data)}) == 1 and _is_paired(self._model, data[0])
        return Source(
            self._model,
            data,
            replayed,
            self._optimizer,
            paired,
            self._device,
            scheduled=self._scheduled,
            accumulated=times,
        )

    def _start(self, index: ModuleIndex) -> None:
        if size_of([*index.model.parameters(), *index.model.buffers()]) > WEIGHT_BYTES:
            raise InputError(f"its weights are not kept beyond {WEIGHT_BYTES >> 20} MB")
        self._device = device_of(index.model)
        self._model = model_copy(index.model, torch.device("cpu"))


def _portable(graph: CallGraph, index: ModuleIndex) -> tuple[list[Tensor], CallGraph]:
    """A batch's tensors, and its calls with no reference to those or to the user's model."""
    tensors: list[Tensor] = []

    def refer(tensor: Tensor) -> Reference | Tensor:
        if name := index.name_of(tensor):
            return Reference(name)
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            raise InputError("its loss goes through another network that is trained too")
        if isinstance(tensor, nn.Parameter) or not tensor.ndim:
            return tensor.detach()
        tensors.append(tensor.detach())
        return Reference(len(tensors) - 1)

    def portable(call: RecordedCall) -> RecordedCall:
        func: Any = call.func
        if call.name == "module":
            func = Reference(index.paths[func])
        # Without its GradScaler, float16 would lose small gradients.
        autocast = call.autocast | {"enabled": call.autocast["dtype"] != torch.float16}
        autocast = autocast if call.autocast["enabled"] else call.autocast
        args, kwargs = call.arguments
        if call.name in LOSSES and len(args) >= 2:  # class weights are no part of a batch
            arguments = map_nested(args, Tensor, refer), kwargs
        else:
            arguments = map_nested(call.arguments, Tensor, refer)
        return replace(call, func=func, arguments=arguments, autocast=autocast)

    return tensors, graph.with_calls(portable)


def _is_paired(model: nn.Module, batch: Sequence[Any]) -> bool:
    """Whether the step is `loss(model(x), y)`, with x and y first in the batch. Binary
    cross-entropy that is written out uses 1 − y as well; y is the one that it rewards."""
    *tensors, program = batch
    plain: Any = Reference(""), ((Reference(0),), {})
    calls = program.graph.calls.values()
    if [(own.func, own.arguments) for own in calls if own.name == "module"] != [plain]:
        return False
    if len(tensors) <= 2:
        return len(tensors) == 2
    x, y, *others = tensors
    if not all(own.shape == y.shape and (own.equal(y) or own.equal(1 - y * 1)) for own in others):
        return False
    with suppress(Exception), state_restored(model), torch.no_grad():
        guess = (0.1 + 0.8 * y).reshape(model(x.cpu()).shape)
        right, wrong = (replayed(lambda _, p=p: p, batch) for p in (guess, 1 - guess))  # type: ignore[arg-type]
        return bool(right < wrong)
    return False
