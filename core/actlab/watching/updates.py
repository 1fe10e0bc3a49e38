"""What the optimizer's steps show: how far they move the weights, and whether they blow up."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from actlab.measure.tally import norm
from actlab.watching.tensors import thinned

ENTRIES = 1 << 16  # of a larger layer, evenly spaced units stand for the rest
SPIKE = 10.0
ALERT_STEPS = 32  # every step is read for this long, at the start and after a spike
EVERY = 8  # steps, otherwise
ACCELERATOR_EVERY = 16  # reading a number from an accelerator makes the loop wait


class Snapshot:
    """Weights before a step."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._views = {name: thinned(weight.detach(), ENTRIES) for name, weight in weights.items()}
        self._copies = {name: view.clone() for name, view in self._views.items()}

    def ratios(self) -> dict[str, float]:
        return {
            name: norm(self._copies[name].sub_(view)) / (norm(view) or math.nan)
            for name, view in self._views.items()
        }


class Tripwire:
    """The only thing read between frames: the gradient of the output layer. It grows with the last
    hidden layer's outputs and with the error, and a NaN anywhere reaches it."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._every = EVERY if weight.device.type == "cpu" else ACCELERATOR_EVERY
        self._record, self._alert_until = 0.0, ALERT_STEPS
        self.due = 0  # the next step to read

    def tripped(self, step: int) -> bool:
        """Whether the gradient is not finite, or SPIKE times any before it."""
        self.due = step + (1 if step < self._alert_until else self._every)
        if (gradient := self._weight.grad) is None or gradient.is_sparse:
            return False
        size = torch.linalg.vector_norm(thinned(gradient, ENTRIES)).item()
        if math.isnan(size):
            size = math.inf  # no later reading beats it, so it trips once
        if size <= self._record:
            return False
        record, self._record = self._record, size
        if size <= SPIKE * record or (not record and math.isfinite(size)):
            return False
        self.due, self._alert_until = step + 1, step + ALERT_STEPS
        return True
