"""Sets the daemon's GPU memory aside before vLLM sizes its extensible KV cache.

vLLM gives that cache all the memory that is free after its warm-up, and makes the connector only
afterwards. A daemon that came to the GPU then would take the margin that vLLM has left itself.
"""

import ctypes
import time
import uuid
from contextlib import ExitStack

import torch
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

from kvdepot import Error, Namespace
from kvdepot.connector.startup import log
from kvdepot.vllm._settings import Settings

# Seconds. The daemon pins its host pool when it first uses a GPU, and a large one takes long.
_PATIENCE = 120.0
# What a daemon with the default settings and a pool of 100 GiB takes.
_USUAL_BYTES = 768 << 20


class GpuShare:
    """One process's reservation, on the GPU that torch is using."""

    def __init__(self) -> None:
        self._reserved = False
        self._placeholder = ExitStack()

    def reserve(self, settings: Settings) -> None:
        """Has the daemon take its memory. If it cannot, holds as much until `release`."""
        if self._reserved:
            return
        self._reserved = True
        if error := _ask_daemon(settings):
            log.warning(
                "kvdepot leaves %d MiB of the GPU free for its daemon, which has not taken its "
                "memory: %s",
                _USUAL_BYTES >> 20,
                error,
            )
            # Not torch's memory, for vLLM lets torch keep all that it holds while it is measured.
            cuda = CudaRTLibrary()
            memory: ctypes.c_void_p = cuda.cudaMalloc(_USUAL_BYTES)
            self._placeholder.callback(cuda.cudaFree, memory)

    def release(self) -> None:
        """Call it once vLLM has sized its cache."""
        self._placeholder.close()


def _ask_daemon(settings: Settings) -> Error | None:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    deadline = time.monotonic() + _PATIENCE
    with settings.client_factory()(
        Namespace("a starting vLLM engine", "unnamed"),
        instance=str(uuid.uuid4()),
        chunk_tokens=1,
        reserve_gpu=f"GPU-{gpu}",
    ) as client:
        while True:
            try:
                client.wait_until_attached(timeout=1)
            except Error as error:
                # Any other message says why the first attempt has failed.
                if error.message != "not attached yet" or time.monotonic() > deadline:
                    return error
            else:
                too_old = Error("UNIMPLEMENTED", "the daemon is older than this connector")
                return None if client.daemon_info else too_old
