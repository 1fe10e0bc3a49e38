"""Copies the tensors of a model, so that tensors which share memory still do in the copy."""

import copy
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from actlab import private_torch
from actlab.machine import memory_left

BORROWED_FROM_BYTES = 1 << 20  # a smaller tensor costs next to nothing, so it is always copied
DISK_CHUNK_BYTES = 16 << 20  # written at a time, which bounds the memory that writing takes
MEMORY_SHARE = 0.25  # of the free memory, for a copy: its gradients and activations need room too


class TensorCopier:
    """Makes copies of some tensors, on `device` or else each on its own device.

    With `borrow`, large copies share the originals' memory until one of the two is written to.
    Call `give_back` before the originals are trained again, or that write would double the memory.
    """

    def __init__(self, tensors: list[Tensor], device: torch.device | None, *, borrow: bool) -> None:
        self._device = device
        self._borrow = borrow
        plain = list(filter(_is_plain, tensors))
        self._users = Counter(tensor.untyped_storage() for tensor in plain)
        # What cannot be borrowed has to be copied, and goes to disk if there is no room for it.
        unshareable = (tensor for tensor in plain if not _can_share_memory(tensor))
        self._spills_to_disk = borrow and not has_room_for(unshareable)
        self._shared: dict[torch.UntypedStorage, Tensor] = {}  # copies, as vectors of bytes
        self._borrowed: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        """Copy one of the tensors. One that a pass has left on a module is cut from its graph."""
        if _is_simple_subclass(tensor):
            return cloned(tensor)
        if not _is_plain(tensor):
            return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach())
        if self._users[tensor.untyped_storage()] > 1:
            values = self._view_of_shared_copy(tensor)
        else:
            values = self._copy_values(tensor.detach())
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
        else:
            values.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        vars(values).update(vars(tensor))
        if self._borrow and values.nbytes >= BORROWED_FROM_BYTES:
            self._borrowed.append(values)
        return values

    def give_back(self) -> None:
        """Empty the copies that may still share memory with their originals."""
        for tensor in self._borrowed:
            tensor.data = tensor.new_empty(0)
        self._borrowed.clear()
        self._shared.clear()

    def _view_of_shared_copy(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._shared:
            as_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._shared[storage] = self._copy_values(as_bytes)
        shared = self._shared[storage]
        view = shared.new_empty(0, dtype=tensor.dtype)
        offset = tensor.storage_offset()
        return view.set_(shared.untyped_storage(), offset, tensor.shape, tensor.stride())

    def _copy_values(self, values: Tensor) -> Tensor:
        if self._borrow and values.nbytes >= BORROWED_FROM_BYTES:
            if _can_share_memory(values):
                return private_torch.copy_on_write(values)
            if values.is_cpu and self._spills_to_disk:
                return _copy_to_disk(values)
        return values.to(self._device, copy=True)


def cloned(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor's values that keeps its class and attributes, but not its graph."""
    if not _is_simple_subclass(tensor):
        return tensor.detach().clone()
    with private_torch.no_function_modes():
        copied = tensor.detach().clone().as_subclass(type(tensor))
    vars(copied).update(vars(tensor))
    return copied


def _is_simple_subclass(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with attributes of its own, as `causal_lower_right` is."""
    kind = type(tensor)
    if kind is Tensor or isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def has_room_for(tensors: Iterable[Tensor]) -> bool:
    """Whether each device has ample room for a copy of these tensors."""
    needed: dict[torch.device, int] = defaultdict(int)
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            needed[tensor.device] += tensor.numel() * tensor.element_size()
    return all(size <= MEMORY_SHARE * _free_memory(device) for device, size in needed.items())


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":  # Apple's GPUs use the computer's own memory
        return memory_left()
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing more than a strided view of some memory."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_conj())


def _can_share_memory(tensor: Tensor) -> bool:
    """PyTorch cannot do copy-on-write for memory that NumPy, a file or another process can reach.

    Weights that were loaded from a safetensors file are usually mapped from that file.
    """
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def _copy_to_disk(values: Tensor) -> Tensor:
    """Copy into a temporary file that is mapped into memory, which the system can page out.

    The file is not in the usual temporary folder, since that may itself be held in memory.
    """
    folder = platformdirs.user_cache_path("actlab", ensure_exists=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        for chunk in values.reshape(-1).view(torch.uint8).split(DISK_CHUNK_BYTES):
            file.write(chunk.clone().numpy().data)
        file.flush()
        mapped = np.memmap(file, np.uint8, "r+")
    return torch.from_numpy(mapped).view(values.dtype).view(values.shape)
