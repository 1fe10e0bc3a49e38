"""The training loop: steps, frames, events and divergence, for one population."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from actlab.engine import pictures, weights
from actlab.engine.evaluator import Evaluator
from actlab.engine.kernels import flushing_denormals, one_thread
from actlab.engine.modules import curve_of
from actlab.engine.population import Population
from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.recording import STATES, Frame, Layer, Mark, Recording, Setup, Status
from actlab.settings.experiment import MAX_EVENTS, Event, Experiment
from actlab.settings.schedule import default_frames, frame_steps

RANK_EVERY = 10  # frames
RESPONSE_BUDGET = 100_000  # units × frames with responses in every frame; then in every tenth
AFTER_EVENT = (0, 1, 2, 4, 8, 16)  # a change in mid-run acts as fast as a bad start


@dataclass(eq=False)
class Member:
    """One network of a population, with what has been recorded of it."""

    experiment: Experiment
    recording: Recording
    weights: dict[str, np.ndarray] | None = None  # once it has ended
    revive_every: int = 0
    revive_from: int = 0


class Training:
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
        self._schedule = frame_steps(spec.steps, max(2, frames or default_frames(spec.steps)))
        with one_thread():
            self.members = [Member(e, Recording(self._setup(e))) for e in experiments]
            self.population = Population(spec, experiments, dtype)
            self._evaluator = Evaluator(spec, self.population.params)
        self._active = list(self.members)  # in the population's order

    @property
    def step(self) -> int:
        return self.population.step

    @property
    def done(self) -> bool:
        return not self._active

    @property
    def next_stop(self) -> int:
        """The next step at which a frame or an event is due."""
        stops = [self.spec.steps, *self._schedule[bisect_right(self._schedule, self.step) :][:1]]
        for member in self._active:
            stops += [step for step in _event_frames(member) if step > self.step]
            if every := member.revive_every:
                stops.append(self.step + every - (self.step - member.revive_from) % every)
        return min(stops)

    def advance(
        self, *, steps: int | None = None, seconds: float = math.inf, frame: bool = False
    ) -> None:
        """Train to the next frame, or for `steps` or `seconds` if sooner. The first call only takes
        the frame of step 0. With `frame`, one is taken wherever training stops."""
        if self.done:
            return
        with one_thread():
            # Events are applied only right before a step, and so exactly once.
            if self._active[0].recording.frames and (steps is None or steps > 0):
                self._apply_events()
                stop = self.next_stop if steps is None else min(self.next_stop, self.step + steps)
                self._train(stop, time.monotonic() + seconds)
            self._measure(frame)

    def add_event(self, event: Event) -> None:
        """Add to every member an event that is not in the past."""
        if event.step < self.step:
            raise InputError(f"events: step {event.step} is over; this run is at step {self.step}")
        for member in self._active:
            member.experiment = member.experiment.with_event(event)

    def weights(self, member: Member) -> dict[str, np.ndarray] | None:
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

    def _measure(self, wanted: bool) -> None:
        last = self.step == self.spec.steps
        for index, member in enumerate(self._active):
            if wanted or self.step in self._schedule or self.step in _event_frames(member):
                overall = self._record(index, last=last).overall
                if math.isnan(overall["loss"] + overall["output_peak"]):
                    self._end(index, "diverged")
                elif last:
                    self._end(index, "finished")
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

    def _apply_events(self) -> None:
        for index, member in enumerate(self._active):
            events = [event for event in member.experiment.events if event.step == self.step]
            for event in events:
                if event.lr is not None:
                    self.population.set_lr(index, event.lr)
                if event.revive_every is not None:
                    member.revive_every, member.revive_from = event.revive_every, self.step
            every, since = member.revive_every, self.step - member.revive_from
            revive = any(event.revive for event in events) or (every and since % every == 0)
            if revive:
                self._revive(index)
            setup = member.recording.setup
            if events or (revive and len(setup.marks) < MAX_EVENTS):
                mark = Mark(step=self.step, label=", ".join(event.label for event in events))
                member.recording.setup = setup.model_copy(update={"marks": (*setup.marks, mark)})

    def _revive(self, index: int) -> None:
        population = self.population
        now = self._evaluator.frame(population, index, last=False, detail=pictures.Detail())
        lost = np.isin(now.units["state"], [STATES.index(s) for s in ("dead", "stuck", "dormant")])
        params, *state = (flat[index, None] for flat in (population.params, *population.state))
        weights.revive(population.experiments[index], self.spec, params, state, lost, self.step)


def _event_frames(member: Member) -> list[int]:
    return [e.step + after for e in member.experiment.events for after in AFTER_EVENT]
