"""LMCache's multiprocess server, driven through the two adapters that its vLLM connector uses.

A store or a load is timed from its submission until the server's CUDA event has passed; the server
publishes stored chunks afterwards, untimed. This is written for LMCache 0.5.3, the last release
whose compiled kernels load under torch 2.11.
"""

import inspect
import os
import random
import sys
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loopback import HOST, free_ports, started, wait_until_listening
from paged_kv import PagedKv
from results import Result
from shape import BLOCK_TOKENS, CHUNK_TOKENS, Shape, pool_gib
from trial import PATIENCE_SECONDS, Transfer, measure

QUIET = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_REQUEST_TELEMETRY_TYPE": "noop",
    "LMCACHE_LOG_LEVEL": "WARNING",
}


def run(shapes: list[Shape], rounds: int, log: Path) -> Iterator[Result]:
    os.environ.update(QUIET)
    (port,) = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "lmcache.v1.multiprocess.server",
        f"--host={HOST}",
        f"--port={port}",
        f"--chunk-size={CHUNK_TOKENS}",
        f"--l1-size-gb={pool_gib(shapes)}",
        f"--l1-init-size-gb={pool_gib(shapes)}",  # So that nothing is pinned during a transfer.
        "--eviction-policy=LRU",
        "--disable-observability",  # It costs time, and would listen on every interface.
        "--disable-metrics",
        "--disable-logging",
    ]
    with started(command, os.environ, log) as server:
        import lmcache  # This takes seconds, which the server needs too.

        _require_kernels()
        wait_until_listening(server, port)
        if "pin_memory failed" in log.read_text(errors="replace"):
            raise RuntimeError("the server could not pin its pool")
        attach = partial(LmCache, url=f"tcp://{HOST}:{port}")
        for shape in shapes:
            yield measure(f"LMCache {lmcache.__version__}", shape, rounds, attach)


def _require_kernels() -> None:
    """Without them LMCache carries on in plain torch, which would be no fair measure of it."""
    from lmcache import c_ops

    if not inspect.isbuiltin(c_ops.multi_layer_block_kv_transfer):
        raise RuntimeError(f"LMCache did not load its CUDA kernels under torch {torch.__version__}")


def _ready_event() -> Any:
    """Tells the server that the worker is done with the blocks."""
    event = torch.cuda.Event(interprocess=True)
    event.record()
    event.synchronize()
    return event


def _wait(future: Any) -> None:
    if not future.result(timeout=PATIENCE_SECONDS):
        raise RuntimeError("the server reported that a transfer failed")


class LmCache:
    def __init__(self, kv: PagedKv, url: str) -> None:
        import zmq
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapters

        self._adapters = adapters
        self._tokens = kv.shape.tokens
        one_rank = adapters.ParallelStrategy(
            mla_only=False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1
        )
        common = {
            "context": zmq.Context.instance(),
            "model_name": uuid.uuid4().hex,
            "vllm_block_size": BLOCK_TOKENS,
            "parallel_strategy": one_rank,
            "mq_timeout": PATIENCE_SECONDS,
        }
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], **common)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, **common)
        self._worker.register_kv_caches(kv.layers)

    def prepare_store(self, prompt: int, blocks: list[int]) -> Transfer:
        operation = self._operation(prompt, blocks)
        request, event = uuid.uuid4().hex, _ready_event()

        def store() -> None:
            self._worker.submit_store_request(request, operation, event)
            _wait(self._worker.store_futures[request])

        return store

    def prepare_load(self, prompt: int, blocks: list[int]) -> Transfer:
        operation = self._operation(prompt, blocks)
        request, event = self._look_up(operation.token_ids), _ready_event()

        def load() -> None:
            self._worker.submit_retrieve_request(request, operation, event)
            future, _ = self._worker.retrieve_futures[request]
            _wait(future)

        return load

    def clear(self) -> None:
        adapters = self._adapters
        done = adapters.send_lmcache_request(self._worker.mq_client, adapters.RequestType.CLEAR, [])
        done.result(timeout=PATIENCE_SECONDS)

    def close(self) -> None:
        self._worker.shutdown()
        self._scheduler.shutdown()

    def _operation(self, prompt: int, blocks: list[int]) -> Any:
        tokens = random.Random(prompt).choices(range(128256), k=self._tokens)
        return self._adapters.LoadStoreOp(token_ids=tokens, block_ids=[blocks], end=len(tokens))

    def _look_up(self, tokens: list[int]) -> str:
        """Waits until the server has published all of a stored prompt, and returns the request."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            request = uuid.uuid4().hex
            self._scheduler.maybe_submit_lookup_request(request, tokens)
            while (found := self._scheduler.check_lookup_result(request)) is None:
                time.sleep(0.001)
            if found == len(tokens):
                return request
            if found:
                self._scheduler.free_lookup_locks(tokens, 0, found, request)
            time.sleep(0.005)
        raise RuntimeError("a stored prompt was not found")
