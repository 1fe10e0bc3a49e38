"""Takes the frames of a population's members, on fixed rows and with dropout off.

The device is read once for all of them. What is then done in NumPy runs along each member's own
rows, so a frame is the same whichever members are measured beside it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from actlab.data import Split
from actlab.engine import pictures
from actlab.engine.group import Detail, Group, Measured
from actlab.engine.population import Snapshot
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
    """Measures snapshots of one spec, a `Group` at a time. They may be of different steps."""

    def __init__(self, spec: PopulationSpec) -> None:
        self.spec = spec
        self._groups: dict[int, Group] = {}  # by size

    def frames(self, snapshots: Sequence[Snapshot], detail: Detail) -> dict[Snapshot, Frame]:
        groups = list(self._grouped(snapshots, sampled=detail.sampled))
        measured = [self._loaded(own).measure(detail) for own in groups]
        tensors = [(own.tensors, [stack.tensors for stack in own.stacks]) for own in measured]
        found: dict[Snapshot, Measurements] = {}
        for group, own, (named, stacks) in zip(groups, measured, read_nested(tensors), strict=True):
            parts = zip(
                [snapshot.step for snapshot in group],
                self._layers(len(group), own, named, stacks),
                self._weights(group, named, own.rows),
                self._overall(group, named),
                pictures.draw(self.spec, *named["grid"]) if "grid" in named else [{}] * len(group),
                strict=True,
            )
            found |= {
                snapshot: Measurements(*part) for snapshot, part in zip(group, parts, strict=True)
            }
        if detail.last:
            self._confirm_stuck(groups, found)
        return dict(zip(found, make_frames(list(found.values())), strict=True))

    def state_dicts(self, snapshots: Sequence[Snapshot]) -> dict[Snapshot, dict[str, np.ndarray]]:
        """The weights for `modules.plain_network`."""
        groups = list(self._grouped(snapshots, sampled=False))
        states = read_nested([self._loaded(own).state() for own in groups], widen=False)
        normed = range(len(self.spec.widths) * (self.spec.norm == "batch"))
        return {
            snapshot: {name: values[place] for name, values in state.items()}
            | {f"{layer}.1.num_batches_tracked": np.array(snapshot.step) for layer in normed}
            for group, state in zip(groups, states, strict=True)
            for place, snapshot in enumerate(group)
        }

    def _grouped(self, snapshots: Sequence[Snapshot], *, sampled: bool) -> Iterator[list[Snapshot]]:
        """Sizes are powers of two, so that a few sets of buffers serve any number of snapshots."""
        alike = defaultdict(list)
        for snapshot in snapshots:
            own, split = snapshot.experiment, snapshot.split
            alike[own.activations, own.leak, len(split.x_train), len(split.x_val)].append(snapshot)
        for left in alike.values():
            while left:
                size = min(
                    1 << len(left).bit_length() - 1, self.spec.measured_together(sampled=sampled)
                )
                yield left[:size]
                del left[:size]

    def _loaded(self, group: list[Snapshot]) -> Group:
        if (size := len(group)) not in self._groups:
            self._groups[size] = Group(self.spec, group[0].params, size)
        self._groups[size].load(group)
        return self._groups[size]

    def _layers(
        self, size: int, measured: Measured, named: Arrays, stacks: list[list[np.ndarray]]
    ) -> list[list[LayerStats]]:
        """By member and layer."""
        read = zip(measured.stacks, stacks, strict=True)
        stats = [own for stack, arrays in read for own in stack.stats(arrays)]
        for layer, below in enumerate(named["below"]):
            each, rows = stats[layer * size : (layer + 1) * size], self.spec.eval_rows
            for own, counts in zip(each, count_regions(each[0].curve, below, rows), strict=True):
                own.recount(counts, rows)
        for own, gram in zip(stats, named["grams"], strict=False):
            own.rank = rank_of(gram)
        return [stats[place::size] for place in range(size)]

    def _weights(
        self, group: list[Snapshot], named: Arrays, rows: int
    ) -> list[dict[str, np.ndarray]]:
        """For each member by layer, the output layer last."""
        norms, (_, rate, _) = named["norms"][0].transpose(1, 2, 0), named["scalars"]
        sizes, gradients, steps, at_pre = np.where(np.isfinite(norms), norms, np.nan)
        rms = at_pre * np.sqrt([rows / units for _, units in self.spec.fans])  # of a row's own loss
        moved = np.where([own.step for own in group], rate, np.nan)[:, None] * steps
        ratios = moved / np.where(sizes > 0, sizes, np.nan)
        found = {"pre_grad_rms": rms, "unit_grad_rms": rms, "grad_norm": gradients}
        return _by_member(found | {"weight_norm": sizes, "update_ratio": ratios})

    def _overall(self, group: list[Snapshot], named: Arrays) -> list[dict[str, float]]:
        spec, splits = self.spec, [own.split for own in group]
        lr, _, peak = named["scalars"]
        (prediction,), val = named["prediction"], np.concatenate(named["val"], axis=2)
        y = np.array([split.y_train[: spec.eval_rows].T for split in splits])
        y_val = np.array([split.y_val[: val.shape[2]].T for split in splits])
        found = {
            "loss": task.losses(prediction, y, spec.loss),
            "score": task.scores(prediction, y),
            "val_loss": task.losses(val, y_val, spec.loss),
            "val_score": task.scores(val, y_val),
            **task.output_ranges(prediction),
            "output_peak": peak,
        }
        overall = _by_member(found)
        for own, snapshot, rate in zip(overall, group, lr, strict=True):
            experiment = snapshot.experiment
            own |= {"val_rows": val.shape[2], "output_squashed": spec.output != "linear"}
            own |= {"dropout": experiment.dropout, "weight_decay": experiment.weight_decay}
            own["lr"] = float(f"{rate:.7g}")  # 0.1, not 0.10000000149
            own |= baselines(snapshot.split, spec)
        return overall

    def _confirm_stuck(
        self, groups: list[list[Snapshot]], found: dict[Snapshot, Measurements]
    ) -> None:
        """A unit that is flat on the fixed rows may fire on another: count those on every row."""
        doubtful = [
            group
            for group in groups
            if len(group[0].split.x_train) > EVAL_ROWS
            and any(_suspects(layer).any() for member in group for layer in found[member].layers)
        ]
        counted = read_nested([self._loaded(group).count_other_rows() for group in doubtful])
        for group, layers in zip(doubtful, counted, strict=True):
            rows = len(group[0].split.x_train)
            for layer, below in enumerate(layers):
                each = [found[member].layers[layer] for member in group]
                rest = count_regions(each[0].curve, below, rows - EVAL_ROWS)
                for own, counts in zip(each, rest, strict=True):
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
