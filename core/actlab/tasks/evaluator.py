"""Takes a task's frames on fixed batches, between steps, and leaves no mark on its training."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

import torch

from actlab.capture import ModuleIndex
from actlab.capture.hooks import state_restored
from actlab.capture.passes import Detail
from actlab.capture.sites import Site
from actlab.measure.layer import LayerStats
from actlab.private_torch import calls_reported, untraced
from actlab.probe import batches, nans
from actlab.probe.checks import LoopChecks
from actlab.probe.firing import Firing
from actlab.probe.optimizers import highest
from actlab.probe.recorder import Recorder
from actlab.probe.sampler import DROPOUTS, Sampler
from actlab.probe.updates import UpdateMeter
from actlab.probe.window import RANK_EVERY, WINDOW_ROWS, WINDOW_STEPS, Window
from actlab.recording import Recording
from actlab.tasks import batches as data
from actlab.tasks.batches import Batch
from actlab.tasks.scoring import validate
from actlab.tasks.source import Parts
from actlab.tasks.task import Task

REFUSALS = ("between 0 and 1", "to satisfy the constraint")


class Evaluator:
    """Each probe is a training step without its update, which a `Sampler` follows as it would a
    user's. A `bare` one leaves out ranks."""

    def __init__(self, task: Task, parts: Parts, recording: Recording, *, bare: bool) -> None:
        self._task, self._parts, self._bare = task, parts, bare
        self._index = ModuleIndex(parts.model, exact=False)
        self._checks = LoopChecks(self._index, parts.optimizer)
        self._sampler = Sampler(self._index, lambda own: partial(untraced, own), self._checks)
        self._recorder, self.updates = Recorder(recording, self._index), UpdateMeter()
        self._probes = task.source.probes(task.batch_size)
        self._baselines: dict[str, float] = {}
        self._classes: int | None = None  # as the held-out score found them
        self._first_loss = math.nan  # of the first probe
        self._recorder.update(
            watched=True, steps=task.steps, optimizer=type(parts.optimizer).__name__.lower()
        )
        self._recorder.note(*self._index.scripted())

    def before_update(self) -> None:
        """Of the last step before a frame."""
        self.updates.start({n: w for n, w in self._index.weights.items() if w.ndim > 1})

    def frame(self, step: int, *, last: bool, suspect: Batch | None = None) -> None:
        """Appends it to the recording. `suspect` is a batch whose numbers were not finite."""
        frames, sampler = self._recorder.recording.frames, self._sampler
        sampler.step, probes = step, self._probes if suspect is None else [suspect]
        rank = not self._bare and (last or len(frames) % RANK_EVERY == 0)
        with self._measuring(dropout=not (last and frames)):
            window = self._window(probes, Detail(True, rank), last=last)
            if suspect is not None or window.diverged:
                self._trace_nan(probes[0], step)
            if not (self._baselines or window.diverged):
                self._baselines = self._describe()
            firing = Firing()
            if last and not window.diverged:
                firing.count(window, self._unscored(step))
            firing.judge(window, last=last)
        if self._task.source.held_out and not window.diverged:
            with state_restored(self._parts.model):  # and not with the probes' batch statistics
                self._validate(window, last=last)
        self._parts.model.zero_grad()
        window.step, window.by_weight["update_ratio"] = step, self.updates.ratios
        settings = {name: highest(self._parts.optimizer, name) for name in ("lr", "weight_decay")}
        window.task.add(self._baselines | settings)
        self._recorder.held.append(window)
        self._recorder.describe(self._checks, sampler.loss, step, self.updates.moved, self._classes)
        self._recorder.release()

    @contextmanager
    def _measuring(self, *, dropout: bool) -> Iterator[None]:
        with state_restored(self._parts.model):
            torch.default_generator.manual_seed(0)  # the same dropout in every frame
            for module in () if dropout else self._parts.model.modules():
                module.training &= not isinstance(module, DROPOUTS)
            try:
                yield
            finally:
                self._sampler.close()

    def _window(self, probes: Sequence[Batch], detail: Detail, *, last: bool) -> Window:
        sampler = self._sampler
        for count, batch in enumerate(self._ready(probes), start=1):
            self._probe(batch, detail if count == 1 else Detail(skipped=sampler.window.full))
            if count == 1 and probes is self._probes:
                self._note_first_loss(sampler.window)
            window = sampler.window
            enough = window.rows >= WINDOW_ROWS and count >= WINDOW_STEPS[0]
            if last:
                enough = window.is_enough_for_last
            if enough or window.diverged or (count >= WINDOW_STEPS[-1] and not last):
                break
        sampler.close()
        return sampler.take()

    def _note_first_loss(self, window: Window) -> None:
        now = window.task.values.get("loss", math.nan)
        if self._first_loss > 0:
            window.task.add({"loss_change": now / self._first_loss})
        elif not self._sampler.step:
            self._first_loss = now

    def _probe(self, batch: Batch, detail: Detail) -> None:
        parts, sampler = self._parts, self._sampler
        parts.model.zero_grad()
        sampler.open(detail)
        try:
            loss = parts.step(parts.model, batch)
        except (RuntimeError, ValueError) as error:
            if not is_overflow(error, parts, sampler.step):
                raise
            sampler.reset()
            sampler.window.task.add({"loss": math.nan})
        else:
            if loss.requires_grad:
                loss.backward()
            sampler.reset()
            sampler.check_step()
        sampler.end_step()

    def _describe(self) -> dict[str, float]:
        """The data's scale and baselines, worked out once for all the runs that share them."""

        def work_out() -> dict[str, float]:
            sampler = self._sampler
            for batch in self._ready(self._probes[len(sampler.recent) :]):
                self._probe(batch, Detail(layers=False))
            sampler.close()
            sampler.take()
            return batches.describe(sampler.recent, sampler.loss, fit=True)

        task = self._task
        return task.source.once((task.normalize, task.loss, task.batch_size, "fits"), work_out)

    def _validate(self, window: Window, *, last: bool) -> None:
        held_out = self._task.source.held_out
        count = len(held_out) if last else -(-WINDOW_ROWS // data.examples(held_out[0]))
        found = validate(self._parts, self._task.source, self._ready(held_out[:count]))
        self._classes = int(found.pop("classes", 0)) if "val_score" in found else None
        window.own |= {"val_score": found.pop("own")} if "own" in found else {}
        window.task.add(found)

    def _trace_nan(self, batch: Batch, step: int) -> None:
        calls: list[tuple[tuple, dict]] = []
        with calls_reported(self._parts.model, lambda *call: calls.append(call)):
            self._probe(next(self._ready([batch])), Detail(layers=False))
        self._sampler.close()
        self._sampler.take()
        if seen := nans.trace(self._index, next(iter(calls), None), self._sampler.recent, step):
            self._checks.add(seen)

    def _unscored(self, steps: int) -> Generator[dict[Site, LayerStats], None, None]:
        """More rows, for the silent units of sparse layers."""
        more = data.stream(self._task.source.data, 0, self._task.batch_size)
        parts, ready = self._parts, self._ready(islice(more, steps))
        yield from self._sampler.unscored(partial(parts.step, parts.model, own) for own in ready)

    def _ready(self, given: Iterable[Batch]) -> Iterator[Batch]:
        """Copies, since a model may overwrite its input."""
        return (data.moved(data.copied(batch), self._task.place) for batch in given)


def is_overflow(error: Exception, parts: Parts, step: int) -> bool:
    """Whether it was raised for a NaN, as binary cross-entropy and distributions refuse one."""
    broken = not nans.all_finite(parts.model.parameters())
    return step > 0 and (broken or any(text in str(error) for text in REFUSALS))
