"""`Task`: any module with its data, loss and optimizer, and the changes to make to a copy of it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self, cast

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor, nn
from torch.optim import Optimizer

from actlab.capture import ModuleIndex
from actlab.errors import InputError
from actlab.isolation.copies import model_copy
from actlab.probe.optimizers import highest
from actlab.settings.labels import NETWORKS
from actlab.settings.task import STEPS, TaskSettings
from actlab.tasks import batches, devices
from actlab.tasks.copies import OptimizerCopy, for_training
from actlab.tasks.edits import data as data_edits
from actlab.tasks.edits import layers as layer_edits
from actlab.tasks.edits import optimizer as optimizer_edits
from actlab.tasks.edits import weights as weight_edits
from actlab.tasks.edits.edit import Edit, joined, refuse
from actlab.tasks.isolation import OwnRandom, errors_located
from actlab.tasks.source import Parts, Source, Step, Supervised
from actlab.tasks.survey import Survey, survey

# In the order in which they are made. Those that wrap layers come last, as paths then change.
EDITS: dict[str, Callable[[TaskSettings, Survey], Edit]] = {
    "optimizer": optimizer_edits.optimizer,
    "lr": optimizer_edits.lr,
    "weight_decay": optimizer_edits.weight_decay,
    "unfreeze": weight_edits.unfreeze,
    "init": weight_edits.init,
    "init_scale": weight_edits.init_scale,
    "bias": weight_edits.bias,
    "activation": layer_edits.activation,
    "leak": layer_edits.leak,
    "output": layer_edits.output,
    "loss": data_edits.loss,
    "normalize": data_edits.normalize,
    "dropout": layer_edits.dropout,
    "norm": layer_edits.norm,
    "clip": optimizer_edits.clip,
}
STRUCTURAL = ("activation", "output", "loss", "normalize", "dropout", "norm", "batch_size")


class Task(TaskSettings):
    """What `train`, `compare`, `sweep` and `try_fixes` need in order to train your own model.

    `model` is a module, which is copied and never touched, or a function that builds one. `data`
    is a DataLoader, a list of batches or a pair of tensors. `loss` is `loss(output, target)`; for
    anything else, pass `step=lambda model, batch: loss`. `optimizer` is an instance, whose class
    and settings are copied, or a function of the parameters. `score` is higher for better, and
    takes what `loss` or `step` takes. Any other argument is a change, as for `replace`.
    """

    _source: Source = PrivateAttr()

    def __init__(
        self,
        /,
        model: nn.Module | Callable[[], nn.Module],
        data: Iterable[Any],
        loss: Callable[[Any, Any], Tensor] | None = None,
        optimizer: Optimizer | Callable[[list[Tensor]], Optimizer] = torch.optim.Adam,
        steps: int = STEPS,
        *,
        step: Step | None = None,
        val_data: Iterable[Any] | None = None,
        score: Callable[[Any, Any], Any] | None = None,
        **changes: Any,
    ) -> None:
        if (loss is None) == (step is None) or not callable(given := loss or step):
            raise InputError(
                "loss: pass either a function of the output and the target, or "
                "step=lambda model, batch: ..."
            )
        if isinstance(given, nn.Module):
            given = copy.deepcopy(given).requires_grad_(False)
        builds = callable(model) and not isinstance(model, nn.Module)
        own = None if builds else ModuleIndex(cast(nn.Module, model)).model
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside a framework's wrapper
        if isinstance(optimizer, Optimizer):
            groups = optimizer.param_groups
            if "lr" not in changes and any(
                g.get("initial_lr", g.get("lr")) != g.get("lr") for g in groups
            ):
                raise InputError(
                    "optimizer: a scheduler has changed its rate, and a Task trains at a constant "
                    "one. Say which with lr="
                )
            optimizer = OptimizerCopy.of(optimizer, own)
        elif not callable(optimizer):
            raise InputError("optimizer: expected one of torch.optim, or a function that makes one")
        paired = step is None
        source = Source(
            model if own is None else for_training(model_copy(own, torch.device("cpu"))),
            batches.checked("data", data, paired=paired),
            Supervised(given) if paired else given,
            optimizer,
            paired,
            None if own is None else device_of(own),
            None if val_data is None else batches.checked("val_data", val_data, paired=paired),
            score,
        )
        super().__init__(**_as_written(source), steps=steps, **changes)
        self._source = source

    @classmethod
    def of(cls, source: Source, settings: TaskSettings | None = None) -> Self:
        task = cls.model_construct(**dict(settings or _as_written(source)))
        task._source = source
        return task

    @property
    def source(self) -> Source:
        return self._source

    @property
    def place(self) -> torch.device:
        """The device that it trains on."""
        return torch.device(self.device or self.source.place)

    def sampled(self) -> Self:
        """On a bounded sample of its data, part of which is held out unless it has `val_data`."""
        return self.of(self.source.sample(self.steps), self)

    def edit(self) -> Edit:
        """All its changes. One that cannot apply is refused."""
        wanted = [name for name in EDITS if name in self.changes]
        found = survey(self.source)
        return joined(
            [*(EDITS[name](self, found) for name in wanted), optimizer_edits.schedule(self, found)]
        )

    def parts(self) -> Parts:
        """A fresh copy with the changes made. The caller makes its random numbers active."""
        edit = self.edit()
        parts = self.source.parts(self.seed, self.place)
        parts.step = devices.step_on(parts.step, self.place)
        edit.apply(parts)
        if self.source.is_sample:  # which no loop of the user's has to be equalled on
            optimizer_edits.fuse(parts.optimizer)
        return parts

    @contextmanager
    def running(self, random: OwnRandom | None = None) -> Iterator[None]:
        """The context for running the user's code: with its own random numbers, by default from
        the seed's start, with errors that name the user's line, and safely on its device."""
        random = random or self.source.random(self.seed, self.place)
        guard = devices.guard_on(self.place, self.source.place)
        if not survey(self.source).needs_guard:
            guard = nullcontext()
        with random.active(), errors_located(), guard:
            yield

    def check(self) -> Self:
        """Refuse what cannot be trained, by trying any change of structure on a batch."""
        if self.place.type == "cuda" and (self.place.index or 0) >= torch.cuda.device_count():
            raise refuse("device", f"PyTorch finds no GPU {self.device!r} on this computer")
        if self.batch_size and not isinstance(self.source.data, batches.Rows):
            raise refuse("batch_size", "its data comes in batches already")
        survey(self.source)
        self.edit()
        if changed := tuple(pair for pair in self.changes.items() if pair[0] in STRUCTURAL):
            self.source.once(changed, lambda: self._try_out(", ".join(dict(changed))))
        return self

    def trained(self, weights: dict[str, np.ndarray]) -> nn.Module:
        """A copy that holds these weights, in eval mode."""
        with self.running():
            model = self.parts().model
        model.load_state_dict({n: torch.tensor(own) for n, own in weights.items()}, strict=False)
        return model.eval()

    def _try_out(self, names: str) -> None:
        batch = batches.moved(batches.copied(self.source.probes(self.batch_size)[0]), self.place)
        try:
            with self.running():
                parts = self.parts()
                parts.step(parts.model, batch).backward()
        except InputError as error:
            raise refuse(names, f"the model does not run with this change ({error})") from None


def device_of(model: nn.Module) -> torch.device:
    places = {own.device for own in itertools.chain(model.parameters(), model.buffers())}
    if len(places - {torch.device("cpu")}) > 1 or ModuleIndex(model).sharded:
        raise InputError("model: it lies on several devices, and a copy is trained on one")
    return max(places, key=lambda own: own.type != "cpu", default=torch.device("cpu"))


def _as_written(source: Source) -> dict[str, Any]:
    """Builds it once, which also shows where a function of the user's puts the model."""
    with source.random().active(), errors_located():
        parts = source.parts()
    source.device = source.device or device_of(parts.model)
    name = type(parts.model).__name__
    return {
        "network": name + " model" * (name in NETWORKS),
        "written_lr": highest(parts.optimizer, "lr"),
    }
