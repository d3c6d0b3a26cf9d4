"""PegaFlow 0.25's server, driven with the calls that its vLLM connector makes.

A store is timed over the `save` call, which returns when the copy is done; the server indexes the
blocks afterwards, untimed. A load is timed from the `load` call until its flag in shared memory is
set. Both backends are measured: `direct` is the default, and `kernel` is meant for small pages.
"""

import http.client
import os
import pickle
import random
import sysconfig
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from loopback import HOST, free_ports, started, wait_until_listening
from paged_kv import PagedKv
from results import Result
from shape import Shape, pool_gib
from trial import PATIENCE_SECONDS, Transfer, measure

RANK = DEVICE = 0


def run(shapes: list[Shape], rounds: int, log: Path) -> Iterator[Result]:
    import pegaflow
    from pegaflow._bin_utils import binary_env, find_binary

    port, http_port = free_ports(2)
    command = [
        find_binary("pegaflow-server-py"),
        f"--addr={HOST}:{port}",
        f"--http-addr={HOST}:{http_port}",
        f"--devices={DEVICE}",
        f"--pool-size={pool_gib(shapes)}gb",
        "--disable-numa-affinity",  # Virtual machines hide the GPU's node, which it then demands.
        "--log-level=warn",
    ]
    environment = binary_env()
    # It opens the CUDA runtime by name, and without a toolkit only torch's wheels have that.
    libraries = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "lib")
    search_path = [environment.get("LD_LIBRARY_PATH"), str(libraries)]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))

    with started(command, environment, log) as server:
        wait_until_listening(server, port)
        for backend in ("direct", "kernel"):
            attach = partial(PegaFlow, port=port, http_port=http_port, backend=backend)
            for shape in shapes:
                yield measure(f"PegaFlow {pegaflow.__version__}, {backend}", shape, rounds, attach)


def _check(answer: tuple[bool, str]) -> None:
    ok, message = answer
    if not ok:
        raise RuntimeError(message)


def _hashes(prompt: int, count: int) -> list[bytes]:
    generator = random.Random(prompt)
    return [generator.randbytes(32) for _ in range(count)]  # As long as vLLM's.


class PegaFlow:
    def __init__(self, kv: PagedKv, port: int, http_port: int, backend: str) -> None:
        from pegaflow import EngineRpcClient
        from pegaflow.ipc_wrapper import CudaIPCWrapper

        self._http_port = http_port
        self._layers = list(kv.layers)
        self._instance = uuid.uuid4().hex
        self._client = EngineRpcClient(f"http://{HOST}:{port}")
        count = len(self._layers)
        answer = self._client.register_context_batch(
            instance_id=self._instance,
            namespace=self._instance,
            tp_rank=RANK,
            pp_rank=RANK,
            tp_size=1,
            world_size=1,
            device_id=DEVICE,
            layer_names=self._layers,
            wrapper_bytes_list=[pickle.dumps(CudaIPCWrapper(each)) for each in kv.layers.values()],
            num_blocks_list=[kv.blocks] * count,
            bytes_per_block_list=[kv.shape.page_bytes] * count,
            kv_stride_bytes_list=[kv.blocks * kv.shape.page_bytes] * count,
            segments_list=[2] * count,
            transfer_backend=backend,
            page_first=False,
            layer_group_ids=[0] * count,
        )
        _check(answer)

    def prepare_store(self, prompt: int, blocks: list[int]) -> Transfer:
        hashes = _hashes(prompt, len(blocks))
        saves = [(layer, blocks, hashes) for layer in self._layers]
        return lambda: _check(self._client.save(self._instance, RANK, RANK, DEVICE, saves))

    def prepare_load(self, prompt: int, blocks: list[int]) -> Transfer:
        from pegaflow import PyLoadState

        loads = [(self._lease(_hashes(prompt, len(blocks))), [blocks])]
        state = PyLoadState()

        def load() -> None:
            flag = state.shm_name()
            _check(self._client.load(self._instance, RANK, DEVICE, flag, [self._layers], loads))
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not state.is_ready() and time.monotonic() < deadline:
                pass  # A sleep would add to the time.
            if state.get_state() <= 0:
                raise RuntimeError(f"a load was left in state {state.get_state()}")

        return load

    def clear(self) -> None:
        connection = http.client.HTTPConnection(HOST, self._http_port, PATIENCE_SECONDS)
        with closing(connection):
            connection.request("POST", "/cache/memory/cleanup")
            response = connection.getresponse()
            _check((response.status == 200, f"clearing the pool: HTTP status {response.status}"))

    def close(self) -> None:
        _check(self._client.unregister_context(self._instance))

    def _lease(self, hashes: list[bytes]) -> bytes:
        """Waits until the server has indexed all of a stored prompt."""
        from pegaflow import QueryReady

        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            found = self._client.query_prefetch(self._instance, hashes, uuid.uuid4().hex)
            if isinstance(found, QueryReady) and found.lease:
                if found.num_hit_blocks == len(hashes):
                    return bytes(found.lease)
                self._client.release(found.lease)
            time.sleep(0.005)
        raise RuntimeError("a stored prompt was not found")
