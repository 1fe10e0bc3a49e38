"""The user's model as a structure: its paths, its weights, and the names that layers are given."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from actlab.capture import sites
from actlab.capture.padding import MaskOf
from actlab.capture.sites import ObservedActivation, Site
from actlab.capture.tensors import tensors_in
from actlab.errors import InputError
from actlab.private_torch.compiler import COMPILED_CHILD

T = TypeVar("T")

# In eval mode and without gradients, each of these may run as one fused operation.
MODULES_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
HOW_TO_WRAP_TENSORS = """. Wrap raw tensors in one, and call that in place of your function:

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w2 = torch.nn.Parameter(w1), torch.nn.Parameter(w2)

        def forward(self, x):
            return torch.relu(x @ self.w1) @ self.w2

Updates by hand, to its parameters(), need no optimizer"""


class ByModule(Mapping[nn.Module, T]):
    """A mapping that tells modules apart by identity.

    A dict would not do: a torchmetrics metric changes its hash as it runs, and overloads `==`.
    """

    def __init__(self, items: Iterable[tuple[nn.Module, T]] = ()) -> None:
        self._items = {id(module): (module, value) for module, value in items}

    def __getitem__(self, module: nn.Module) -> T:
        return self._items[id(module)][1]

    def __setitem__(self, module: nn.Module, value: T) -> None:
        self._items[id(module)] = module, value

    def __contains__(self, module: object) -> bool:
        return id(module) in self._items

    def __iter__(self) -> Iterator[nn.Module]:
        return (module for module, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)


class ModuleIndex:
    """A model's modules and parameters by path, without the wrappers of DDP and `torch.compile`.

    `layers` and `axes` are the user's choices, by path: what to measure, and along which axis the
    units lie. `mask` gives the real positions of a batch. `exact` is for the user's own passes,
    which must not round differently: a module that would take a fused path is then not traced.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: str | Sequence[str] | None = None,
        axes: Mapping[str, int] | None = None,
        mask: MaskOf | None = None,
        *,
        exact: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            message = f"model: expected a torch.nn.Module, not {type(model).__name__}"
            if tensors_in(model) or callable(model):
                message += HOW_TO_WRAP_TENSORS
            raise InputError(message)
        while _is_wrapper(model):
            (model,) = model.children()
        self.mask = mask
        self._exact = exact
        self._chosen_layers = [layers] if isinstance(layers, str) else layers
        self._chosen_axes = axes or {}
        self.point_at(model)

    def point_at(self, model: nn.Module) -> None:
        """Index another model, usually a private copy, with the same choices."""
        self.model = model
        self._activations = ByModule[ObservedActivation | None]()
        self.refresh()

    def refresh(self) -> None:
        """Index the model again, since modules and parameters may be replaced in mid-run."""
        self.paths = ByModule((module, _tidy(path)) for path, module in self.model.named_modules())
        self.weights = {_tidy(name): tensor for name, tensor in self.model.named_parameters()}
        self.parameters = {id(tensor): name for name, tensor in self.weights.items()}
        self.sharded = any(hasattr(tensor, "to_local") for tensor in self.weights.values())

    # Names and paths.

    def name_of(self, tensor: Tensor) -> str:
        """Return a parameter's name, or an empty string for any other tensor."""
        if self.sharded and id(tensor) not in self.parameters and isinstance(tensor, nn.Parameter):
            # During a pass, FSDP puts whole parameters in place of the shards.
            for name, parameter in self.model.named_parameters():
                self.parameters[id(parameter)] = _tidy(name)
        return self.parameters.get(id(tensor), "")

    def weight_of(self, module: nn.Module) -> str:
        """Return the name of a module's own first matrix or kernel, if it has one."""
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > 1:
                return self.parameters.get(id(parameter), "")
        return ""

    def place(self, module: nn.Module) -> str:
        """Say where a module is, for a sentence."""
        return self.paths[module] or "the model"

    def layer_of(self, weight: str) -> str:
        """Return the path of the module that holds these weights: "fc" for "fc.weight".

        Weights with any other name, such as "w1", keep it, since their module may hold several.
        """
        path, _, name = weight.replace(".parametrizations.weight.", ".weight_").rpartition(".")
        return path if path and name.startswith("weight") else weight

    def owner_of(self, weight: str) -> str:
        """Return the path of the module around the one that holds these weights."""
        return self.layer_of(weight).rpartition(".")[0]

    def names(self, found_sites: Sequence[Site]) -> list[str]:
        """Name each site as a layer. A name that is taken gets a number: "fc", "fc#2"."""
        sites_in_module = Counter(site.module for site in found_sites)
        parts_of_weight = Counter(site.weight for site in found_sites if site.first_row >= 0)
        taken: Counter[str] = Counter()
        names = []
        for site in found_sites:
            if site.label:  # a gate of a fused recurrent layer
                name = f"{site.module}.{site.label}" if site.module else site.label
            elif site.dedicated and sites_in_module[site.module] == 1:
                name = site.module
            else:  # the activation is a function, or a module that is reused
                name = self.layer_of(site.weight) or site.module
                if site.first_row >= 0 and parts_of_weight[site.weight] > 1:
                    name += f"[{site.first_row}:{site.first_row + site.units}]"
            name = name or site.activation
            taken[name] += 1
            names.append(name if taken[name] == 1 else f"{name}#{taken[name]}")
        return names

    # The user's choices.

    def wanted(self, site: Site) -> bool:
        """Whether the user's `layers` include this site."""
        return self.wants(site.module, site.weight)

    def wants(self, path: str, weight: str = "") -> bool:
        """Whether the user's `layers` include this module, or the layer with these weights."""
        if self._chosen_layers is None:
            return True
        return any(self._matches(path, weight, pattern) for pattern in self._chosen_layers)

    def axis(self, path: str, weight: str, ndim: int) -> int | None:
        """Return the user's choice of the units' axis, counted from the end, if there is one."""
        for pattern, axis in self._chosen_axes.items():
            if self._matches(path, weight, pattern):
                return axis - ndim if axis >= 0 else axis
        return None

    def _matches(self, path: str, weight: str, pattern: str) -> bool:
        names = path, self.layer_of(weight)
        return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for name in names)

    # Kinds of module.

    def activation(self, module: nn.Module) -> ObservedActivation | None:
        """Return the activation that a hand-written module computes, if it computes just one."""
        if module not in self._activations:
            self._activations[module] = sites.of_module(module)
        return self._activations[module]

    def is_wrapped_by(self, module: nn.Module) -> bool:
        """Whether this is a wrapper of DDP's or `torch.compile`'s that has the model inside."""
        return _is_wrapper(module) and any(part in self.paths for part in module.modules())

    def needs_other_ranks(self) -> bool:
        """Whether a forward pass talks to other processes, which might not be listening."""
        for part in (*self.paths, *self.weights.values()):
            if type(part) is nn.SyncBatchNorm or "torch.distributed" in type(part).__module__:
                return True
        return False

    def runs_fused(self, module: nn.Module) -> bool:
        """Whether this is a frozen transformer in eval mode, which must not be traced.

        Tracing would switch off its fast path, and the slow one rounds differently.
        """
        if not (self._exact and isinstance(module, MODULES_WITH_FAST_PATH)) or module.training:
            return False
        is_trained = any(parameter.requires_grad for parameter in module.parameters())
        return not (torch.is_grad_enabled() and is_trained)

    # What cannot be seen.

    def fused_sentence(self, module: nn.Module) -> list[str]:
        """Say what is hidden by not tracing such a module. Attention alone hides no layer."""
        if isinstance(module, nn.MultiheadAttention):
            return []
        return [f"The frozen transformer at {self.place(module)} may run as one fused operation."]

    def scripted(self) -> list[str]:
        """Return a sentence for each outermost TorchScript module."""
        scripts = {
            path: module
            for module, path in self.paths.items()
            if isinstance(module, torch.jit.ScriptModule)
        }
        return [
            f"TorchScript hides what happens inside {self.place(module)}."
            for path, module in scripts.items()
            if not path or path.rpartition(".")[0] not in scripts
        ]

    def idle(self, applied: set[str]) -> list[str]:
        """Name the experts that never ran, although others of their kind did.

        `applied` has the names of the weights that ran. An expert is one of several like blocks in
        a `ModuleList`, or one matrix of a stacked parameter, such as "experts.weight[3]".
        """
        around_applied = {prefix for name in applied for prefix in _prefixes(name)}
        groups = self._like_blocks()
        stacks = [
            [f"{name}[{position}]" for position in range(len(weight))]
            for name, weight in self.weights.items()
            if name in around_applied and name not in applied
        ]
        ran = around_applied | applied
        idle = []
        for group in stacks + groups:
            if not ran.isdisjoint(group):
                idle += [name for name in group if name not in ran and self.wants(name)]
        return idle

    def _like_blocks(self) -> list[list[str]]:
        """Group the paths of each `ModuleList`'s blocks by their class and their shapes."""
        groups = defaultdict(list)
        for module, path in self.paths.items():
            if not isinstance(module, nn.ModuleList):
                continue
            for block in module:
                if self.paths.get(block):
                    shapes = tuple(parameter.shape for parameter in block.parameters())
                    groups[path, type(block), shapes].append(self.paths[block])
        return list(groups.values())


def _is_wrapper(module: nn.Module) -> bool:
    if isinstance(module, DistributedDataParallel):
        return True
    return any(name == COMPILED_CHILD for name, _ in module.named_children())


def _prefixes(name: str) -> list[str]:
    """For "a.b[2]", these are "a" and "a.b"."""
    return [name[:end] for end, character in enumerate(name) if character in ".["]


def _tidy(path: str) -> str:
    """Leave the wrappers of `torch.compile` out of a path."""
    return ".".join(part for part in path.split(".") if part != COMPILED_CHILD)
