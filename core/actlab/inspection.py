"""`inspect`: the layers of a model as it stands, on every row of some batches."""

import inspect as signatures
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from actlab.capture import ModuleIndex, Tracer
from actlab.capture.hooks import state_restored
from actlab.capture.padding import MaskOf
from actlab.capture.passes import Detail, ForwardPass
from actlab.capture.pretrained import looks_trained
from actlab.capture.sites import Site
from actlab.capture.tensors import map_nested, subsample, tensors_in
from actlab.errors import InputError
from actlab.measure import task
from actlab.probe.firing import silent_rows
from actlab.probe.losses import ENTRIES
from actlab.probe.recorder import Recorder
from actlab.probe.window import Window
from actlab.recording import Recording, Setup
from actlab.run import Run
from actlab.store import home
from actlab.watching import output

BATCH_ROWS = 256  # of data that is given whole
GRADIENT_BATCHES = 4

Loss = Callable[[Any, Any], Tensor]


def inspect(
    model: nn.Module,
    batches: Iterable[Any] | Tensor,
    *,
    loss: Loss | None = None,
    name: str = "",
    layers: str | Sequence[str] | None = None,
    axes: Mapping[str, int] | None = None,
    mask: MaskOf | None = None,
    quiet: bool = False,
) -> Run:
    """Measure a model without training it, and leave it as it was.

    A batch is an input, a tuple that begins with the inputs, or a dict of keyword arguments. With
    `loss(output, target)`, the first few batches also give gradients; the target is what follows
    the inputs in a tuple, or a dict's "labels". The other arguments are those of `watch`.
    """
    index = ModuleIndex(model, layers, axes, mask, exact=False)
    if any(map(nn.parameter.is_lazy, index.weights.values())):
        raise InputError("model: its lazy layers have no weights yet. Call it on one batch first")
    fresh = list(filter(_has_no_statistics, index.paths))
    window, silent = Window(), dict[Site, np.ndarray]()
    shown = track(
        _batches(batches), "Inspecting", transient=True, console=Console(stderr=True), disable=quiet
    )
    tracer = Tracer[ForwardPass](index)
    with state_restored(index.model), torch.inference_mode(False), closing(tracer):
        for module in index.paths:
            module.training = False
        for batch in shown:
            for module in fresh:
                module.training = all(len(own) > 1 for own in tensors_in(batch)[:1] if own.ndim)
            graded = loss if window.batches < GRADIENT_BATCHES else None
            new = _measure(tracer, batch, graded, first=not window.batches)
            silent |= {
                site: silent_rows(own, silent.get(site, 0)) for site, own in new.layers.items()
            }
            window.merge(new)
    if not window.batches:
        raise InputError("batches: there are none. A generator can be gone through only once")
    for site, stats in window.layers.items():
        stats.silent_rows = silent[site]
    window.measure_weights("weight_norm", index.weights)

    setup = Setup(watched=True, inspected=True, pretrained=looks_trained(index.model))
    run = Run(Recording(setup), name=name or type(index.model).__name__)
    recorder = Recorder(run.recording, index)
    recorder.note(*index.scripted())
    recorder.held.append(window)
    recorder.release()
    run.recording.status = "finished"
    with suppress(OSError):  # it is whole in memory
        run.write_to(home.new_folder())
    if not quiet:
        output.say(output.summary(run))
    return run


def _batches(given: Any) -> Iterable[Any]:
    """Data that is given whole, as an array, a data set, or inputs and targets, is cut up."""
    if isinstance(given, Tensor | np.ndarray):
        return [given[start : start + BATCH_ROWS] for start in range(0, len(given), BATCH_ROWS)]
    if isinstance(given, Dataset):
        return DataLoader(given, BATCH_ROWS)
    if isinstance(given, Mapping):
        return [given]
    if (
        isinstance(given, tuple | list)
        and len(given) == 2
        and all(isinstance(own, Tensor) for own in given)
    ):
        x, y = given
        unlike = x.shape != y.shape if isinstance(given, tuple) else x.ndim > y.ndim
        if len(x) == len(y) and unlike:  # a list may hold two batches of unequal length
            return list(zip(x.split(BATCH_ROWS), y.split(BATCH_ROWS), strict=True))
    if not isinstance(given, Iterable):
        raise InputError(
            f"batches: expected a DataLoader, a list or a tensor, not {type(given).__name__}"
        )
    return given


def _has_no_statistics(module: nn.Module) -> bool:
    """A batch norm that has never seen data uses each batch's own, as it will in training."""
    buffers = dict(module.named_buffers(recurse=False))
    # A converted checkpoint may have statistics and no count.
    counts = buffers.get("num_batches_tracked"), buffers.get("running_mean")
    return all(own is not None and not own.any() for own in counts)


def _arguments(model: nn.Module, batch: Any) -> tuple[tuple, dict, Any]:
    """Positional and keyword arguments on the model's device, and the target."""
    like = next((own for own in model.parameters() if own.is_floating_point()), torch.empty(0))
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    floats = {"f": like.dtype}
    batch = map_nested(batch, np.ndarray, lambda x: torch.tensor(x, dtype=floats.get(x.dtype.kind)))
    batch = map_nested(batch, Tensor, lambda own: own.to(like.device))
    wanted = signatures.signature(model.forward).parameters.values()
    if isinstance(batch, dict):
        names = {own.name for own in wanted}
        takes_any = any(own.kind == own.VAR_KEYWORD for own in wanted)
        given = {key: value for key, value in batch.items() if takes_any or key in names}
        return ((), given, batch.get("labels")) if given else ((batch,), {}, batch.get("labels"))
    if not isinstance(batch, tuple | list) or isinstance(batch, PackedSequence):
        return (batch,), {}, None
    positional = (own for own in wanted if own.kind <= own.POSITIONAL_OR_KEYWORD)
    count = max(1, sum(own.default is own.empty for own in positional))
    return tuple(batch[:count]), {}, batch[count] if len(batch) > count else None


def _measure(tracer: Tracer[ForwardPass], batch: Any, loss: Loss | None, *, first: bool) -> Window:
    index = tracer.index
    args, kwargs, target = _arguments(index.model, batch)
    tracer.open(Detail(gradients=loss is not None, rank=first))
    with torch.set_grad_enabled(loss is not None):
        result = index.model(*args, **kwargs)
        if not tracer.passes:
            raise InputError("model: it returned no tensor")
        done, total = tracer.passes[-1], loss(result, target).mean() if loss else None
        tracer.close()
        done.measure_output()
        weights = {name: own for name, own in index.weights.items() if own.requires_grad}
        gradients: Iterator[tuple[str, Tensor | None]] = iter(())
        if total is not None and total.requires_grad and weights:
            found = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
            gradients = zip(weights, found, strict=True)
    tracer.passes.clear()
    done.count_features()
    window = Window.of(done, done.examples, done.examples)
    if total is not None:
        window.task.add({"loss": float(total.detach())}, done.examples)
        window.measure_weights("grad_norm", dict(gradients))
    for x in tensors_in((args, kwargs))[:first]:
        if x.is_floating_point() and x.ndim > 1:
            window.task.add(task.input_scale(subsample(x.detach(), ENTRIES).flatten(1).cpu()))
    return window
