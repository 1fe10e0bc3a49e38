"""Measures how far one update moves the weights."""

import math
from collections.abc import Mapping

from torch import Tensor

from actlab.capture.tensors import local, subsample
from actlab.measure.device import norms

ENTRIES = 1 << 16  # of a larger layer, evenly spaced units stand for the rest


class UpdateMeter:
    """The size of the latest measured step, over the size of the weights."""

    def __init__(self) -> None:
        self.ratios: dict[str, float] = {}  # by the weights' name
        self.moved: set[str] = set()  # those that have ever been seen to change
        self.step = -1  # the latest at which it was asked
        self._before: dict[str, tuple[Tensor, Tensor]] = {}  # a view, and its copy

    def start(self, weights: Mapping[str, Tensor]) -> None:
        views = {name: subsample(local(weight), ENTRIES) for name, weight in weights.items()}
        self._before = {name: (view, view.clone()) for name, view in views.items()}

    def clear(self) -> None:
        self.ratios, self._before = {}, {}

    def finish(self) -> None:
        if before := self._before:
            sizes = iter(
                norms(own for view, copy in before.values() for own in (copy - view, view))
            )
            self.ratios = {name: next(sizes) / (next(sizes) or math.nan) for name in before}
            self.moved |= {name for name, ratio in self.ratios.items() if ratio}
            self._before = {}
