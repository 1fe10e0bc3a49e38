"""Tallies in, one frame out."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from actlab.measure.tally import Tally
from actlab.recording import LAYER_MEASURES, Frame

DORMANT = 0.1  # of the layer's mean absolute output (Sokar et al. 2023)
COPY = 1e-4  # two units are copies if they differ by this share of their spread


def frame(
    step: int,
    tallies: Sequence[Tally],
    given: Mapping[str, Sequence[float] | np.ndarray],
    overall: Mapping[str, float],
    pictures: Mapping[str, np.ndarray] | None = None,
) -> Frame:
    """`given` holds the layer measures that are not per unit: gradients, weights and rank."""
    sizes = np.array([tally.counts.shape[1] for tally in tallies])
    starts = np.cumsum(sizes) - sizes
    layer_rows = np.array([tally.rows for tally in tallies], dtype=float)
    rows = np.repeat(layer_rows, sizes)

    def by_layer(per_unit: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_unit, starts, axis=-1, dtype=float) / sizes

    with np.errstate(all="ignore"):
        zero, flat, saturated, off = np.hstack([tally.counts for tally in tallies]) / rows
        means = np.hstack([tally.sums for tally in tallies]) / rows
        pre, mean, size, square = means
        dormant = size <= DORMANT * np.repeat(by_layer(size), sizes)
        per_unit = {
            "sparsity": zero,
            "dead": zero == 1,
            "stuck": flat == 1,
            "saturated": saturated,
            "dormant": dormant,
            "flat": flat,
            "off": off == 1,
            "always_on": flat == 0,
            "pre_mean": pre,
            "act_mean": mean,
            "act_std": square,
            "signal": np.maximum(square - mean**2, 0),
        }
        layers = dict(zip(per_unit, by_layer(np.array(list(per_unit.values()))), strict=True))
        layers["act_std"] = np.sqrt(np.maximum(layers["act_std"] - layers["act_mean"] ** 2, 0))
        layers["signal"] = np.sqrt(layers["signal"])
        layers["act_max"] = np.array([tally.peak for tally in tallies])
        alike = groupby((tally.sample for tally in tallies), key=np.shape)
        layers["duplicates"] = np.hstack([_duplicates(np.array([*own])) for _, own in alike])
        # NaN compares false, so a diverged layer would read as 0% or 100% dead. It is neither.
        broken = ~np.isfinite(by_layer(means.sum(axis=0)))

    for values in layers.values():
        values[broken] = np.nan
    layers |= {name: np.array(values, dtype=float) for name, values in given.items()}
    layers["rows"] = layer_rows
    missing = np.repeat(broken, sizes)
    applies = np.array([missing, zero == 1, flat == 1, dormant, np.ones_like(missing)])  # STATES
    units = {
        "firing_rate": np.where(missing, np.nan, 1 - flat).astype(np.float32),
        "state": applies.argmax(axis=0).astype(np.uint8),
    }
    pictures = dict(pictures or {})
    histograms = [tally.histograms for tally in tallies if tally.histograms is not None]
    if len(histograms) == len(tallies):
        pictures["pre_histogram"], pictures["out_histogram"] = np.stack(histograms, axis=1)
    absent = np.full(len(tallies), np.nan)
    return Frame(
        step,
        {name: float(value) if np.isfinite(value) else np.nan for name, value in overall.items()},
        {name: layers.get(name, absent) for name in LAYER_MEASURES},
        units,
        pictures,
    )


def _duplicates(samples: np.ndarray) -> np.ndarray:
    """Of (layers, rows, units). Copies lie side by side once units are sorted by their sums."""
    ordered = np.take_along_axis(samples, samples.sum(axis=1, keepdims=True).argsort(), axis=2)
    gaps = np.abs(ordered[..., 1:] - ordered[..., :-1]).max(axis=1)
    spread = np.abs(ordered[..., 1:] - ordered[:, :1, 1:]).max(axis=1)
    return (gaps <= COPY * spread).sum(axis=1) / samples.shape[2]
