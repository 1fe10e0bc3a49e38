"""The data of a study: a bounded sample in memory, with examples that no trial trains on."""

from collections.abc import Iterable
from itertools import chain, islice

import torch

from actlab.tasks import batches
from actlab.tasks.batches import BATCH_SIZE, Batch, Data, Rows
from actlab.tasks.examples import ExampleAxes, examples_in, select_examples

SAMPLE_BYTES = 256 << 20  # the most that a sample may take up
HOLD_OUT_EVERY = 5  # one example in so many is for validation
MOST_VALIDATION_EXAMPLES = 2048  # validation examples, at most
LEAST_ROWS = 50  # distinct examples; fewer are a truth table, of which none can be spared
LEAST_BATCHES = 4 * HOLD_OUT_EVERY  # read for even the shortest study, so that four are held out
REPEATED_SHARE = 0.1  # of a batch's examples; if more were seen before, a second epoch has begun
GOLDEN_RATIO = 0.618034  # its fractional part

Sample = tuple[Data, list[Batch]]  # to train on, and to validate on


def sample(data: Data, val_data: Data | None, steps: int) -> Sample:
    """Read enough data for so many steps, and split it unless there is `val_data`.

    The validation batches are empty if nothing can be held out.
    """
    validation = (
        [] if val_data is None else batches.fixed_batches(val_data, MOST_VALIDATION_EXAMPLES)
    )
    if isinstance(data, Rows):
        indices = _random_indices(data, steps)
        if validation:
            return Rows(data.take(indices.sort().values)), validation
        return _split_rows(Rows(data.take(indices)))
    sampled = _read_batches(data, steps)
    if validation:
        return sampled, validation
    return _split_batches(sampled)


def _random_indices(data: Rows, steps: int) -> torch.Tensor:
    """Pick twice the examples that training will use, or fewer if they take too much memory."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0), device="cpu")
    example_bytes = max(batches.size_of(data.take(order[:1])), 1)
    wanted = max(2 * steps * BATCH_SIZE, 8 * MOST_VALIDATION_EXAMPLES)
    count = min(wanted, SAMPLE_BYTES // example_bytes)
    return order[: max(count, 1)]


def _read_batches(data: Iterable[Batch], steps: int) -> list[Batch]:
    """Copy a batch for each step, and as many more as will be held out."""
    count = max(steps + steps // (HOLD_OUT_EVERY - 1), LEAST_BATCHES)
    if isinstance(data, list):  # whose second epoch would be the same
        count = min(count, len(data))
    sampled = []
    total_bytes = 0
    for batch in islice(batches.stream(data, 0), count):
        sampled.append(batches.copied(batch))
        total_bytes += batches.size_of(batch)
        if total_bytes >= SAMPLE_BYTES:
            break
    return sampled


def _every_fifth(keys: Iterable[int]) -> set[int]:
    """The keys to hold out. Duplicates share a key, and so they stay on one side."""
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < LEAST_ROWS:
        return set()
    return set(distinct[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY][:MOST_VALIDATION_EXAMPLES])


def _split_rows(data: Rows) -> Sample:
    keys = examples_in([data.tensors], may_be_sequence_first=False).keys[0]
    held_out = _every_fifth(keys)
    training = Rows(data.take(_indices_where([key not in held_out for key in keys])))
    if not held_out:
        return training, []
    validation = Rows(data.take(_indices_where([key in held_out for key in keys])))
    return training, batches.fixed_batches(validation, MOST_VALIDATION_EXAMPLES)


def _split_batches(sampled: list[Batch]) -> Sample:
    """Hold examples out of batches that may span several epochs.

    A held-out example is overwritten with another wherever it stands in a training batch, so that
    each batch keeps its shape.
    """
    keys, axes = examples_in(sampled)
    if axes is None:
        return _split_first_epoch(sampled, keys)
    if len(set(chain(*keys))) < LEAST_ROWS:
        return sampled, []
    held_out, validation_indices = _choose_held_out(keys)

    training, validation = [], []
    for batch, batch_keys, batch_axes in zip(sampled, keys, axes, strict=True):
        is_trained = [key not in held_out for key in batch_keys]
        if any(is_trained):
            training.append(_fill_with(batch, batch_axes, is_trained))
    for index in validation_indices:
        is_held_out = [key in held_out for key in keys[index]]
        if any(is_held_out):
            validation.append(_fill_with(sampled[index], axes[index], is_held_out))
    return training, validation


def _choose_held_out(keys: list[list[int]]) -> tuple[set[int], list[int]]:
    """The keys to hold out, and the indices of the batches to take them from."""
    wanted = min(len(set(chain(*keys))) // HOLD_OUT_EVERY, MOST_VALIDATION_EXAMPLES)
    if max(map(len, keys)) > wanted:  # a whole batch would be too much
        return _every_fifth(chain(*keys)), list(range(min(len(keys), HOLD_OUT_EVERY)))
    held_out: set[int] = set()
    indices = []
    for index in _spread_indices(len(keys)):
        new_keys = set(keys[index]) - held_out
        if new_keys and len(held_out) + len(new_keys) <= wanted:
            held_out |= new_keys
            indices.append(index)
    return held_out, indices


def _split_first_epoch(sampled: list[Batch], keys: list[list[int]]) -> Sample:
    """Hold out whole batches. Later epochs are dropped, as their examples cannot be taken apart."""
    epoch = sampled[: _first_epoch_length(keys)]
    count = min(len(epoch) // HOLD_OUT_EVERY, MOST_VALIDATION_EXAMPLES // len(keys[0]) + 1)
    if count == 0:
        return sampled, []
    validation_indices = _spread_indices(len(epoch))[:count]
    training = [batch for index, batch in enumerate(epoch) if index not in validation_indices]
    return training, [epoch[index] for index in validation_indices]


def _spread_indices(count: int) -> list[int]:
    """Order indices so that the first few reach every part of sorted data, and follow no cycle."""
    return sorted(range(count), key=lambda index: index * GOLDEN_RATIO % 1)


def _first_epoch_length(keys: list[list[int]]) -> int:
    """Count the batches before the examples start to come round again."""
    # If inputs repeat even within the first batch, only a whole batch that repeats is a sign.
    if len(set(keys[0])) <= (1 - REPEATED_SHARE) * len(keys[0]):
        keys = [[hash(tuple(batch_keys))] for batch_keys in keys]
    earlier: set[int] = set()
    for index, batch_keys in enumerate(keys):
        repeated = sum(key in earlier for key in batch_keys)
        if repeated > REPEATED_SHARE * len(batch_keys):
            return index
        earlier.update(batch_keys)
    return len(keys)


def _fill_with(batch: Batch, axes: ExampleAxes, is_wanted: list[bool]) -> Batch:
    """A batch of the same size, in which the wanted examples are repeated in place of the rest."""
    if all(is_wanted):
        return batch
    size = len(is_wanted)
    indices = _indices_where(is_wanted)
    return select_examples(batch, axes, indices.repeat(size // len(indices) + 1)[:size])


def _indices_where(flags: list[bool]) -> torch.Tensor:
    return torch.tensor(flags, device="cpu").nonzero().flatten()
