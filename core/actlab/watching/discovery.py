"""Watches each model that a script trains, without being told of any."""

import gc
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from actlab.capture import ModuleIndex
from actlab.probe.optimizers import parameters_of
from actlab.recording import Recording
from actlab.watching import output
from actlab.watching.run import WatchedRun, is_watched, observers

MOST_RUNS = 20  # of one script; beyond that it is a search, or trains a copy in every step


class Discovery:
    """Is told of each new optimizer, and of a backward pass that comes before any."""

    def __init__(
        self, script: str, layers: list[str] | None, every: int | None, fix: bool = False
    ) -> None:
        self._script, self._layers, self._every = Path(script).name, layers, every
        self._process = os.getpid()
        self._known = False  # whether a model was being watched already
        self.runs: list[WatchedRun] = []
        self._fix, self._over = fix, False
        self._all = deque[WatchedRun](maxlen=MOST_RUNS)  # the script's own among them
        if fix:
            observers.append(self._all.append)

    def trained(self) -> list[WatchedRun]:
        """Once the script has ended."""
        for run in self._all if os.getpid() == self._process else ():
            run.close()
        return [run for run in self._all if run.recording.frames and self._over]

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._watch(parameters_of(optimizer))

    def on_backward(self) -> None:
        self._watch(
            own for own in gc.get_objects() if _is(own, nn.Parameter) and own.grad is not None
        )

    def finish(self, *, stopped: bool) -> None:
        if os.getpid() != self._process:
            return
        self._over = True
        # The script may have called `watch` itself.
        replaced = self._known or any(run.status != "running" for run in self.runs)
        for run in self.runs:
            run.close(stopped=stopped)
        if not (any(run.recording.frames for run in self.runs) or replaced):
            output.say(f"Activation Lab saw no torch.nn.Module being trained in {self._script}.")

    def _watch(self, parameters: Iterable[Tensor]) -> None:
        if os.getpid() != self._process or self._over or len(self.runs) >= MOST_RUNS:
            return
        held = [*map(id, parameters)]
        for run in self.runs:
            if run.status != "running":  # it has diverged, and the script starts again
                run.close()
        if is_watched({*held}):
            self._known = True
            return
        if not (models := _models(held)):
            return
        for run in self.runs:
            if run.step:  # its training is over, and it must not keep its model alive
                run.close()
        name = " + ".join(dict.fromkeys(type(model).__name__ for model in models))
        run = WatchedRun(Recording(), name=f"{self._script}: {name}")
        run.tentative = True
        run.attach(ModuleIndex(_as_one(models), self._layers), None, self._every, keep=self._fix)
        self.runs.append(run)
        if len(self.runs) >= MOST_RUNS:
            output.say(f"Activation Lab watches only the first {MOST_RUNS} models of a script.")


def _as_one(models: list[nn.Module]) -> nn.Module:
    """Parts that one optimizer trains, such as an encoder and a decoder, share one loss."""
    kinds = [type(model).__name__ for model in models]
    names = (f"{kind}_{n}" if kinds.count(kind) > 1 else kind for n, kind in enumerate(kinds, 1))
    return models[0] if len(models) == 1 else nn.ModuleDict(dict(zip(names, models, strict=True)))


def _is(value: object, kind: type) -> bool:
    """`isinstance` would ask lazy modules and dead proxies for their class, and wake them."""
    return issubclass(type(value), kind)


def _models(held: list[int]) -> list[nn.Module]:
    """The outermost modules that hold any of these parameters, in their order. One that only wraps
    or shares another's parameters is no model of its own."""
    modules = [own for own in gc.get_objects() if _is(own, nn.Module) and "_modules" in vars(own)]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = [(m, {*map(id, m.parameters())}) for m in modules if id(m) not in inner]
    models, taken = {}, set[int]()
    for module, own in sorted(outermost, key=lambda pair: -len(pair[1])):
        if places := [place for place, key in enumerate(held) if key in own and key not in taken]:
            models[places[0]] = module
            taken |= own
    return [models[place] for place in sorted(models)]
