"""`watch`, and the run that it returns: what is written, what is printed, and faults."""

import atexit
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from actlab.capture.modules import ModuleIndex
from actlab.capture.padding import MaskOf
from actlab.errors import InputError
from actlab.private_torch import untraced
from actlab.probe.optimizers import parameters_of
from actlab.recording import Recording, Setup, Status
from actlab.run import Run
from actlab.settings.task import STEPS
from actlab.store import home
from actlab.tasks.task import Task
from actlab.watching import output
from actlab.watching.watcher import Watcher

MOST_STEPS = 2000  # of a watched run's task

OnFrame = Callable[[int, dict[str, float]], object]

observers: list[Callable[["WatchedRun"], None]] = []  # are told of each new run
_open: dict["WatchedRun", tuple[nn.Module, torch.optim.Optimizer | None]] = {}


def watch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    name: str = "",
    layers: str | Sequence[str] | None = None,
    axes: Mapping[str, int] | None = None,
    mask: MaskOf | None = None,
    steps: int | None = None,
    every: int | None = None,
    on_frame: OnFrame | None = None,
    rerun: bool = True,
    keep: bool = True,
    quiet: bool = False,
) -> "WatchedRun":
    """Record a model while any loop or trainer trains it, until the `with` block or `close()`.

    Steps are those of `optimizer`, or else of whatever first updates the model.
    `layers` keeps only the layers under these module paths, which may hold `*`. `axes` says, by
    such paths, along which axis a layer's units lie. `mask` is given the model's arguments, and is
    true at real positions. `steps` is how many the loop means to take, and `every` how many lie
    between frames. `on_frame` is called with each frame's step and numbers. With `rerun`, the last
    frame runs a few recent batches through the final weights. With `keep`, the starting weights
    and some batches stay in memory for `try_fixes`. `quiet` prints faults only.
    """
    index = ModuleIndex(model, layers, axes, mask)
    if isinstance(optimizer, Sequence):  # the others are found when they step
        optimizer = optimizer[0] if optimizer else None
    optimizer = getattr(optimizer, "optimizer", optimizer)  # inside a framework's wrapper
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InputError(f"optimizer: expected one of torch.optim, not {type(optimizer).__name__}")
    if optimizer and {*map(id, parameters_of(optimizer))}.isdisjoint(map(id, model.parameters())):
        raise InputError(
            "optimizer: it holds none of this model's parameters. Make it after the model has "
            "been built, copied or loaded"
        )
    for argument, count in {"steps": steps, "every": every}.items():
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"{argument}: expected at least 1, not {count!r}")
    for earlier, (own, stepper) in list(_open.items()):  # a notebook's cell, run again
        if own is index.model or (optimizer and stepper is optimizer):
            earlier.close(stopped=True)
    run = WatchedRun(Recording(Setup(steps=steps)), name=name or type(index.model).__name__)
    run.rerun, run.quiet, run.on_frame = rerun, quiet, on_frame
    run.attach(index, optimizer, every, keep=keep)
    return run


class WatchedRun(Run):
    """A run that grows while the user's loop trains. A fault ends the watching, not the loop."""

    rerun, quiet = True, False
    on_frame: OnFrame | None = None
    tentative = False  # whether it is to leave no trace unless the model is trained
    _task: Task | None = None
    _watcher: Watcher | None = None  # dropped on closing, so that the model is not kept alive

    def attach(
        self,
        index: ModuleIndex,
        optimizer: torch.optim.Optimizer | None,
        every: int | None,
        *,
        keep: bool,
    ) -> None:
        """With `keep`, what `task` needs is kept."""
        self._reported: set[str] = set()
        self._failed = self._placed = False
        self._announced = 0  # frames
        self._displays: list[output.Display] = []
        watcher = Watcher(index, optimizer, self.recording, every, self._guard, self._on_frames)
        self._watcher, _open[self] = watcher, (index.model, optimizer)
        self._keeper, self._steps = watcher.keeper, 0
        if not keep:
            self._keeper.give_up("it was watched with `keep=False`")
        for observer in observers:
            observer(self)
        if watcher.alone and not self.tentative:  # otherwise the first step shows which rank writes
            self._place()
        self._guard(watcher.start)()

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return self._watcher.step if self._watcher else int(self.recording.steps.max(initial=0))

    def log(self, **values: float | Tensor) -> None:
        """Add numbers to the next frame: `val_loss`, `val_score`, or any others.

        `loss` replaces the loss that was picked up, and `constant_loss` its baseline.
        """
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                values[name] = value.detach().clone()  # read later: an accelerator need not wait
                continue
            try:
                values[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"{name}: expected a single number") from None
        if self._watcher:
            self._watcher.log(values)

    def close(self, *, stopped: bool = False) -> None:
        """Take the last frame, remove every hook, and print the verdict."""
        if not (watcher := self._watcher):
            return
        try:
            self._guard(watcher.finish, traced=True)(self.rerun, stopped)
            orderly = self.status == "running" and not (stopped or self._failed)
            if orderly and not self.recording.frames:
                watcher.note("No optimizer took a step while it was watched.")
            elif orderly and (gap := watcher.step - 1 - self.recording.frames[-1].step) > 0:
                watcher.note(f"The last {gap} steps were not measured; pass `steps=` to watch.")
        except BaseException:  # Ctrl-C
            stopped = True
            raise
        finally:
            watcher.detach()
            self._steps = watcher.step
            self._watcher = None
            del _open[self]
            self._end("stopped" if stopped or self._failed else "finished", watcher)

    def task(self) -> Task:
        """The model as it started, on the batches that were kept. This ends the watching."""
        self.close()
        if self._task is None:
            steps = self._steps
            if self.status != "finished" or self.recording.setup.steps:  # it was meant to go on
                steps = max(steps, self.recording.setup.steps or STEPS)
            task = Task.of(self._keeper.source())
            self._task = task.replace(steps=min(steps, MOST_STEPS))
        return self._task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(stopped=kind is not None)

    def _ipython_display_(self) -> None:
        self._displays.append(output.Display(self))

    def _on_frames(self, diverged: bool) -> None:
        watcher = self._watcher
        assert watcher is not None
        if watcher.leads and not self._placed:
            self._place()
        if watcher.leads:
            self._announce()
        if diverged:
            watcher.stop()
            self._end("diverged", watcher)
        else:
            self._write(self.flush)

    def _announce(self) -> None:
        """A fault in the user's callback ends nothing, not even the watching."""
        frames, self._announced = (
            self.recording.frames[self._announced :],
            len(self.recording.frames),
        )
        try:
            for frame in frames:
                if self.on_frame:
                    self.on_frame(frame.step, output.scalars(self.recording.setup, frame))
        except Exception as error:
            self._report("on_frame", f"on_frame raised {error!r}.")
        self._redraw()

    def _redraw(self) -> None:
        try:
            for display in self._displays:
                display.update(self)
        except Exception as error:
            self._report("display", f"the display could not be updated: {error!r}.")

    def _place(self) -> None:
        self._placed = True
        self._write(lambda: self.write_to(home.new_folder()))
        if not self._writer:
            self.folder = None
        elif self.folder and not self.quiet:
            output.say(f"Activation Lab is watching {self.name}. {output.commands(self.folder)}")
        if output.in_notebook() and not self.quiet:
            self._ipython_display_()

    def _end(self, status: Status, watcher: Watcher) -> None:
        if self.status == "running":
            self.recording.status = status
            self._write(self.flush)
            self._redraw()
            if not self.quiet and watcher.leads and (self._placed or not self.tentative):
                try:
                    output.say(output.summary(self))
                except Exception as error:
                    self._report("verdict", f"the verdict could not be worked out: {error!r}")

    def _write(self, action: Callable[[], None]) -> None:
        """What a full disk refuses stays in memory, and the next frame tries again."""
        try:
            action()
        except OSError as error:
            reason = error.strerror or error
            self._report("disk", f"cannot write the run ({reason}). It is still kept in memory.")

    def _guard(self, function: Callable, *, traced: bool = False) -> Callable:
        def guarded(*args: Any) -> Any:
            if self._failed:
                return None
            try:
                return function(*args) if traced else untraced(function, *args)
            except Exception as error:
                self._fail(error)
                return None

        return guarded

    def _fail(self, error: Exception) -> None:
        self._failed = True
        if watcher := self._watcher:
            source = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{error!r} in {Path(source.filename).name}, line {source.lineno}"
            watcher.note(f"A fault ended the watching at step {watcher.step}: {fault}.")
            self._report("fault", f"stopped watching at step {watcher.step}: {fault}.")
            watcher.keeper.give_up("a fault ended the watching")
            with suppress(Exception):
                watcher.stop()
                watcher.release()
            self._write(self.flush)

    def _report(self, kind: str, problem: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            output.say(f"Activation Lab: {problem} Training is not affected.")


def is_watched(parameters: set[int]) -> bool:
    """Whether an open run's model holds any of the parameters with these ids."""
    return any(not parameters.isdisjoint(map(id, own.parameters())) for own, _ in _open.values())


@atexit.register
def _close_all() -> None:
    for run in list(_open):
        run.close(stopped=hasattr(sys, "last_value"))  # set by an uncaught exception
