"""Takes the frames of a population's members, on fixed rows and with dropout off.

The device is read once for all of them. What is then done in NumPy runs along each member's own
rows, so a frame is the same whichever members are measured beside it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
from weakref import WeakKeyDictionary

import numpy as np
import torch

from actlab.data import Split
from actlab.engine import pictures
from actlab.engine.group import Detail, Group, Measured
from actlab.engine.population import Population
from actlab.engine.spec import EVAL_ROWS, PopulationSpec
from actlab.measure import task
from actlab.measure.baselines import LossSpec, constant_guess, reduced, simple_fits
from actlab.measure.device import read_nested
from actlab.measure.frame import Measurements, make_frames
from actlab.measure.layer import LayerStats
from actlab.measure.reduce import count_regions, rank_of
from actlab.recording import Frame

FITTED_INPUTS = 1024  # more are projected down, as a fit's cost grows with their square

Arrays = dict[str, list[np.ndarray]]  # `Measured.tensors`, once they are read

_baselines: WeakKeyDictionary[Split, dict[str, dict[str, float]]] = WeakKeyDictionary()


class Evaluator:
    """Measures any members of one population, a `Group` at a time."""

    def __init__(self, population: Population) -> None:
        self.population, self.spec = population, population.spec
        self._groups: dict[int, Group] = {}  # by size

    def frames(self, members: Sequence[int], detail: Detail) -> dict[int, Frame]:
        population, groups = self.population, list(self._grouped(members))
        measured = [self._loaded(own).measure(population, detail) for own in groups]
        tensors = [(own.tensors, [stack.tensors for stack in own.stacks]) for own in measured]
        lr, rate, arrays = read_nested([population.lr, population.rate, tensors])
        found: dict[int, Measurements] = {}
        for group, own, (named, stacks) in zip(groups, measured, arrays, strict=True):
            parts = zip(
                self._layers(len(group), own, named, stacks),
                self._weights(named["norms"][0], own.rows, rate[group, 0]),
                self._overall(group, named, lr[:, 0]),
                pictures.draw(self.spec, *named["grid"]) if "grid" in named else [{}] * len(group),
                strict=True,
            )
            found |= {
                member: Measurements(*part) for member, part in zip(group, parts, strict=True)
            }
        if detail.last:
            self._confirm_stuck(groups, measured, found)
        return dict(zip(found, make_frames(population.step, list(found.values())), strict=True))

    def state_dicts(self, members: Sequence[int]) -> dict[int, dict[str, np.ndarray]]:
        """The weights for `modules.plain_network`."""
        groups = list(self._grouped(members))
        states = read_nested([self._loaded(own).state() for own in groups], widen=False)
        normed = range(len(self.spec.widths) * (self.spec.norm == "batch"))
        counts = {f"{layer}.1.num_batches_tracked": self.population.step for layer in normed}
        return {
            member: {name: values[place] for name, values in state.items()}
            | {name: np.array(count) for name, count in counts.items()}
            for group, state in zip(groups, states, strict=True)
            for place, member in enumerate(group)
        }

    def _grouped(self, members: Sequence[int]) -> Iterator[list[int]]:
        """Sizes are powers of two, so that a few sets of buffers serve any number of members."""
        alike = defaultdict(list)
        for member in members:
            own, split = self.population.experiments[member], self.population.splits[member]
            alike[own.activations, own.leak, len(split.x_train), len(split.x_val)].append(member)
        for left in alike.values():
            while left:
                size = 1 << min(len(left), self.spec.measured_together).bit_length() - 1
                yield left[:size]
                del left[:size]

    def _loaded(self, members: list[int]) -> Group:
        if (size := len(members)) not in self._groups:
            self._groups[size] = Group(self.spec, self.population.params, size)
        self._groups[size].load(self.population, members)
        return self._groups[size]

    def _layers(
        self, size: int, measured: Measured, named: Arrays, stacks: list[list[np.ndarray]]
    ) -> list[list[LayerStats]]:
        """By member and layer."""
        stats: list[LayerStats] = []
        for index, (stack, arrays) in enumerate(zip(measured.stacks, stacks, strict=True)):
            stats += (each := stack.stats(arrays))
            if named["below"]:
                counts = count_regions(stack.curve, named["below"][index], self.spec.eval_rows)
                for own, counted in zip(each, counts, strict=True):
                    own.recount(counted, self.spec.eval_rows)
        for own, gram in zip(stats, named.get("grams", ()), strict=False):
            own.rank = rank_of(gram)
        return [stats[place::size] for place in range(size)]

    def _weights(
        self, norms: np.ndarray, rows: int, rate: np.ndarray
    ) -> list[dict[str, np.ndarray]]:
        """For each member by layer, the output layer last."""
        sizes, gradients, steps, at_pre = np.where(np.isfinite(norms), norms, np.nan).transpose(
            1, 2, 0
        )
        rms = at_pre * np.sqrt([rows / units for _, units in self.spec.fans])  # of a row's own loss
        moved = rate[:, None] * steps if self.population.step else np.nan
        ratios = moved / np.where(sizes > 0, sizes, np.nan)
        found = {"pre_grad_rms": rms, "unit_grad_rms": rms, "grad_norm": gradients}
        return _by_member(found | {"weight_norm": sizes, "update_ratio": ratios})

    def _overall(self, members: list[int], named: Arrays, lr: np.ndarray) -> list[dict[str, float]]:
        spec, splits = self.spec, [self.population.splits[member] for member in members]
        (prediction,), val = named["prediction"], np.concatenate(named["val"], axis=2)
        y = np.array([split.y_train[: spec.eval_rows].T for split in splits])
        y_val = np.array([split.y_val[: val.shape[2]].T for split in splits])
        found = {
            "loss": task.losses(prediction, y, spec.loss),
            "score": task.scores(prediction, y),
            "val_loss": task.losses(val, y_val, spec.loss),
            "val_score": task.scores(val, y_val),
            **task.output_ranges(prediction),
            "output_peak": named["peak"][0],
        }
        overall = _by_member(found)
        for own, member, split in zip(overall, members, splits, strict=True):
            experiment = self.population.experiments[member]
            own |= {"val_rows": val.shape[2], "output_squashed": spec.output != "linear"}
            own |= {"dropout": experiment.dropout, "weight_decay": experiment.weight_decay}
            own["lr"] = float(f"{lr[member]:.7g}")  # 0.1, not 0.10000000149
            own |= baselines(split, spec)
        return overall

    def _confirm_stuck(
        self, groups: list[list[int]], measured: list[Measured], found: dict[int, Measurements]
    ) -> None:
        """A unit that is flat on the fixed rows may fire on another: count those on every row."""
        doubtful = [
            (group, own.stacks, rows)
            for group, own in zip(groups, measured, strict=True)
            if (rows := len(self.population.splits[group[0]].x_train)) > EVAL_ROWS
            and any(_suspects(layer).any() for member in group for layer in found[member].layers)
        ]
        counted = read_nested([self._loaded(group).count_other_rows() for group, *_ in doubtful])
        for (group, stacks, rows), below in zip(doubtful, counted, strict=True):
            totals = (np.sum(below[index :: len(stacks)], axis=0) for index in range(len(stacks)))
            rest = (
                counts
                for stack, total in zip(stacks, totals, strict=True)
                for counts in count_regions(stack.curve, total, rows - EVAL_ROWS)
            )
            for place, (member, counts) in enumerate(zip(cycle(group), rest)):
                own = found[member].layers[place // len(group)]
                flags = _suspects(own)
                own.counts[:, flags] = (own.counts + counts)[:, flags] / rows * own.rows


def _suspects(layer: LayerStats) -> np.ndarray:
    return (layer.counts[:2] == layer.rows).any(axis=0)


def _by_member(found: dict[str, np.ndarray]) -> list[dict]:
    return [dict(zip(found, own, strict=True)) for own in zip(*found.values(), strict=True)]


def baselines(split: Split, spec: PopulationSpec) -> dict[str, float]:
    """With the data's scale. They are worked out once for each split and loss."""
    known = _baselines.setdefault(split, {})
    if spec.loss not in known:
        x, y = (torch.from_numpy(own[:EVAL_ROWS]) for own in (split.x_train, split.y_train))
        x_val, y_val = torch.from_numpy(split.x_val), torch.from_numpy(split.y_val)
        loss = LossSpec(spec.loss, split.outputs, len(split.classes))
        found = task.input_scale(x) | task.target_scale(y, split.outputs)
        found |= constant_guess(loss, y)
        found["val_constant_score"] = constant_guess(loss, y_val)["constant_score"]
        x, x_val = (reduced(rows, FITTED_INPUTS) for rows in (x, x_val[:EVAL_ROWS]))
        known[spec.loss] = found | simple_fits(loss, x, y, (x_val, y_val[:EVAL_ROWS]))
    return known[spec.loss]
