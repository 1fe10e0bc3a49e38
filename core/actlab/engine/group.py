"""Measures several members in one batch, on a copy of their weights, and waits for nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine import pictures
from actlab.engine.kernels import Call, run
from actlab.engine.modules import curve_of
from actlab.engine.network import Network
from actlab.engine.population import Population, as_targets
from actlab.engine.spec import EVAL_ROWS, PopulationSpec
from actlab.engine.weights import kinds_of
from actlab.measure.reduce import Reduction, count_below, gram_of, reduce_layers
from actlab.recording import Curve

SAMPLE_ROWS = 128  # for means, deviations and gradients before the last frame
STACK_VALUES = 1 << 20  # layers are measured together as far as they stay in the cache


@dataclass(frozen=True)
class Detail:
    """The dearer parts of a frame, which not every frame needs."""

    last: bool = False  # rows beyond the fixed ones count too
    sampled: bool = True
    pictures: bool = False  # histograms and the fit
    rank: bool = False
    responses: bool = False


@dataclass(eq=False)
class Measured:
    """A group's results, still on the device. A stack's first axis is by layer, then by member."""

    rows: int  # that the reductions and gradients rest on
    stacks: list[Reduction]
    tensors: dict[str, list[Tensor]]


class Group:
    """Buffers for `size` members that have the same activations and as many rows of data."""

    def __init__(self, spec: PopulationSpec, like: Tensor, size: int) -> None:
        self.spec = spec
        self._flat = like.new_zeros(3, size, spec.size)  # weights, gradients, last step
        self.network = Network(spec, self._flat[0], spec.eval_rows)
        # Under batch norm, a row's gradient depends on all the others.
        whole = spec.eval_rows <= 2 * SAMPLE_ROWS or spec.norm == "batch"
        self._sample = self.network if whole else self.network.head(SAMPLE_ROWS)
        self._norms = like.new_zeros(len(spec.fans), 4, size, dtype=torch.float64)
        self._splits: list[Split] = []
        self._others: dict[int, Network] = {}  # forward only, by their number of rows
        self._programs: dict[tuple, list[list[Call]]] = {}

    def load(self, population: Population, members: list[int]) -> None:
        self._members = torch.tensor(members, device=self._flat.device)
        torch.index_select(population.params, 0, self._members, out=self._flat[0])
        kinds = kinds_of([population.experiments[members[0]]])
        self._kinds = tuple(own * len(members) for own in kinds)
        if (splits := [population.splits[member] for member in members]) != self._splits:
            self._splits, rows = splits, self.network.rows
            self.network.x.copy_(_stacked([own.x_train for own in splits], slice(rows)))
            y = _stacked([own.y_train for own in splits], slice(rows))
            self.network.y.copy_(as_targets(y.view(len(y), rows, 1), self.spec))

    def measure(self, population: Population, detail: Detail) -> Measured:
        """Every fixed row goes forward, since only all of them show that a unit is dead. That
        gives the loss and the counts. All else is taken on the sample."""
        network = self.network
        sample = self._sample if detail.sampled else network
        forward, stacks, below = self._forward(network), [], []
        for layers, pre, out, curve in self._stacks(network):
            run(chain(*forward[layers]))
            x, y = pre[:, : sample.rows], out[:, : sample.rows]
            stacks.append(reduce_layers(x, y, curve, histograms=detail.pictures))
            below += [] if sample is network else [count_below(pre, curve)]
        run(forward[-1])
        tensors = {"below": below, "prediction": [network.prediction.clone()]}
        if detail.rank:
            tensors["grams"] = [gram_of(own) for hidden in network.hidden for own in hidden.out]

        held_out = slice(None if detail.last else EVAL_ROWS)
        passes = self._passes([split.x_val for split in self._splits], held_out)
        tensors["val"] = [other.prediction[..., :rows].clone() for other, rows in passes]
        if detail.pictures and self.spec.inputs <= 2:
            grid, _ = next(self._passes([pictures.grid(split) for split in self._splits]))
            tensors["grid"] = pictures.reduce(grid, responses=detail.responses)

        torch.index_select(population.direction, 0, self._members, out=self._flat[2])
        run(chain(*reversed(self._backward(sample))))
        tensors["norms"] = [self._norms.clone()]
        peak = population.peaks.index_select(0, self._members).amax((1, 2))
        tensors["peak"] = [torch.maximum(peak, network.logits.abs().amax((1, 2)))]
        return Measured(sample.rows, stacks, tensors)

    def count_other_rows(self) -> list[Tensor]:
        """`count_below` of each stack, on each chunk of the training rows after the fixed ones."""
        self._batch_statistics()
        rest = self._passes([split.x_train for split in self._splits], slice(EVAL_ROWS, None))
        return [
            count_below(pre[:, :rows], curve)
            for network, rows in rest
            for _, pre, _, curve in self._stacks(network)
        ]

    def state(self) -> dict[str, Tensor]:
        """For `modules.plain_network`, by member. Batch norm gets the fixed rows' statistics."""
        self._batch_statistics()
        *layers, output = self.network.params
        named = {f"{len(layers)}.weight": output["weight"]}
        named[f"{len(layers)}.bias"] = output["bias"][:, 0]
        for index, (own, hidden) in enumerate(zip(layers, self.network.hidden, strict=True)):
            named[f"{index}.0.weight"] = own["weight"]
            rows = {"0.bias": own["bias"], "1.weight": own.get("gain"), "1.bias": own.get("shift")}
            if self.spec.norm == "batch":
                rows |= {"1.running_mean": hidden.mean, "1.running_var": hidden.variance}
            named |= {f"{index}.{name}": row[:, 0] for name, row in rows.items() if row is not None}
        return {name: values.clone() for name, values in named.items()}

    def _batch_statistics(self) -> None:
        if self.spec.norm == "batch":
            run(chain(*self._forward(self.network)))

    def _forward(self, network: Network) -> list[list[Call]]:
        if (key := (network, "forward", self._kinds)) not in self._programs:
            self._programs[key] = network.forward(self._kinds)
        return self._programs[key]

    def _backward(self, network: Network) -> list[list[Call]]:
        """Each layer ends with its norms: of `_flat`'s three, and of the gradient at its
        pre-activations. In float64, squares neither vanish nor overflow."""
        if (key := (network, "backward", self._kinds)) not in self._programs:
            program = self._programs[key] = network.backward(self._kinds, self._flat[1])
            at_pre = [*(hidden.d_pre for hidden in network.hidden), network.d_logits]
            views = self.spec.views(self._flat.flatten(0, 1))
            norm = partial(torch.linalg.vector_norm, dim=(1, 2), dtype=torch.float64)
            for calls, own, d_pre, out in zip(program, views, at_pre, self._norms, strict=True):
                calls.append(partial(norm, own["weight"], out=out[:3].view(-1)))
                calls.append(partial(norm, d_pre, out=out[3]))
        return self._programs[key]

    def _stacks(self, network: Network) -> Iterator[tuple[slice, Tensor, Tensor, Curve]]:
        """Runs of layers with one width and activation: which, their stacks, and their curve."""
        first = 0
        for pre, out in network.stacks:
            most = max(1, STACK_VALUES // (self.spec.eval_rows * pre.shape[1] * pre.shape[3]))
            start = 0
            for (kind, *_), alike in groupby(self._kinds[first : first + len(pre)]):
                end = start + len(list(alike))
                for low in range(start, end, most):
                    high = min(low + most, end)
                    x, y = (own[low:high].flatten(0, 1)[..., None] for own in (pre, out))
                    yield slice(first + low, first + high), x, y, curve_of(*kind)
                start = end
            first += len(pre)

    def _passes(
        self, x: Sequence[np.ndarray], part: slice = slice(None)
    ) -> Iterator[tuple[Network, int]]:
        """Run each member's other rows through a chunk at a time; yields how many rows are real."""
        wanted = range(len(x[0]))[part]
        rows = min(len(wanted), EVAL_ROWS)
        if rows not in self._others:
            self._others[rows] = Network(self.spec, self._flat[0], rows, statistics=self.network)
        network = self._others[rows]
        for start in wanted[::rows]:
            chunk = _stacked(x, slice(start, start + rows))
            network.x[:, : chunk.shape[1]].copy_(chunk)
            run(chain(*self._forward(network)))
            yield network, chunk.shape[1]


def _stacked(arrays: Sequence[np.ndarray], rows: slice) -> Tensor:
    """These rows of each member's array. If all share one, the first axis has length 1."""
    if all(own is arrays[0] for own in arrays):
        return torch.from_numpy(arrays[0][None, rows])
    return torch.from_numpy(np.stack([own[rows] for own in arrays]))
