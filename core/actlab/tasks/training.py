"""The textbook training loop, for one task."""

import inspect
import math
import time
import warnings
from contextlib import AbstractContextManager, suppress

import numpy as np
import torch
from torch import Tensor, nn

from actlab.engine.loop import Loop, Member, status_after
from actlab.errors import InputError
from actlab.probe.optimizers import parameters_of, sentinel_of
from actlab.recording import Recording, Status
from actlab.revival import revive
from actlab.settings.schedule import frame_steps, task_frames
from actlab.tasks import batches
from actlab.tasks.batches import Batch
from actlab.tasks.edits.optimizer import rates, set_rate
from actlab.tasks.evaluator import Evaluator, is_overflow
from actlab.tasks.scoring import validate
from actlab.tasks.survey import survey
from actlab.tasks.task import Task


class TaskTraining(Loop[Task]):
    """Trains a copy of a task's model. A `bare` one is only wanted for its verdict."""

    def __init__(self, task: Task, *, frames: int | None = None, bare: bool = False) -> None:
        schedule = frame_steps(task.steps, max(2, frames or task_frames(task.steps)))
        super().__init__([Member(task.check(), Recording())], schedule)
        self._task, self._bare, self._step = task, bare, 0
        self._random = task.source.random(task.seed, task.place)
        with self._working():
            self._parts = parts = task.parts()
            self._evaluator = Evaluator(task, parts, self.members[0].recording, bare=bare)
        self._batches = batches.stream(task.source.data, task.seed, task.batch_size)
        if survey(task.source).overwrites:
            self._batches = map(batches.copied, self._batches)
        self._place, self._accumulated = task.place, range(task.source.accumulated)
        self._written, self._rate = rates(parts.optimizer), task.rate
        closure = inspect.signature(parts.optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._sentinel: Tensor | None = None
        self._warm_up()

    @property
    def step(self) -> int:
        return self._step

    def weights(self, member: Member[Task]) -> dict[str, np.ndarray] | None:
        if self._bare or self.done:
            return member.weights
        state = {n: w for n, w in self._parts.model.state_dict().items() if isinstance(w, Tensor)}
        wide = {n: w.float() if w.dtype == torch.bfloat16 else w for n, w in state.items()}
        return {name: weight.cpu().numpy().copy() for name, weight in wide.items()}

    def rehearse(self, seconds: float) -> dict[str, float] | None:
        """Train with no frames. Returns the held-out figures once it has ended."""
        task, deadline = self._task, time.monotonic() + seconds
        with self._working():
            while self._step < task.steps:
                if not self._update(self._next_batches()):
                    return {"val_loss": math.nan}
                if time.monotonic() > deadline:
                    return None
            held_out = (batches.moved(batches.copied(b), task.place) for b in task.source.held_out)
            return validate(self._parts, task.source, held_out)

    def _working(self) -> AbstractContextManager[None]:
        return self._task.running(self._random)

    def _train(self, stop: int, deadline: float) -> None:
        while True:
            final = self._step + 1 >= stop or time.monotonic() > deadline
            if final:
                self._evaluator.before_update()
            if not self._update(given := self._next_batches()):
                return self._diverge(given[-1])
            if final:
                return self._evaluator.updates.finish()

    def _next_batches(self) -> list[Batch]:
        return [batches.moved(next(self._batches), self._place) for _ in self._accumulated]

    def _update(self, given: list[Batch]) -> bool:
        """Returns False, and takes no step, if the loss or a gradient is not finite."""
        optimizer = self._parts.optimizer
        if self._needs_closure:
            optimizer.step(lambda: self._backward(given))  # type: ignore[arg-type, return-value]
        elif self._is_finite(self._backward(given)):
            optimizer.step()
        else:
            return False
        self._step += 1
        if self._step < (self._task.warmup or 0):
            self._warm_up()
        return True

    def _backward(self, given: list[Batch]) -> Tensor:
        """Returns the last batch's loss. A NaN from any other is in the gradients."""
        parts = self._parts
        parts.optimizer.zero_grad()
        for batch in given:
            try:
                loss = parts.step(parts.model, batch)
            except (RuntimeError, ValueError) as error:
                if not is_overflow(error, parts, self._step):
                    raise
                return torch.tensor(math.nan)
            if loss.requires_grad:
                (loss / len(given) if len(given) > 1 else loss).backward()
        if self._task.clip:
            nn.utils.clip_grad_norm_(parameters_of(parts.optimizer), self._task.clip)
        return loss.detach()

    def _is_finite(self, loss: Tensor) -> bool:
        """An accelerator is not waited for: its NaN shows in the next frame."""
        if not self._step:
            self._sentinel = sentinel_of(self._parts.optimizer)
        gradient = None if self._sentinel is None else self._sentinel.grad
        total = 0.0 if gradient is None else gradient.sum().item()
        return not loss.is_cpu or math.isfinite(loss.item() + total)

    def _diverge(self, batch: Batch) -> None:
        """The frame before the update shows where it began, if this step has none yet."""
        frames = self.members[0].recording.frames
        if frames[-1].step == self._step:
            frames.pop()
        self._evaluator.frame(self._step, last=False, suspect=batch)
        self._end("diverged")

    def _measure(self, due: list[int], *, last: bool) -> None:
        frames = self.members[0].recording.frames
        if due and not (frames and frames[-1].step == self._step):
            self._evaluator.frame(self._step, last=last)
            if (status := status_after(frames[-1], last=last)) != "running":
                self._end(status)

    def _end(self, status: Status) -> None:
        member = self.members[0]
        member.weights, member.recording.status = self.weights(member), status
        self._active = []

    def _warm_up(self) -> None:
        share = min(1, (self._step + 1) / (self._task.warmup or 1))
        if self._task.warmup or self._rate != self._task.rate or self._step:
            set_rate(self._parts.optimizer, self._rate * share, self._written)

    def _set_lr(self, index: int, lr: float) -> None:
        self._rate = lr
        self._warm_up()

    def _revive(self, index: int) -> None:
        """Layers whose units cannot be matched to their weights are left as they are."""
        self._measure([index], last=False)
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            revive(self._parts.model, self.members[0], self._parts.optimizer)
