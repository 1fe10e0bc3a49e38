"""One colour per state and per verdict. Mid-tones, to read on light and dark pages, and apart in
lightness as well as hue, to read with any colour vision."""

from collections.abc import Iterable, Mapping, Sequence

import altair as alt
import numpy as np
from PIL import ImageColor

INK = "#858c97"
ACCENT = "#3d8fd6"
SPARSE = "#2a9d8f"
GRADIENT = "#8e6bd1"
ZERO = "#9aa1ab"  # on a colour scale

# Stops of the continuous scales, from ColorBrewer's YlOrRd and Matplotlib's viridis and plasma.
HEAT = ("#fff0a9", "#fed976", "#feb24c", "#fd8d3c", "#fc4e2a", "#e31a1c", "#af0225")
VIRIDIS = ("#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725")
DEPTH = ("#fcd225", "#f9983e", "#e56b5d", "#c5407e", "#9c179e", "#6a00a8")  # first layer to last

STATE_COLOURS = {
    "active": "#6fb1e8",
    "dormant": "#c9cfd6",
    "saturated": "#f7d9a0",
    "stuck": "#f0a830",
    "dead": "#b5232d",
    "missing": "#5d5470",
}
VERDICT_COLOURS = {
    "healthy": STATE_COLOURS["active"],
    "damaged": "#f2d84b",
    "dying_units": STATE_COLOURS["dead"],
    "saturation": STATE_COLOURS["stuck"],
    "vanishing_gradients": "#5a4fb0",
    "exploding_gradients": "#f07d6e",
    "unscaled_data": "#cc79a7",
    "no_gradient": "#55606e",
    "no_nonlinearity": "#999933",
    "symmetric_units": "#117755",
    "output_activation": "#8c5a2b",
    "slow_learning": "#c9b99b",
    "bad_data": "#882255",
    "wrong_loss": "#b84fc4",
    "broken_loop": "#d2690a",
    "over_regularised": "#e0457b",
    "overfitting": "#c7b3e5",
    "collapse": "#6b4040",
    "undetermined": STATE_COLOURS["dormant"],
    "refused": "#ffffff00",
}
SERIES = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8e5fd9",
    "#b5a642", "#44aa99", "#ee6677", "#7cb518", "#a6611a", "#5c6bc0", "#7f7f7f",
)  # fmt: skip


def scale(colours: Mapping[str, str]) -> alt.Scale:
    return alt.Scale(domain=list(colours), range=list(colours.values()))


def blend(stops: Sequence[str], shares: np.ndarray) -> list[str]:
    """The colours at these shares of the way along a scale."""
    places, values = np.linspace(0, 1, len(stops)), rgb(stops)
    mixed = np.array([np.interp(shares, places, channel) for channel in values.T]).T
    return ["#" + bytes(own).hex() for own in mixed.round().astype("u1")]


def rgb(colours: Iterable[str]) -> np.ndarray:
    return np.array([ImageColor.getrgb(colour) for colour in colours], dtype=float)
