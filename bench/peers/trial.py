"""Times one system on one shape, in the rhythm of `kvdepot-bench transfer`."""

import secrets
import statistics
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

import torch
from paged_kv import DEVICE, PagedKv
from results import Failure, Result, Speeds
from shape import Shape

Transfer = Callable[[], None]

PATIENCE_SECONDS = 30  # For any one answer of a server, whose first may wait for imports.


class Cache(Protocol):
    """A system, attached to a worker's KV. Of its work, only the transfers it returns are timed."""

    def prepare_store(self, prompt: int, blocks: list[int]) -> Transfer:
        """The transfer returns once the worker may overwrite the blocks."""

    def prepare_load(self, prompt: int, blocks: list[int]) -> Transfer:
        """Looks the prompt up. The transfer returns once the worker may read the blocks."""

    def clear(self) -> None: ...

    def close(self) -> None: ...


def measure(system: str, shape: Shape, rounds: int, attach: Callable[[PagedKv], Cache]) -> Result:
    try:
        kv = PagedKv(shape)
        with closing(attach(kv)) as cache:
            load, load_limit, store, store_limit = _median_seconds(kv, cache, rounds)
    except Exception:
        return Failure(system, shape, traceback.format_exc(limit=-3))
    gigabytes = shape.prompt_bytes / 1e9
    return Speeds(
        system, shape, gigabytes / load, load_limit / load, gigabytes / store, store_limit / store
    )


def _median_seconds(kv: PagedKv, cache: Cache, rounds: int) -> list[float]:
    host = torch.empty(kv.shape.prompt_bytes, dtype=torch.uint8, pin_memory=True)
    device = torch.empty(kv.shape.prompt_bytes, dtype=torch.uint8, device=DEVICE).random_()

    def time_limit(target: torch.Tensor, source: torch.Tensor) -> list[float]:
        def copy() -> None:
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize()

        return _time([copy] * kv.shape.prompts)

    def one_round() -> list[list[float]]:
        prompts = [secrets.randbits(63) for _ in range(kv.shape.prompts)]
        sources, targets = kv.place(), kv.place()
        contents = kv.fill(sources)
        store_limit = time_limit(host, device)
        cache.clear()
        stores = _time(list(map(cache.prepare_store, prompts, sources)))
        kv.poison()  # At once, so that a store which returned too early keeps wrong bytes.
        load_limit = time_limit(device, host)
        loads = _time(list(map(cache.prepare_load, prompts, targets)))
        kv.verify(targets, contents)
        return [loads, load_limit, stores, store_limit]

    one_round()
    by_kind = zip(*(one_round() for _ in range(rounds)), strict=True)
    return [statistics.median(each for times in kind for each in times) for kind in by_kind]


def _time(transfers: list[Transfer]) -> list[float]:
    seconds = []
    for transfer in transfers:
        start = time.perf_counter()
        transfer()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]  # The first finds threads asleep, and kvdepot's figures leave it out too.
