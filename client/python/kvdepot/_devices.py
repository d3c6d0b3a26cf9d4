"""What differs between tensors on a GPU and in host memory."""

import ctypes
import weakref
from collections.abc import Iterable

import torch

from kvdepot import _native

# By address. An entry lasts as long as torch uses the memory.
_shared = weakref.WeakValueDictionary[int, "_SharedMemory"]()


class _SharedMemory(_native.SharedMemory):
    """A subclass, since only that can be referred to weakly."""


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        raise ValueError(
            f"the tensors are on {sorted(map(str, devices))}; put all on one GPU, or on the CPU"
        )
    return devices.pop()


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def share(tensors: Iterable[torch.Tensor]) -> list[_native.SharedMemory]:
    """Moves the tensors into memory that the daemon can map, unless they are there already."""
    return list({_share(tensor.untyped_storage()) for tensor in tensors})


def _share(storage: torch.UntypedStorage) -> _native.SharedMemory:
    if memory := _shared.get(storage.data_ptr()):
        return memory
    if not hasattr(storage, "_swap_data_ptr_"):
        raise RuntimeError(
            f"torch {torch.__version__} cannot move a CPU tensor to where the daemon can map it; "
            "install torch 2.14 or later"
        )
    # torch pins a storage like this once something else holds its address.
    if not storage.resizable():
        raise ValueError(
            "a CPU tensor shares its memory with NumPy, a file or a buffer, so it cannot be moved "
            "to where the daemon can map it; allocate it with torch.zeros, or clone it"
        )
    memory = _SharedMemory(storage.nbytes())
    buffer = (ctypes.c_char * storage.nbytes()).from_address(memory.address)
    vars(buffer)["owner"] = memory
    target = torch.frombuffer(buffer, dtype=torch.uint8)
    source = torch.empty(0, dtype=torch.uint8).set_(storage)
    # A new cache is all zeros, and may be too large to be resident twice.
    for old, new in zip(source.split(1 << 26), target.split(1 << 26), strict=True):
        if old.any():
            new.copy_(old)
    # Changing the storage, and not the tensor, takes all its other views along.
    storage._swap_data_ptr_(target.untyped_storage())
    _shared[memory.address] = memory
    return memory
