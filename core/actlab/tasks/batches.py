"""A task's data as batches: an endless stream to train on, and a few fixed ones to measure on."""

import copy
import dataclasses
import random
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from actlab.capture.tensors import tensors_in
from actlab.errors import InputError
from actlab.private_torch import own_loader

BATCH_SIZE = 64  # examples, for tensors that are given whole
SKIMMED_BATCHES = 256  # read from a loader that does not shuffle, so that a few can be picked
MOST_FIXED_BATCHES = 512  # however few examples each holds

Batch = Any  # a tensor, or tensors in any nest of containers


@dataclass(frozen=True, eq=False)
class Rows:
    """Data that is given whole, as tensors with a row for each example.

    A batch is a tuple of as many tensors. If there is one tensor alone, a batch is a tensor too.
    """

    tensors: Tensor | tuple[Tensor, ...]

    def __len__(self) -> int:
        return count_examples(self.tensors)

    def take(self, indices: Tensor) -> Batch:
        return map_tensors(self.tensors, lambda tensor: tensor[indices.to(tensor.device)])

    def shuffled(self, generator: torch.Generator, size: int | None) -> Iterator[Batch]:
        """One epoch in a random order, in batches of `size` examples."""
        order = torch.randperm(len(self), generator=generator, device="cpu")
        return map(self.take, order.split(size or BATCH_SIZE))


Data = Rows | Iterable[Batch]


def checked(name: str, data: Any, *, paired: bool) -> Data:
    """Turn the argument of this name into `Data`, or say why it cannot be trained on.

    `paired` says that a `loss` needs inputs and targets.
    """
    if isinstance(data, Tensor):
        data = Rows(data.detach())
    elif _are_whole_tensors(data, paired=paired):
        data = _as_rows(name, data)
    else:
        _check_gives_batches(name, data)
    if isinstance(data, Rows | list | tuple) and len(data) == 0:
        raise InputError(f"{name}: is empty")
    if isinstance(data, DataLoader) and data.persistent_workers:
        return own_loader(data)
    if isinstance(data, list | tuple):
        return list(data)
    return data


def _are_whole_tensors(data: Any, *, paired: bool) -> bool:
    """A list of two tensors is inputs and targets if a `loss` needs those, and else two batches."""
    is_pair = paired and isinstance(data, list) and len(data) == 2
    if not (isinstance(data, tuple) or is_pair):
        return False
    return len(data) > 0 and all(hasattr(part, "__array__") for part in data)


def _as_rows(name: str, arrays: Iterable[Any]) -> Rows:
    tensors = tuple(torch.as_tensor(array).detach() for array in arrays)
    if any(tensor.ndim == 0 for tensor in tensors) or len(set(map(len, tensors))) > 1:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise InputError(f"{name}: its tensors should have as many rows, but are {shapes}")
    return Rows(tensors)


def _check_gives_batches(name: str, data: Any) -> None:
    if isinstance(data, Iterator):
        raise InputError(f"{name}: an iterator can be read only once; pass list() of it")
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise InputError(f"{name}: a Dataset has no batches; wrap it in a DataLoader")
    if isinstance(data, str | dict) or not isinstance(data, Iterable):
        raise InputError(
            f"{name}: expected a DataLoader, a list of batches or a pair of tensors, not "
            f"{type(data).__name__}"
        )


def stream(data: Data, seed: int, size: int | None = None) -> Iterator[Batch]:
    """Yield batches epoch after epoch. A list keeps its order, and the seed says where it starts.

    `size` is the batch size, for data that is given whole.
    """
    generator = torch.Generator().manual_seed(seed)
    if isinstance(data, list) and seed:
        start = random.Random(seed).randrange(len(data))
        yield from data[start:]
    while True:
        epoch: Iterable[Batch]
        if isinstance(data, Rows):
            full_batches = len(data) // (size or BATCH_SIZE)  # a short last one is left out
            epoch = islice(data.shuffled(generator, size), max(full_batches, 1))
        else:
            epoch = data
        is_empty = True
        for batch in epoch:
            is_empty = False
            yield batch
        if is_empty:
            raise InputError("data: it gave no batch")


def fixed_batches(data: Data, most: int, size: int | None = None) -> list[Batch]:
    """Pick fixed batches of about `most` examples in all.

    Data that does not shuffle itself may be sorted by class, so they come from all over it.
    """
    if isinstance(data, Rows):
        return _first_batches(data.shuffled(torch.Generator().manual_seed(0), size), most)
    if isinstance(data, DataLoader) and isinstance(data.sampler, SequentialSampler):
        skimmed_examples = SKIMMED_BATCHES * (data.batch_size or BATCH_SIZE)
        data = _first_batches(data, skimmed_examples, SKIMMED_BATCHES)
    if isinstance(data, list):
        data = random.Random(0).sample(data, len(data))
    picked = _first_batches(data, most)
    if not picked:
        raise InputError("data: it gave no batch")
    return picked


def _first_batches(
    batches: Iterable[Batch], most_examples: int, most_batches: int = MOST_FIXED_BATCHES
) -> list[Batch]:
    """Copies of the first batches, up to the one that reaches either limit."""
    copies = []
    total = 0
    for batch in islice(batches, most_batches):
        copies.append(copied(batch))
        total += count_examples(batch)
        if total >= most_examples:
            break
    return copies


def generators(*sources: Data | None) -> list[torch.Generator]:
    """The random generators that these loaders or their samplers have been given, each once."""
    by_id = {}
    for data in sources:
        for owner in (data, getattr(data, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                by_id[id(generator)] = generator
    return list(by_id.values())


def count_examples(batch: Batch) -> int:
    """How many examples a batch holds, going by the first axis of its first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    return 1


def size_of(batch: Batch) -> int:
    """The size of a batch's tensors, in bytes."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def moved(batch: Batch, device: torch.device) -> Batch:
    """Return the batch on a device, with its containers as they were.

    If part of the batch is on an accelerator already, its CPU tensors stay where they are. The
    user has put them there on purpose, as the lengths of sequences often are.
    """
    keeps_cpu = device.type != "cpu" and not all(tensor.is_cpu for tensor in tensors_in(batch))

    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part if keeps_cpu and part.is_cpu else part.to(device)
        # A tokenizer's output is a UserDict, whose `to` would move the user's own batch in place.
        moves_itself = hasattr(part, "to") and not isinstance(part, dict | UserDict | type)
        return part.to(device) if moves_itself else _map_parts(part, move)

    return move(batch)


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Rebuild a batch with each of its tensors changed. The batch itself is left as it is."""
    if isinstance(batch, Tensor):
        return change(batch)
    return _map_parts(batch, lambda part: map_tensors(part, change))


def _map_parts(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    """Rebuild a container, as the same type, from its changed parts. Anything else is returned."""
    if type(batch) in (list, tuple):
        return type(batch)(map(change, batch))
    if isinstance(batch, PackedSequence):  # its `batch_sizes` must stay on the CPU
        indices = change(batch.sorted_indices), change(batch.unsorted_indices)
        return PackedSequence(change(batch.data), batch.batch_sizes, *indices)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):  # a namedtuple
        return tuple.__new__(type(batch), map(change, batch))
    if isinstance(batch, dict | UserDict):
        rebuilt = copy.copy(batch)
        for key, part in batch.items():
            rebuilt[key] = change(part)
        return rebuilt
    if isinstance(batch, Mapping) and not hasattr(batch, "to"):
        parts = {key: change(part) for key, part in batch.items()}
        try:
            return type(batch)(parts)  # type: ignore[call-arg]
        except TypeError:
            return parts
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        instance = copy.copy(batch)
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):  # the class may be frozen, so `setattr` will not do
                object.__setattr__(instance, field.name, change(getattr(batch, field.name)))
        return instance
    return batch


def copied(batch: Batch) -> Batch:
    """Clone a batch to keep it: a loader may reuse its buffers, and a slice pins a whole tensor."""
    return map_tensors(batch, lambda tensor: tensor.detach().clone())
