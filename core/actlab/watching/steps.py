"""Finds the optimizer that trains a model, and counts its steps."""

from operator import attrgetter
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from actlab.capture.tensors import local_part, strided_view
from actlab.private_torch import version
from actlab.private_torch.hooks import is_inside_step_of, is_skipped_by_scaler, step_listeners
from actlab.probe.optimizers import parameters_of
from actlab.watching.guard import FaultGuard

COMPARED_WEIGHTS = 4096  # to notice an update by hand; nearly any update changes one of so many


class UpdateListener(Protocol):
    """Is told of the updates that a `StepCounter` counts."""

    def before_update(self, *, has_closure: bool) -> None: ...

    def after_update(self) -> None: ...

    def on_other_optimizer(self, optimizer: Optimizer, *, takes_over: bool) -> None:
        """Another optimizer is about to step. If it `takes_over`, its steps count from now on."""

    def after_fault(self) -> None:
        """Called in place of the others, once a fault has ended the watching."""


class StepCounter:
    """Counts the updates of a model: the steps of its optimizer, or else updates by hand.

    Without an optimizer to start with, it follows the first that steps any of the model's
    parameters. A later one that holds all of that one's parameters takes over.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        listener: UpdateListener,
        guard: FaultGuard,
    ) -> None:
        self.optimizer = optimizer
        self.count = 0
        self._model = model
        self._listener = listener
        self._guard = guard
        self._guarded_enter = guard(self._enter_step)
        self._guarded_leave = guard(self._leave_step)
        self._other_optimizers = WeakSet[Optimizer]()
        # A step that raises is never reported as over, so this is only a reason to look closer.
        self._may_be_in_step = False
        self._step_has_inner_steps = False
        self._version_after_step = 0  # of the optimizer's first parameter
        self._hand_weight_name = ""  # of the weight whose changes show updates by hand
        self._hand_values = torch.empty(0)

    def attach(self) -> None:
        step_listeners.add(self)

    def detach(self) -> None:
        step_listeners.remove(self)

    @property
    def weights_were_overwritten(self) -> bool:
        """Whether the weights have been written to since the latest step, as by a checkpoint."""
        return self.count > 0 and self._weights_version() != self._version_after_step

    def _weights_version(self) -> int:
        parameters = self.optimizer.param_groups[0]["params"] if self.optimizer else []
        return version(parameters[0]) if parameters else 0

    # Steps of an optimizer.

    def enter_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self._guarded_enter(optimizer, args, kwargs)

    def leave_step(self, optimizer: Optimizer) -> None:
        if self._guard.has_failed:
            self._listener.after_fault()
        elif optimizer is self.optimizer:
            self._guarded_leave(optimizer)

    def _enter_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        # A subclass that calls `super().step()`, or a wrapper's inner optimizer, is reported too.
        if self._may_be_in_step and is_inside_step_of(self.optimizer):
            self._step_has_inner_steps = True
            return
        if optimizer is not self.optimizer:
            takes_over = self._takes_over(optimizer)
            self._listener.on_other_optimizer(optimizer, takes_over=takes_over)
            if not takes_over:
                return
            self.optimizer = optimizer
        self._may_be_in_step = True
        self._step_has_inner_steps = False
        if not is_skipped_by_scaler(optimizer):
            arguments = [*args[1:], *kwargs.values()]  # the first is the optimizer itself
            self._listener.before_update(has_closure=any(map(callable, arguments)))

    def _leave_step(self, optimizer: Optimizer) -> None:
        if self._step_has_inner_steps and is_inside_step_of(optimizer):
            return
        self._may_be_in_step = False
        if not is_skipped_by_scaler(optimizer):
            self._count_update()

    def _takes_over(self, optimizer: Optimizer) -> bool:
        if optimizer in self._other_optimizers:
            return False
        offered = set(map(id, parameters_of(optimizer)))
        # The model is asked anew, since a head may have been replaced.
        needed = set(map(id, self._model.parameters()))
        if self.optimizer:
            needed &= set(map(id, parameters_of(self.optimizer)))
            takes_over = bool(needed) and offered >= needed
        else:
            takes_over = not offered.isdisjoint(needed)
        if not takes_over:
            self._other_optimizers.add(optimizer)
        return takes_over

    def _count_update(self) -> None:
        self.count += 1
        self._version_after_step = self._weights_version()
        self._listener.after_update()

    # Updates by hand.

    def expect_update_by_hand(self) -> None:
        """Call this after a backward pass. It picks a weight near the output to keep an eye on."""
        if self.optimizer or self._hand_weight_name:
            return
        named = self._model.named_parameters()
        learning = [name for name, weight in named if weight.grad is not None]
        if learning:
            self._hand_weight_name = learning[-1]
            self._hand_values = self._sample_hand_weight()

    def look_for_update_by_hand(self) -> None:
        """Count an update if that weight has changed. This can only be noticed afterwards."""
        if self.optimizer or not self._hand_weight_name:
            return
        before, self._hand_values = self._hand_values, self._sample_hand_weight()
        if before.device == self._hand_values.device and not torch.equal(before, self._hand_values):
            self._listener.before_update(has_closure=False)
            self._count_update()

    def _sample_hand_weight(self) -> Tensor:
        """It is looked up by name, since an update by hand may replace the parameter."""
        weight = attrgetter(self._hand_weight_name)(self._model)
        return strided_view(local_part(weight), COMPARED_WEIGHTS).nan_to_num()
