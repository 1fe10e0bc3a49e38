"""The updates of a loop: counting them, noticing a spike, and measuring how far they move."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.compiler import disable, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from actlab.capture.tensors import local, subsample
from actlab.private_torch import version
from actlab.probe.optimizers import highest, parameters_of

ENTRIES = 1 << 16  # of a larger layer, evenly spaced units stand for the rest
SPIKE, JUMP = 10.0, 3.0
ALERT_STEPS = 32  # every step is read for this long, at the start and after a spike
EVERY = 8  # steps, otherwise
ACCELERATOR_EVERY = 16  # reading a number from an accelerator makes the loop wait


class SpikeDetector:
    """Brings a frame forward when training blows up. It reads only the output layer's gradient,
    which grows with the last hidden layer's outputs and the error, and which any NaN reaches."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._every = EVERY if weight.device.type == "cpu" else ACCELERATOR_EVERY
        self._record, self._alert_until = 0.0, ALERT_STEPS
        self.due = 0  # the next step to read
        self.jumped = False  # whether the last reading was far above those just before it
        self._level = math.inf

    def spiked(self, step: int) -> bool:
        """Whether the gradient is not finite, or SPIKE times any before it."""
        self.due = step + (1 if step < self._alert_until else self._every)
        if (gradient := self._weight.grad) is None or gradient.is_sparse:
            return False
        size = torch.linalg.vector_norm(subsample(local(gradient), ENTRIES)).item()
        if math.isnan(size):
            size = math.inf  # no later reading beats it, so it counts once
        self.jumped = size > JUMP * self._level
        self._level = size if math.isinf(self._level) else max(size, 0.8 * self._level)
        if size <= self._record:
            return False
        record, self._record = self._record, size
        if size <= SPIKE * record or (not record and math.isfinite(size)):
            return False
        self.due, self._alert_until = step + 1, step + ALERT_STEPS
        return True


class StepHooks:
    """Counts an optimizer's steps, and calls back only around those that have been asked for.

    Without an optimizer, it follows the first that steps any of the model's parameters.
    `before` is told whether the step has a closure. `other_step` hears of every other optimizer,
    and whether it takes over: one that holds all of this one's parameters is followed instead.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        before: Callable[[bool], None],
        after: Callable[[], None],
        other_step: Callable[[torch.optim.Optimizer, bool], None],
    ) -> None:
        self.optimizer, self._model = optimizer, model
        self.count = 0
        self.wake_at = 0  # `after` is called once this many steps are done
        self.sampled = True  # whether to call `before`
        self.sentinel: Tensor | None = None  # `before` is also called if its gradient is not finite
        self._levels, self._depth = 1, 0  # of `step`: one that calls `super()` runs the hooks again
        self._probe, self._version = torch.empty(0), 0  # a parameter, and its count of writes
        self._others = WeakSet[torch.optim.Optimizer]()
        # A compiled training step must not trace the hooks.
        self._before, self._after, self._other_step = map(disable, (before, after, other_step))
        self._uncompiled = disable(lambda hook, *args: hook(*args))
        self._undo, self._own_hooks = ExitStack(), ExitStack()

    def setting(self, name: str) -> float:
        return highest(self.optimizer, name) if self.optimizer else math.nan

    def attach(self) -> None:
        self._undo.callback(self._own_hooks.close)
        if self.optimizer:
            self._follow(self.optimizer)
        self._undo.enter_context(register_optimizer_step_pre_hook(self._any_hook))

    def step_by_hand(self) -> None:
        """The weights have been updated without an optimizer."""
        if self.sampled:
            self._before(False)
        self._count()

    def detach(self) -> None:
        """Not inside a step, during which torch iterates over the hooks."""
        self._undo.close()

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        self._own_hooks.close()
        self.optimizer, self._probe = optimizer, next(iter(parameters_of(optimizer)), self._probe)
        self._levels = sum("step" in vars(kind) for kind in type(optimizer).__mro__[:-2]) or 1
        self._own_hooks.enter_context(optimizer.register_step_pre_hook(self._pre_hook))
        self._own_hooks.enter_context(optimizer.register_step_post_hook(self._post_hook))

    def _any_hook(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer is not self.optimizer and not self._depth:  # a wrapper steps its inner one
            self._uncompiled(self._meet, optimizer)

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._others:
            held, own = {*map(id, parameters_of(optimizer))}, {*map(id, self._model.parameters())}
            if self.optimizer:
                own &= {*map(id, parameters_of(self.optimizer))}  # a head may have been replaced
                follows = bool(own) and held >= own
            else:
                follows = not held.isdisjoint(own)
            if follows:
                self._follow(optimizer)
            else:
                self._others.add(optimizer)
        self._other_step(optimizer, optimizer is self.optimizer)

    def _pre_hook(self, optimizer: Any, args: tuple, kwargs: dict) -> None:
        """Most steps end in these two hooks, so they are spared the cost of `disable`."""
        if is_dynamo_compiling():
            self._uncompiled(self._pre_hook, optimizer, args, kwargs)
            return
        self._depth = self._depth % self._levels + 1
        if self._depth == 1 and (self.sampled or not self.finite) and not self._skipped:
            self._before(any(map(callable, (*args[1:], *kwargs.values()))))

    def _post_hook(self, *_: Any) -> None:
        if is_dynamo_compiling():
            self._uncompiled(self._post_hook)
            return
        self._depth = max(self._depth - 1, 0)
        if not (self._depth or self._skipped):
            self._count()

    def _count(self) -> None:
        self.count += 1
        self._version = version(self._probe)
        if self.count >= self.wake_at:
            self._after()

    @property
    def overwritten(self) -> bool:
        """Whether weights have been written to since the latest step, as by `load_state_dict`."""
        return self.count > 0 and version(self._probe) != self._version

    @property
    def finite(self) -> bool:
        gradient = None if self.sentinel is None else self.sentinel.grad
        return gradient is None or math.isfinite(gradient.sum())

    @property
    def _skipped(self) -> bool:
        """A fused optimizer is called even when GradScaler skips the step."""
        return bool(getattr(self.optimizer, "found_inf", False))


class HandUpdates:
    """Notices updates that are made without an optimizer, from a few weights near the output."""

    def __init__(self) -> None:
        self._weight: Tensor | None = None
        self._last = torch.empty(0)

    def choose(self, model: nn.Module) -> None:
        """After a backward pass."""
        if self._weight is None:
            learning = [own for own in model.parameters() if own.grad is not None]
            self._weight = learning[-1] if learning else None
            self.moved()

    def moved(self) -> bool:
        """Since it was last asked."""
        if self._weight is None:
            return False
        before, self._last = self._last, subsample(local(self._weight), 4096).nan_to_num()
        return before.device == self._last.device and not torch.equal(before, self._last)
