"""The data of a study: a bounded sample in memory, with rows that no trial trains on."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from actlab.capture.tensors import map_nested, tensors_in
from actlab.tasks import batches
from actlab.tasks.batches import BATCH_SIZE, Batch, Data, Rows

SAMPLE_BYTES = 256 << 20
HELD_OUT = 5  # one row in so many
HELD_ROWS = 2048
LEAST_ROWS = 50  # distinct ones; fewer are a truth table, of which none can be spared


def sample(data: Data, val_data: Data | None, steps: int) -> tuple[Data, list[Batch]]:
    """What to train on, and what to score. They are the same if nothing can be held out."""
    held = None if val_data is None else batches.some(val_data, HELD_ROWS)
    if isinstance(data, Rows):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0), device="cpu")
        if held is None and len(data) >= LEAST_ROWS:
            count = min(len(data) // HELD_OUT, HELD_ROWS)
            held, order = batches.some(Rows(data.take(order[:count])), count), order[count:]
        row = max(batches.size_of(data.take(order[:1])), 1)
        most = min(SAMPLE_BYTES // row, max(2 * steps * BATCH_SIZE, 8 * HELD_ROWS))
        data = Rows(data.take(order[: max(most, 1)].sort().values))
    else:
        count = max(steps + steps // (HELD_OUT - 1), 4 * HELD_OUT)
        count = min(count, len(data)) if isinstance(data, list) else count
        kept, left = [], SAMPLE_BYTES
        for batch in islice(batches.stream(data, 0), count):
            kept.append(batches.copied(batch))
            if (left := left - batches.size_of(batch)) <= 0:
                break
        data, held = (kept, held) if held else _hold_out(kept)
    return data, held or batches.some(data, HELD_ROWS)


def _hold_out(sampled: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Whole batches, as only the user's code knows their layout. A held row that comes round again
    in a later epoch is overwritten with another, so that each batch keeps its shape."""
    keys = [_keys(batch) for batch in sampled]
    distinct = dict.fromkeys(key for own in keys for key in own)
    by_row = all(_has_rows(batch) for batch in sampled)
    if len(distinct) < (LEAST_ROWS if by_row else HELD_OUT):
        return sampled, []
    share = len(distinct) // HELD_OUT
    wanted = min(share, HELD_ROWS if by_row else -(-HELD_ROWS // batches.examples(sampled[0])))
    held, chosen = set[int](), list[Batch]()
    if max(map(len, keys)) > share:  # a few large batches
        held = set(list(distinct)[::HELD_OUT][:wanted])
        pairs = list(zip(sampled, keys, strict=True))[:HELD_OUT]
        chosen = [_only(batch, [key in held for key in own]) for batch, own in pairs]
    else:
        # In steps of the golden ratio, which reach every part of sorted data and follow no cycle.
        for index in sorted(range(len(keys)), key=lambda index: index * 0.618034 % 1):
            if len(fresh := {*keys[index]} - held) and len(held) + len(fresh) <= max(wanted, 1):
                held |= fresh
                chosen.append(sampled[index])
    left = (
        _only(batch, [key not in held for key in own])
        for batch, own in zip(sampled, keys, strict=True)
    )
    return [own for own in left if own is not None], [own for own in chosen if own is not None]


def _has_rows(batch: Batch) -> bool:
    """Whether all its tensors have one row an example, unlike a graph's edges."""
    size, tensors = batches.examples(batch), tensors_in(batch)
    square = any(own.shape == (size, size) for own in tensors[1:] if own.shape != tensors[0].shape)
    reached: list[Any] = []
    map_nested(batch, Tensor, reached.append)
    dense = all(own.layout == torch.strided and own.shape[:1] == (size,) for own in tensors)
    return 0 < len(tensors) == len(reached) and dense and not square


def _keys(batch: Batch) -> list[int]:
    """A hash of each row or, without rows, one of the whole batch."""
    if not (tensors := [own for own in tensors_in(batch) if own.layout == torch.strided]):
        return [id(batch)]
    rows = batches.examples(batch) if _has_rows(batch) else 1
    flat = (own.detach().cpu().flatten().contiguous().view(torch.uint8) for own in tensors)
    table = torch.cat([own.view(rows, len(own) // rows) for own in flat], dim=1).numpy()
    return [hash(row.tobytes()) for row in table]


def _only(batch: Batch, wanted: list[bool]) -> Batch | None:
    """With the wanted rows repeated in place of the others."""
    if all(wanted) or not any(wanted):
        return batch if wanted[0] else None
    rows = torch.tensor(wanted, device="cpu").nonzero().flatten()
    return Rows(batch).take(rows.repeat(len(wanted) // len(rows) + 1)[: len(wanted)])
