"""Frames and their tables: what diagnosis, charts and exports read. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from actlab import metrics

if TYPE_CHECKING:
    import pandas as pd

TOP_K, THRESHOLDED = "top-k", "thresholded"  # codes; "threshold" is an activation of PyTorch
UNIT_STATES = ("missing", "dead", "stuck", "dormant", "active")  # each has the first that applies
REACH = 6.0  # curves and histograms of pre-activations span ±REACH; the end bins hold the rest
BINS = 48
CURVE_X = np.linspace(-REACH, REACH, 2 * BINS + 1)

# Under any but the first, the loss cannot say whether the network has learnt.
Objective = Literal["supervised", "adversarial", "reinforcement", "contrastive"]
Status = Literal["running", "finished", "diverged", "stopped"]


class _Record(BaseModel):
    """Frozen, and written as JSON with infinities kept."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)


class Segment(_Record):
    """A stretch of an activation's input, from the previous segment's end to `end`."""

    end: float
    closed: bool  # whether `end` itself belongs to it
    zero: bool
    flat: bool
    saturated: bool
    off: bool  # a rectifier's negative flat side


class Curve(_Record):
    """The shape of an activation, derived from the function itself."""

    segments: tuple[Segment, ...]
    values: tuple[float, ...]  # at CURVE_X
    slopes: tuple[float, ...]
    steepest: float
    low: float  # the range of its outputs; may be infinite
    high: float
    linear: bool

    @property
    def rectifier(self) -> bool:
        return self.segments[0].off

    @property
    def stepwise(self) -> bool:
        """Whether it is level everywhere. A module that detaches has no slope either."""
        return self.steepest == 0 and bool((np.diff(self.values) == 0).mean() > 0.6)

    @property
    def flat_spans(self) -> list[tuple[float, float]]:
        """Where it is flat, within ±REACH."""
        ends = np.clip([-REACH, *(segment.end for segment in self.segments)], -REACH, REACH)
        return [(ends[i], ends[i + 1]) for i, segment in enumerate(self.segments) if segment.flat]

    @property
    def span(self) -> tuple[float, float]:
        """The range that a histogram of outputs covers."""
        low = min(self.values)
        return low, max(*self.values, low + 1e-3)


class Wiring(_Record):
    """Which of a model's parameters belong to a layer's units."""

    fed_by: tuple[str, ...] = ()  # weights; of a gated product, the gate's and then the other's
    first_rows: tuple[int, ...] = ()  # of each, where several layers share one matrix
    norm: str = ""  # the gain of a norm between those weights and the activation
    read_by: tuple[str, ...] = ()
    tangled: str = ""  # why a unit cannot be matched to rows and columns of those, if it cannot


class Layer(_Record):
    """A hidden layer: numbered from 1 by the engine, named by module path when watched."""

    name: int | str
    activation: str
    units: int
    curve: Curve
    residual: bool = False  # whether a skip connection goes round it
    ends: tuple[
        int, ...
    ] = ()  # the last layers of the paths through it; by default the last of all
    gate: bool = False  # whether it scales another signal, as in an LSTM
    wiring: Wiring = Wiring()

    @property
    def is_code(self) -> bool:
        """Whether only some units are kept in each row. Of those, only the outputs are known."""
        return self.activation in (TOP_K, THRESHOLDED)


class Attention(_Record):
    """An attention layer, named by module path."""

    name: str
    heads: int


class Observation(_Record):
    """Something amiss that was seen directly in a watched loop."""

    what: str  # a key of `diagnose.direct.SEEN`
    step: int
    names: tuple[str, ...] = ()  # of the layers or operations concerned


class Mark(_Record):
    """Something done to the network in mid-run."""

    step: int
    label: str


class Plot(_Record):
    """Training rows to draw under the fit, for data with one or two inputs."""

    x: tuple[tuple[float, ...], ...]
    y: tuple[float, ...]
    low: tuple[float, ...]  # the corners of the grid on which the network is drawn
    high: tuple[float, ...]


class Setup(_Record):
    """What stays the same from frame to frame."""

    layers: tuple[Layer, ...] = ()
    attention: tuple[Attention, ...] = ()
    steps: int | None = None  # how many are planned, if that is known
    loss: str = ""  # "cross_entropy", "mse", or the name of another loss
    classes: tuple[str, ...] = ()
    target: str = ""  # the column of a user's file that it predicts
    marks: tuple[Mark, ...] = ()
    unobserved: tuple[str, ...] = ()  # what could not be seen, a sentence each
    plot: Plot | None = None
    optimizer: str = ""  # its name, in lower case
    watched: bool = False
    inspected: bool = False  # whether it was only measured, and not trained
    pretrained: bool = False  # whether the weights had been trained before the first frame
    objective: Objective = "supervised"
    observations: tuple[Observation, ...] = ()


@dataclass(frozen=True, eq=False)
class Frame:
    """One measurement of the network, after `step` updates. A missing number is NaN."""

    step: int
    overall: dict[str, float]  # of metrics.OVERALL
    layers: dict[str, np.ndarray]  # of metrics.BY_LAYER, each (layers,)
    units: dict[str, np.ndarray]  # firing_rate, and state as an index into UNIT_STATES; by layer
    pictures: dict[str, np.ndarray] = field(default_factory=dict)  # not in every frame
    logged: dict[str, float] = field(default_factory=dict)  # the user's own; no rule reads them
    heads: dict[str, np.ndarray] = field(default_factory=dict)  # of metrics.BY_HEAD, end to end

    def __post_init__(self) -> None:
        metrics.check(self.overall, metrics.OVERALL)
        metrics.check(self.layers, metrics.BY_LAYER)
        metrics.check(self.heads, metrics.BY_HEAD)

    def value(self, name: str) -> float:
        """One overall metric."""
        metrics.check([name], metrics.OVERALL)
        return self.overall.get(name, np.nan)


@dataclass(eq=False)
class Recording:
    """A run's frames so far, with what they have in common."""

    setup: Setup = field(default_factory=Setup)
    frames: list[Frame] = field(default_factory=list)
    status: Status = "running"

    @property
    def steps(self) -> np.ndarray:
        return np.array([frame.step for frame in self.frames], dtype=np.int64)

    @property
    def names(self) -> list[int | str]:
        return [layer.name for layer in self.setup.layers]

    @property
    def sizes(self) -> np.ndarray:
        return np.array([layer.units for layer in self.setup.layers], dtype=np.int64)

    @property
    def score_name(self) -> str:
        return "accuracy" if self.setup.classes else "R²"

    def overall(self, name: str) -> np.ndarray:
        """One number over time: (frames,)."""
        metrics.check([name], metrics.OVERALL)
        return np.array([frame.overall.get(name, np.nan) for frame in self.frames], dtype=float)

    def by_layer(self, name: str) -> np.ndarray:
        """One measure over time: (frames, layers)."""
        metrics.check([name], metrics.BY_LAYER)
        missing = np.full(len(self.setup.layers), np.nan)
        rows = [frame.layers.get(name, missing) for frame in self.frames]
        return np.array(rows).reshape(len(rows), len(missing))

    def first_layer(self, name: str) -> np.ndarray:
        """One measure of the first layer over time; missing if no layer was observed."""
        return self.by_layer(name)[:, 0] if self.setup.layers else np.full(len(self.frames), np.nan)

    def share(self, name: str) -> np.ndarray:
        """A share over all the units of the network, over time: (frames,)."""
        return self.by_layer(name) @ self.sizes / (self.sizes.sum() or np.nan)

    def by_unit(self, name: str) -> np.ndarray:
        """`firing_rate`, `state` or `rows_since_fired` over time: (frames, all units)."""
        missing = np.full(self.sizes.sum(), np.nan, np.float32)
        rows = [frame.units.get(name, missing) for frame in self.frames]
        return np.array(rows).reshape(len(rows), self.sizes.sum())

    def by_head(self, name: str) -> np.ndarray:
        """One measure over time: (frames, all attention heads)."""
        missing = np.full(sum(own.heads for own in self.setup.attention), np.nan)
        rows = [frame.heads.get(name, missing) for frame in self.frames]
        return np.array(rows).reshape(len(rows), len(missing))

    def unit_range(self, index: int) -> slice:
        """Where the layer at this position lies among a frame's units."""
        start = int(self.sizes[:index].sum())
        return slice(start, start + self.setup.layers[index].units)

    def at(self, step: int | None) -> Frame:
        """The latest frame by a step, or the last of all."""
        later = len(self.frames) if step is None else int((self.steps <= step).sum())
        return self.frames[max(later - 1, 0)]

    def last_finite(self, name: str) -> Frame:
        """The last frame in which any layer has this measure. Divergence leaves the last empty."""
        known = (f for f in reversed(self.frames) if np.isfinite(f.layers.get(name, np.nan)).any())
        return next(known, self.frames[-1])

    def until(self, index: int) -> Self:
        """The recording as it stood at one frame."""
        if index >= len(self.frames) - 1:
            return self
        return type(self)(self.setup, self.frames[: index + 1], "running")

    def history_table(self) -> "pd.DataFrame":
        import pandas as pd

        first = ["loss", "val_loss", "val_score"]
        others = sorted({name for frame in self.frames for name in frame.overall} - {*first})
        columns = {"step": self.steps, **{name: self.overall(name) for name in first + others}}
        for name in sorted({name for frame in self.frames for name in frame.logged}):
            values = [frame.logged.get(name, np.nan) for frame in self.frames]
            columns[metrics.column(name)] = np.array(values)
        return pd.DataFrame(columns)

    def layer_table(self) -> "pd.DataFrame":
        measures = {name: self.by_layer(name).ravel() for name in metrics.BY_LAYER}
        measures["rows"] = np.nan_to_num(measures["rows"]).astype(np.int64)
        return self._table(np.ones_like(self.sizes), measures)

    def unit_table(self) -> "pd.DataFrame":
        import pandas as pd

        numbers = [unit for size in self.sizes for unit in range(size)]
        columns = {
            "unit": np.tile(np.array(numbers, dtype=np.int64), len(self.frames)),
            "firing_rate": self.by_unit("firing_rate").ravel(),
            "state": pd.Index(UNIT_STATES).take(self.by_unit("state").ravel().astype(np.intp)),
        }
        if any("rows_since_fired" in frame.units for frame in self.frames):
            columns["rows_since_fired"] = self.by_unit("rows_since_fired").ravel()
        return self._table(self.sizes, columns)

    def head_table(self) -> "pd.DataFrame":
        sizes = np.array([own.heads for own in self.setup.attention], dtype=np.int64)
        numbers = np.array([head for size in sizes for head in range(size)], dtype=np.int64)
        columns = {"head": np.tile(numbers, len(self.frames))}
        columns |= {name: self.by_head(name).ravel() for name in metrics.BY_HEAD}
        return self._table(sizes, columns, [own.name for own in self.setup.attention])

    def _table(
        self, rows_per_layer: np.ndarray, columns: dict[str, np.ndarray], names: list | None = None
    ) -> "pd.DataFrame":
        import pandas as pd

        layers = np.repeat(np.arange(len(rows_per_layer)), rows_per_layer)
        return pd.DataFrame(
            {
                "step": np.repeat(self.steps, len(layers)),
                "layer": pd.Index(self.names if names is None else names).take(
                    np.tile(layers, len(self.frames))
                ),
                **columns,
            }
        )
