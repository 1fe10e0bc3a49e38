"""`watch`, and the run that it returns: what is written, what is printed, and faults."""

import atexit
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from actlab.errors import InputError
from actlab.recording import Recording, Setup, Status
from actlab.runs import home
from actlab.runs.run import Run
from actlab.watching import messages
from actlab.watching.anatomy import Anatomy
from actlab.watching.isolation import unheard
from actlab.watching.recorder import Recorder
from actlab.watching.watcher import Watcher
from actlab.watching.window import Window

_open: dict[torch.optim.Optimizer, "WatchedRun"] = {}


def watch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    name: str = "",
    layers: str | Sequence[str] | None = None,
    axes: Mapping[str, int] | None = None,
    steps: int | None = None,
    rerun: bool = True,
    quiet: bool = False,
) -> "WatchedRun":
    """Record a model while the caller's own loop trains it, until the `with` block or `close()`.

    `layers` keeps only the layers under these module paths, which may hold `*`. `axes` says, by
    such paths, along which axis a layer's units lie. `steps` is how many the loop means to take.
    With `rerun`, the last frame runs a few recent batches through the final weights. `quiet` prints
    faults only.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model: expected a torch.nn.Module, not {type(model).__name__}")
    optimizer = getattr(optimizer, "optimizer", optimizer)  # inside a framework's wrapper
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer: expected one of torch.optim, not {type(optimizer).__name__}")
    stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    if not any(id(tensor) in stepped for tensor in model.parameters()):
        raise InputError("optimizer: it holds none of this model's parameters")
    if steps is not None and steps < 1:
        raise InputError(f"steps: expected at least 1, not {steps}")
    anatomy = Anatomy(model, [layers] if isinstance(layers, str) else layers, axes or {})
    if earlier := _open.get(optimizer):  # a notebook's cell, interrupted and run again
        earlier.close(stopped=True)
    return WatchedRun(anatomy, optimizer, name=name, steps=steps, rerun=rerun, quiet=quiet)


class WatchedRun(Run):
    def __init__(
        self,
        anatomy: Anatomy,
        optimizer: torch.optim.Optimizer,
        *,
        name: str,
        steps: int | None,
        rerun: bool,
        quiet: bool,
    ) -> None:
        super().__init__(Recording(Setup(steps=steps)), name=name or type(anatomy.model).__name__)
        self._rerun, self._quiet = rerun, quiet
        self._reported: set[str] = set()
        self._failed = self._placed = False
        recorder = Recorder(self.recording, anatomy)
        recorder.note(*anatomy.scripted())
        watcher = Watcher(anatomy, optimizer, steps, self._guard, self._deliver)
        # Dropped on closing, so that a finished run does not keep the model alive.
        self._live: tuple[Watcher, Recorder, torch.optim.Optimizer] | None
        self._live = watcher, recorder, optimizer
        _open[optimizer] = self
        if not watcher.ranks:  # otherwise the first step shows which rank writes
            self._place()
        self._guard(watcher.start)()

    def log(self, **values: float | Tensor) -> None:
        """Add numbers to the next frame: `val_loss`, `val_score`, or any others.

        `loss` replaces the loss that was picked up, and `constant_loss` its yardstick.
        """
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                values[name] = value.detach().clone()  # read later: an accelerator need not wait
                continue
            try:
                values[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"{name}: expected a single number") from None
        if self._live:
            self._live[0].log(values)

    def close(self, *, stopped: bool = False) -> None:
        """Take the last frame, remove every hook, and print the verdict."""
        if not self._live:
            return
        watcher, recorder, optimizer = self._live
        try:
            self._guard(watcher.finish, heard=True)(self._rerun, stopped)
            orderly = self.status == "running" and not (stopped or self._failed)
            if orderly and not self.recording.frames:
                recorder.note("The optimizer took no step while it was watched.")
            elif orderly and (gap := watcher.step - 1 - watcher.measured) > 0:
                recorder.note(f"The last {gap} steps were not measured; pass `steps=` to watch.")
        except BaseException:  # Ctrl-C
            stopped = True
            raise
        finally:
            watcher.detach()
            self._live = None
            del _open[optimizer]
            self._end("stopped" if stopped or self._failed else "finished", watcher)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(stopped=kind is not None)

    def _deliver(self, windows: list[Window]) -> None:
        assert self._live is not None
        watcher, recorder, _ = self._live
        broken = next((index for index, window in enumerate(windows) if window.diverged), None)
        recorder.record(windows if broken is None else windows[: broken + 1])
        if not self._placed and (not watcher.ranks or watcher.ranks.leads):
            self._place()
        if broken is None:
            self._write(self.flush)
        else:
            watcher.stop()
            self._end("diverged", watcher)

    def _place(self) -> None:
        self._placed = True
        self._write(lambda: self.write_to(home.new_folder()))
        if not self._writer:
            self.folder = None
        elif self.folder and not self._quiet:
            messages.say(messages.where(self.name, self.folder))

    def _end(self, status: Status, watcher: Watcher) -> None:
        if self.status == "running":
            self.recording.status = status
            self._write(self.flush)
            if not self._quiet and (not watcher.ranks or watcher.ranks.leads):
                try:
                    messages.say(messages.summary(self))
                except Exception as error:
                    self._report("verdict", f"the verdict could not be worked out: {error!r}")

    def _write(self, action: Callable[[], None]) -> None:
        """What a full disk refuses stays in memory, and the next frame tries again."""
        try:
            action()
        except OSError as error:
            reason = error.strerror or error
            self._report("disk", f"cannot write the run ({reason}). It is still kept in memory.")

    def _guard(self, function: Callable, *, heard: bool = False) -> Callable:
        """A fault ends the watching, and never the training."""

        def guarded(*args: Any) -> Any:
            if self._failed:
                return None
            try:
                return function(*args) if heard else unheard(function, *args)
            except Exception as error:
                self._fail(error)
                return None

        return guarded

    def _fail(self, error: Exception) -> None:
        self._failed = True
        if self._live:
            watcher, recorder, _ = self._live
            source = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{error!r} in {Path(source.filename).name}, line {source.lineno}"
            recorder.note(f"A fault ended the watching at step {watcher.step}: {fault}.")
            self._report("fault", f"stopped watching at step {watcher.step}: {fault}.")
            with suppress(Exception):
                watcher.stop()
                watcher.release()
            self._write(self.flush)

    def _report(self, kind: str, problem: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            messages.say(f"Activation Lab: {problem} Training is not affected.")


@atexit.register
def _close_all() -> None:
    for run in list(_open.values()):
        run.close(stopped=hasattr(sys, "last_value"))  # set by an uncaught exception
