"""Adds up the training passes that one frame rests on, over batches and over processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from actlab.measure.tally import norm
from actlab.watching.losses import Score
from actlab.watching.passes import Gradient, Pass, Sighting
from actlab.watching.sites import Site

SIGNAL_ROWS = 8  # fewer say nothing about a unit's spread
_COMBINE = {"output_min": np.minimum} | dict.fromkeys(
    ("output_max", "output_peak", "output_sum_gap", "broadcast"), np.maximum
)


@dataclass(eq=False)
class Window:
    """Holds no tensor, so that it can be sent to another process."""

    step: int = 0
    sightings: dict[Site, Sighting] = field(default_factory=dict)
    signals: dict[Site, float] = field(default_factory=dict)
    output_weight: str = ""
    output_gradient: Gradient = field(default_factory=Gradient)
    by_weight: dict[str, dict[str, float]] = field(default_factory=dict)  # measure, then name
    batches: int = 0
    examples: int = 0
    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    loss_examples: int = 0
    overall: dict[str, float] = field(default_factory=dict)
    loss: str = ""
    classes: int = 0
    unobserved: dict[str, None] = field(default_factory=dict)  # an ordered set
    left_out: set[Site] = field(default_factory=set)

    @property
    def rows(self) -> int:
        """Of the layer that has fewest. A position in an image or a sequence is a row."""
        return min((seen.tally.rows for seen in self.sightings.values()), default=self.examples)

    def mean(self, total: float) -> float:
        return total / self.loss_examples if self.loss_examples else math.nan

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss_sum + self.overall.get("output_peak", 0.0))

    @property
    def weights(self) -> list[str]:
        names = [*(site.weight for site in self.sightings), self.output_weight]
        return [name for name in dict.fromkeys(names) if name]

    def add_pass(self, done: Pass, score: Score | None) -> None:
        """Gradients become those of each example's own loss, however the loop scaled them."""
        examples = (score and score.rows) or done.examples
        factor = examples / score.scale if score and score.scale else math.nan
        other = Window(
            sightings=done.sightings,
            output_weight=done.output_weight,
            output_gradient=done.output_gradient,
            batches=1,
            examples=examples,
            unobserved=dict.fromkeys(done.unobserved),
            left_out=set(filter(done.is_hidden, done.left_out)),
        )
        if done.output_weight:
            other.overall["output_peak"] = done.output_peak
        done.output_gradient.scale(factor)
        for site, seen in other.sightings.items():
            seen.gradient.scale(factor)
            seen.examples = min(examples, seen.tally.rows)
            if seen.tally.rows >= SIGNAL_ROWS:  # across steps, moving biases would pass for signal
                with np.errstate(all="ignore"):
                    _, mean, _, square = seen.tally.sums / seen.tally.rows
                    other.signals[site] = math.sqrt(np.maximum(square - mean**2, 0).mean())
        if score:
            other.overall |= score.overall
            if score.rows or score.targets is None:  # with every target ignored, the loss is 0/0
                other.loss_sum, other.loss_examples = score.value * examples, examples
                other.accuracy_sum = score.accuracy * examples
        self.add(other)

    def add(self, other: "Window") -> None:
        for site, new in other.sightings.items():
            seen = self.sightings.setdefault(site, new)
            if seen is not new:
                histograms = new.tally.histograms, seen.tally.histograms
                seen.tally += new.tally
                if seen.tally.histograms is None:
                    seen.tally.histograms = next((h for h in histograms if h is not None), None)
                seen.gradient += new.gradient
                seen.examples += new.examples
                seen.rank = new.rank if math.isnan(seen.rank) else seen.rank
        self.signals |= other.signals
        self.output_weight = other.output_weight or self.output_weight
        self.output_gradient += other.output_gradient
        self.batches += other.batches
        self.examples += other.examples
        self.loss_sum += other.loss_sum
        self.accuracy_sum += other.accuracy_sum
        self.loss_examples += other.loss_examples
        for name, value in other.overall.items():
            earlier = self.overall.get(name, value)
            self.overall[name] = _COMBINE[name](earlier, value) if name in _COMBINE else value
        self.unobserved |= other.unobserved
        self.left_out |= other.left_out

    def measure_weights(
        self, measure: str, tensors: Mapping[str, Tensor | None], scale: float = 1.0
    ) -> None:
        self.by_weight[measure] = {
            name: norm(tensor.detach().to_dense()) / abs(scale or math.nan)
            for name in self.weights
            if (tensor := tensors.get(name)) is not None
        }
