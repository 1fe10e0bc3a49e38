"""Trains and measures one population."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from actlab.diagnose.units import LONG_RUN
from actlab.engine import pictures, weights
from actlab.engine.evaluator import Evaluator
from actlab.engine.group import Detail
from actlab.engine.kernels import one_thread
from actlab.engine.loop import Loop, Member, status_after
from actlab.engine.modules import curve_of
from actlab.engine.population import Population
from actlab.engine.spec import PopulationSpec
from actlab.recording import STATES, Frame, Layer, Recording, Setup, Status
from actlab.settings.experiment import Experiment
from actlab.settings.schedule import default_frames, frame_steps
from actlab.threads import allowed_threads

DETAIL_EVERY = 10  # frames
RESPONSE_BUDGET = 100_000  # units × frames with responses in every frame; then in every tenth


class Training(Loop[Experiment]):
    """Trains experiments of one `PopulationSpec` together, and appends to each member's recording.

    A `bare` training keeps no pictures, ranks or weights: it is for runs that only need a verdict.
    Without `replay`, pictures are only in every tenth frame and the last.
    A network too large to share a population uses as many threads as the caller allows PyTorch.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        *,
        frames: int | None = None,
        bare: bool = False,
        replay: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.spec = spec = PopulationSpec.of(experiments[0])
        spec.check_resources(len(experiments))
        self._bare, self._replay = bare, replay
        self._threads = allowed_threads() if spec.large else 1
        schedule = frame_steps(spec.steps, max(2, frames or default_frames(spec.steps)))
        with one_thread():
            super().__init__([Member(e, Recording(self._setup(e))) for e in experiments], schedule)
            self.population = Population(spec, experiments, dtype)
            self._evaluator = Evaluator(self.population)

    @property
    def step(self) -> int:
        return self.population.step

    def weights(self, member: Member[Experiment]) -> dict[str, np.ndarray] | None:
        if member not in self._active:
            return member.weights
        index = self._active.index(member)
        with self._working():
            return self._evaluator.state_dicts([index])[index]

    def _setup(self, experiment: Experiment) -> Setup:
        split = experiment.split()
        hidden = enumerate(zip(experiment.activations, experiment.widths, strict=True), start=1)
        return Setup(
            layers=tuple(
                Layer(name=n, activation=name, units=units, curve=curve_of(name, experiment.leak))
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
            with population.without_denormals():
                while True:
                    population.forward()
                    diverged = population.diverged() if checks_every_step else []
                    if diverged:
                        break
                    population.update()
                    if population.step == stop or time.monotonic() > deadline:
                        return
            self._record(
                diverged, last=True
            )  # before the update, which would spread NaN everywhere
            self._end(dict.fromkeys(diverged, "diverged"))
            if len(diverged) < len(self._active):
                with population.without_denormals():
                    population.update()
            self._drop_ended()

    def _measure(self, due: list[int], *, last: bool) -> None:
        self._record(due, last=last)
        statuses = {i: status_after(self._active[i].recording.frames[-1], last=last) for i in due}
        self._end({index: status for index, status in statuses.items() if status != "running"})
        self._drop_ended()

    def _record(self, due: list[int], *, last: bool) -> None:
        frames = self._frames(due, last=last)
        if not last:  # the frame that shows a divergence is that member's last after all
            ended = [i for i, own in frames.items() if status_after(own, last=False) == "diverged"]
            frames |= self._frames(ended, last=True)
        for index, frame in frames.items():
            self._active[index].recording.frames.append(frame)
        if frames:
            self.population.peaks[list(frames)] = 0

    def _frames(self, due: list[int], *, last: bool) -> dict[int, Frame]:
        """For those that have none of this step."""
        alike = defaultdict(list)
        for index in due:
            taken = self._active[index].recording.frames
            if not taken or taken[-1].step != self.step:
                alike[self._detail(len(taken), last=last)].append(index)
        found = (self._evaluator.frames(members, detail) for detail, members in alike.items())
        return {index: frame for own in found for index, frame in own.items()}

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
        )

    def _end(self, statuses: dict[int, Status]) -> None:
        kept = {} if self._bare or not statuses else self._evaluator.state_dicts(list(statuses))
        for index, status in statuses.items():
            self._active[index].weights = kept.get(index)
            self._active[index].recording.status = status

    def _drop_ended(self) -> None:
        left = [i for i, member in enumerate(self._active) if member.recording.status == "running"]
        if 0 < len(left) < len(self._active):
            self.population.keep(left)
        self._active = [self._active[index] for index in left]

    def _working(self) -> AbstractContextManager[object]:
        return one_thread(large_kernels=self._threads)

    def _set_lr(self, index: int, lr: float) -> None:
        self.population.set_lr(index, lr)

    def _revive(self, index: int) -> None:
        population = self.population
        now = self._evaluator.frames([index], Detail(sampled=False))[index]
        lost = np.isin(now.units["state"], [STATES.index(s) for s in ("dead", "stuck", "dormant")])
        params, *state = (flat[index, None] for flat in (population.params, *population.state))
        weights.revive(population.experiments[index], self.spec, params, state, lost, self.step)
