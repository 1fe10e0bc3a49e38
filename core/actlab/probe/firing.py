"""How long ago each unit last fired. In a sparse layer, a unit that is silent may only be rare."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from actlab.capture.sites import Site
from actlab.capture.tensors import map_nested, tensors_in
from actlab.measure.layer import LayerStats
from actlab.probe.window import WINDOW_ROWS, WINDOW_STEPS, Window

ENOUGH_ROWS = 1 << 17  # of silence, for a unit of a sparse layer to be dead
KEPT_BYTES = 64 << 20
JOINED_ROWS = 4096
# A layer is sparse if its usual unit fires on few rows, and some that fire were nearly missed.
USUAL_RATE, NEARLY_MISSED, LEAST_FIRING = 0.1, 0.03, 16

Inputs = tuple[tuple, dict]
Passes = Generator[dict[Site, LayerStats], None, None]


class Firing:
    """Follows the windows of a run. While a layer is sparse, it also keeps the latest inputs."""

    def __init__(self) -> None:
        self.sparse: set[Site] = set()
        self.inputs: deque[tuple[Inputs, int, int]] = deque()  # with their examples and bytes
        self._examples = self._bytes = 0
        self._silent: dict[Site, np.ndarray] = {}
        self._seen: dict[Site, int] = {}
        self._counted: dict[Site, tuple[np.ndarray, int]] = {}  # silent rows, and of how many

    def keep(self, args: tuple, kwargs: dict) -> None:
        copies = map_nested((args, kwargs), Tensor, lambda own: own.detach().clone())
        tensors = [own for own in tensors_in(copies) if own.ndim]
        size = sum(own.numel() * own.element_size() for own in tensors)
        self.inputs.append((copies, examples := len(tensors[0]) if tensors else ENOUGH_ROWS, size))
        self._examples, self._bytes = self._examples + examples, self._bytes + size
        while self._examples > 2 * ENOUGH_ROWS or self._bytes > KEPT_BYTES:
            _, examples, size = self.inputs.popleft()
            self._examples, self._bytes = self._examples - examples, self._bytes - size

    def calls(self, model: Callable) -> Iterator[Callable[[], object]]:
        """On the kept inputs, the latest first."""
        for args, kwargs in _joined(own for own, _, _ in reversed(self.inputs)):
            yield partial(model, *args, **kwargs)

    def count(self, window: Window, passes: Passes) -> None:
        """Go through more passes, until each silent unit has fired or had rows enough."""
        silent = {
            s: _hits(own) == 0
            for s, own in window.layers.items()
            if s in self.sparse or _is_sparse(own)
        }
        counted = {site: (np.zeros(site.units), 0) for site in silent}
        if not any(flags.any() for flags in silent.values()):
            return
        with closing(passes):
            for layers in passes:
                for site in silent.keys() & layers.keys():
                    silent[site] &= _hits(layers[site]) == 0
                    (rows, total), more = counted[site], layers[site].rows
                    counted[site] = rows + silent[site] * more, total + more
                if all(counted[s][1] >= ENOUGH_ROWS or not silent[s].any() for s in silent):
                    break
        self._counted = {site: own for site, own in counted.items() if own[1]}

    def judge(self, window: Window, *, last: bool) -> None:
        """Note in each layer how long its units have been silent. In a sparse one, those that have
        not had rows enough are made out to be rare."""
        for site, stats in window.layers.items():
            silent = silent_rows(stats, self._silent.get(site, 0))
            self._seen[site] = self._seen.get(site, 0) + stats.rows
            needed = min(ENOUGH_ROWS, self._seen[site] // 2) if last else ENOUGH_ROWS
            if site in self._counted:
                rows, needed = self._counted[site]
                silent = np.where(
                    rows < needed,
                    np.minimum(rows + stats.rows, needed - 1) * (silent > 0),
                    np.maximum(silent, rows),
                )
            self._silent[site] = stats.silent_rows = silent
            if window.cut_short and not (last or window.diverged):
                times = min(WINDOW_ROWS / max(window.rows, 1), WINDOW_STEPS[-1] / window.batches)
                doubtful = (silent > 0) & (silent < round(stats.rows * times))
                if doubtful.any():
                    window.doubtful[site] = doubtful
            if _is_sparse(stats):
                self.sparse.add(site)
            elif site not in self._counted:
                self.sparse.discard(site)
                continue
            rare = (silent > 0) & (silent < needed)
            stats.counts[:, rare] *= 1 - 1 / (silent[rare] + 1)


def silent_rows(stats: LayerStats, before: np.ndarray | int) -> np.ndarray:
    return np.where(_hits(stats) > 0, 0, before + stats.rows)


def _hits(stats: LayerStats) -> np.ndarray:
    """The rows on which each unit fired: it was not flat."""
    return stats.rows - stats.counts[1]


def _is_sparse(stats: LayerStats) -> bool:
    hits = _hits(stats)
    hits = hits[hits > 0]
    if not stats.curve.rectifier or len(hits) < LEAST_FIRING:
        return False
    return bool(np.median(hits) < USUAL_RATE * stats.rows and (hits <= 3).mean() >= NEARLY_MISSED)


def _joined(calls: Iterable[Inputs]) -> Iterator[Inputs]:
    """Batches that are one matrix each go together, which saves most of the tracing."""

    def shape(call: Inputs) -> torch.Size | None:
        args, kwargs = call
        alone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].ndim == 2
        return args[0].shape if alone and args[0].is_floating_point() else None

    for own, alike in groupby(calls, shape):
        while some := list(islice(alike, max(1, JOINED_ROWS // own[0]) if own else 1)):
            yield ((torch.cat([args[0] for args, _ in some]),), {}) if own else some[0]
