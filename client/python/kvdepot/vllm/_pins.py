from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvdepot.vllm._layout import NULL_BLOCK

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

# A store that has taken this many seconds may be with a frozen daemon, so nobody waits for it.
_OVERDUE = 0.5


@dataclass
class _Pin:
    blocks: list[KVCacheBlock]
    ranks: int  # How many may still be using the blocks.
    since: float


class Pins:
    """References to the blocks that stores read, and that loads by layer write.

    Their request may end, be preempted or move its window meanwhile, and nothing reuses them.
    """

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._pins: dict[int, _Pin] = {}
        self._job_ids = itertools.count()

    def __len__(self) -> int:
        return len(self._pins)

    def add(self, block_ids: Iterable[int]) -> int:
        """Holds the blocks for a new job, and returns its id."""
        job = next(self._job_ids)
        blocks = [self._pool.blocks[each] for each in block_ids if each > NULL_BLOCK]
        self._pool.touch(blocks)
        self._pins[job] = _Pin(blocks, self._ranks, time.monotonic())
        return job

    def release(self, ranks_done: Mapping[int, int]) -> None:
        """Takes, for each job, how many more ranks have ended it."""
        for job, ranks in ranks_done.items():
            self._pins[job].ranks -= ranks
            if self._pins[job].ranks == 0:
                self.drop(job)

    def drop(self, job: int) -> None:
        # The tail first, as vLLM frees them, so that it evicts them in that order.
        self._pool.free_blocks(reversed(self._pins.pop(job).blocks))

    def frees_soon(self) -> bool:
        """Whether waiting would free blocks, which is cheaper than preempting a request."""
        recent = time.monotonic() - _OVERDUE
        pins = (pin for pin in self._pins.values() if pin.since > recent)
        return any(block.ref_cnt == 1 for pin in pins for block in pin.blocks)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Lets go of the blocks for a moment in which nothing may be allocated."""
        for pin in self._pins.values():
            self._pool.free_blocks(pin.blocks)
        try:
            yield
        finally:
            for pin in self._pins.values():
                self._pool.touch(pin.blocks)
