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

from actlab.capture.tensors import map_nested, tensors_in
from actlab.errors import InputError
from actlab.private_torch import own_loader

BATCH_SIZE = 64  # of tensors that are given whole
SKIMMED = 256  # batches of a loader that does not shuffle, from which a few are picked

Batch = Any


@dataclass(frozen=True, eq=False)
class Rows:
    """Tensors with a row for each example. Given one alone, a batch is a tensor too."""

    tensors: Tensor | tuple[Tensor, ...]

    def __len__(self) -> int:
        return examples(self.tensors)

    def take(self, rows: Tensor) -> Batch:
        return map_nested(self.tensors, Tensor, lambda own: own[rows.to(own.device)])

    def shuffled(self, generator: torch.Generator, size: int | None) -> Iterator[Batch]:
        order = torch.randperm(len(self), generator=generator, device="cpu")
        return map(self.take, order.split(size or BATCH_SIZE))


Data = Rows | Iterable[Batch]


def checked(name: str, data: Any, *, paired: bool) -> Data:
    """A list of two tensors is two batches only where no `loss` needs a target."""
    whole = isinstance(data, tuple) or (paired and isinstance(data, list) and len(data) == 2)
    if whole and data and all(hasattr(own, "__array__") for own in data):
        tensors = tuple(torch.as_tensor(own).detach() for own in data)
        if len(lengths := {own.shape[:1] for own in tensors}) > 1 or () in lengths:
            shapes = " and ".join(str(tuple(own.shape)) for own in tensors)
            raise InputError(f"{name}: its tensors should have as many rows, but are {shapes}")
        data = Rows(tensors)
    elif isinstance(data, Tensor):
        data = Rows(data.detach())
    elif isinstance(data, Iterator):
        raise InputError(f"{name}: an iterator can be read only once; pass list() of it")
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise InputError(f"{name}: a Dataset has no batches; wrap it in a DataLoader")
    elif isinstance(data, str | dict) or not isinstance(data, Iterable):
        raise InputError(
            f"{name}: expected a DataLoader, a list of batches or a pair of tensors, not "
            f"{type(data).__name__}"
        )
    if isinstance(data, Rows | list | tuple) and not len(data):
        raise InputError(f"{name}: is empty")
    if isinstance(data, DataLoader) and data.persistent_workers:
        data = own_loader(data)
    return list(data) if isinstance(data, list | tuple) else data


def stream(data: Data, seed: int, size: int | None = None) -> Iterator[Batch]:
    """Epoch after epoch. A list keeps its order, and the seed says where it starts."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(data, list) and seed:
        yield from data[random.Random(seed).randrange(len(data)) :]
    while True:
        epoch = data
        if isinstance(data, Rows):  # a short last batch is left for the next epoch
            epoch = islice(data.shuffled(generator, size), len(data) // (size or BATCH_SIZE) or 1)
        empty = True
        for batch in epoch:  # type: ignore[union-attr]
            empty = False
            yield batch
        if empty:
            raise InputError("data: it gave no batch")


def some(data: Data, most: int, size: int | None = None) -> list[Batch]:
    """Batches of about `most` examples in all, from all over the data where it may be sorted."""
    if isinstance(data, Rows):
        return _first(data.shuffled(torch.Generator().manual_seed(0), size), most)
    if isinstance(data, DataLoader) and isinstance(data.sampler, SequentialSampler):
        data = _first(data, SKIMMED * (data.batch_size or BATCH_SIZE), SKIMMED)
    if isinstance(data, list):
        data = random.Random(0).sample(data, len(data))
    if not (found := _first(data, most)):
        raise InputError("data: it gave no batch")
    return found


def _first(batches: Iterable[Batch], most: int, count: int = 512) -> list[Batch]:
    found = []
    for batch in islice(batches, count):
        found.append(copied(batch))
        if (most := most - examples(batch)) <= 0:
            break
    return found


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


def examples(batch: Batch) -> int:
    return next((len(own) for own in tensors_in(batch) if own.ndim), 1)


def size_of(batch: Batch) -> int:
    """In bytes."""
    return sum(own.numel() * own.element_size() for own in tensors_in(batch))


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


def generators(*sources: Data | None) -> list[torch.Generator]:
    """Those that loaders have been given."""
    owners = (own for data in sources for own in (data, getattr(data, "sampler", None)))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list({id(own): own for own in found if isinstance(own, torch.Generator)}.values())
