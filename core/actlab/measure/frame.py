"""Statistics in, frames out. Every frame is made here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from actlab.measure.heads import HeadStats
from actlab.measure.layer import LayerStats
from actlab.metrics import BY_HEAD, BY_LAYER, OF_OUTPUT_LAYER
from actlab.recording import Frame

DORMANT = 0.1  # of the layer's mean absolute output (Sokar et al. 2023)
COPY = 1e-4  # two units are copies if they differ by this share of their range

Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class Measurements:
    """All that was measured of one network at one step."""

    step: int
    layers: Sequence[LayerStats]
    weights: Mapping[str, Sequence[float] | np.ndarray]  # OF_OUTPUT_LAYER by layer, the output last
    overall: Mapping[str, float]
    pictures: Mapping[str, np.ndarray] = field(default_factory=dict)
    logged: Mapping[str, float] = field(default_factory=dict)
    heads: Sequence[HeadStats] = ()


def make_frames(networks: Sequence[Measurements]) -> list[Frame]:
    """Of networks with the same layers, worked out as if they were one long network."""
    layers: Arrays = {}
    units: Arrays = {"firing_rate": np.empty(0, np.float32), "state": np.empty(0, np.uint8)}
    if stats := [layer for network in networks for layer in network.layers]:
        layers, units = _from_stats(stats)
    each = (_split(own, len(networks)) for own in (layers, units))
    return [_frame(*own) for own in zip(networks, *each, strict=True)]


def _split(arrays: Arrays, parts: int) -> list[Arrays]:
    rows = {name: own.reshape(parts, len(own) // parts) for name, own in arrays.items()}
    return [{name: own[part] for name, own in rows.items()} for part in range(parts)]


def _frame(network: Measurements, by_layer: Arrays, units: Arrays) -> Frame:
    weights, pictures = network.weights, dict(network.pictures)
    known = {name: np.array(weights[name], float) for name in OF_OUTPUT_LAYER if name in weights}
    if layers := network.layers:
        by_layer |= {name: values[:-1] for name, values in known.items()}
        by_layer = dict.fromkeys(BY_LAYER, np.full(len(layers), np.nan)) | by_layer
        if all(own.histogram is not None for own in layers):
            pictures["pre_histogram"] = np.array([own.histogram for own in layers])
    overall = {**network.overall, **{f"output_{name}": own[-1] for name, own in known.items()}}
    each = [own.metrics() for own in network.heads]
    by_head = {name: np.concatenate([own[name] for own in each]) for name in BY_HEAD if each}
    logged = _finite(network.logged)
    return Frame(network.step, _finite(overall), by_layer, units, pictures, logged, by_head)


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(own) if math.isfinite(own) else np.nan for name, own in values.items()}


def _from_stats(stats: Sequence[LayerStats]) -> tuple[Arrays, Arrays]:
    """Metrics by layer, and by unit."""
    sizes = np.array([own.counts.shape[1] for own in stats])
    starts = np.cumsum(sizes) - sizes
    rows = np.repeat([float(own.rows) for own in stats], sizes)

    def by_layer(per_unit: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_unit, starts, axis=-1, dtype=float) / sizes

    with np.errstate(all="ignore"):
        zero, flat, saturated, off = np.concatenate([own.counts for own in stats], 1) / rows
        means = np.concatenate([own.totals for own in stats], 1) / rows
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
        alike = groupby((own.sample for own in stats), key=lambda own: own.shape)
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
    applies = np.array(
        [missing, zero == 1, flat == 1, dormant, np.ones_like(missing)]
    )  # UNIT_STATES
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
    layers, rows, units = samples.shape
    order = samples.sum(axis=1).argsort() + units * np.arange(layers)[:, None]
    ordered = samples.swapaxes(0, 1).reshape(rows, -1).take(order, axis=1)
    gaps = np.abs(ordered[..., 1:] - ordered[..., :-1]).max(axis=0)
    ranges = np.abs(ordered - ordered[0]).max(axis=0)[:, 1:]
    return (gaps <= COPY * ranges).sum(axis=1) / units
