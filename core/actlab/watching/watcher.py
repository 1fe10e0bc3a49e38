"""Fits capture to the user's loop: opens a window when one is due, and closes it into a frame."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from actlab.capture import ModuleIndex
from actlab.capture.passes import Guard
from actlab.private_torch import calls_reported
from actlab.probe import batches, nans
from actlab.probe.checks import LoopChecks
from actlab.probe.firing import Firing
from actlab.probe.optimizers import sentinel_of
from actlab.probe.recorder import Log, Recorder
from actlab.probe.sampler import UNMEASURED, Sampler, is_exported
from actlab.probe.updates import UpdateMeter
from actlab.probe.window import Window
from actlab.recording import Recording
from actlab.watching.keeper import Keeper
from actlab.watching.ranks import Ranks, in_group
from actlab.watching.schedule import Plan, Schedule
from actlab.watching.steps import HandUpdates, SpikeDetector, StepHooks

FIT_EVERY = 16  # windows, after the eighth


class Watcher:
    """Appends frames to a recording, and calls `on_frames` with whether training has diverged."""

    def __init__(
        self,
        index: ModuleIndex,
        optimizer: torch.optim.Optimizer | None,
        recording: Recording,
        every: int | None,
        guard: Guard,
        on_frames: Callable[[bool], None],
    ) -> None:
        self._index, self._on_frames = index, on_frames
        self._checks = LoopChecks(index, optimizer)
        self._after = guard(self._after_step)
        self._steps = StepHooks(
            index.model,
            optimizer,
            guard(self._before_step),
            self._after_or_stop,
            self._checks.on_other_step,
        )
        self.keeper = Keeper(index)
        self._sampler = Sampler(
            index, guard, self._checks, self._before_update, self._after_backward, self.keeper.keep
        )
        self._recorder, self._log = Recorder(recording, index), Log()
        self._updates, self._by_hand = UpdateMeter(), HandUpdates()
        self._firing = Firing()
        self._look_for_update = guard(self._notice_update)
        self._keep_only = guard(partial(self._sampler.open, UNMEASURED))
        self._keep_inputs = guard(self._firing.keep)
        self._ranks = Ranks() if in_group() else None
        if self._ranks:
            self.keeper.give_up("it was trained in several processes")
        self._spikes: SpikeDetector | None = None
        self._schedule = Schedule(recording.setup.steps, every)
        self._baselines: dict[str, float] = {}
        self._weights: list[str] = []  # the names of those in the latest window
        self._call: tuple[tuple, dict] | None = None  # what the model was last given to train on
        self._undo = ExitStack()
        self._stopped = self._traced_nan = False
        self._recorder.update(watched=True)
        self.note(*index.scripted())

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return self._steps.count

    @property
    def alone(self) -> bool:
        """Whether it is known that no other rank watches the same training."""
        return self._ranks is None

    @property
    def leads(self) -> bool:
        """Whether this rank is the one that writes and prints."""
        return self._ranks is None or self._ranks.leads

    def note(self, *sentences: str) -> None:
        """Name something that could not be observed."""
        self._recorder.note(*sentences)

    def log(self, values: dict[str, float | Tensor]) -> None:
        self._log.add(values, in_step=self._sampler.in_step)

    def start(self) -> None:
        self._undo.callback(self._steps.detach)
        self._steps.attach()
        self._undo.enter_context(calls_reported(self._index.model, self._on_call))
        self._prepare_step()

    def stop(self) -> None:
        """Measure nothing more. Unlike `detach`, this is safe inside a step."""
        self._sampler.close()
        if not self._stopped:
            self._stopped, self._call = True, None
            self._steps.wake_at, self._steps.sampled, self._steps.sentinel = 0, False, None
            self._sampler.recent.clear()
            self._firing.inputs.clear()
            if self._ranks:
                self._ranks.leave()

    def detach(self) -> None:
        self.stop()
        self.keeper.close()
        self._undo.close()

    def release(self) -> None:
        """Turn the windows that are held into frames."""
        if self._recorder.held:
            checks = self._checks
            self._recorder.describe(checks, self._sampler.loss, self.step, self._updates.moved)
            if checks.shared:
                self.keeper.give_up("several optimizers train it")
            if checks.objective in ("adversarial", "reinforcement") and self._steps.optimizer:
                self.keeper.give_up(
                    f"in {checks.objective} training, its own answers make its data"
                )
            if optimizer := self._steps.optimizer:
                self._recorder.update(optimizer=type(optimizer).__name__.lower())
            self._on_frames(self._recorder.release())

    def finish(self, rerun: bool, abrupt: bool) -> None:
        """Take the last frame: on the final weights if possible, or else of the open window."""
        if not (self._stopped or self._steps.optimizer):
            self._look_for_update()
        if self._stopped:
            return
        self._sampler.close()
        self._index.refresh()
        self._updates.finish()
        if not (abrupt and self._ranks):  # the other ranks may never come
            if window := self._last_window(rerun and not abrupt):
                if rerun and not abrupt and self.alone:
                    calls = self._firing.calls(self._index.model)
                    self._firing.count(window, self._sampler.unscored(calls))
                self._close_window(window, self.step, last=True)
            elif self._recorder.held:
                self._log.give(self._recorder.held[-1])
        self.release()

    def _last_window(self, rerun: bool) -> Window | None:
        unfinished = self._sampler.take()
        broken = not nans.all_finite(self._named(self._weights).values())
        if nans.in_inputs(self._call):  # the loop has seen the NaN, and stopped before a step
            self._trace_nan()
        window = self._sampler.rerun() if rerun and not unfinished.diverged else None
        if window and self._steps.overwritten and self._sampler.got_worse(window):
            self.note("Other weights were loaded after the last step; they are not judged.")
            window = None
        if window is None and unfinished.batches:
            return unfinished
        if window is None and broken:
            window = Window(batches=1)
            window.task.add({"loss": math.nan})
        return window

    def _on_call(self, args: tuple, kwargs: dict) -> None:
        if torch.is_grad_enabled() and not (self._stopped or is_exported()):
            if self._steps.optimizer is None:
                self._look_for_update()
            self._call = args, kwargs
            if self._firing.sparse:
                self._keep_inputs(args, kwargs)

    def _after_backward(self) -> None:
        if self._steps.optimizer is None:
            self._by_hand.choose(self._index.model)

    def _notice_update(self) -> None:
        if self._by_hand.moved():
            self._steps.step_by_hand()

    def _before_update(self) -> None:
        """At a step's first gradient. By then every optimizer has made the previous update."""
        if self._updates.step != self.step:
            self._updates.finish()
            self._updates.step = self.step
            if self._schedule.precedes_frame(self.step):
                self._updates.start(self._named(self._weights) or self._sampler.weights_in_use())

    def _before_step(self, closure: bool) -> None:
        sampler = self._sampler
        sampler.reset()
        if sampler.is_open:
            sampler.in_closure = closure
            self._before_update()
            if not closure:
                sampler.check_step()
        if not self.step:
            self._steps.sentinel = sentinel_of(self._steps.optimizer)
        if self._steps.optimizer:
            self.keeper.note_optimizer(self._steps.optimizer, self._steps.setting("lr"))
        if not self._steps.finite:
            self._trace_nan()

    def _trace_nan(self) -> None:
        if not self._traced_nan:
            self._traced_nan, self._steps.sentinel = True, None
            if seen := nans.trace(self._index, self._call, self._sampler.recent, self.step):
                self._checks.add(seen)
            if self._spikes:
                self._steps.wake_at = self._spikes.due = self.step + 1

    def _after_or_stop(self) -> None:
        if self._stopped:
            self._sampler.close()  # the function mode cannot be removed from inside a fault in it
        else:
            self._after()
        if self._stopped and self.keeper.wants_every_step:  # it has diverged, and the loop goes on
            self._sampler.step = self.step
            self._keep_only()

    def _after_step(self) -> None:
        sampler, spikes, step, plan = self._sampler, self._spikes, self.step, self._schedule.plan
        spiked = False
        if spikes and step >= spikes.due:
            spiked = spikes.spiked(step)
            if spikes.jumped:
                self._schedule.note_change(step)
        self._log.end_step()
        if self._recorder.held and self._recorder.is_settled(step):
            self.release()
        if sampler.is_open:
            if sampler.in_closure:
                sampler.in_closure = False
                sampler.check_step()
            sampler.end_step()
            if step > plan.due:
                self._close_window(sampler.take(), step - 1)
        if spiked and self._schedule.plan.due > step:
            self._schedule.plan = Plan(step, step)
            if self._updates.step != step - 1:
                self._updates.clear()
        if not self._stopped:
            self._prepare_step()

    def _prepare_step(self) -> None:
        sampler, steps = self._sampler, self._steps
        # Compiled code runs eagerly in a step that is followed.
        wanted = UNMEASURED if self.keeper.wants_every_step and not sampler.compiled else None
        if detail := self._schedule.detail(self.step) or wanted:
            continues = sampler.is_open and sampler.detail.layers
            if self.step == 1 or (detail.layers and not continues):  # it may have grown meanwhile
                self._index.refresh()
            sampler.step = self.step
            sampler.open(detail)
        elif sampler.is_open:
            sampler.close()
        steps.sampled = sampler.is_open
        steps.wake_at = 0 if detail or self._recorder.held else self._schedule.next_sampled
        if self._spikes:
            steps.wake_at = min(steps.wake_at, self._spikes.due)

    def _close_window(self, window: Window, step: int, *, last: bool = False) -> None:
        window.step = step
        window.by_weight["update_ratio"] = self._updates.ratios
        plan = self._schedule.next_plan(step, window.rows)
        count, sampler = self._schedule.windows, self._sampler
        fit = last or count == 8 or count % FIT_EVERY == 0
        if sampler.recent and (fit or count & (count - 1) == 0):  # ever more rarely
            self._baselines = batches.describe(sampler.recent, sampler.loss, fit=fit)
        settings = {name: self._steps.setting(name) for name in ("lr", "weight_decay")}
        window.task.add(self._baselines | settings)
        if window.diverged:
            self._trace_nan()
        if window.batches:
            self._weights = window.weights
            trained = [w for w in self._named(self._weights).values() if w.requires_grad]
            if trained and not self._spikes:
                self._spikes = SpikeDetector(trained[-1])
        else:
            window.unobserved["No training pass through the model was seen before a step."] = None
        if self._ranks and count == 1:
            if sampler.distributed:
                self._ranks.gather()
            else:
                self._ranks = None  # each process trains a model of its own
        if self._ranks:
            window, plan = self._ranks.share(window, plan)
        self._schedule.plan = plan
        self._firing.judge(window, last=last)
        self._log.give(window, everything=last)
        self._recorder.held.append(window)

    def _named(self, names: list[str]) -> dict[str, Tensor]:
        weights = self._index.weights
        return {name: weights[name] for name in names if name in weights}
