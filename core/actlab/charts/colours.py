"""The colours of all the charts. Each state and each verdict has one colour everywhere.

The colours are mid-tones, so that they read on light and dark pages. They differ in lightness as
well as in hue, so that they read with any colour vision.
"""

from collections.abc import Iterable, Mapping, Sequence

import altair as alt
import numpy as np
from PIL import ImageColor

INK = "#858c97"  # Text, rules and other neutral marks.
ACCENT = "#3d8fd6"  # The signal and the pre-activations.
SPARSE = "#2a9d8f"  # Bars of sparsity.
GRADIENT = "#8e6bd1"  # Bars of the gradient's size.
ZERO = "#9aa1ab"  # A value of exactly zero, beside a colour scale.
PALE = "#e4e7eb"  # What a `tint` fades to.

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

BLUE = "#0072b2"
ORANGE = "#e69f00"
SKY_BLUE = "#56b4e9"
VERMILION = "#d55e00"
# For classes, runs and anything else that has no colour of its own.
SERIES = (
    BLUE, ORANGE, "#009e73", "#cc79a7", SKY_BLUE, VERMILION, "#8e5fd9",
    "#b5a642", "#44aa99", "#ee6677", "#7cb518", "#a6611a", "#5c6bc0", "#7f7f7f",
)  # fmt: skip


def discrete_scale(colour_by_value: Mapping[str, str]) -> alt.Scale:
    return alt.Scale(domain=list(colour_by_value), range=list(colour_by_value.values()))


def to_rgb(colours: Iterable[str]) -> np.ndarray:
    """Returns an array of shape (colours, RGB), from 0 to 255."""
    return np.array([ImageColor.getrgb(colour) for colour in colours], dtype=float)


def to_hex(rgb: np.ndarray) -> list[str]:
    """Turns an array of shape (colours, RGB) into "#rrggbb" strings. Fractions are cut off."""
    return ["#" + bytes(colour).hex() for colour in rgb.astype(np.uint8)]


def blend(stops: Sequence[str], shares: np.ndarray) -> list[str]:
    """Returns the colours that lie at these shares, from 0 to 1, of the way along a scale."""
    stop_shares = np.linspace(0, 1, len(stops))
    channels = [np.interp(shares, stop_shares, channel) for channel in to_rgb(stops).T]
    return to_hex(np.array(channels).T.round())


def tint(rgb: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """Fades colours of shape (..., RGB) to pale grey where `strength`, of shape (...), is 0."""
    pale = to_rgb([PALE])[0]
    strength = np.nan_to_num(strength).clip(0, 1)
    return pale + strength[..., None] * (rgb - pale)


def by_sign(values: np.ndarray) -> np.ndarray:
    """Returns RGB for values from −1 to 1: orange below zero, pale grey at zero and blue above."""
    blue = to_rgb([BLUE])[0]
    orange = to_rgb([ORANGE])[0]
    is_negative: np.ndarray = values[..., None] < 0
    rgb = np.where(is_negative, orange, blue)
    return tint(rgb, np.abs(values))
