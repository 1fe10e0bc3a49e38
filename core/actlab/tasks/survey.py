"""What one pass through a model as written shows of the places where it can be changed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actlab.capture import ModuleIndex, Tracer
from actlab.capture.passes import Detail, ForwardPass
from actlab.capture.pretrained import looks_trained
from actlab.capture.provenance import DROPOUTS
from actlab.capture.sites import AMBIGUOUS, FUNCTIONS, Site, is_plain
from actlab.capture.tensors import tensors_in
from actlab.errors import InputError
from actlab.private_torch import Dropout, untraced, version
from actlab.recording import Wiring
from actlab.tasks import batches, devices
from actlab.tasks.calls import CallSite, name_of, site_of
from actlab.tasks.isolation import errors_located
from actlab.tasks.source import Source

SQUASHES = frozenset({"softmax", "log_softmax", "log"})  # besides activations, on an output
NOTED = FUNCTIONS | AMBIGUOUS | SQUASHES | DROPOUTS
PRODUCTS = frozenset({"matmul", "mm", "addmm"})


class Use(NamedTuple):
    """Where a function is applied: by the module or attribute at `path`, or by a `call` in it."""

    path: str
    call: CallSite | None = None


class Seen(NamedTuple):
    """One call of the pass."""

    call: CallSite
    func: Callable
    path: str  # of the module that made it
    weight: str  # the latest that its input had been through
    order: int  # of those weights in the pass
    rate: float  # of dropout


@dataclass(eq=False)
class Survey:
    """Names are those of `model`, a copy that is never trained."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    pretrained: bool
    probes: list[batches.Batch]
    paired: bool
    scheduled: bool
    needs_guard: bool = False  # whether a step makes a call that a `DeviceGuard` looks after
    overwrites: bool = False  # whether a step changes its batch
    hidden: dict[Site, Wiring] = field(default_factory=dict)  # without gates
    activations: list[Use] = field(default_factory=list)
    squashes: list[Use] = field(default_factory=list)  # of the output
    dropouts: dict[Use, float] = field(default_factory=dict)  # that are calls
    applied: list[str] = field(default_factory=list)  # the weights of all layers that ran
    transposed: set[str] = field(default_factory=set)  # those that have a column for each unit
    ranks: dict[str, list[int]] = field(default_factory=dict)  # of each module's outputs, by call
    entry: tuple[str, Tensor] | None = None  # the first module to be called, and its input
    output: Tensor | None = None  # if the model returns one tensor
    loss: tuple[str, dict[str, Any]] = ("", {})  # PyTorch's function, with its options


class CallLog(TorchFunctionMode):
    """Notes the calls that can be replaced, with what the tracer knows of their inputs."""

    def __init__(self, found: Survey, tracer: Tracer[ForwardPass]) -> None:
        self.seen: list[Seen] = []
        self._found, self._tracer, self._stack = found, tracer, list[str]()
        self._own = {*map(id, found.model.parameters())}
        found.ranks = defaultdict(list)

    def enter(self, module: nn.Module, args: tuple) -> None:
        self._stack.append(self._tracer.index.paths[module])
        if self._found.entry is None and args and isinstance(args[0], Tensor):
            self._found.entry = self._stack[0], untraced(Tensor.clone, args[0])

    def leave(self, module: nn.Module, args: tuple, result: Any) -> None:
        path = self._stack.pop()
        if isinstance(result, Tensor):
            self._found.ranks[path].append(result.ndim)
            self._found.output = self._found.output if path else untraced(Tensor.detach, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        for own in tensors_in((args, kwargs)) if torch.is_grad_enabled() else ():
            if isinstance(own, nn.Parameter) and own.requires_grad and id(own) not in self._own:
                raise InputError(
                    f"{site_of(name).place} uses a parameter that is not part of the copy being "
                    "trained. Reach parameters through the model that `step` is given, and run "
                    "any other network under torch.no_grad()"
                )
        self._found.needs_guard |= devices.needs_guard(name, tensors_in((args, kwargs)))
        if name in NOTED and self._stack and self._tracer.passes:
            origin = self._tracer.passes[-1].provenance.get(tensors_in((args, kwargs))[0])
            weight, order = (origin.weight, origin.order) if origin else ("", 0)
            rate = kwargs.get("p", 0.0)
            self.seen.append(Seen(site_of(name), func, self._stack[-1], weight, order, rate))
        elif name in PRODUCTS and isinstance(args[-1], Tensor):
            self._found.transposed.add(self._tracer.index.name_of(args[-1]))
        elif name.endswith(devices.LOSS_SUFFIXES):
            self._found.loss = name, kwargs
        return func(*args, **kwargs)


def survey(source: Source) -> Survey:
    return source.once("survey", lambda: _survey(source))


def _survey(source: Source) -> Survey:
    batch = batches.moved(batches.copied(source.probes()[0]), source.place)
    versions = [*map(version, tensors_in(batch))]
    with source.random().active(), errors_located(), devices.guard_on(source.place):
        parts = source.parts()
        parts.step = devices.step_on(parts.step, source.place)
        trained = looks_trained(parts.model)
        found = Survey(
            parts.model, parts.optimizer, trained, source.probes(), source.paired, source.scheduled
        )
        tracer = Tracer[ForwardPass](ModuleIndex(parts.model, exact=False))
        log = CallLog(found, tracer)
        for module in parts.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(log.enter)
                module.register_forward_hook(log.leave, always_call=True)
        tracer.open(Detail())
        try:
            with log:
                loss = parts.step(parts.model, batch)
        finally:
            tracer.close()
    found.overwrites = versions != [*map(version, tensors_in(batch))]
    _check(loss, seen=bool(tracer.passes))
    for done in tracer.passes:
        layers = (site for site in done.layers if site not in done.gates and not site.label)
        found.hidden |= {s: done.wires.wiring(s) for s in layers if s.activation != "linear"}
        found.applied += [name.partition("[")[0] for name in done.wires.uses]
    _place(found, log.seen, tracer.passes[-1])
    found.model.cpu()
    return found


def _check(loss: Any, *, seen: bool) -> None:
    if not seen:
        raise InputError("step: it should call the model that it is given, which is a copy")
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"loss: should give a tensor of one number, not {got}")


def _place(found: Survey, calls: list[Seen], last: ForwardPass) -> None:
    hidden = {(s.module, s.weight, s.activation.removeprefix("gated ")) for s in found.hidden}
    final = max((own.order for own in calls if own.weight == last.output_weight), default=0)
    roles: dict[Seen, str] = {}
    for own in calls:
        name = own.call.function
        if (own.path, own.weight, name.replace("silu", "swish")) in hidden:
            roles[own] = "hidden"
        elif name in DROPOUTS:
            roles[own] = "dropout"
        else:
            squashes = own.order == final > 0 and name not in AMBIGUOUS
            roles[own] = "output" if squashes else "other"
    by_module, by_call = defaultdict(set), defaultdict(set)
    for own, role in roles.items():
        by_module[own.path].add(role)
        by_call[own.path, own.call].add(role)
    in_place = {own.path for own in calls if own.call.dropped}
    uses: dict[str, dict[Use, float]] = defaultdict(dict)
    for own, role in roles.items():
        module = found.model.get_submodule(own.path)
        if len(by_call[own.path, own.call]) == 1 and not isinstance(module, Dropout):
            alone = len(by_module[own.path]) == 1 and own.path not in in_place
            uses[role][_use(module, own, alone=alone)] = own.rate
    # A module of the user's own that is one activation is replaced whole.
    whole = [site.module for site in found.hidden if site.dedicated]
    whole = [path for path in whole if not is_plain(found.model.get_submodule(path))]
    found.activations = list(dict.fromkeys([*uses["hidden"], *map(Use, whole)]))
    found.squashes, found.dropouts = list(uses["output"]), uses["dropout"]


def _use(module: nn.Module, seen: Seen, *, alone: bool) -> Use:
    path = seen.path
    if alone and is_plain(module) and path:
        return Use(path)
    held = (name for name, value in vars(module).items() if value is seen.func)
    if (name := next(held, "")) and (alone or type(module).__module__.startswith("torch.")):
        return Use(f"{path}.{name}".lstrip("."))
    return Use(path, seen.call)
