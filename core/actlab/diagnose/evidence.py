"""What the rules read: a recording's numbers as arrays."""

from functools import cached_property

import numpy as np

from actlab.recording import Observation, Recording

LARGE = 10  # root mean square of an input or of the targets; initialisations assume about 1
SHUT_GATE = 0.8  # of its outputs; a gate is meant to be fully open or shut much of the time
BARELY_TRAINED = 0.1  # of their own size: weights have moved less than this


class Evidence:
    """A recording of at least one frame. A number that is missing is NaN, and so compares false."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.setup = recording, recording.setup
        self.steps = recording.steps
        self.start, self.step = int(self.steps[0]), int(self.steps[-1])
        self.sizes = recording.sizes
        self.curves = [layer.curve for layer in self.setup.layers]
        self._series: dict[str, np.ndarray] = {}
        self._tables: dict[str, np.ndarray] = {}

    def series(self, name: str) -> np.ndarray:
        """One overall number: (frames,)."""
        if name not in self._series:
            self._series[name] = self.recording.overall(name)
        return self._series[name]

    def first(self, name: str) -> float:
        return _first_known(self.series(name))

    def last(self, name: str) -> float:
        return _first_known(self.series(name)[::-1])

    def peak(self, name: str) -> float:
        return highest(self.series(name))

    def table(self, name: str) -> np.ndarray:
        """One layer measure: (frames, layers)."""
        if name not in self._tables:
            self._tables[name] = self.recording.by_layer(name).astype(float)
        return self._tables[name]

    def now(self, name: str) -> np.ndarray:
        """One layer measure at the last frame before any divergence: (layers,)."""
        return self.table(name)[self.latest]

    def name(self, index: int) -> int | str:
        return self.setup.layers[index].name

    def named(self, indices: np.ndarray | list[int]) -> tuple[int | str, ...]:
        return tuple(map(self.name, indices))

    def onset(self, flags: np.ndarray) -> int:
        """The step of the first flagged frame."""
        return int(self.steps[np.argmax(flags)])

    @property
    def supervised(self) -> bool:
        return self.setup.objective == "supervised"

    @property
    def live(self) -> bool:
        """A run that was stopped before its planned end is judged as a live one."""
        status = self.recording.status
        return status == "running" or (status == "stopped" and self.step < (self.setup.steps or 0))

    @cached_property
    def observed(self) -> dict[str, Observation]:
        """What has been seen directly so far, by name."""
        ended = self.recording.status != "running"
        return {o.kind: o for o in self.setup.observations if ended or o.step <= self.step}

    @cached_property
    def score(self) -> np.ndarray:
        """On training rows. A watched run's R² is steadier if it comes from the loss."""
        if self.setup.loss == "mse" and not self.setup.classes:
            return 1 - self.series("loss") / self.last("constant_loss")
        return self.series("score")

    @cached_property
    def fit_gain(self) -> float:
        """How much of what a constant guess gets wrong the better simple fit gets right."""
        constant = self.last("constant_score")
        return float(np.divide(self.last("fit_score") - constant, 1 - constant))

    @cached_property
    def diverged(self) -> bool:
        """A watched loop may carry on after its numbers have turned to NaN."""
        loss, std = np.isfinite(self.series("loss")), np.isfinite(self.table("act_std"))
        broke = loss.any() and not loss[-1] and (std[0] & ~std[-1]).any()
        return self.recording.status == "diverged" or bool(broke)

    @cached_property
    def latest(self) -> int:
        """The last of the frames in which the most layers were measured."""
        measured = np.isfinite(self.table("sparsity")).sum(axis=1)
        return len(measured) - 1 - int(measured[::-1].argmax())

    @cached_property
    def guess(self) -> float:
        """The loss of a constant guess, or failing that the first loss."""
        constant = self.series("constant_loss")
        constant = constant[np.isfinite(constant) & (constant > 0)]
        return float(constant.mean()) if len(constant) else self.first("loss")

    @cached_property
    def relative_loss(self) -> np.ndarray:
        """The loss as a multiple of `guess`."""
        return self.series("loss") / (self.guess if self.guess > 0 else np.nan)

    @cached_property
    def saturated(self) -> np.ndarray:
        """The share of outputs on a tail, for activations that are bounded above.

        ELU's floor is left to the rule for dying units. Where ReLU6 is often at its ceiling, its
        zeros count too: the weights have made a switch of it.
        """
        bounded = np.array([np.isfinite(curve.high) for curve in self.curves], dtype=bool)
        saturated = self.table("saturated")
        gates = np.array([layer.gate for layer in self.setup.layers], dtype=bool)
        bounded = bounded & ~(gates & (saturated < SHUT_GATE))
        return (
            np.where(saturated >= 0.3, np.fmax(self.table("flat"), saturated), saturated) * bounded
        )

    @cached_property
    def cumulative_update(self) -> float:
        """An upper estimate of how far the busiest layer's weights moved, over their size."""
        speeds = np.fmax.reduce(self.table("update_ratio"), axis=1, initial=np.nan)[1:]
        speeds = np.where(
            speeds > 0, speeds, np.fmax(speeds, self.series("output_update_ratio")[1:])
        )
        known = np.isfinite(speeds)
        if "frozen" in self.observed and not speeds[known].any():  # adapters are not measured
            return np.nan
        return float(speeds[known] @ np.diff(self.steps)[known]) if known.any() else np.nan

    @cached_property
    def growth(self) -> float:
        """The most that any layer's weights have been, over their size at the start."""
        ratios = self.table("weight_norm") / self.table("weight_norm")[0]
        return highest(ratios[np.isfinite(ratios)])

    @property
    def barely_trained(self) -> bool:
        return self.cumulative_update < BARELY_TRAINED


def highest(values: np.ndarray) -> float:
    """The largest known value, or NaN."""
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))


def lowest(values: np.ndarray) -> float:
    return float(np.fmin.reduce(values, axis=None, initial=np.nan))


def _first_known(values: np.ndarray) -> float:
    return float(values[np.isfinite(values).argmax()])
