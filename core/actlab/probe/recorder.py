"""Windows and logged values in, a recording out."""

import math
import time
from collections.abc import Collection

from torch import Tensor

from actlab import metrics
from actlab.capture import ModuleIndex
from actlab.capture.sites import Site
from actlab.measure.frame import Measurements, make_frames
from actlab.measure.heads import HeadStats
from actlab.measure.layer import LayerStats
from actlab.probe.checks import LoopChecks
from actlab.probe.losses import LossRecord
from actlab.probe.window import Window
from actlab.recording import UNIT_STATES, Attention, Frame, Layer, Recording, Wiring

MAX_UNOBSERVED = 20
LASTING = {"loss", "constant_loss"}  # once logged, they stand in every frame
LOGGABLE = {name for name, metric in metrics.OVERALL.items() if metric.loggable}
SETTLING_STEPS, SETTLING_SECONDS = 8, 5.0  # the first frames wait, until every layer has run


class Log:
    """What the user has logged, until it is given to a window."""

    def __init__(self) -> None:
        self._values: dict[str, float | Tensor] = {}
        self._new: set[str] = set()  # the names logged since the latest window
        self._loss_in_step = False  # whether the loop logs its loss before the update
        self._awaiting: Window | None = None  # one whose step's loss may still be logged

    def add(self, values: dict[str, float | Tensor], *, in_step: bool) -> None:
        self._values |= values
        self._new |= values.keys()
        if "loss" in values:
            self._loss_in_step = in_step
            if self._awaiting and not in_step:
                self._awaiting.logged["loss"], self._awaiting = float(values["loss"]), None

    def give(self, window: Window, *, everything: bool = False) -> None:
        names = self._values.keys() if everything else self._new | (LASTING & self._values.keys())
        window.logged |= {name: float(self._values[name]) for name in names}
        self._new, self._awaiting = set(), None if self._loss_in_step else window

    def end_step(self) -> None:
        self._awaiting = None


class Recorder:
    """Makes the frames. Each must fit one list of layers, which the first windows settle.

    Windows are held for a step, as a loss may be logged after it.
    """

    def __init__(self, recording: Recording, index: ModuleIndex) -> None:
        self.recording, self._index = recording, index
        self.held: list[Window] = []
        self._sites: list[Site] | None = None
        self._started = 0.0

    def is_settled(self, step: int) -> bool:
        self._started = self._started or time.monotonic()  # a trainer's set-up does not count
        return step > SETTLING_STEPS or time.monotonic() - self._started > SETTLING_SECONDS

    def note(self, *sentences: str) -> None:
        """Name something that could not be observed."""
        known = self.recording.setup.unobserved
        if not set(sentences) <= set(known):
            self.update(unobserved=tuple(dict.fromkeys(known + sentences))[:MAX_UNOBSERVED])

    def describe(
        self,
        checks: LoopChecks,
        loss: LossRecord | None,
        step: int,
        moved: Collection[str],
        classes: int | None = None,
    ) -> None:
        """Bring the setup up to date with what has been seen of the training."""
        seen = checks.observations(step, moved)
        self.update(observations=seen, objective=checks.objective, pretrained=checks.pretrained)
        if loss:
            count = (
                loss.spec.classes if classes is None else classes and (loss.spec.classes or classes)
            )
            self.update(loss=loss.spec.name, classes=tuple(map(str, range(count))))

    def release(self) -> bool:
        """Record the windows that are held, up to any that diverged. Returns whether one did."""
        windows, self.held = self.held, []
        broken = [index for index, window in enumerate(windows) if window.diverged]
        windows = windows[: broken[0] + 1] if broken else windows
        if self._sites is None:
            self._sites = self._settle(windows)
        for window in windows:
            late = [s for s in window.layers if s not in self._sites and not _is_linear(s)]
            self.note(
                *window.unobserved,
                *(
                    f"The {site.activation} at {name} first ran after the layers had been listed."
                    for site, name in zip(late, self._index.names(late), strict=True)
                ),
            )
            self.recording.frames.append(self._frame(window, self._sites))
        return bool(broken)

    def _settle(self, windows: list[Window]) -> list[Site]:
        """Over several windows, so that a layer skipped at random is still among them."""
        sites: list[Site] = []
        curves = {}
        for window in windows:
            place = 0
            for site, stats in window.layers.items():
                if site not in curves:
                    sites.insert(place, site)
                    curves[site] = stats.curve
                place = sites.index(site) + 1
        # Two layers in a row are worth showing only where the model has no activation at all.
        unobserved = self.recording.setup.unobserved or any(
            w.unobserved or w.left_out for w in windows
        )
        sites = [site for site in sites if not _is_linear(site)] or ([] if unobserved else sites)
        attention = {
            name: len(own.queries) for window in windows for name, own in window.heads.items()
        }
        if not (sites or attention):
            chosen = " among those that `layers=` names" * any(w.left_out for w in windows)
            self.note(f"No hidden layer with an activation was found{chosen}.")
        if idle := self._index.idle({name for window in windows for name in window.applied}):
            more = f", nor {len(idle) - 3} more" * (len(idle) > 3)
            self.note(f"No row reached {' or '.join(idle[:3])}{more}, though others like it ran.")
        ends = {site: own for window in windows for site, own in window.ends.items()}
        residual = {site for window in windows for site in window.residual}
        gates = {site for window in windows for site in window.gates}
        wiring = {site: own for window in windows for site, own in window.wiring.items()}
        layers = tuple(
            Layer(
                name=name,
                activation=site.activation,
                units=site.units,
                curve=curves[site],
                residual=site in residual | gates,
                gate=site in gates,
                wiring=wiring.get(site)
                or Wiring(fed_by=(site.weight,), tangled="it was not followed"),
                ends=tuple(sites.index(end) for end in ends.get(site, ()) if end in sites),
            )
            for site, name in zip(sites, self._index.names(sites), strict=True)
        )
        self.update(
            layers=layers, attention=tuple(Attention(name=n, heads=h) for n, h in attention.items())
        )
        return sites

    def _frame(self, window: Window, sites: list[Site]) -> Frame:
        layers = [
            window.layers.get(site) or LayerStats.empty(layer.curve, site.units)
            for site, layer in zip(sites, self.recording.setup.layers, strict=True)
        ]
        names = [*(site.weight for site in sites), window.output_weight]
        weights = {
            metric: [window.weight_metric(metric, name) for name in names]
            for metric in metrics.OF_OUTPUT_LAYER
        }
        gradients = [*(stats.gradient for stats in layers), window.output_gradient]
        weights["pre_grad_rms"] = [gradient.rms for gradient in gradients]
        weights["unit_grad_rms"] = [gradient.unit_rms for gradient in gradients]
        own = dict(window.logged)
        supplied = {name: own.pop(name) for name in LOGGABLE & own.keys()}
        overall = {"loss": math.nan, "score": math.nan} | window.task.values | supplied
        found = (
            (window.heads.get(layer.name), layer.heads) for layer in self.recording.setup.attention
        )
        heads = [
            own if own and len(own.queries) == count else HeadStats.empty(count)
            for own, count in found
        ]
        measured = Measurements(window.step, layers, weights, overall, {}, own | window.own, heads)
        frame = make_frames([measured])[0]
        for position, site in enumerate(sites):
            if site in window.doubtful:
                frame.layers["dead"][position] = frame.layers["stuck"][position] = math.nan
                states = frame.units["state"][self.recording.unit_range(position)]
                states[window.doubtful[site]] = UNIT_STATES.index("missing")
        return frame

    def update(self, **fields: object) -> None:
        """Change the recording's setup."""
        self.recording.setup = self.recording.setup.model_copy(update=fields)


def _is_linear(site: Site) -> bool:
    return site.activation == "linear"
