"""Measures several snapshots in one batch, on a copy of their weights, and waits for nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from actlab.data import Split
from actlab.engine import pictures
from actlab.engine.kernels import Call, run
from actlab.engine.modules import curve_of
from actlab.engine.network import Hidden, Network
from actlab.engine.population import Snapshot, as_targets
from actlab.engine.spec import EVAL_ROWS, EVAL_SAMPLE, PopulationSpec
from actlab.engine.weights import kinds_of
from actlab.measure.reduce import Reduction, count_below, gram_of, reduce_layers
from actlab.recording import Curve

LARGE_MATRIX = 1 << 14  # entries
STACK_VALUES = 1 << 20  # layers are measured together as far as they stay in the cache


@dataclass(frozen=True)
class Detail:
    """The dearer parts of a frame, which not every frame needs."""

    last: bool = False  # rows beyond the fixed ones count too
    sampled: bool = True
    pictures: bool = False  # histograms and the fit
    rank: bool = False
    responses: bool = False
    weights: bool = False  # kept beside the frame


@dataclass(eq=False)
class Measured:
    """A group's results, still on the device. A stack's first axis is by layer, then by member."""

    rows: int  # that the reductions and gradients rest on
    stacks: list[Reduction]
    tensors: dict[str, list[Tensor]]


class Group:
    """Buffers for `size` snapshots that have the same activations and as many rows of data."""

    def __init__(self, spec: PopulationSpec, like: Tensor, size: int) -> None:
        self.spec = spec
        self._flat = like.new_zeros(3, size, spec.size)  # weights, gradients, last step
        self._norms = like.new_zeros(len(spec.fans), 4, size, dtype=torch.float64)
        self._networks: dict[tuple[str, int], Network] = {}  # by what they hold, and their rows
        self._holding: dict[Network, tuple] = {}  # the data in each, which is seldom another
        self._programs: dict[tuple, list[list[Call]]] = {}

    def load(self, members: Sequence[Snapshot]) -> None:
        self._members, self._splits = members, [own.split for own in members]
        torch.stack([own.params for own in members], out=self._flat[0])
        self._kinds = tuple(own * len(members) for own in kinds_of([members[0].experiment]))

    def measure(self, detail: Detail) -> Measured:
        """Every fixed row goes forward, since only all of them show that a unit is dead. That
        gives the loss and the counts. All else is taken on the sample."""
        sampled = detail.sampled and self.spec.samples
        network = whole = self._first(EVAL_SAMPLE if sampled else self.spec.eval_rows)
        forward, stacks = self._forward(network), []
        for layers, pre, out, curve in self._stacks(network):
            run(chain(*forward[layers]))
            stacks.append(reduce_layers(pre, out, curve, histograms=detail.pictures))
        run(forward[-1])
        tensors: dict[str, list[Tensor]] = {"below": [], "grams": []}
        if sampled:
            whole, _ = next(self._chunks("x_train", slice(EVAL_ROWS)))
            for hidden, curve in self._layers(whole):
                tensors["grams"] += map(gram_of, hidden.out) if detail.rank else ()
                tensors["below"].append(_count(hidden, curve, whole.rows))
        elif detail.rank:
            tensors["grams"] = [gram_of(own) for hidden in whole.hidden for own in hidden.out]
        tensors["prediction"] = [whole.prediction.clone()]
        lr, rate, peak = torch.stack([own.scalars for own in self._members], dim=1)
        tensors["scalars"] = [lr, rate, torch.maximum(peak, whole.logits.abs().amax((1, 2)))]

        tensors["val"] = []
        for other, rows in self._chunks("x_val", slice(None if detail.last else EVAL_ROWS)):
            run(chain(*self._forward(other)))
            tensors["val"].append(other.prediction[..., :rows].clone())
        if detail.pictures and self.spec.inputs <= 2:
            grid, _ = next(self._chunks("grid"))
            run(chain(*self._forward(grid)))
            tensors["grid"] = pictures.reduce(grid, responses=detail.responses)

        torch.stack([own.direction for own in self._members], out=self._flat[2])
        run(chain(*reversed(self._backward(network))))
        tensors["norms"] = [self._norms.clone()]
        return Measured(network.rows, stacks, tensors)

    def count_other_rows(self) -> list[Tensor]:
        """`count_below` of each layer, on the training rows after the fixed ones."""
        self._batch_statistics()
        each = [
            [_count(*layer, rows) for layer in self._layers(network)]
            for network, rows in self._chunks("x_train", slice(EVAL_ROWS, None))
        ]
        return [torch.stack(layer).sum(0, dtype=torch.int64) for layer in zip(*each, strict=True)]

    def state(self) -> dict[str, Tensor]:
        """For `modules.plain_network`, by member. Batch norm gets the fixed rows' statistics."""
        self._batch_statistics()
        *layers, output = self.spec.views(self._flat[0])
        named = {f"{len(layers)}.weight": output["weight"]}
        named[f"{len(layers)}.bias"] = output["bias"][:, 0]
        for index, own in enumerate(layers):
            named[f"{index}.0.weight"] = own["weight"]
            rows = {"0.bias": own["bias"], "1.weight": own.get("gain"), "1.bias": own.get("shift")}
            if self.spec.norm == "batch":
                hidden = self._first(self.spec.eval_rows).hidden[index]
                rows |= {"1.running_mean": hidden.mean, "1.running_var": hidden.variance}
            named |= {f"{index}.{name}": row[:, 0] for name, row in rows.items() if row is not None}
        return {name: values.clone() for name, values in named.items()}

    def _batch_statistics(self) -> None:
        if self.spec.norm == "batch":
            run(chain(*self._forward(self._first(self.spec.eval_rows))))

    def _forward(self, network: Network) -> list[list[Call]]:
        if (key := (network, "forward", self._kinds)) not in self._programs:
            self._programs[key] = network.forward(self._kinds)
        return self._programs[key]

    def _backward(self, network: Network) -> list[list[Call]]:
        """Each layer ends with its norms: of `_flat`'s three, and of the gradient at its
        pre-activations."""
        if (key := (network, "backward", self._kinds)) not in self._programs:
            program = self._programs[key] = network.backward(self._kinds, self._flat[1])
            at_pre = [*(hidden.d_pre for hidden in network.hidden), network.d_logits]
            views = self.spec.views(self._flat.flatten(0, 1))
            for calls, own, d_pre, out in zip(program, views, at_pre, self._norms, strict=True):
                calls.append(partial(_norms, own["weight"], out[:3].view(-1)))
                calls.append(partial(_norms, d_pre, out[3]))
        return self._programs[key]

    def _stacks(self, network: Network) -> Iterator[tuple[slice, Tensor, Tensor, Curve]]:
        """Runs of layers with one width and activation: which, their stacks, and their curve."""
        first = 0
        for pre, out in network.stacks:
            most = max(1, STACK_VALUES // pre[0].numel())
            start = 0
            for (kind, *_), alike in groupby(self._kinds[first : first + len(pre)]):
                end = start + len(list(alike))
                for low in range(start, end, most):
                    high = min(low + most, end)
                    x, y = (own[low:high].flatten(0, 1)[..., None] for own in (pre, out))
                    yield slice(first + low, first + high), x, y, curve_of(*kind)
                start = end
            first += len(pre)

    def _layers(self, network: Network) -> Iterator[tuple[Hidden, Curve]]:
        """Goes forward, and yields each hidden layer while its results last."""
        *forward, output = self._forward(network)
        for calls, hidden, (kind, *_) in zip(forward, network.hidden, self._kinds, strict=True):
            run(calls)
            yield hidden, curve_of(*kind)
        run(output)

    def _first(self, rows: int) -> Network:
        """A network that holds the first training rows, with their targets."""
        if (key := ("first", rows)) not in self._networks:
            self._networks[key] = Network(self.spec, self._flat[0], rows)
        if self._fill(network := self._networks[key], "x_train", slice(rows)):
            y = _stacked([own.y_train for own in self._splits], slice(rows))
            network.y.copy_(as_targets(y.view(len(y), rows, 1), self.spec))
        return network

    def _chunks(self, name: str, part: slice = slice(None)) -> Iterator[tuple[Network, int]]:
        """A network that holds each chunk of these rows in turn, and how many of them are real."""
        wanted = range(len(_rows(self._splits[0], name)))[part]
        if (key := (name, rows := min(len(wanted), EVAL_ROWS))) not in self._networks:
            fixed = self._first(self.spec.eval_rows) if self.spec.norm == "batch" else None
            self._networks[key] = Network(
                self.spec, self._flat[0], rows, statistics=fixed, transient=name != "grid"
            )
        for start in wanted[::rows]:
            self._fill(self._networks[key], name, slice(start, start + rows))
            yield self._networks[key], min(rows, wanted.stop - start)

    def _fill(self, network: Network, name: str, rows: slice) -> bool:
        """Whether it did not hold them yet."""
        if self._holding.get(network) == (wanted := (self._splits, rows)):
            return False
        self._holding[network] = wanted
        x = _stacked([_rows(own, name) for own in self._splits], rows)
        network.x[:, : x.shape[1]].copy_(x)
        return True


def _norms(matrices: Tensor, out: Tensor) -> None:
    """In float64, squares neither vanish nor overflow. But a CPU is several times faster without
    it, so a large matrix gets it only if its norm is extreme."""
    exact = partial(vector_norm, matrices, dim=(1, 2), dtype=torch.float64)
    if not matrices.is_cpu or matrices.shape[1:].numel() < LARGE_MATRIX:
        exact(out=out)
        return
    vector_norm(vector_norm(matrices, dim=2), dim=1, dtype=torch.float64, out=out)
    if not (ordinary := out.log10().abs_() < 12).all():
        torch.where(ordinary, out, exact(), out=out)


def _count(layer: Hidden, curve: Curve, rows: int) -> Tensor:
    return count_below(layer.pre[:, :rows, :, None], curve, layer.scratch[:, :rows, :, None])


def _rows(split: Split, name: str) -> np.ndarray:
    return pictures.grid(split) if name == "grid" else getattr(split, name)


def _stacked(arrays: Sequence[np.ndarray], rows: slice) -> Tensor:
    """These rows of each member's array. If all share one, the first axis has length 1."""
    if all(own is arrays[0] for own in arrays):
        return torch.from_numpy(arrays[0][None, rows])
    return torch.from_numpy(np.stack([own[rows] for own in arrays]))
