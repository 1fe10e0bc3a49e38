"""Tells dead units from those that fire rarely, by how long each has been silent.

A unit fires on a row where its activation is not flat, and is silent otherwise. In an ordinary
layer, one window of silence means that a unit is dead. In a sparse layer, such as a top-k
autoencoder's, a healthy unit may be silent for thousands of rows, so more evidence is needed.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from actlab.capture.sites import Site
from actlab.capture.tensors import map_nested, tensors_in
from actlab.isolation.tensors import cloned
from actlab.measure.layer import REGIONS, LayerStats
from actlab.probe.window import WINDOW_ROWS, WINDOW_STEPS, Window

ENOUGH_ROWS = 1 << 17  # of silence, for a unit of a sparse layer to be dead
KEPT_EXAMPLES = 2 * ENOUGH_ROWS  # the most that are kept for the recount at the end of a run
KEPT_BYTES = 64 << 20  # the most memory that those may take
JOINED_ROWS = 4096  # small batches are joined up to this size for the recount

# A layer is sparse if its usual unit fires on few rows, and some that fired were nearly missed.
SPARSE_FIRING_RATE = 0.1  # the median unit fires on less than this share of rows
NEARLY_MISSED_ROWS = 3  # a unit that fired on no more rows than this might well have been silent
NEARLY_MISSED_SHARE = 0.03  # of the units that fired, at least so many were nearly missed
MIN_FIRING_UNITS = 16  # with fewer, the layer is too damaged or too narrow to tell

FLAT = REGIONS.index("flat")


@dataclass(frozen=True)
class KeptInput:
    """A copy of the arguments of one call of the model."""

    args: tuple
    kwargs: dict
    examples: int
    size: int  # in bytes


@dataclass(eq=False)
class Recount:
    """A count, over extra passes, of how long a sparse layer's silent units stay silent."""

    still_silent: np.ndarray  # (units,) flags
    silent_rows: np.ndarray  # (units,): the extra rows that went by before each unit fired
    rows: int = 0  # all the extra rows

    @property
    def is_complete(self) -> bool:
        return self.rows >= ENOUGH_ROWS or not self.still_silent.any()

    def add(self, stats: LayerStats) -> None:
        self.still_silent &= _firing_rows(stats) == 0
        self.silent_rows[self.still_silent] += stats.rows
        self.rows += stats.rows

    def corrected(self, silence: np.ndarray, window_rows: int) -> np.ndarray:
        """Return each unit's rows of silence, given those that the run's windows showed.

        A unit that fired in the recount stays below `rows`, and so counts as rare. One that never
        fired gets at least `rows`, and so counts as dead.
        """
        if_rare = np.minimum(self.silent_rows + window_rows, self.rows - 1)
        if_rare = np.where(silence > 0, if_rare, 0)
        if_dead = np.maximum(silence, self.silent_rows)
        return np.where(self.silent_rows < self.rows, if_rare, if_dead)


class Firing:
    """Follows how long each unit has been silent, over the windows of a run.

    Give every window to `judge`, in order. While any layer is `sparse`, also `keep` the model's
    inputs. Before the last window is judged, `count` can then try its silent units on those.
    """

    def __init__(self) -> None:
        self.sparse: set[Site] = set()
        self.inputs: deque[KeptInput] = deque()  # oldest first
        self._kept_examples = 0
        self._kept_bytes = 0
        self._silence: dict[Site, np.ndarray] = {}  # the rows since each unit last fired
        self._measured_rows: dict[Site, int] = {}  # in all windows so far
        self._recounts: dict[Site, Recount] = {}

    def keep_input(self, args: tuple, kwargs: dict) -> None:
        """Copy the arguments of a call of the model, and drop the oldest beyond the limits."""
        args, kwargs = map_nested((args, kwargs), Tensor, cloned)
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim]
        # A call of unknown size counts as a large one, so that few of them are kept.
        examples = len(tensors[0]) if tensors else ENOUGH_ROWS
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        self.inputs.append(KeptInput(args=args, kwargs=kwargs, examples=examples, size=size))
        self._kept_examples += examples
        self._kept_bytes += size
        while self._kept_examples > KEPT_EXAMPLES or self._kept_bytes > KEPT_BYTES:
            oldest = self.inputs.popleft()
            self._kept_examples -= oldest.examples
            self._kept_bytes -= oldest.size

    def calls(self, model: Callable) -> Iterator[Callable[[], object]]:
        """Yield functions that call `model` on the kept inputs, the latest first."""
        for args, kwargs in _joined(reversed(self.inputs)):
            yield partial(model, *args, **kwargs)

    def recount(
        self, window: Window, passes: Generator[dict[Site, LayerStats], None, None]
    ) -> None:
        """Try the silent units of a window's sparse layers on extra passes, for `judge` to use.

        Passes are drawn only until every such unit has fired, or has had ENOUGH_ROWS.
        """
        recounts = {
            site: Recount(still_silent=_firing_rows(stats) == 0, silent_rows=np.zeros(site.units))
            for site, stats in window.layers.items()
            if site in self.sparse or _is_sparse(stats)
        }
        if all(recount.is_complete for recount in recounts.values()):
            return
        with closing(passes):
            for layers in passes:
                for site in recounts.keys() & layers.keys():
                    recounts[site].add(layers[site])
                if all(recount.is_complete for recount in recounts.values()):
                    break
        self._recounts = {site: recount for site, recount in recounts.items() if recount.rows}

    def judge(self, window: Window, *, last: bool) -> None:
        """Note in a window how long each unit has been silent, and which may only be rare.

        In a sparse layer, a unit that has not been silent for long enough is counted as firing
        rarely. In a window that was cut short, it is marked as doubtful, and the layer's share of
        dead units will be missing. A run's last frame, or one that diverged, always has that share.
        """
        may_doubt = window.cut_short and not (last or window.diverged)
        for site, stats in window.layers.items():
            self._measured_rows[site] = self._measured_rows.get(site, 0) + stats.rows
            silence = silent_rows(stats, self._silence.get(site, 0))
            if site in self._recounts:
                silence = self._recounts[site].corrected(silence, stats.rows)
            self._silence[site] = stats.silent_rows = silence

            if may_doubt:
                doubtful = (silence > 0) & (silence < _usual_rows(window, stats))
                if doubtful.any():
                    window.doubtful_units[site] = doubtful

            if _is_sparse(stats):
                self.sparse.add(site)
            elif site not in self._recounts:
                self.sparse.discard(site)
            if site in self.sparse or site in self._recounts:
                _count_as_rare(stats, silence, self._rows_to_be_dead(site, last=last))

    def _rows_to_be_dead(self, site: Site, *, last: bool) -> int:
        """Return for how many rows a unit of a sparse layer must have been silent to be dead."""
        if site in self._recounts:
            return self._recounts[site].rows
        if last:  # no more evidence will come, so half of the run has to do
            return min(ENOUGH_ROWS, self._measured_rows[site] // 2)
        return ENOUGH_ROWS


def silent_rows(stats: LayerStats, before: np.ndarray | int) -> np.ndarray:
    """Return the rows since each unit last fired, given that count `before` these rows."""
    return np.where(_firing_rows(stats) > 0, 0, before + stats.rows)


def _firing_rows(stats: LayerStats) -> np.ndarray:
    """Return on how many rows each unit fired."""
    return stats.rows - stats.counts[FLAT]


def _usual_rows(window: Window, stats: LayerStats) -> int:
    """Return the rows that this layer would have had, if the window had not been cut short."""
    times_for_rows = WINDOW_ROWS / max(window.rows, 1)
    times_for_steps = WINDOW_STEPS[-1] / window.batches
    return round(stats.rows * min(times_for_rows, times_for_steps))


def _is_sparse(stats: LayerStats) -> bool:
    firing_rows = _firing_rows(stats)
    firing_rows = firing_rows[firing_rows > 0]
    if not stats.curve.rectifier or len(firing_rows) < MIN_FIRING_UNITS:
        return False
    usually_silent = np.median(firing_rows) < SPARSE_FIRING_RATE * stats.rows
    nearly_missed_share = (firing_rows <= NEARLY_MISSED_ROWS).mean()
    return bool(usually_silent and nearly_missed_share >= NEARLY_MISSED_SHARE)


def _count_as_rare(stats: LayerStats, silence: np.ndarray, rows_to_be_dead: int) -> None:
    """Give each unit that may only be rare the rate of one firing just before its silence."""
    rare = (silence > 0) & (silence < rows_to_be_dead)
    stats.counts[:, rare] *= 1 - 1 / (silence[rare] + 1)


def _joined(inputs: Iterable[KeptInput]) -> Iterator[tuple[tuple, dict]]:
    """Yield arguments for the model. Equal matrices are joined, which saves most of the tracing."""
    for shape, alike in groupby(inputs, key=_matrix_shape):
        if shape is None:
            yield from ((kept.args, kept.kwargs) for kept in alike)
            continue
        batches_per_call = max(1, JOINED_ROWS // shape[0])
        while group := list(islice(alike, batches_per_call)):
            yield (torch.cat([kept.args[0] for kept in group]),), {}


def _matrix_shape(kept: KeptInput) -> torch.Size | None:
    """Return the input's shape if it is just one matrix of floats, (examples, features)."""
    if len(kept.args) != 1 or kept.kwargs:
        return None
    (x,) = kept.args
    is_matrix = isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()
    return x.shape if is_matrix else None
