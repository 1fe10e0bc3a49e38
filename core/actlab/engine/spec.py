"""What the members of a population share, and where their parameters lie in one flat buffer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from actlab.engine.kernels import padded
from actlab.errors import InputError
from actlab.machine import memory_left
from actlab.settings.experiment import Experiment

EVAL_ROWS = 2048  # a frame rests on at most this many training rows
EVAL_SAMPLE = 128  # of those, for means, deviations and gradients before the last frame
MEMORY_SHARE = 0.5  # of the free memory, for one population
CACHE_BYTES = 4 << 20  # populations up to this size train fastest per member
GROUP_BYTES = 24 << 20  # of buffers, for the snapshots that are measured in one batch
BACKLOG_BYTES = 192 << 20  # of snapshots that wait to be measured


@dataclass(frozen=True)
class PopulationSpec:
    """Experiments with equal specs can train together, as one population."""

    inputs: int
    widths: tuple[int, ...]
    outputs: int
    classes: bool
    output: str  # the activation before the loss; cross-entropy has its own softmax
    loss: str
    norm: str
    residual: bool
    dropout: bool
    clip: bool
    optimizer: str
    batch: int
    eval_rows: int
    steps: int
    device: str

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        split = experiment.split()
        return cls.given(experiment, split.inputs, len(split.classes), len(split.x_train))

    @classmethod
    def given(cls, experiment: Experiment, inputs: int, classes: int, rows: int = 1) -> Self:
        """`classes` is 0 where the target is a number."""
        loss, output = experiment.loss, experiment.output
        if loss == "auto":
            loss = "cross_entropy" if classes else "mse"
        if output == "auto":
            output = "softmax" if classes else "linear"
        if loss == "cross_entropy" and not classes:
            raise InputError("loss: cross_entropy needs classes, but the target holds numbers")
        return cls(
            inputs=inputs,
            widths=experiment.widths,
            outputs=classes or 1,
            classes=bool(classes),
            output="linear" if (output, loss) == ("softmax", "cross_entropy") else output,
            loss=loss,
            norm=experiment.norm,
            residual=experiment.residual,
            dropout=experiment.dropout > 0,
            clip=experiment.clip > 0,
            optimizer=experiment.optimizer,
            batch=min(experiment.batch_size, rows),
            eval_rows=min(EVAL_ROWS, rows),
            steps=experiment.steps,
            device=experiment.device,
        )

    @cached_property
    def fans(self) -> list[tuple[int, int]]:
        """Fan-in and units of every layer, the output layer last."""
        return list(zip((self.inputs, *self.widths), (*self.widths, self.outputs), strict=True))

    def skips(self, layer: int) -> bool:
        return self.residual and layer < len(self.widths) and len(set(self.fans[layer])) == 1

    @cached_property
    def _blocks(self) -> list[dict[str, tuple[int, int]]]:
        blocks = [{"weight": (units, fan_in), "bias": (1, units)} for fan_in, units in self.fans]
        if self.norm != "none":
            for block in blocks[:-1]:
                block["gain"] = block["shift"] = block["bias"]
        return blocks

    @cached_property
    def size(self) -> int:
        """The length of one member's parameters, padding included."""
        return sum(padded(math.prod(dims)) for block in self._blocks for dims in block.values())

    def views(self, flat: Tensor) -> list[dict[str, Tensor]]:
        """Each layer's part of a (members, size) buffer: `weight` is (members, units, fan-in);
        `bias`, and a norm's `gain` and `shift`, are (members, 1, units)."""
        layers: list[dict[str, Tensor]] = []
        start = 0
        for block in self._blocks:
            layers.append({})
            for name, dims in block.items():
                layers[-1][name] = flat[:, start : start + math.prod(dims)].unflatten(1, dims)
                start += padded(math.prod(dims))
        return layers

    def _pass_bytes(self, rows: int) -> int:
        per_unit = 2 + (self.norm != "none") + self.residual + 2 * self.dropout
        scratch = 3 * sum(set(self.widths)) + 2 * self.inputs + 4 * self.outputs
        return 4 * rows * (per_unit * sum(self.widths) + scratch)

    @property
    def member_bytes(self) -> int:
        return 4 * 5 * self.size + self._pass_bytes(self.batch)  # weights, gradients, optimizer

    @property
    def members_in_cache(self) -> int:
        budget = CACHE_BYTES if self.device == "cpu" else 256 * CACHE_BYTES
        return max(1, budget // self.member_bytes)

    @property
    def samples(self) -> bool:
        """Whether a sample repays its own pass. Under batch norm, each row needs all the rest."""
        return self.eval_rows > 2 * EVAL_SAMPLE and self.norm != "batch"

    def measured_together(self, *, sampled: bool) -> int:
        """A power of two."""
        budget = GROUP_BYTES if self.device == "cpu" else 16 * GROUP_BYTES
        transient = 4 * self.eval_rows * (3 * sum(set(self.widths)) + self.inputs)
        each = self._pass_bytes(self.eval_rows)
        if sampled and self.samples:
            each = self._pass_bytes(EVAL_SAMPLE) + transient
        return 1 << max(1, budget // (each + 12 * self.size)).bit_length() - 1

    @property
    def most_snapshots(self) -> int:
        """How many may wait to be measured."""
        room = self.device == "cpu" and memory_left() > 8 * BACKLOG_BYTES
        return room * BACKLOG_BYTES // (8 * self.size)

    def check_resources(self, members: int = 1) -> None:
        """Refuse what cannot run here, before anything is allocated."""
        free = memory_left()
        if self.device != "cpu":
            if (torch.device(self.device).index or 0) >= torch.cuda.device_count():
                raise InputError(
                    f"device: PyTorch {torch.__version__} finds no GPU {self.device!r} on this "
                    "computer. Use cpu, or install PyTorch's CUDA build."
                )
            free = torch.cuda.mem_get_info(self.device)[0]
        # Frames take three passes (training rows, held-out rows, the picture), and copies of the
        # weights: the evaluator's three, and those being saved. It has groups of several sizes.
        frames = 2 * self._pass_bytes(self.eval_rows) + self._pass_bytes(1024) + 24 * self.size
        needed = (
            members * self.member_bytes
            + min(members, 2 * self.measured_together(sampled=False) - 1) * frames
        )
        if needed > MEMORY_SHARE * free:
            raise InputError(
                f"width, depth: this network needs about {needed / 1e9:,.1f} GB of memory, and "
                f"may use {MEMORY_SHARE * free / 1e9:,.1f} GB, half of what is free. "
                "Use fewer or narrower layers, or a smaller batch."
            )
