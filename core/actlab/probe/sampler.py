"""Fills a window from the passes that were trained on, and replays recent batches for the last."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from actlab import private_torch
from actlab.capture import ModuleIndex, Tracer
from actlab.capture.hooks import state_restored
from actlab.capture.passes import Detail, ForwardPass, Guard
from actlab.capture.sites import Site
from actlab.capture.tensors import tensors_in
from actlab.measure.layer import LayerStats
from actlab.probe.checks import ACTING_ROWS, LoopChecks
from actlab.probe.losses import LossRecord
from actlab.probe.passes import TrainingPass
from actlab.probe.replay import Batch, CallGraph, ReplayBuffer
from actlab.probe.window import LAST_BATCHES, Window

DROPOUTS = (private_torch.Dropout, nn.MultiheadAttention)
UNMEASURED = Detail(layers=False)  # a step whose batch is only for `on_batch`
MINOR = 0.1  # a term with less than this weight, and this share of the total, is not the loss
WORSE = 1.4  # times a loss: clearly above it


class Sampler(Tracer[TrainingPass]):
    """A tracer of the steps that are sampled. Only passes that get a gradient count.

    Without `detail.layers`, a step's batches are only kept for replay.
    """

    def __init__(
        self,
        index: ModuleIndex,
        guard: Guard,
        checks: LoopChecks,
        on_gradient: Callable[[], None] = lambda: None,
        on_backward: Callable[[], None] = lambda: None,
        on_batch: Callable[[Batch, CallGraph], None] = lambda batch, graph: None,
    ) -> None:
        super().__init__(index, guard)
        self.window, self.recent = Window(), ReplayBuffer()
        self.step, self.in_closure = 0, False
        self.loss: LossRecord | None = None  # of the latest batch that was fully traced
        self._checks, self._on_gradient, self._on_backward = checks, on_gradient, on_backward
        self._on_batch, self._graph = on_batch, CallGraph()
        self._first: Batch | None = None
        self._scale = 0.0  # of the gradients accumulated since the last step
        self._modes: dict[nn.Module, bool] = {}  # which modules were in training mode

    @property
    def in_step(self) -> bool:
        """Whether a sampled step's forward pass has been seen, and its update not yet."""
        return bool(self.passes or self._scale)

    def weights_in_use(self) -> dict[str, Tensor]:
        names = [name for waiting in self.passes for name in waiting.weights] + self.window.weights
        return {name: self.index.weights[name] for name in names if name in self.index.weights}

    def close(self) -> None:
        super().close()
        self._forget()

    def new_pass(self, first: nn.Module) -> TrainingPass:
        return TrainingPass(first, self.index, self.detail, self._guard, self._graph)

    def wants_pass(self) -> bool:
        """A reentrant checkpoint runs without gradients, and is trained on all the same. Of a
        closure's calls, only the first is on the weights that the step starts from."""
        if (self.in_closure and self._scale) or is_exported():
            return False
        return torch.is_grad_enabled() or private_torch.in_autograd_function()

    def on_unwanted(self, args: tuple) -> None:
        for x in tensors_in(args)[:1]:
            self._checks.on_unscored(len(x) if x.ndim > 1 else 1)

    def before_backward(self) -> None:
        if self.in_closure and self._scale:
            return
        super().before_backward()
        self._on_gradient()
        # As GradScaler does after an overflow, or a GAN with the other network's gradients.
        if self.detail.layers and self._checks.before_backward() and self._scale:
            self.window, self._scale = Window(), 0.0

    def after_backward(self, total: Tensor | None) -> None:
        if self.detail.layers:
            self._checks.after_backward()
            self._on_backward()
        self._keep([waiting for waiting in self.passes if waiting.trained], total)

    def check_step(self) -> None:
        """Right before the update. Gradients may have been taken without `backward`, or not at
        all, and the layers are worth seeing then too."""
        waiting = list(self.passes)
        if self.detail.gradients:
            unused = sum(bool(own.losses) for own in waiting)
            small = sum(own.examples <= ACTING_ROWS and not own.losses for own in waiting)
            self._checks.at_step(self.step, small, unused)
        trained = [own for own in waiting if own.trained]
        self._keep(trained or ([] if self._scale else waiting[-1:]), None)

    def end_step(self) -> None:
        self._checks.end_step()
        self._forget()
        self.reset()

    def take(self) -> Window:
        window, self.window = self.window, Window()
        return window

    def rerun(self) -> Window | None:
        """A window of the latest batches on the weights as they stand, with dropout off. Older
        batches on which the network has since got much worse belong to a task that is over."""
        batches = [batch for batch in reversed(self.recent) if batch.graph.calls]
        if not batches or self.index.needs_other_ranks():
            return None
        window, doubtful = Window(), list[tuple[Batch, Window]]()
        try:
            with self._replaying():
                for batch in batches:
                    first = not window.batches
                    played = self._play(batch, Detail(first, first, skipped=window.full))
                    doubtful.append((batch, played))
                    if not self._is_stale(batch, played, window):
                        for _, own in doubtful:
                            window.merge(own)
                        doubtful = []
                    if len(doubtful) > 1 or window.is_enough_for_last:
                        break
                window.task.add(self._first_batch_now())
        except Exception:  # the model has been moved or changed since it saw these batches
            return None
        while doubtful and self.recent[0].step <= doubtful[0][0].step and len(self.recent) > 1:
            self.recent.popleft()
        return window

    def unscored(
        self, calls: Iterable[Callable[[], object]]
    ) -> Generator[dict[Site, LayerStats], None, None]:
        """The layers in each of some calls of the model, with the weights as they stand."""
        tracer = Tracer[ForwardPass](self.index)
        with suppress(Exception), self._replaying(), torch.no_grad(), closing(tracer):
            tracer.open(Detail())
            for call in calls:
                call()
                yield tracer.passes.pop().layers

    def _forget(self) -> None:
        self.passes.clear()
        self._graph, self._scale = CallGraph(), 0.0

    def _keep(self, trained: list[TrainingPass], total: Tensor | None) -> None:
        if not trained:
            return
        graph = self._graph.leading_to(total)
        loss, scale = self._collect(trained, total, graph, self.window)
        examples = sum(done.examples for done in trained)
        self._on_batch(batch := Batch(self.step, graph, loss, examples), self._graph)
        if self.detail is not UNMEASURED:
            self.recent.keep(batch)
        self._first = self._first or batch
        self._scale += scale
        if not self.passes:
            self._graph = CallGraph()
        if self.detail.layers:
            self.loss = loss or self.loss
            self._checks.on_batch(trained, loss, graph)
        if self.detail.gradients:
            self._modes = {module: module.training for module in self.index.paths}
            gradients = {name: weight.grad for name, weight in self.index.weights.items()}
            self._measure_weights(self.window, gradients, self._scale)

    def _collect(
        self, passes: list[TrainingPass], total: Tensor | None, graph: CallGraph, window: Window
    ) -> tuple[LossRecord | None, float]:
        """Move passes into a window. Returns their loss, and the scale of their gradients."""
        self.finish_pass()
        for done in passes:
            self.passes.remove(done)
            done.measure_output()
        own_losses = [self._main_term(done, total) for done in passes]
        shared = next(filter(None, own_losses), None)
        if shared is None and total is not None and total.numel() == 1:
            shared = passes[-1].written_loss(total, graph, alone=len(passes) == 1)
        for done, own in zip(passes, own_losses, strict=True) if self.detail.layers else ():
            window.add_pass(done, own or shared)
        scale = sum(loss.scale for loss in filter(None, own_losses)) or (shared and shared.scale)
        if shared and scale and total is not None and total.numel() == 1 and self.detail.layers:
            share = abs(scale * shared.value / (float(total.detach()) or math.nan))
            window.task.add({"loss_share": min(share, 1)} if math.isfinite(share) else {})
        return shared, scale or math.nan

    def _main_term(self, done: TrainingPass, total: Tensor | None) -> LossRecord | None:
        """Of the losses that were added up, the one that counted most when they were first seen."""
        terms = [loss for loss in done.losses if loss.scale] or done.losses * (not done.trained)
        if self.loss and (same := [loss for loss in terms if loss.key == self.loss.key]):
            terms = same
        elif total is not None and total.numel() == 1 and done.trained:
            if self.loss and self.loss.spec.name == "custom":
                return None
            weight, size = abs(self._graph.factor(total)), abs(float(total.detach()))
            terms = [
                loss
                for loss in terms
                if abs(loss.scale) >= MINOR * weight
                or not abs(loss.scale * loss.value) < MINOR * size
            ]
        if len({loss.key for loss in terms}) == 1:  # as in mixup, where the lighter one is larger
            return max(terms, key=lambda loss: (abs(loss.scale), loss.value))
        return max(terms, key=lambda loss: abs(loss.scale * loss.value), default=None)

    def _measure_weights(
        self, window: Window, gradients: dict[str, Tensor | None], scale: float
    ) -> None:
        """Before any clipping, and before the step."""
        window.measure_weights("grad_norm", gradients, scale)
        window.measure_weights("weight_norm", self.index.weights)

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with state_restored(self.index.model), torch.inference_mode(False), torch.enable_grad():
            for module, training in self._modes.items():
                module.training = training and not isinstance(module, DROPOUTS)
            try:
                yield
            finally:
                self.close()

    def _play(self, batch: Batch, detail: Detail) -> Window:
        self._forget()
        self.open(detail)
        total, window = batch.graph.play(), Window()
        self.reset()
        self.finish_pass()
        for waiting in self.passes:
            waiting.measure_output()
        found: dict[str, Tensor | None] = {}
        if detail.gradients and total is not None:
            weights = {name: w for name, w in self.index.weights.items() if w.requires_grad}
            with suppress(RuntimeError):  # a reentrant checkpoint refuses
                grads = torch.autograd.grad(total.sum(), [*weights.values()], allow_unused=True)
                found = dict(zip(weights, grads, strict=True))
        loss, scale = self._collect(list(self.passes), total, batch.graph, window)
        if loss is None and batch.loss:  # it cannot be worked out again
            window.task.add({"loss": batch.loss.value}, window.examples)
        elif loss and batch.loss and loss.key != batch.loss.key:
            batch.loss = replace(loss, value=batch.loss.value)  # recognised now that it is traced
        if detail.gradients:
            self._measure_weights(window, found, scale)
        return window

    def _first_batch_now(self) -> dict[str, float]:
        """The same rows before and after, so that noise between batches plays no part."""
        first = self._first
        if not (first and first.loss and first.loss.value > 0 and first.graph.calls):
            return {}
        now = self._play(first, Detail()).task.values.get("loss", math.nan)
        return {"loss_change": now / first.loss.value}

    def got_worse(self, played: Window) -> bool:
        """Whether a rerun's loss is clearly above that of the latest batches in their own steps."""
        latest = [batch.loss.value for batch in self.recent if batch.loss][-LAST_BATCHES:]
        return bool(latest) and self._is_above(played, max(latest))

    def _is_stale(self, batch: Batch, played: Window, newer: Window) -> bool:
        if not (batch.loss and newer.batches):
            return False
        # Once enough batches show what is usual, being any worse than in its own step will do.
        then = batch.loss.value / (WORSE if newer.batches >= LAST_BATCHES else 1)
        return self._is_above(played, max(newer.task.values.get("loss", 0), then))

    def _is_above(self, played: Window, usual: float) -> bool:
        start = abs(self._first.loss.value) if self._first and self._first.loss else math.inf
        return played.task.values.get("loss", math.nan) > WORSE * max(usual, 0) + 0.02 * start


def is_exported() -> bool:
    """Whether the model is being called only to be turned into a graph."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()
