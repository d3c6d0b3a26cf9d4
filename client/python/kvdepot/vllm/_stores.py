from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kvdepot.vllm import _releases
from kvdepot.vllm._groups import Group
from kvdepot.vllm._jobs import StoreJob
from kvdepot.vllm._pins import Pins
from kvdepot.vllm._scopes import Scopes
from kvdepot.vllm._tracked import UNLIMITED, Tracked
from kvdepot.vllm._unconfirmed import Unconfirmed
from kvdepot.vllm._windows import Step, Windows

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager

# For some groups, by index: a first chunk, and the block ids from there to the end of a store.
_Runs = dict[int, tuple[int, list[int]]]


class Stores:
    """Turns what requests compute into store jobs."""

    def __init__(
        self,
        config: VllmConfig,
        manager: KVCacheManager,
        groups: Sequence[Group],
        chunk_tokens: int,
        scopes: Scopes,
        pins: Pins,
    ) -> None:
        self._manager = manager
        self._groups = groups
        self._chunk = chunk_tokens
        self._scopes = scopes
        self._pins = pins
        self._unsettled_tokens = _releases.unsettled_tokens(config)
        interval = config.cache_config.prefix_cache_retention_interval
        self.windows = Windows(groups, chunk_tokens, manager.block_pool, interval)
        self.unconfirmed = Unconfirmed()
        self._unsent: list[StoreJob] = []

    def begin(self, tracked: Tracked, stored_chunks: int) -> None:
        """For a request that is admitted. The daemon may lack what vLLM's own cache has, and a
        store skips what it does not lack; so only a load from there counts as stored.
        """
        tracked.stored_chunks = stored_chunks
        tracked.due_tokens = (stored_chunks + 1) * self._chunk
        self.windows.begin(tracked)

    def advance(self, tracked: Tracked, new_tokens: int) -> None:
        """Stores the chunks that this step completes."""
        if not self._may_store(tracked):
            tracked.due_tokens = UNLIMITED
            self.windows.forget(tracked.id)
            return
        step = Step(
            self._manager.get_blocks(tracked.id).blocks, tracked.request.num_computed_tokens
        )
        computed = min(
            step.computed_tokens + new_tokens, tracked.max_store_tokens + self._unsettled_tokens
        )
        end = min((computed - self._unsettled_tokens) // self._chunk, len(tracked.keys))
        for point in self.windows.points(tracked, tracked.stored_chunks, end):
            runs = self._take_full(tracked, point, step) | self.windows.take(tracked, point, step)
            self._store(tracked, point, runs, ends_request=True)
        if end > tracked.stored_chunks:
            self._store(tracked, end, self._take_full(tracked, end, step), ends_request=False)
        self.windows.hold(tracked, step, computed // self._chunk)
        due = (tracked.stored_chunks + 1) * self._chunk
        tracked.due_tokens = due if due <= tracked.max_store_tokens else UNLIMITED

    def store_states(self, tracked: Tracked, states: Iterable[tuple[int, int, int]]) -> None:
        """A recurrent group's table may point at running state, so vLLM names its snapshots."""
        if not self._may_store(tracked):
            return
        last = min(len(tracked.keys), tracked.max_store_tokens // self._chunk)
        groups = {group.index: group for group in self._groups}
        by_end: dict[int, _Runs] = defaultdict(dict)
        for index, block, tokens in states:
            end, rest = divmod(tokens, self._chunk)
            if rest == 0 and index in groups and end <= last:
                unused = groups[index].stored_blocks(self._chunk) - 1
                by_end[end][index] = end - 1, [-1] * unused + [block]
        for end, runs in by_end.items():
            self._store(tracked, end, runs, ends_request=True)

    def end(self, tracked: Tracked) -> None:
        """For a request that has finished or been preempted: stores its last window."""
        point, last_point = tracked.stored_chunks, self.windows.last_point(tracked)
        if last_point is not None and last_point < point and self._may_store(tracked):
            self._store(tracked, point, self.windows.take(tracked, point, None), ends_request=True)
        self.windows.forget(tracked.id)

    def send(self, stores: Iterable[StoreJob]) -> None:
        self._unsent += stores

    def take_unsent(self) -> list[StoreJob]:
        stores, self._unsent = self._unsent, []
        return stores

    def drop(self, stores: Iterable[StoreJob]) -> None:
        for store in stores:
            self._pins.drop(store.id)

    def drop_all(self) -> None:
        """Drops all that the ranks have not been told to store."""
        self.drop(self.take_unsent() + self.unconfirmed.take_stores())
        self.windows.forget_all()

    def _may_store(self, tracked: Tracked) -> bool:
        """Not if the weights have changed under the request."""
        return not tracked.daemon_is_away and self._scopes.of(tracked.request) == tracked.scope

    def _take_full(self, tracked: Tracked, end: int, step: Step) -> _Runs:
        """The full-attention blocks that have not been stored, up to `end`."""
        first, tracked.stored_chunks = tracked.stored_chunks, end
        return {
            group.index: (first, group.block_ids(step.tables, first, end, self._chunk))
            for group in self._groups
            if group.resumes_anywhere
        }

    def _store(self, tracked: Tracked, end: int, runs: _Runs, ends_request: bool) -> None:
        if not runs:
            return
        first = min(start for start, _ in runs.values())
        blocks = []
        for group in self._groups:
            start, ids = runs.get(group.index, (end, []))
            blocks.append([-1] * ((start - first) * group.stored_blocks(self._chunk)) + ids)
        job_id = self._pins.add(itertools.chain.from_iterable(blocks))
        keys_from = max(first - 1, 0)
        keys = tracked.keys.between(keys_from, end)
        job = StoreJob(job_id, keys, first, blocks, ends_request, keys_from, tracked.salt)
        if tracked.id in self.unconfirmed:
            self.unconfirmed.hold(tracked.id, job)
        else:
            self._unsent.append(job)
