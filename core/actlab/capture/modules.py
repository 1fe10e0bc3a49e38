"""The user's model as a structure: its paths, its weights, and the names that layers are given."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from actlab.capture import sites
from actlab.capture.padding import MaskOf
from actlab.capture.sites import Activation, Site
from actlab.capture.tensors import tensors_in
from actlab.errors import InputError
from actlab.private_torch import COMPILED

FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
WRAP_IT = """. Wrap raw tensors in one, and call that in place of your function:

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w2 = torch.nn.Parameter(w1), torch.nn.Parameter(w2)

        def forward(self, x):
            return torch.relu(x @ self.w1) @ self.w2

Updates by hand, to its parameters(), need no optimizer"""


class ModuleIndex:
    """A model's modules and parameters by path, without the wrappers of DDP and `torch.compile`.

    `layers` and `axes` are the user's choices, by path: what to measure, and along which axis.
    `mask` gives the real positions of a batch. With `exact`, nothing may round differently.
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
            hint = WRAP_IT * bool(tensors_in(model) or callable(model))
            raise InputError(f"model: expected a torch.nn.Module, not {type(model).__name__}{hint}")
        while isinstance(model, DistributedDataParallel) or COMPILED in dict(
            model.named_children()
        ):
            (model,) = model.children()
        self.model, self.mask, self._exact = model, mask, exact
        self._layers, self._axes = [layers] if isinstance(layers, str) else layers, axes or {}
        self._activations: dict[nn.Module, Activation | None] = {}
        self.refresh()

    def refresh(self) -> None:
        """Modules and parameters may be replaced in mid-run."""
        self.paths = {module: _tidy(path) for path, module in self.model.named_modules()}
        self.weights = {_tidy(name): tensor for name, tensor in self.model.named_parameters()}
        self.parameters = {id(tensor): name for name, tensor in self.weights.items()}
        self.sharded = any(hasattr(own, "to_local") for own in self.weights.values())

    def name_of(self, tensor: Tensor) -> str:
        """That of a parameter. During a pass, FSDP puts whole ones in place of the shards."""
        if self.sharded and id(tensor) not in self.parameters and isinstance(tensor, nn.Parameter):
            self.parameters |= {id(own): _tidy(name) for name, own in self.model.named_parameters()}
        return self.parameters.get(id(tensor), "")

    def scripted(self) -> list[str]:
        """A sentence for each outermost TorchScript module."""
        found = {p: m for m, p in self.paths.items() if isinstance(m, torch.jit.ScriptModule)}
        return [
            f"TorchScript hides what happens inside {self.place(module)}."
            for path, module in found.items()
            if not path or path.rpartition(".")[0] not in found
        ]

    def idle(self, applied: set[str]) -> list[str]:
        """The blocks of a list and the matrices of a stack that never ran, as experts may not,
        while others of their kind did. `applied` has the names of the weights that ran."""
        ran = {name[:end] for name in applied for end, own in enumerate(name) if own in ".["}
        groups = [
            [f"{name}[{place}]" for place in range(len(weight))]
            for name, weight in self.weights.items()
            if name in ran and name not in applied
        ]
        for blocks in (own for own in self.paths if isinstance(own, nn.ModuleList)):
            alike = defaultdict(list)
            for block in filter(self.paths.get, blocks):
                alike[type(block), *(own.shape for own in block.parameters())].append(block)
            groups += [[self.paths[block] for block in own] for own in alike.values()]
        ran |= applied
        unused = (name for own in groups if ran & {*own} for name in own if name not in ran)
        return [name for name in unused if self.wants(name)]

    def is_wrapped_by(self, module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel) and self.model in module.modules()

    def needs_other_ranks(self) -> bool:
        """Whether a forward pass talks to other processes, which might not be listening."""
        kinds = [type(part) for part in (*self.paths, *self.weights.values())]
        return any(k is nn.SyncBatchNorm or "torch.distributed" in k.__module__ for k in kinds)

    def runs_fused(self, module: nn.Module) -> bool:
        """A frozen transformer in eval mode takes a fast path that any hook would switch off,
        and that rounds differently."""
        if not (self._exact and isinstance(module, FAST_PATHS)) or module.training:
            return False
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

    def fused_sentence(self, module: nn.Module) -> list[str]:
        if isinstance(module, nn.MultiheadAttention):
            return []
        return [f"The frozen transformer at {self.place(module)} may run as one fused operation."]

    def activation(self, module: nn.Module) -> Activation | None:
        if module not in self._activations:
            self._activations[module] = sites.of_module(module)
        return self._activations[module]

    def weight_of(self, module: nn.Module) -> str:
        own = (p for p in module.parameters(recurse=False) if p.ndim > 1)
        return self.parameters.get(id(next(own, None)), "")

    def place(self, module: nn.Module) -> str:
        return self.paths[module] or "the model"

    def layer_of(self, weight: str) -> str:
        """The path of the module that holds these weights, or their name if it holds several."""
        path, _, name = weight.replace(".parametrizations.weight.", ".weight_").rpartition(".")
        return path if path and name.startswith("weight") else weight

    def owner_of(self, weight: str) -> str:
        """The path of the module around the one that holds these weights."""
        return self.layer_of(weight).rpartition(".")[0]

    def wanted(self, site: Site) -> bool:
        return self.wants(site.module, site.weight)

    def wants(self, path: str, weight: str = "") -> bool:
        return self._layers is None or any(self._matches(path, weight, p) for p in self._layers)

    def axis(self, path: str, weight: str, ndim: int) -> int | None:
        """The user's choice of the units' axis, counted from the end."""
        chosen = (a for pattern, a in self._axes.items() if self._matches(path, weight, pattern))
        return next((axis - ndim if axis >= 0 else axis for axis in chosen), None)

    def _matches(self, path: str, weight: str, pattern: str) -> bool:
        names = path, self.layer_of(weight)
        return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for name in names)

    def names(self, found: Sequence[Site]) -> list[str]:
        """A site takes the path of its activation module. Where that is shared, or there is none,
        it takes the path of the layer that feeds it."""
        uses = Counter(site.module for site in found)
        parts = Counter(site.weight for site in found if site.first_row >= 0)
        taken: Counter[str] = Counter()
        names = []
        for site in found:
            own = site.dedicated and uses[site.module] == 1
            name = site.module if own else self.layer_of(site.weight) or site.module
            if site.label:
                name = ".".join(filter(None, [site.module, site.label]))
            elif site.first_row >= 0 and parts[site.weight] > 1 and not own:
                name += f"[{site.first_row}:{site.first_row + site.units}]"
            name = name or site.activation
            taken[name] += 1
            names.append(name if taken[name] == 1 else f"{name}#{taken[name]}")
        return names


def _tidy(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != COMPILED)
