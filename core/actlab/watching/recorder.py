"""Windows in, a recording out. Every frame must fit one list of layers, which is settled here."""

import math

import numpy as np

from actlab.measure.frame import frame
from actlab.measure.tally import REGIONS, Tally
from actlab.recording import BINS, Frame, Layer, Recording
from actlab.watching.anatomy import Anatomy
from actlab.watching.passes import Gradient, Sighting
from actlab.watching.sites import Site
from actlab.watching.window import Window

WEIGHT_MEASURES = ("grad_norm", "weight_norm", "update_ratio")
MAX_UNOBSERVED = 20


class Recorder:
    def __init__(self, recording: Recording, anatomy: Anatomy) -> None:
        self._recording, self._anatomy = recording, anatomy
        self._sites: list[Site] | None = None

    def note(self, *sentences: str) -> None:
        """Name something that could not be observed."""
        known = self._recording.setup.unobserved
        if not set(sentences) <= set(known):
            self._update(unobserved=tuple(dict.fromkeys(known + sentences))[:MAX_UNOBSERVED])

    def record(self, windows: list[Window]) -> None:
        """The first windows settle the layers, so one skipped at random is still among them."""
        if self._sites is None:
            self._sites = self._settle(windows)
        for window in windows:
            late = [s for s in window.sightings if s not in self._sites and not _is_linear(s)]
            self.note(
                *window.unobserved,
                *(
                    f"The {site.activation} at {name} first ran after the layers had been listed."
                    for site, name in zip(late, self._anatomy.names(late), strict=True)
                ),
            )
            if window.left_out:
                self.note("The layers that `layers=` leaves out were not measured.")
            if window.loss and not self._recording.setup.loss:
                self._update(loss=window.loss, classes=tuple(map(str, range(window.classes))))
            self._recording.frames.append(self._frame(window, self._sites))

    def _settle(self, windows: list[Window]) -> list[Site]:
        sites: list[Site] = []
        curves = {}
        for window in windows:
            place = 0
            for site, seen in window.sightings.items():
                if site not in curves:
                    sites.insert(place, site)
                    curves[site] = seen.curve
                place = sites.index(site) + 1
        # Two layers in a row are worth showing only where the model has no activation at all.
        blind = self._recording.setup.unobserved or any(w.unobserved or w.left_out for w in windows)
        sites = [site for site in sites if not _is_linear(site)] or ([] if blind else sites)
        if not sites:
            self.note("No hidden layer with an activation was found.")
        layers = tuple(
            Layer(name=name, activation=site.activation, units=site.units, curve=curves[site])
            for site, name in zip(sites, self._anatomy.names(sites), strict=True)
        )
        self._update(layers=layers)
        return sites

    def _frame(self, window: Window, sites: list[Site]) -> Frame:
        overall = {
            "loss": window.mean(window.loss_sum),
            "score": window.mean(window.accuracy_sum),
            "output_pre_grad_rms": window.output_gradient.rms,
        }
        given = {}
        for measure in WEIGHT_MEASURES:
            values = window.by_weight.get(measure, {})
            given[measure] = [values.get(site.weight, math.nan) for site in sites]
            overall[f"output_{measure}"] = values.get(window.output_weight, math.nan)
        overall |= window.overall
        if not sites:
            finite = {k: float(v) if math.isfinite(v) else math.nan for k, v in overall.items()}
            rates, states = np.empty(0, np.float32), np.empty(0, np.uint8)
            return Frame(window.step, finite, {}, {"firing_rate": rates, "state": states})
        layers = self._recording.setup.layers
        seen = [
            window.sightings.get(site) or Sighting(layer.curve, _no_rows(site.units), Gradient())
            for site, layer in zip(sites, layers, strict=True)
        ]
        given["pre_grad_rms"] = [own.gradient.rms for own in seen]
        given["rank"] = [own.rank for own in seen]
        made = frame(window.step, [own.tally for own in seen], given, overall)
        made.layers["rows"] = np.array([own.examples for own in seen], dtype=float)
        for index, site in enumerate(sites):
            if site in window.signals and math.isfinite(made.layers["signal"][index]):
                made.layers["signal"][index] = window.signals[site]
        return made

    def _update(self, **fields: object) -> None:
        self._recording.setup = self._recording.setup.model_copy(update=fields)


def _is_linear(site: Site) -> bool:
    return site.activation == "linear"


def _no_rows(units: int) -> Tally:
    """For a layer that did not run in this window: its measures come out as missing."""
    counts, sums, sample = (
        np.zeros((len(REGIONS), units)),
        np.zeros((4, units)),
        np.zeros((1, units)),
    )
    return Tally(0, counts, sums, math.nan, sample, np.zeros((2, BINS), dtype=np.float32))
