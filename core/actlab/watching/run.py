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

from actlab.capture.modules import ModuleIndex
from actlab.diagnose import STATES
from actlab.errors import InputError, printable
from actlab.private_torch import untraced
from actlab.recording import Recording, Setup, Status
from actlab.run import Run
from actlab.store import home
from actlab.watching.steps import parameters_of
from actlab.watching.watcher import Watcher

SHOWN_LAYERS, SHOWN_UNITS = 8, 12

_open: dict["WatchedRun", torch.optim.Optimizer] = {}


def watch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    name: str = "",
    layers: str | Sequence[str] | None = None,
    axes: Mapping[str, int] | None = None,
    steps: int | None = None,
    rerun: bool = True,
    quiet: bool = False,
) -> "WatchedRun":
    """Record a model while the caller's own loop trains it, until the `with` block or `close()`.

    Steps are those of `optimizer`, or of the first of several.
    `layers` keeps only the layers under these module paths, which may hold `*`. `axes` says, by
    such paths, along which axis a layer's units lie. `steps` is how many the loop means to take.
    With `rerun`, the last frame runs a few recent batches through the final weights. `quiet` prints
    faults only.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model: expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(optimizer, Sequence) and optimizer:  # the others are found when they step
        optimizer = optimizer[0]
    optimizer = getattr(optimizer, "optimizer", optimizer)  # inside a framework's wrapper
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer: expected one of torch.optim, not {type(optimizer).__name__}")
    if {*map(id, parameters_of(optimizer))}.isdisjoint(map(id, model.parameters())):
        raise InputError(
            "optimizer: it holds none of this model's parameters. Make it after the model has "
            "been built, copied or loaded"
        )
    if steps is not None and steps < 1:
        raise InputError(f"steps: expected at least 1, not {steps}")
    index = ModuleIndex(model, [layers] if isinstance(layers, str) else layers, axes)
    for earlier in [run for run, own in _open.items() if own is optimizer]:
        earlier.close(stopped=True)  # a notebook's cell, interrupted and run again
    return WatchedRun(index, optimizer, name=name, steps=steps, rerun=rerun, quiet=quiet)


class WatchedRun(Run):
    """A run that grows while the user's loop trains. A fault ends the watching, not the loop."""

    def __init__(
        self,
        index: ModuleIndex,
        optimizer: torch.optim.Optimizer,
        *,
        name: str,
        steps: int | None,
        rerun: bool,
        quiet: bool,
    ) -> None:
        super().__init__(Recording(Setup(steps=steps)), name=name or type(index.model).__name__)
        self._rerun, self._quiet = rerun, quiet
        self._reported: set[str] = set()
        self._failed = self._placed = False
        watcher = Watcher(index, optimizer, self.recording, self._guard, self._on_frames)
        # Dropped on closing, so that a finished run does not keep the model alive.
        self._watcher: Watcher | None = watcher
        _open[self] = optimizer
        if watcher.alone:  # otherwise the first step shows which rank writes
            self._place()
        self._guard(watcher.start)()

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
            self._guard(watcher.finish, traced=True)(self._rerun, stopped)
            orderly = self.status == "running" and not (stopped or self._failed)
            if orderly and not self.recording.frames:
                watcher.note("The optimizer took no step while it was watched.")
            elif orderly and (gap := watcher.step - 1 - self.recording.frames[-1].step) > 0:
                watcher.note(f"The last {gap} steps were not measured; pass `steps=` to watch.")
        except BaseException:  # Ctrl-C
            stopped = True
            raise
        finally:
            watcher.detach()
            self._watcher = None
            del _open[self]
            self._end("stopped" if stopped or self._failed else "finished", watcher)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(stopped=kind is not None)

    def _on_frames(self, diverged: bool) -> None:
        watcher = self._watcher
        assert watcher is not None
        if watcher.leads and not self._placed:
            self._place()
        if diverged:
            watcher.stop()
            self._end("diverged", watcher)
        else:
            self._write(self.flush)

    def _place(self) -> None:
        self._placed = True
        self._write(lambda: self.write_to(home.new_folder()))
        if not self._writer:
            self.folder = None
        elif self.folder and not self._quiet:
            _say(f"Activation Lab is watching {self.name}. {_commands(self.folder)}")

    def _end(self, status: Status, watcher: Watcher) -> None:
        if self.status == "running":
            self.recording.status = status
            self._write(self.flush)
            if not self._quiet and watcher.leads:
                try:
                    _say(_summary(self))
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
            with suppress(Exception):
                watcher.stop()
                watcher.release()
            self._write(self.flush)

    def _report(self, kind: str, problem: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            _say(f"Activation Lab: {problem} Training is not affected.")


@atexit.register
def _close_all() -> None:
    for run in list(_open):
        run.close(stopped=hasattr(sys, "last_value"))  # set by an uncaught exception


def _say(text: str) -> None:
    """To stderr, clear of the user's results."""
    with suppress(OSError, ValueError):  # a closed pipe is no reason to end training
        print(printable(text), file=sys.stderr, flush=True)


def _summary(run: Run) -> str:
    diagnosis = run.diagnosis
    lines = [f"Activation Lab: {STATES[diagnosis.state]}. {diagnosis.summary}"]
    for finding in diagnosis.findings:
        lines.append(f"  {finding.severity}: {finding.message}")
        if finding.advice:
            lines.append(f"    Advice (untried): {finding.advice}")
    dead = [(layer, units) for layer, units in run.dead_units.items() if units]
    for layer, units in dead[:SHOWN_LAYERS]:
        more = f" and {len(units) - SHOWN_UNITS} more" * (len(units) > SHOWN_UNITS)
        lines.append(f"  Dead in {layer}: {', '.join(map(str, units[:SHOWN_UNITS]))}{more}")
    if len(dead) > SHOWN_LAYERS:
        lines.append(f"  run.dead_units lists those of all {len(dead)} layers.")
    lines += [f"  Not observed: {sentence}" for sentence in run.recording.setup.unobserved]
    if run.folder:
        lines.append(f"  {_commands(run.folder)}")
    return "\n".join(lines)


def _commands(folder: Path) -> str:
    return f"To see it, run `actlab` and open the Runs page, or `actlab report {folder.name}`."
