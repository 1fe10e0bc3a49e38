"""Follows the optimizer's steps: opens a window when one is due, and hands on what it held."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from actlab.watching import schedule
from actlab.watching.anatomy import Anatomy
from actlab.watching.passes import Detail, Guard
from actlab.watching.ranks import Ranks, in_group
from actlab.watching.sampler import Sampler
from actlab.watching.schedule import Plan
from actlab.watching.updates import Snapshot, Tripwire
from actlab.watching.window import Window

RANK_EVERY = 32  # frames
LASTING = {"loss", "constant_loss", "linear_loss"}  # once logged, they stand in every frame
SETTLING_STEPS, SETTLING_SECONDS = 8, 5.0  # the first frames wait, until every layer has run


class Watcher:
    """`deliver` is given finished windows one step late, as a loss may be logged after the step."""

    def __init__(
        self,
        anatomy: Anatomy,
        optimizer: torch.optim.Optimizer,
        planned: int | None,
        guard: Guard,
        deliver: Callable[[list[Window]], None],
    ) -> None:
        self.step = 0  # how many updates have been made
        self.measured = -1  # the step of the latest window
        self.ranks = Ranks() if in_group() else None
        self.sampler = Sampler(anatomy, guard)
        self._anatomy, self._optimizer, self._planned = anatomy, optimizer, planned
        self._deliver = deliver
        self._plan, self._open, self._windows = Plan(0, 0), False, 0
        self._held: list[Window] = []
        self._logged: dict[str, float | Tensor] = {}
        self._fresh: set[str] = set()  # the names logged since the latest window
        self._unlogged: Window | None = None  # one that still waits for its step's logged loss
        self._loss_in_step = False  # whether the loop logs its loss before the update
        self._task: dict[str, float] = {}
        self._weights: list[str] = []
        self._snapshot: Snapshot | None = None
        self._ratios: dict[str, float] = {}
        self._tripwire: Tripwire | None = None
        self._started, self._stopped = time.monotonic(), False
        self._quiet_until = 0  # nothing but the tripwire needs attention before this step
        # A compiled training step must not trace the hooks.
        self._before = torch.compiler.disable(guard(self._before_step))
        self._after = torch.compiler.disable(guard(self._after_step))
        self._untraced = torch.compiler.disable(self._post_hook)
        self._untap = torch.compiler.disable(self.sampler.observer.close)
        self._hooks: dict[str, RemovableHandle] = {}

    def start(self) -> None:
        self._hooks["after"] = self._optimizer.register_step_post_hook(self._post_hook)
        self._arm()

    def stop(self) -> None:
        """Safe inside a step, during which torch iterates over the hooks that `detach` removes."""
        if not self._stopped:
            self._stopped = True
            self.sampler.observer.close()
            self.sampler.kept.clear()
            if self.ranks:
                self.ranks.leave()

    def detach(self) -> None:
        self.stop()
        self.sampler.observer.close()
        for handle in self._hooks.values():
            handle.remove()

    def log(self, values: dict[str, float | Tensor]) -> None:
        self._logged |= values
        self._fresh |= values.keys()
        if "loss" in values:
            self._loss_in_step = self.sampler.in_step
            if self._unlogged and not self._loss_in_step:
                self._unlogged.overall["loss"], self._unlogged = float(values["loss"]), None

    def _post_hook(self, *_: Any) -> None:
        """Most steps end here, so it is spared the cost of `torch.compiler.disable`."""
        if is_dynamo_compiling():
            self._untraced()
            return
        if getattr(self._optimizer, "found_inf", False):
            return  # a fused optimizer is called even when GradScaler skips the step
        self.step += 1
        if self._stopped:
            self._untap()  # the mode cannot be removed from inside a fault in it
        elif self.step >= self._quiet_until or (self._tripwire and self.step >= self._tripwire.due):
            self._after()

    def _before_step(self, *_: Any) -> None:
        self.sampler.observer.rest()
        if self.step + 1 in (self._plan.due, self._planned) or self.step < schedule.EVERY_STEP:
            names, weights = self.sampler.window.weights or self._weights, self._anatomy.weights
            self._snapshot = Snapshot({name: weights[name] for name in names if name in weights})

    def _after_step(self) -> None:
        wire = self._tripwire
        tripped = bool(wire and self.step >= wire.due and wire.tripped(self.step))
        if self.step < self._quiet_until and not tripped:
            return
        self._unlogged = None
        settled = self.step > SETTLING_STEPS or time.monotonic() - self._started > SETTLING_SECONDS
        if self._held and settled:
            self.release()
        if self._open and not self._stopped:
            self.sampler.end_step()
            if self.step > self._plan.due:
                self._close_window(self.sampler.take(), self.step - 1)
                self._unlogged = None if self._loss_in_step else self._held[-1]
        if self._snapshot:
            self._ratios, self._snapshot = self._snapshot.ratios(), None
        if tripped and self._plan.due > self.step:
            self._plan, self._ratios = Plan(self.step, self.step), {}
        if not self._stopped:
            self._arm()

    def _arm(self) -> None:
        observer, was_open = self.sampler.observer, self._open
        self._open = self.step >= self._plan.start
        self._quiet_until = 0 if self._held else min(self._plan.start, self._plan.due - 1)
        if self.step < self._quiet_until and "before" in self._hooks:
            self._hooks.pop("before").remove()
        elif self.step >= self._quiet_until and "before" not in self._hooks:
            self._hooks["before"] = self._optimizer.register_step_pre_hook(self._before)
        if not self._open:
            observer.close()
            return
        if not was_open:
            self._anatomy.survey()
        due = self.step >= self._plan.due
        observer.detail = Detail(gradients=due, rank=due and self._windows % RANK_EVERY == 0)
        observer.taps.open()

    def _close_window(self, window: Window, step: int, *, last: bool = False) -> None:
        window.step = self.measured = step
        window.by_weight["update_ratio"] = self._ratios
        count = self._windows = self._windows + 1
        if last or count & (count - 1) == 0 or count % 32 == 0:  # ever more rarely
            self._task = self.sampler.describe_task(window)
        window.overall |= self._task | {"lr": float(self._optimizer.param_groups[0].get("lr", 0))}
        if window.batches:
            self._weights = window.weights
            self._choose_tripwire(window)
        else:
            window.unobserved["No training pass through the model was seen before a step."] = None
        rows = window.rows / max(1, step - self._plan.start + 1)
        plan = schedule.after(step, rows, time.monotonic() - self._started, self._planned)
        if self.ranks and count == 1:
            if self.sampler.observer.distributed:
                self.ranks.gather()
            else:
                self.ranks = None  # each process trains a model of its own
        window, self._plan = self.ranks.share(window, plan) if self.ranks else (window, plan)
        lasting = self._logged if last else LASTING & self._logged.keys()
        window.overall |= {name: float(self._logged[name]) for name in {*self._fresh, *lasting}}
        self._fresh = set()
        self._held.append(window)

    def _choose_tripwire(self, window: Window) -> None:
        if not self._tripwire:
            weights = [self._anatomy.weights.get(name) for name in reversed(window.weights)]
            trained = [w for w in weights if w is not None and w.requires_grad]
            self._tripwire = Tripwire(trained[0]) if trained else None

    def release(self) -> None:
        held, self._held = self._held, []
        if held:
            self._deliver(held)

    def finish(self, rerun: bool, abrupt: bool) -> None:
        """Take the last frame: on the final weights if possible, or else of the open window."""
        if self._stopped:
            return
        self.sampler.end_step()
        self.sampler.observer.close()
        self._anatomy.survey()
        unfinished = self.sampler.take()
        if abrupt and self.ranks:  # the other ranks may never come
            self.release()
            return
        window = self.sampler.rerun() if rerun and not (abrupt or unfinished.diverged) else None
        if window is None and unfinished.batches:
            window = unfinished
        weights = [self._anatomy.weights.get(name) for name in self._weights]
        if window is None and not all(w is None or w.isfinite().all() for w in weights):
            window = Window(batches=1, loss_sum=math.nan)
        if window:
            self._close_window(window, self.step, last=True)
        elif self._held:
            self._held[-1].overall |= {name: float(self._logged[name]) for name in self._fresh}
        self.release()
