"""Changes to the layers: another activation, dropout, a norm, or nothing on the output."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from actlab.engine.modules import Step, Typed, activation_module
from actlab.private_torch import Dropout
from actlab.settings.task import TaskSettings
from actlab.tasks.calls import replace_call
from actlab.tasks.edits.edit import (
    Edit,
    aliases,
    assign,
    assignment,
    expression,
    for_each,
    joined,
    refuse,
)
from actlab.tasks.edits.weights import ADD_TO_OPTIMIZER, add_to_optimizer, owner
from actlab.tasks.source import Parts
from actlab.tasks.survey import Survey, Use

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (nn.Linear, *CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def _replaced(found: Survey, uses: Iterable[Use], make: Callable[[], nn.Module], code: str) -> Edit:
    """A module or an attribute is assigned. A call has to be edited where it is written."""
    uses = list(uses)
    paths = [path for use in uses if not use.call for path in aliases(found.model, use.path)]
    paths = list(dict.fromkeys(paths))
    # In eval mode, such a layer applies a ReLU or a GELU of its own unless this is cleared.
    fused = [path.rpartition(".")[0] for path in paths]
    fused = [p for p in fused if hasattr(found.model.get_submodule(p), "activation_relu_or_gelu")]

    def apply(parts: Parts) -> None:
        for path in paths:
            assign(parts.model, path, make())
        for path in fused:
            assign(parts.model, f"{path}.activation_relu_or_gelu", 0)
        for use in uses:
            if use.call:
                replace_call(parts.model.get_submodule(use.path), use.call, make().forward)

    lines = [assignment(found.model, path, code) for path in paths]
    lines.append(for_each(found.model, "layer", fused, "layer.activation_relu_or_gelu = 0"))
    calls = dict.fromkeys(use.call for use in uses if use.call)
    instead = "leave out {}" if code == "nn.Identity()" else f"use {code} in place of {{}}"
    for call in calls:
        kept = ", and assign its result" * call.dropped
        lines.append(f"# In {call.place}, {instead.format(call.function)}{kept}: {call.text}")
    return Edit(apply, "\n".join(filter(None, lines)))


def activation(task: TaskSettings, found: Survey) -> Edit:
    if not found.activations:
        raise refuse("activation", "no hidden activation was found that is not a gate")
    name, leak = task.activation or "", 0.01 if task.leak is None else task.leak
    module = activation_module(name, leak)
    code = f"nn.{type(module).__name__}({f'{leak:g}' * (name == 'leaky_relu')})"
    if isinstance(module, Step | Typed):
        code = f"...  # a module that computes {name}"
    return _replaced(found, found.activations, partial(activation_module, name, leak), code)


def leak(task: TaskSettings, found: Survey) -> Edit:
    if task.activation:
        return Edit()
    if {site.activation for site in found.hidden} != {"leaky_relu"}:
        raise refuse("leak", "its activation is not Leaky ReLU")
    return activation(task.replace(activation="leaky_relu"), found)


def output(task: TaskSettings, found: Survey) -> Edit:
    """Whatever squashes the output is taken away, and any other activation put in its place."""
    removed = _replaced(found, found.squashes, nn.Identity, "nn.Identity()")
    if task.output in ("auto", "linear"):
        return removed
    if found.output is None:
        raise refuse("output", "the model does not return one tensor")
    name = task.output or ""
    call = f"y.{name}({'-1' * (name == 'softmax')})"
    return joined([
        removed,
        Edit(
            lambda parts: parts.model.register_forward_hook(partial(_squashed, name)),
            f"model.register_forward_hook(lambda _, args, y: {call})",
        ),
    ])  # fmt: skip


def _squashed(name: str, module: nn.Module, args: tuple, y: Tensor) -> Tensor:
    return y.softmax(-1) if name == "softmax" else getattr(y, name)()


def dropout_rates(found: Survey) -> dict[str, float]:
    """By the path of the attribute that holds each."""
    named = [(path, own) for path, own in found.model.named_modules() if own.training]
    rates = {f"{path}.p": own.p for path, own in named if isinstance(own, Dropout)}
    inner = nn.MultiheadAttention, nn.RNNBase
    return rates | {f"{path}.dropout": m.dropout for path, m in named if isinstance(m, inner)}


def dropout(task: TaskSettings, found: Survey) -> Edit:
    """The model's own dropout gets the rate. Without any, it goes before the layers that read
    hidden units."""
    rate, held = task.dropout or 0.0, dropout_rates(found)
    calls = [use for use in found.dropouts if use.call]

    def apply(parts: Parts) -> None:
        for path in held:
            assign(parts.model, path, rate)
        for path, call in calls:
            module = parts.model.get_submodule(path)
            if call:
                replace_call(module, call, partial(_dropped, module, call.function, rate))

    if held or calls or not rate:
        lines = [assignment(found.model, path, f"{rate:g}") for path in held]
        sites = dict.fromkeys(use.call for use in calls if use.call)
        lines += [f"# In {call.place}, make the rate {rate:g}: {call.text}" for call in sites]
        return Edit(apply, "\n".join(lines))
    readers = _layers(found, (name for own in found.hidden.values() for name in own.read_by))
    if not readers:
        raise refuse("dropout", "no linear layer or convolution was seen to read a hidden layer")

    def insert(parts: Parts) -> None:
        for path in readers:
            layer = parts.model.get_submodule(path)
            assign(parts.model, path, nn.Sequential(nn.Dropout(rate), layer))

    wrapped = {
        p: f"nn.Sequential(nn.Dropout({rate:g}), {expression(found.model, p)})" for p in readers
    }
    return Edit(insert, "\n".join(assignment(found.model, *own) for own in wrapped.items()))


def _dropped(module: nn.Module, function: str, rate: float, x: Tensor) -> Tensor:
    return getattr(functional, function)(x, rate, module.training)


def _layers(found: Survey, weights: Iterable[str]) -> dict[str, nn.Module]:
    """Those that can be wrapped: they are called as modules, and by code that is not PyTorch's."""
    layers = {name.rpartition(".")[0]: owner(found, name) for name in weights if "[" not in name}
    return {
        path: layer
        for path, layer in layers.items()
        if isinstance(layer, LAYERS) and path and found.ranks.get(path)
        if len(aliases(found.model, path)) == 1
        if not isinstance(owner(found, path), nn.TransformerEncoderLayer)
    }


def norm(task: TaskSettings, found: Survey) -> Edit:
    """After each layer that feeds an activation directly."""
    if task.norm == "none":
        if any("Norm" in type(module).__name__ for module in found.model.modules()):
            raise refuse("norm", "a model's own norms are not taken out")
        return Edit()
    bare = (wiring.fed_by[0] for wiring in found.hidden.values() if not wiring.norm)
    norms: dict[str, tuple[Any, tuple[int, ...]]] = {}
    for path, layer in _layers(found, bare).items():
        units = getattr(layer, "out_features", 0) or getattr(layer, "out_channels", 0)
        ranks, linear = found.ranks[path], isinstance(layer, nn.Linear)
        if task.norm == "layer":
            norms[path] = (nn.LayerNorm, (units,)) if linear else (nn.GroupNorm, (1, units))
        elif ranks == [2] or (len(ranks) == 1 and not linear):  # one set of statistics a layer
            norms[path] = BATCH_NORMS[ranks[0]], (units,)
    if not norms:
        why = "has a norm already, or is no plain linear layer or convolution"
        why += " that runs once on a batch of rows or images" * (task.norm == "batch")
        raise refuse("norm", f"each layer before an activation {why}")

    def apply(parts: Parts) -> None:
        for path, (kind, sizes) in norms.items():
            layer = parts.model.get_submodule(path)
            made = kind(*sizes).to(next(layer.parameters()))
            assign(parts.model, path, nn.Sequential(layer, made))
            add_to_optimizer(parts, [*made.parameters()])

    lines = []
    for path, (kind, sizes) in norms.items():
        own, shape = expression(found.model, path), ", ".join(map(str, sizes))
        lines += [
            f"_norm = nn.{kind.__name__}({shape}).to(next({own}.parameters()))",
            assignment(found.model, path, f"nn.Sequential({own}, _norm)"),
            ADD_TO_OPTIMIZER.format("_norm.parameters()"),
        ]
    return Edit(apply, "\n".join(lines))
