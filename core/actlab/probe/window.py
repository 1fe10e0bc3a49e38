"""The statistics that one frame rests on, merged over batches and over processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from actlab.capture.passes import Detail, ForwardPass
from actlab.capture.sites import Site
from actlab.capture.tensors import local
from actlab.measure.device import norms
from actlab.measure.heads import HeadStats
from actlab.measure.layer import GradientStats, LayerStats
from actlab.measure.task import TaskStats
from actlab.probe.losses import LossRecord
from actlab.probe.passes import TrainingPass
from actlab.probe.shards import ShardedNorm, UpdateSize
from actlab.recording import Wiring

WINDOW_ROWS = 256
WINDOW_STEPS = range(2, 33)
RANK_EVERY = 4  # frames
# The last frame rests on at least this many rows of each layer, examples and batches.
LAST_ROWS, LAST_EXAMPLES, LAST_BATCHES = 2048, 256, 4


@dataclass(frozen=True)
class ShortWindowDetail(Detail):
    """Marks the passes of a window that the schedule ends before it has its usual rows."""


@dataclass(eq=False)
class Window:
    """A few consecutive steps. It holds no tensor, so that it can be sent to another process."""

    step: int = 0
    layers: dict[Site, LayerStats] = field(default_factory=dict)
    ends: dict[Site, list[Site]] = field(default_factory=dict)  # see `Provenance.ends`
    residual: set[Site] = field(default_factory=set)
    gates: set[Site] = field(default_factory=set)
    wiring: dict[Site, Wiring] = field(default_factory=dict)
    heads: dict[str, HeadStats] = field(default_factory=dict)
    output_weight: str = ""
    output_gradient: GradientStats = field(default_factory=GradientStats)
    by_weight: dict[str, dict[str, float]] = field(default_factory=dict)  # metric, then name
    norms: dict[tuple[str, str], ShardedNorm] = field(default_factory=dict)  # by metric and name
    updates: dict[str, UpdateSize] = field(default_factory=dict)
    cut_short: bool = False
    doubtful: dict[Site, np.ndarray] = field(default_factory=dict)
    task: TaskStats = field(default_factory=TaskStats)
    logged: dict[str, float] = field(default_factory=dict)
    own: dict[str, float] = field(default_factory=dict)  # the user's, which no rule may read
    batches: int = 0
    examples: int = 0
    unobserved: dict[str, None] = field(default_factory=dict)  # an ordered set
    left_out: set[Site] = field(default_factory=set)
    applied: set[str] = field(default_factory=set)  # the weights of all layers that ran

    @property
    def rows(self) -> int:
        """Of the layer that has fewest. A position in an image or a sequence is a row."""
        return min((stats.rows for stats in self.layers.values()), default=self.examples)

    @property
    def full(self) -> frozenset[Site]:
        """The layers that have rows enough for a last frame. One with a row a position gets there
        long before one with a row an example."""
        enough = (s for s, own in self.layers.items() if own.rows >= LAST_ROWS)
        return frozenset(s for s in enough if self.layers[s].examples >= LAST_EXAMPLES)

    @property
    def is_enough_for_last(self) -> bool:
        enough = self.examples >= LAST_EXAMPLES and self.batches >= LAST_BATCHES
        return enough and self.rows >= LAST_ROWS

    @property
    def diverged(self) -> bool:
        values = self.task.values
        return not all(math.isfinite(values.get(name, 0.0)) for name in ("loss", "output_peak"))

    @property
    def weights(self) -> list[str]:
        names = [*(site.weight for site in self.layers), self.output_weight]
        return [name for name in dict.fromkeys(names) if name]

    @classmethod
    def of(cls, done: ForwardPass, examples: int, factor: float) -> "Window":
        """Of one pass that is over. Its gradients are multiplied by `factor`."""
        followed = done.detail.gradients or done.detail.rank
        window = cls(
            layers=done.layers,
            ends=done.provenance.ends(done.layers) if followed else {},
            residual=done.provenance.residual,
            gates=done.gates,
            wiring={site: done.wires.wiring(site) for site in done.layers if followed},
            heads=done.heads,
            output_weight=done.output_weight,
            output_gradient=done.output_gradient,
            cut_short=isinstance(done.detail, ShortWindowDetail),
            batches=1,
            examples=examples,
            unobserved=dict.fromkeys(done.unobserved),
            left_out=set(filter(done.is_hidden, done.left_out)),
            applied=set(done.wires.uses),
        )
        if done.output_weight:
            window.task.add({"output_peak": done.output_peak})
        if not math.isnan(done.output_cosine):
            window.task.add({"output_cosine": done.output_cosine})
        done.output_gradient.scale(factor)
        for stats in window.layers.values():
            stats.gradient.scale(factor)
            stats.examples = min(examples, stats.rows)
        return window

    def add_pass(self, done: TrainingPass, loss: LossRecord | None) -> None:
        """Gradients become those of each example's own loss, however the loop scaled them."""
        examples = (loss and loss.rows) or done.examples
        other = Window.of(
            done, examples, examples / loss.scale if loss and loss.scale else math.nan
        )
        other.task.add({"dropout": done.dropout, "batch_statistics": done.batch_statistics})
        for stats in other.layers.values():
            stats.fix_signal()
        if loss:
            other.task.add(loss.overall)
            if loss.rows or loss.targets is None:  # with every target ignored, the loss is 0/0
                other.task.add({"loss": loss.value, "score": loss.score}, examples)
        self.merge(other)

    def merge(self, later: "Window") -> None:
        for site, new in later.layers.items():
            if (stats := self.layers.setdefault(site, new)) is not new:
                stats.merge(new)
        for name, heads in later.heads.items():
            known = self.heads.setdefault(name, heads)
            if known is not heads and len(known.queries) == len(heads.queries):
                known.merge(heads)
        self.gates |= later.gates
        self.wiring |= later.wiring
        self.ends |= later.ends
        self.residual |= later.residual
        self.by_weight = later.by_weight | self.by_weight
        for key, norm in later.norms.items():
            self.norms[key] = self.norms.get(key, norm).merged(norm)
        for name, update in later.updates.items():
            self.updates[name] = self.updates.get(name, update).merged(update)
        self.cut_short |= later.cut_short
        self.output_weight = later.output_weight or self.output_weight
        self.output_gradient.merge(later.output_gradient)
        self.task.merge(later.task)
        self.batches += later.batches
        self.examples += later.examples
        self.unobserved |= later.unobserved
        self.left_out |= later.left_out
        self.applied |= later.applied

    def measure_weights(
        self, metric: str, tensors: Mapping[str, Tensor | None], scale: float = 1.0
    ) -> None:
        known = {name: own for name in self.weights if (own := tensors.get(name)) is not None}
        self.norms = {key: norm for key, norm in self.norms.items() if key[0] != metric}
        for name, size in zip(known, norms(map(local, known.values())), strict=True):
            self.norms[metric, name] = ShardedNorm.of(known[name], size / abs(scale or math.nan))

    def weight_metric(self, metric: str, name: str) -> float:
        if (metric, name) in self.norms:
            return self.norms[metric, name].total
        if metric == "update_ratio" and name in self.updates:
            return self.updates[name].ratio
        return self.by_weight.get(metric, {}).get(name, math.nan)
