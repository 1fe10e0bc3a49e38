"""The data of a study: a bounded sample in memory, with examples that no trial trains on."""

from itertools import islice

import torch

from actlab.tasks import batches
from actlab.tasks.batches import BATCH_SIZE, Batch, Data, Rows
from actlab.tasks.rows import Axes, examples_in, picked

SAMPLE_BYTES = 256 << 20
HELD_OUT = 5  # one example in so many
HELD_ROWS = 2048
LEAST_ROWS = 50  # distinct ones; fewer are a truth table, of which none can be spared
REPEATED = 0.1  # of a batch's examples; with more, a second epoch has begun


def sample(data: Data, val_data: Data | None, steps: int) -> tuple[Data, list[Batch]]:
    """What to train on, and what to score. The second is empty if nothing can be held out."""
    held = None if val_data is None else batches.some(val_data, HELD_ROWS)
    if isinstance(data, Rows):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0), device="cpu")
        row = max(batches.size_of(data.take(order[:1])), 1)
        most = max(min(SAMPLE_BYTES // row, max(2 * steps * BATCH_SIZE, 8 * HELD_ROWS)), 1)
        if held:
            return Rows(data.take(order[:most].sort().values)), held
        return _hold_out_rows(Rows(data.take(order[:most])))
    count = max(steps + steps // (HELD_OUT - 1), 4 * HELD_OUT)
    count = min(count, len(data)) if isinstance(data, list) else count
    kept, left = [], SAMPLE_BYTES
    for batch in islice(batches.stream(data, 0), count):
        kept.append(batches.copied(batch))
        if (left := left - batches.size_of(batch)) <= 0:
            break
    return (kept, held) if held else _hold_out_batches(kept)


def _every_fifth(keys: list[int]) -> set[int]:
    distinct = list(dict.fromkeys(keys))
    return set(distinct[HELD_OUT - 1 :: HELD_OUT][:HELD_ROWS] * (len(distinct) >= LEAST_ROWS))


def _hold_out_rows(data: Rows) -> tuple[Rows, list[Batch]]:
    keys = examples_in([data.tensors], axes=1).keys[0]
    held = _every_fifth(keys)
    out = torch.tensor([key in held for key in keys], device="cpu")
    trained, scored = (Rows(data.take(own.nonzero().flatten())) for own in (~out, out))
    return trained, batches.some(scored, HELD_ROWS) if held else []


def _hold_out_batches(sampled: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """A held example that comes round again in a later epoch is overwritten with another, so that
    each batch keeps its shape. Where it cannot be, only the first epoch is used."""
    keys, axes = examples_in(sampled)
    distinct = {key for own in keys for key in own}
    share = min(len(distinct) // HELD_OUT, HELD_ROWS)
    if axes is None:
        first = sampled[: _first_epoch(keys)]
        out = _spread(len(first))[: min(len(first) // HELD_OUT, HELD_ROWS // len(keys[0]) + 1)]
        trained = [own for index, own in enumerate(first) if index not in out]
        return trained if out else sampled, [first[index] for index in out]
    held, chosen = set[int](), list[int]()
    if len(distinct) < LEAST_ROWS:
        return sampled, []
    if max(map(len, keys)) > share:  # a few large batches
        chosen = list(range(min(len(keys), HELD_OUT)))
        held = _every_fifth([key for own in keys for key in own])
    else:
        for index in _spread(len(keys)):
            if (fresh := {*keys[index]} - held) and len(held) + len(fresh) <= share:
                held |= fresh
                chosen.append(index)

    def side(indices: list[int], *, out: bool) -> list[Batch]:
        wanted = ((i, [(key in held) == out for key in keys[i]]) for i in indices)
        return [_only(sampled[i], axes[i], flags) for i, flags in wanted if any(flags)]

    return side(list(range(len(keys))), out=False), side(chosen, out=True)


def _spread(count: int) -> list[int]:
    """In steps of the golden ratio, which reach every part of sorted data and follow no cycle."""
    return sorted(range(count), key=lambda index: index * 0.618034 % 1)


def _first_epoch(keys: list[list[int]]) -> int:
    """How many batches it has. Inputs that repeat within the first batch say nothing of that."""
    seen, telling = set[int](), len({*keys[0]}) > (1 - REPEATED) * len(keys[0])
    for index, own in enumerate(keys):
        marks = own if telling else [hash(tuple(own))]
        if sum(key in seen for key in marks) > REPEATED * len(marks):
            return index
        seen.update(marks)
    return len(keys)


def _only(batch: Batch, axes: Axes, wanted: list[bool]) -> Batch:
    """With the wanted examples repeated in place of the others."""
    if all(wanted):
        return batch
    rows = torch.tensor(wanted, device="cpu").nonzero().flatten()
    return picked(batch, axes, rows.repeat(len(wanted) // len(rows) + 1)[: len(wanted)])
