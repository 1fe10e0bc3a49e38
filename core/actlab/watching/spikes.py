"""Notices between frames that training has blown up, so that a frame can be brought forward."""

import math

import torch

from actlab.capture import ModuleIndex
from actlab.capture.tensors import local_part, strided_view

READ_ENTRIES = 1 << 16  # of a larger gradient, evenly spaced rows stand for the rest
SPIKE_FACTOR = 10.0  # times the largest gradient so far
JUMP_FACTOR = 3.0  # times the recent level; the data may have changed, which is not yet a spike
LEVEL_DECAY = 0.8  # per reading, so that the recent level forgets a peak in about ten readings
ALERT_STEPS = 32  # every step is read for this long, at the start and after a spike
CPU_STEPS_BETWEEN_READINGS = 8
ACCELERATOR_STEPS_BETWEEN_READINGS = 16  # reading a number from one makes the loop wait for it


class SpikeDetector:
    """Reads only the gradient of the output layer's weight.

    That gradient grows with the last hidden layer's outputs and with the error, and any NaN in the
    forward pass reaches it.
    """

    def __init__(self, index: ModuleIndex, weight_name: str) -> None:
        self.next_step = 0  # at which it should be read
        self.has_jumped = False  # whether the latest reading was far above those just before it
        self._index = index
        self._weight_name = weight_name  # the weight itself may be replaced in mid-run
        self._usual_gap = ACCELERATOR_STEPS_BETWEEN_READINGS
        if index.weights[weight_name].is_cpu:
            self._usual_gap = CPU_STEPS_BETWEEN_READINGS
        self._alert_until = ALERT_STEPS
        self._latest_jump = -math.inf  # the step of the latest reading that had jumped
        self._largest = 0.0
        self._recent_level = math.inf

    def read_at(self, step: int) -> None:
        """Bring the next reading forward to this step."""
        self.next_step = step

    def has_jumped_lately(self, step: int) -> bool:
        return step - self._latest_jump <= ALERT_STEPS

    def has_spiked(self, step: int) -> bool:
        """Take a reading, and say whether it is not finite or far above any before it."""
        self.next_step = step + (1 if step < self._alert_until else self._usual_gap)
        weight = self._index.weights.get(self._weight_name)
        gradient = None if weight is None else weight.grad
        if gradient is None or gradient.is_sparse:
            return False
        size = torch.linalg.vector_norm(strided_view(local_part(gradient), READ_ENTRIES)).item()
        if math.isnan(size):
            size = math.inf  # no later reading is larger, so it counts only once
        self._follow_level(size)
        if self.has_jumped:
            self._latest_jump = step
        largest_before, self._largest = self._largest, max(self._largest, size)
        is_first_reading = largest_before == 0 and math.isfinite(size)
        if is_first_reading or size <= SPIKE_FACTOR * largest_before:
            return False
        self.next_step = step + 1
        self._alert_until = step + ALERT_STEPS
        return True

    def _follow_level(self, size: float) -> None:
        self.has_jumped = size > JUMP_FACTOR * self._recent_level
        if math.isinf(self._recent_level):
            self._recent_level = size
        else:
            self._recent_level = max(size, LEVEL_DECAY * self._recent_level)
