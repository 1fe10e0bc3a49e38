"""Takes one member's frame, on fixed rows, with dropout off. It works on a copy of the weights."""

from collections.abc import Iterator
from itertools import chain, groupby
from weakref import WeakKeyDictionary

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
from actlab.measure import task
from actlab.measure.baselines import LossSpec, constant_guess, reduced, simple_fits
from actlab.measure.device import norms
from actlab.measure.frame import make_frame
from actlab.measure.layer import LayerStats
from actlab.measure.reduce import count_regions, effective_rank, measure_layers
from actlab.recording import Curve, Frame

FITTED_INPUTS = 1024  # more are projected down, as a fit's cost grows with their square
STACK_VALUES = 1 << 17  # layers are measured together as far as they stay in the cache

_baselines: WeakKeyDictionary[Split, dict[str, dict[str, float]]] = WeakKeyDictionary()


class Evaluator:
    """One network of a spec, into which any member's weights can be loaded to be measured."""

    def __init__(self, spec: PopulationSpec, like: Tensor) -> None:
        self.spec = spec
        self._params, self._grads = like.new_zeros(1, spec.size), like.new_zeros(1, spec.size)
        self._network = Network(spec, self._params, spec.eval_rows)
        self._grad_views = spec.views(self._grads)
        self._split: Split | None = None
        self._others: dict[int, Network] = {}  # forward only, by their number of rows
        self._programs: dict[tuple, list[list[Call]]] = {}

    def frame(
        self, population: Population, member: int, *, last: bool, detail: pictures.Detail
    ) -> Frame:
        split, network = self._load(population, member), self._network
        forward, stats = self._program(network), list[LayerStats]()
        for layers, pre, out, curve in self._stacks():
            run(chain(*forward[layers]))
            stats += measure_layers(pre, out, curve, histograms=detail.pictures)
        run(forward[-1])
        for own, hidden in zip(stats, network.hidden, strict=True) if detail.rank else ():
            own.rank = effective_rank(hidden.out[0])

        overall = self._overall(split, last)
        overall["lr"] = float(f"{float(population.lr[member]):.7g}")  # 0.1, not 0.10000000149
        experiment = population.experiments[member]
        overall |= {"dropout": experiment.dropout, "weight_decay": experiment.weight_decay}
        overall["output_peak"] = float(
            torch.maximum(population.peaks[member].amax(), network.logits.abs().amax())
        )
        weights = self._gradients() | self._updates(population, member)

        if last and len(split.x_train) > network.rows:
            self._confirm_stuck(split, stats)
        drawn = {}
        if detail.pictures and split.inputs <= 2:
            grid = next(self._passes(pictures.grid(split)))[0]
            drawn = pictures.draw(grid, responses=detail.responses)
        return make_frame(population.step, stats, weights, overall, pictures=drawn)

    def state_dict(self, population: Population, member: int) -> dict[str, np.ndarray]:
        """The weights for `modules.plain_network`. Batch norm gets the fixed rows' statistics."""
        self._load(population, member)
        *layers, output = self._network.params
        named = {f"{len(layers)}.weight": output["weight"][0]}
        named[f"{len(layers)}.bias"] = output["bias"][0, 0]
        if self.spec.norm == "batch":
            run(chain(*self._program(self._network)))
        for index, (own, hidden) in enumerate(zip(layers, self._network.hidden, strict=True)):
            named[f"{index}.0.weight"] = own["weight"][0]
            rows = {"0.bias": own["bias"], "1.weight": own.get("gain"), "1.bias": own.get("shift")}
            if self.spec.norm == "batch":
                rows |= {"1.running_mean": hidden.mean, "1.running_var": hidden.variance}
                named[f"{index}.1.num_batches_tracked"] = torch.tensor(population.step)
            named |= {f"{index}.{name}": row[0, 0] for name, row in rows.items() if row is not None}
        return {name: values.cpu().numpy().copy() for name, values in named.items()}

    def _load(self, population: Population, member: int) -> Split:
        experiment, network = population.experiments[member], self._network
        self._params.copy_(population.params[member])
        self._kinds = kinds_of([experiment])
        split = population.splits[member]
        if split is not self._split:
            self._split = split
            network.x[0] = torch.from_numpy(split.x_train[: network.rows])
            self._y = torch.from_numpy(split.y_train[: network.rows])
            network.y[0] = as_targets(self._y.view(-1, 1), self.spec)
        return split

    def _program(self, network: Network, *, backward: bool = False) -> list[list[Call]]:
        key = network, backward, self._kinds
        if key not in self._programs:
            self._programs[key] = (
                network.backward(self._kinds, self._grads)
                if backward
                else network.forward(self._kinds)
            )
        return self._programs[key]

    def _stacks(self) -> Iterator[tuple[slice, Tensor, Tensor, Curve]]:
        """Runs of layers with one width and activation: which, their buffers, and their curve."""
        first = 0
        for pre, out in self._network.stacks:
            most, start = max(1, STACK_VALUES // pre[0].numel()), 0
            for (kind,), alike in groupby(self._kinds[first : first + len(pre)]):
                end = start + len(list(alike))
                for low in range(start, end, most):
                    own = slice(low, min(low + most, end))
                    layers = slice(first + own.start, first + own.stop)
                    yield layers, pre[own, 0], out[own, 0], curve_of(*kind)
                start = end
            first += len(pre)

    def _gradients(self) -> dict[str, np.ndarray]:
        """By layer, the output layer last."""
        network = self._network
        at_pre = [*(hidden.d_pre for hidden in network.hidden), network.d_logits]
        rms = np.empty(len(at_pre))
        for layer, calls in reversed(list(enumerate(self._program(network, backward=True)))):
            run(calls)
            rms[layer] = network.rows * norms([at_pre[layer]])[0] / at_pre[layer].numel() ** 0.5
        sizes = np.array(norms(own["weight"] for own in self._grad_views))
        return {"pre_grad_rms": rms, "unit_grad_rms": rms, "grad_norm": sizes}

    def _updates(self, population: Population, member: int) -> dict[str, np.ndarray]:
        """By layer, the output layer last. Overwrites the gradients."""
        sizes = np.array(norms(own["weight"] for own in self._network.params))
        self._grads.copy_(population.direction[member])
        steps = np.array(norms(own["weight"] for own in self._grad_views))
        rate = float(population.rate[member]) if population.step else np.nan
        with np.errstate(all="ignore"):
            ratios = np.where(sizes > 0, rate * steps / sizes, np.nan)
        return {"weight_norm": sizes, "update_ratio": ratios}

    def _baselines(self, split: Split) -> dict[str, float]:
        """With the data's scale. They are worked out once for each split and loss."""
        known, name = _baselines.setdefault(split, {}), self.spec.loss
        if name not in known:
            x, y = torch.from_numpy(split.x_train[: len(self._y)]), self._y
            loss = LossSpec(name, split.outputs, len(split.classes))
            found = task.input_scale(x) | task.target_scale(y, split.outputs)
            found |= constant_guess(loss, y)
            x_val, y_val = torch.from_numpy(split.x_val), torch.from_numpy(split.y_val)
            found["val_constant_score"] = constant_guess(loss, y_val)["constant_score"]
            x, x_val = (reduced(rows, FITTED_INPUTS) for rows in (x, x_val[:EVAL_ROWS]))
            found |= simple_fits(loss, x, y, (x_val, y_val[:EVAL_ROWS]))
            known[name] = found
        return known[name]

    def _overall(self, split: Split, last: bool) -> dict[str, float]:
        loss = self.spec.loss
        prediction = self._network.prediction[0].T.cpu()
        held_out = len(split.x_val) if last else EVAL_ROWS
        passes = self._passes(split.x_val[:held_out])
        val = torch.cat([net.prediction[0].T[:rows].to("cpu", copy=True) for net, rows in passes])
        y_val = torch.from_numpy(split.y_val[:held_out])
        return {
            "loss": task.loss_of(prediction, self._y, loss),
            "score": task.score_of(prediction, self._y),
            "val_loss": task.loss_of(val, y_val, loss),
            "val_score": task.score_of(val, y_val),
            "val_rows": len(y_val),
            **task.output_range(prediction),
            "output_squashed": self.spec.output != "linear",
            **self._baselines(split),
        }

    def _passes(self, x: np.ndarray) -> Iterator[tuple[Network, int]]:
        """Run other rows through the network a chunk at a time; yields how many rows are real."""
        rows = min(len(x), EVAL_ROWS)
        if rows not in self._others:
            self._others[rows] = Network(self.spec, self._params, rows, statistics=self._network)
        network = self._others[rows]
        for chunk in torch.from_numpy(x).split(rows):
            network.x[0, : len(chunk)] = chunk
            run(chain(*self._program(network)))
            yield network, len(chunk)

    def _confirm_stuck(self, split: Split, stats: list[LayerStats]) -> None:
        """A unit that is flat on the fixed rows may fire on another: count those on every row."""
        suspects = [(own.counts[:2] == own.rows).any(axis=0) for own in stats]
        if not any(flags.any() for flags in suspects):
            return
        totals = [own.counts.copy() for own in stats]
        for network, rows in self._passes(split.x_train[self._network.rows :]):
            for total, hidden, (kind,) in zip(totals, network.hidden, self._kinds, strict=True):
                total += count_regions(hidden.pre[0, :rows], curve_of(*kind))
        for own, total, flags in zip(stats, totals, suspects, strict=True):
            own.counts[:, flags] = total[:, flags] / len(split.x_train) * own.rows
