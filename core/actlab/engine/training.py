"""Trains and measures one population."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from actlab.engine import pictures, weights
from actlab.engine.evaluator import Evaluator
from actlab.engine.kernels import flushing_denormals, one_thread
from actlab.engine.loop import Loop, Member, status_after
from actlab.engine.modules import curve_of
from actlab.engine.population import Population
from actlab.engine.spec import PopulationSpec
from actlab.recording import STATES, Frame, Layer, Recording, Setup, Status
from actlab.settings.experiment import Experiment
from actlab.settings.schedule import default_frames, frame_steps

RANK_EVERY = 10  # frames
RESPONSE_BUDGET = 100_000  # units × frames with responses in every frame; then in every tenth


class Training(Loop[Experiment]):
    """Trains experiments of one `PopulationSpec` together, and appends to each member's recording.

    A `bare` training keeps no pictures, ranks or weights: it is for runs that only need a verdict.
    Without `replay`, pictures are as rare as ranks: in every tenth frame and the last.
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
        schedule = frame_steps(spec.steps, max(2, frames or default_frames(spec.steps)))
        with one_thread():
            super().__init__([Member(e, Recording(self._setup(e))) for e in experiments], schedule)
            self.population = Population(spec, experiments, dtype)
            self._evaluator = Evaluator(spec, self.population.params)

    @property
    def step(self) -> int:
        return self.population.step

    def weights(self, member: Member[Experiment]) -> dict[str, np.ndarray] | None:
        if member not in self._active:
            return member.weights
        with one_thread():
            return self._evaluator.state_dict(self.population, self._active.index(member))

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
            with flushing_denormals():
                while True:
                    population.forward()
                    diverged = population.diverged() if checks_every_step else []
                    if diverged:
                        break
                    population.update()
                    if population.step == stop or time.monotonic() > deadline:
                        return
            for index in diverged:  # before the update, which would spread NaN everywhere
                self._record(index, last=True)
                self._end(index, "diverged")
            if len(diverged) < len(self._active):
                with flushing_denormals():
                    population.update()
            self._drop_ended()

    def _measure(self, due: list[int], *, last: bool) -> None:
        for index in due:
            if (status := status_after(self._record(index, last=last), last=last)) != "running":
                self._end(index, status)
        self._drop_ended()

    def _record(self, index: int, *, last: bool) -> Frame:
        frames = self._active[index].recording.frames
        if not frames or frames[-1].step != self.step:
            rank = last or len(frames) % RANK_EVERY == 0
            responses = rank or len(frames) * sum(self.spec.widths) < RESPONSE_BUDGET
            detail = (
                pictures.Detail()
                if self._bare
                else pictures.Detail(rank or self._replay, rank, responses)
            )
            frames.append(self._evaluator.frame(self.population, index, last=last, detail=detail))
            self.population.peaks[index] = 0
        return frames[-1]

    def _end(self, index: int, status: Status) -> None:
        member = self._active[index]
        if not self._bare:
            member.weights = self._evaluator.state_dict(self.population, index)
        member.recording.status = status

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
        now = self._evaluator.frame(population, index, last=False, detail=pictures.Detail())
        lost = np.isin(now.units["state"], [STATES.index(s) for s in ("dead", "stuck", "dormant")])
        params, *state = (flat[index, None] for flat in (population.params, *population.state))
        weights.revive(population.experiments[index], self.spec, params, state, lost, self.step)
