"""Trains and measures one population."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch

from actlab.diagnose.units import LONG_RUN
from actlab.engine import pictures, weights
from actlab.engine.backlog import Backlog
from actlab.engine.evaluator import Evaluator
from actlab.engine.group import Detail
from actlab.engine.kernels import flushing_denormals, one_thread
from actlab.engine.loop import Loop, Member
from actlab.engine.modules import curve_of
from actlab.engine.orders import Order, Taken, take
from actlab.engine.population import Population
from actlab.engine.spec import PopulationSpec
from actlab.recording import UNIT_STATES, Layer, Recording, Setup
from actlab.settings.experiment import Experiment
from actlab.settings.schedule import default_frames, frame_steps
from actlab.threads import allowed_threads

BATCH_STEPS = 8  # at most, whose frames are taken together
DETAIL_EVERY = 10  # frames
RESPONSE_BUDGET = 100_000  # units × frames with responses in every frame; then in every tenth


class Training(Loop[Experiment]):
    """Trains experiments of one `PopulationSpec` together, and appends to each member's recording.

    A `bare` training keeps no pictures, ranks or weights: it is for runs that only need a verdict.
    Without `replay`, pictures are only in every tenth frame and the last.
    Unless `prompt`, frames lag behind the training until its end: those of several steps are
    taken in one batch, on another core if the caller allows PyTorch several threads.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        *,
        frames: int | None = None,
        bare: bool = False,
        replay: bool = True,
        prompt: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.spec = spec = PopulationSpec.of(experiments[0])
        spec.check_resources(len(experiments))
        self._bare, self._replay = bare, replay
        schedule = frame_steps(spec.steps, max(2, frames or default_frames(spec.steps)))
        with one_thread():
            super().__init__([Member(e, Recording(self._setup(e))) for e in experiments], schedule)
            self.population = Population(spec, experiments, dtype)
        self._evaluator = Evaluator(spec)
        self._framed: dict[Member, list[int]] = defaultdict(list)  # the steps ordered so far
        # An event must not befall a member whose end is not yet known.
        events, most = any(e.events for e in experiments), spec.most_snapshots
        self._prompt = prompt or events or most < 2 * len(experiments)
        background = not self._prompt and allowed_threads() > 1
        groups = len({(e.activations, e.leak) for e in experiments})
        batch = min(groups * spec.measured_together(sampled=True), BATCH_STEPS * len(experiments))
        work = partial(take, self._evaluator, self._detail(0, last=True))
        self._backlog = Backlog(work, batch=batch, most=most, background=background)

    @property
    def step(self) -> int:
        return self.population.step

    def weights(self, member: Member[Experiment]) -> dict[str, np.ndarray] | None:
        if member.recording.status == "running":
            self._keep(self._backlog.finish())  # which also frees the evaluator
        if member.recording.status != "running":
            return member.weights
        with self._working():
            (snapshot,) = self.population.snapshots([self._active.index(member)])
            return self._evaluator.state_dicts([snapshot])[snapshot]

    def _setup(self, experiment: Experiment) -> Setup:
        split = experiment.split()
        hidden = enumerate(zip(experiment.activations, experiment.widths, strict=True), start=1)
        return Setup(
            layers=tuple(
                Layer(
                    name=n,
                    activation=name,
                    units=units,
                    curve=curve_of(name, experiment.leak),
                    residual=n > 1 and self.spec.skips(n - 1),
                )
                for n, (name, units) in hidden
            ),
            steps=experiment.steps,
            loss=self.spec.loss,
            classes=split.classes,
            target=split.target,
            optimizer=experiment.optimizer,
            plot=None if self._bare else pictures.plot(split),
        )

    def _train(self, stop: int, deadline: float) -> None:
        population, checks_every_step = self.population, self.spec.device == "cpu"
        while self.step < stop and self._active:
            with flushing_denormals():
                while True:
                    population.forward()
                    diverged = population.diverged() if checks_every_step else []
                    if diverged:
                        break
                    population.update()
                    if population.step == stop or time.monotonic() > deadline:
                        return
            self._record(diverged, last=True)  # before the update, which would spread NaN
            for index in diverged:  # also one that had a sound frame of this step
                if (member := self._active[index]).recording.status == "running":
                    member.weights = None if self._bare else self.weights(member)
                    member.recording.status = "diverged"
            if len(diverged) < len(self._active):
                with flushing_denormals():
                    population.update()
            self._drop_ended()

    def _measure(self, due: list[int], *, last: bool) -> None:
        self._record(due, last=last)
        self._drop_ended()

    def _record(self, due: list[int], *, last: bool) -> None:
        """Order a frame for those that have none of this step, and keep the frames that are ready.
        Training waits for a member's first and last."""
        due = [index for index in due if self._framed[self._active[index]][-1:] != [self.step]]
        wait, orders = self._prompt or last or not self.step, []
        for index, snapshot in zip(due, self.population.snapshots(due) if due else (), strict=True):
            steps = self._framed[member := self._active[index]]
            detail = self._detail(len(steps), last=last)
            orders.append(Order(member, snapshot if wait else snapshot.copy(), detail))
            steps.append(self.step)
        if due:
            self.population.peaks[due] = 0
        self._keep(self._backlog.finish(orders) if wait else self._backlog.add(orders))

    def _keep(self, results: Iterable[Taken]) -> None:
        for member, frame, status, kept in results:
            if member.recording.status == "running":  # or it trained on past its end
                member.recording.frames.append(frame)
                member.weights, member.recording.status = kept, status

    def _detail(self, taken: int, *, last: bool) -> Detail:
        if self._bare:
            return Detail(last=last, sampled=not last)
        tenth = last or taken % DETAIL_EVERY == 0
        return Detail(
            last=last,
            sampled=not last,
            pictures=tenth or self._replay,
            rank=last or (tenth and self.spec.steps >= LONG_RUN),  # no rule reads it in a short run
            responses=tenth or taken * sum(self.spec.widths) < RESPONSE_BUDGET,
            weights=last,
        )

    def _drop_ended(self) -> None:
        left = [i for i, member in enumerate(self._active) if member.recording.status == "running"]
        if 0 < len(left) < len(self._active):
            self.population.keep(left)
        self._active = [self._active[index] for index in left]

    def _working(self) -> AbstractContextManager[object]:
        return one_thread()

    def _set_lr(self, index: int, lr: float) -> None:
        self.population.set_lr(index, lr)

    def _revive(self, index: int) -> None:
        population = self.population
        (now,) = population.snapshots([index])
        states = self._evaluator.frames([now], Detail(sampled=False))[now].units["state"]
        lost = np.isin(states, [UNIT_STATES.index(own) for own in ("dead", "stuck", "dormant")])
        params, *state = (flat[index, None] for flat in (population.params, *population.state))
        weights.revive(population.experiments[index], self.spec, params, state, lost, self.step)
