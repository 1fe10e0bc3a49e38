"""Fills a window from the passes that were trained on, and keeps recent batches for the last."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from actlab.watching import yardsticks
from actlab.watching.anatomy import Anatomy
from actlab.watching.isolation import borrowed
from actlab.watching.losses import Score
from actlab.watching.observer import Observer
from actlab.watching.passes import Detail, Guard
from actlab.watching.tape import Tape
from actlab.watching.window import Window

KEPT_ROWS = 2048  # as many as the engine takes a frame on
KEPT_BATCHES = range(4, 129)
KEPT_BYTES = 64 << 20
DROPOUTS = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention)


@dataclass(eq=False)
class Batch:
    x: Tensor | None
    score: Score | None
    tape: Tape | None  # None if it cannot be played again
    rows: int
    size: int


class Sampler:
    def __init__(self, anatomy: Anatomy, guard: Guard) -> None:
        self.anatomy, self.window = anatomy, Window()
        self.observer = Observer(anatomy, guard, self._around_backward)
        self.kept: deque[Batch] = deque()
        self._scale = 0.0  # of the gradients accumulated since the last step
        self._modes: dict[nn.Module, bool] = {}  # which modules were in training mode

    @property
    def in_step(self) -> bool:
        """Whether a sampled step's forward pass has been seen, and its update not yet."""
        return bool(self.observer.passes or self._scale)

    def take(self) -> Window:
        window, self.window = self.window, Window()
        return window

    def end_step(self) -> None:
        self.settle(None)  # gradients may have been taken without `backward`
        self.observer.passes.clear()
        self.observer.rest()
        self._scale = 0.0

    def _around_backward(self, total: Tensor | None) -> None:
        if total is not None:
            self.settle(total)
            return
        for waiting in self.observer.passes:
            waiting.measure_output()
            waiting.forget_gradients()
        if self._scale and self._were_discarded():
            self.window, self._scale = Window(), 0.0

    def _were_discarded(self) -> bool:
        """Whether the last gradients were zeroed without a step, as GradScaler's overflows are."""
        gradients = (weight.grad for weight in reversed(self.anatomy.weights.values()))
        return not any(grad is not None and grad.to_dense().any() for grad in gradients)

    def settle(self, total: Tensor | None, *, live: bool = True) -> float:
        """Move the passes that a gradient has come back to into the window. Returns its scale."""
        passes = self.observer.passes
        trained = [waiting for waiting in passes if waiting.trained or not live]
        if not trained:
            return 0.0
        for done in trained:
            passes.remove(done)
            done.measure_output()
        scored = [
            next((score for score in done.scores if score.scale or not live), None)
            for done in trained
        ]
        shared = next(filter(None, scored), None)
        if shared is None and total is not None and total.numel() == 1:
            shared = trained[-1].written_score(total)
        for done, own in zip(trained, scored, strict=True):
            score = own or shared
            self.window.add_pass(done, score)
            if live:
                x = done.tape.first_input
                playable = total is not None and len(trained) == 1 and done.tape.finish(total)
                rows = min((s.tally.rows for s in done.sightings.values()), default=done.examples)
                self._keep(Batch(x, score, done.tape if playable else None, rows, done.tape.size))
        scale = sum(score.scale for score in filter(None, scored)) or (shared and shared.scale)
        if live:
            self._scale += scale or math.nan
            if self.observer.detail.gradients:
                self._modes = {module: module.training for module in self.anatomy.paths}
                self._measure_weights({n: w.grad for n, w in self.anatomy.weights.items()})
        return scale or math.nan

    def _measure_weights(self, gradients: dict[str, Tensor | None]) -> None:
        """Before any clipping, and before the step."""
        self.window.measure_weights("grad_norm", gradients, self._scale)
        self.window.measure_weights("weight_norm", self.anatomy.weights)

    def _keep(self, batch: Batch) -> None:
        kept = self.kept
        kept.append(batch)
        while len(kept) > 1:
            enough = sum(other.rows for other in kept) - kept[0].rows >= KEPT_ROWS
            spare = len(kept) > KEPT_BATCHES[-1] or (enough and len(kept) > KEPT_BATCHES[0])
            if not spare and sum(other.size for other in kept) <= KEPT_BYTES:
                break
            kept.popleft()

    def describe_task(self, window: Window) -> dict[str, float]:
        """Name the loss and its classes in the window, and return the yardsticks."""
        if not self.kept:
            return {}
        if score := self.kept[-1].score:
            window.loss, window.classes = score.name, score.classes
        return yardsticks.measure([(batch.x, batch.score) for batch in self.kept])

    def rerun(self) -> Window | None:
        """A window of the kept batches on the weights as they stand, with dropout off."""
        tapes = [batch.tape for batch in reversed(self.kept) if batch.tape]
        if not tapes or self.anatomy.needs_other_ranks():
            return None
        self.window, observer = Window(), self.observer
        with borrowed(self.anatomy.model), torch.inference_mode(False), torch.enable_grad():
            for module, training in self._modes.items():
                module.training = training and not isinstance(module, DROPOUTS)
            try:
                observer.taps.open()
                for tape in tapes:
                    first = tape is tapes[0]
                    observer.detail = Detail(gradients=first, rank=first)
                    self._play(tape, gradients=first)
            except Exception:  # the model has been moved or changed since it saw these batches
                return None
            finally:
                observer.close()
        return self.take()

    def _play(self, tape: Tape, *, gradients: bool) -> None:
        total = tape.play()
        self.observer.rest()
        for waiting in self.observer.passes:
            waiting.measure_output()
        found: dict[str, Tensor | None] = {}
        if gradients:
            weights = {n: w for n, w in self.anatomy.weights.items() if w.requires_grad}
            with suppress(RuntimeError):  # a reentrant checkpoint refuses
                grads = torch.autograd.grad(total.sum(), [*weights.values()], allow_unused=True)
                found = dict(zip(weights, grads, strict=True))
        self._scale = self.settle(total, live=False)
        if gradients:
            self._measure_weights(found)
