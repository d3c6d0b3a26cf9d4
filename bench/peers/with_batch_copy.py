"""vLLM's method: the worker itself hands the driver one batch of copies, one for each page.

This follows vLLM 0.35's SimpleCPUOffloadConnector, and does not need vLLM. A transfer is timed from
working out the addresses until the stream is idle. vLLM's other connector, OffloadingConnector,
copies in the same way, except that it loads pages under 28 KiB with a kernel; that is not measured.
"""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import torch
from numpy.typing import NDArray
from paged_kv import PagedKv
from results import Result
from shape import Shape
from trial import Transfer, measure

# The driver's CUmemcpySrcAccessOrder. Nothing writes to the pool during a load, so any order does.
IN_STREAM_ORDER = 1
IN_ANY_ORDER = 3

Addresses = NDArray[np.int64]


def run(shapes: list[Shape], rounds: int) -> Iterator[Result]:
    for shape in shapes:
        yield measure("vLLM's batch copy", shape, rounds, BatchCopy)


def _find_batch_copy() -> Callable[..., int]:
    """cuMemcpyBatchAsync as of CUDA 12.8, which later drivers still offer."""
    address = c_void_p()
    status = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(
        b"cuMemcpyBatchAsync", ctypes.byref(address), c_int(12080), c_uint64(0), None
    )
    if status or not address.value:
        raise RuntimeError(f"the driver has no cuMemcpyBatchAsync (status {status})")
    copies = (c_void_p, c_void_p, c_void_p, c_size_t)  # Targets, sources, sizes, and how many.
    attributes = (c_void_p, c_void_p, c_size_t)  # Sets, each set's first copy, and how many.
    failed_index = stream = c_void_p
    return ctypes.CFUNCTYPE(c_int, *copies, *attributes, failed_index, stream)(address.value)


class BatchCopy:
    def __init__(self, kv: PagedKv) -> None:
        self._shape = shape = kv.shape
        self._batch_copy = _find_batch_copy()
        self._stream = torch.cuda.Stream()
        size = (2 * shape.layers, shape.prompts * shape.blocks, shape.page_bytes)
        self._pool = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self._host = np.array([plane.data_ptr() for plane in self._pool])
        self._device = np.array([half.data_ptr() for layer in kv.layers.values() for half in layer])
        self._slots: dict[int, list[int]] = {}

    def prepare_store(self, prompt: int, blocks: list[int]) -> Transfer:
        first = len(self._slots) * len(blocks)
        slots = self._slots[prompt] = list(range(first, first + len(blocks)))
        return lambda: self._copy(
            self._pages(self._host, slots), self._pages(self._device, blocks), IN_STREAM_ORDER
        )

    def prepare_load(self, prompt: int, blocks: list[int]) -> Transfer:
        slots = self._slots[prompt]
        return lambda: self._copy(
            self._pages(self._device, blocks), self._pages(self._host, slots), IN_ANY_ORDER
        )

    def clear(self) -> None:
        self._slots.clear()

    def close(self) -> None:
        self._stream.synchronize()

    def _pages(self, planes: Addresses, ids: list[int]) -> Addresses:
        offsets = np.array(ids) * self._shape.page_bytes
        pages: Addresses = np.add.outer(planes, offsets)
        return pages.ravel()

    def _copy(self, targets: Addresses, sources: Addresses, order: int) -> None:
        sizes = np.full_like(targets, self._shape.page_bytes)
        attributes = (c_int * 6)(order)  # A CUmemcpyAttributes, with no hints and no flags.
        first_copy, failed_index = c_size_t(0), c_size_t(0)
        status = self._batch_copy(
            targets.ctypes.data,
            sources.ctypes.data,
            sizes.ctypes.data,
            len(sizes),
            attributes,
            ctypes.byref(first_copy),
            1,
            ctypes.byref(failed_index),
            self._stream.cuda_stream,
        )
        if status:
            raise RuntimeError(f"cuMemcpyBatchAsync failed with status {status}")
        self._stream.synchronize()
