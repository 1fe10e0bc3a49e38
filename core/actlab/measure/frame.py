"""Statistics in, one frame out. Every frame is made here."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from actlab.measure.heads import HeadStats
from actlab.measure.layer import LayerStats
from actlab.metrics import BY_HEAD, BY_LAYER, OF_OUTPUT_LAYER
from actlab.recording import Frame

DORMANT = 0.1  # of the layer's mean absolute output (Sokar et al. 2023)
COPY = 1e-4  # two units are copies if they differ by this share of their range

Arrays = dict[str, np.ndarray]


def make_frame(
    step: int,
    layers: Sequence[LayerStats],
    weights: Mapping[str, Sequence[float] | np.ndarray],
    overall: Mapping[str, float],
    *,
    pictures: Mapping[str, np.ndarray] | None = None,
    logged: Mapping[str, float] | None = None,
    heads: Sequence[HeadStats] = (),
) -> Frame:
    """`weights` holds those of OF_OUTPUT_LAYER that are known, by layer with the output last."""
    by_layer: Arrays = {}
    units: Arrays = {"firing_rate": np.empty(0, np.float32), "state": np.empty(0, np.uint8)}
    pictures = dict(pictures or {})
    known = {name: np.array(weights[name], float) for name in OF_OUTPUT_LAYER if name in weights}
    if layers:
        found, units = _from_stats(layers)
        found |= {name: values[:-1] for name, values in known.items()}
        by_layer = dict.fromkeys(BY_LAYER, np.full(len(layers), np.nan)) | found
        histograms = [own.histograms for own in layers if own.histograms is not None]
        if len(histograms) == len(layers):
            pictures["pre_histogram"], pictures["out_histogram"] = np.stack(histograms, axis=1)
    overall = {**overall, **{f"output_{name}": values[-1] for name, values in known.items()}}
    each = [own.metrics() for own in heads]
    by_head = {name: np.concatenate([own[name] for own in each]) for name in BY_HEAD if each}
    return Frame(step, _finite(overall), by_layer, units, pictures, _finite(logged or {}), by_head)


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(value) if np.isfinite(value) else np.nan for name, value in values.items()}


def _from_stats(stats: Sequence[LayerStats]) -> tuple[Arrays, Arrays]:
    """Metrics by layer, and by unit."""
    sizes = np.array([own.counts.shape[1] for own in stats])
    starts = np.cumsum(sizes) - sizes
    rows = np.repeat([float(own.rows) for own in stats], sizes)

    def by_layer(per_unit: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_unit, starts, axis=-1, dtype=float) / sizes

    with np.errstate(all="ignore"):
        zero, flat, saturated, off = np.hstack([own.counts for own in stats]) / rows
        means = np.hstack([own.totals for own in stats]) / rows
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
        fixed = np.array([own.signal for own in stats])
        layers["signal"] = np.where(np.isnan(fixed), np.sqrt(layers["signal"]), fixed)
        layers["act_max"] = np.array([own.peak for own in stats])
        alike = groupby((own.sample for own in stats), key=np.shape)
        layers["duplicates"] = np.hstack([_duplicates(np.array([*own])) for _, own in alike])
        # NaN compares false, so a diverged layer would read as 0% or 100% dead. It is neither.
        broken = ~np.isfinite(by_layer(means.sum(axis=0)))
        overflow = broken & np.isfinite(by_layer(pre))

    for values in layers.values():
        values[broken] = np.nan
    layers["overflow"] = 1.0 * overflow
    layers["rank"] = np.array([own.rank for own in stats], dtype=float)
    layers["rows"] = np.array([own.examples for own in stats], dtype=float)
    missing = np.repeat(broken, sizes)
    applies = np.array([missing, zero == 1, flat == 1, dormant, np.ones_like(missing)])  # STATES
    units = {
        "firing_rate": np.where(missing, np.nan, 1 - flat).astype(np.float32),
        "state": applies.argmax(axis=0).astype(np.uint8),
    }
    if any(own.silent_rows is not None for own in stats):
        silent = [
            np.full(n, np.nan) if own.silent_rows is None else own.silent_rows
            for own, n in zip(stats, sizes, strict=True)
        ]
        units["rows_since_fired"] = np.concatenate(silent).astype(np.float32)
    return layers, units


def _duplicates(samples: np.ndarray) -> np.ndarray:
    """Of (layers, rows, units). Copies lie side by side once units are sorted by their totals."""
    ordered = np.take_along_axis(samples, samples.sum(axis=1, keepdims=True).argsort(), axis=2)
    gaps = np.abs(ordered[..., 1:] - ordered[..., :-1]).max(axis=1)
    ranges = np.abs(ordered[..., 1:] - ordered[:, :1, 1:]).max(axis=1)
    return (gaps <= COPY * ranges).sum(axis=1) / samples.shape[2]
