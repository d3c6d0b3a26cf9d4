from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvdepot import Client
from kvdepot._startup import log
from kvdepot.vllm._groups import Group, Needs
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob
from kvdepot.vllm._lookups import Lookups
from kvdepot.vllm._pins import Pins
from kvdepot.vllm._scopes import Scopes
from kvdepot.vllm._unconfirmed import Unconfirmed

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

_BlockTables = Sequence[Sequence[int]]  # One for each of vLLM's groups.


@dataclass
class _Tracked:
    request: Request
    scope: bytes
    may_load: bool
    may_store: bool
    keys: list[bytes] = field(default_factory=list)
    local_tokens: int = 0  # What vLLM's own cache had, at the last lookup.
    stored_chunks: int = 0  # The leading chunks that need no store.


class Scheduler:
    """The scheduler's half of the connector: it decides what every rank loads and stores."""

    def __init__(
        self,
        config: VllmConfig,
        client: Client,
        groups: Sequence[Group],
        scopes: Scopes,
        pins: Pins,
        hash_tokens: int,
        by_layer: bool,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._loading = config.kv_transfer_config.is_kv_consumer
        self._storing = config.kv_transfer_config.is_kv_producer
        self._unsettled_tokens = config.num_reprefillable_tokens  # A drafter rewrites their KV.
        self._client = client
        self._chunk = client.chunk_tokens
        self._hashes_per_chunk = self._chunk // hash_tokens
        self._groups = groups
        self.scopes = scopes
        self.pins = pins
        self.lookups = Lookups(client)
        self.by_layer = by_layer
        self.unconfirmed = Unconfirmed()

        self._tracked: dict[str, _Tracked] = {}
        self._leases: dict[str, int] = {}  # Of the loads under way.
        self._new_loads: list[LoadJob] = []
        self._new_stores: list[StoreJob] = []
        self._job_ids = itertools.count()

    def close(self) -> None:
        self._client.close()

    def load_whole(self, reason: str) -> None:
        if self.by_layer:
            log.warning("kvdepot loads whole hits in the background, not by layer: %s", reason)
        self.by_layer = False

    def match(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens after `local_tokens` can be loaded. None to be asked again."""
        tracked = self._track(request)
        if tracked is None:
            return 0
        # The daemon may lack what vLLM's own cache has, and a store skips what it does not lack.
        tracked.local_tokens, tracked.stored_chunks = local_tokens, 0
        # The last token is always computed, for its logits.
        first, end = local_tokens // self._chunk, (request.num_tokens - 1) // self._chunk
        keys = self._keys(tracked)[first:end]
        if not keys or not tracked.may_load or request.skip_reading_external_kv:
            return 0
        hit = self.lookups.poll(request.request_id, keys)
        if hit is None:
            return None
        # Stores would only hold blocks until they, too, had failed.
        tracked.may_store = self._storing and hit.error is None
        return (first + hit.chunks) * self._chunk - local_tokens if hit.chunks else 0

    def allocated(self, request: Request, tables: _BlockTables, external_tokens: int) -> None:
        if external_tokens == 0:
            self.lookups.drop(request.request_id)
            return
        tracked = self._tracked[request.request_id]
        hit = self.lookups.take(request.request_id)
        first = tracked.local_tokens // self._chunk
        end = tracked.stored_chunks = first + hit.chunks
        if tracked.local_tokens + external_tokens != end * self._chunk:
            raise RuntimeError(f"vLLM changed the length of request {request.request_id}'s hit")

        blocks = []
        for group in self._groups:
            # The first chunk may begin in blocks of vLLM's own hit, which others are reading.
            shared = tracked.local_tokens % self._chunk // group.block_tokens
            blocks.append([-1] * shared + self._blocks(group, tables, first, end)[shared:])
        load = request.request_id, tracked.keys[first:end], blocks, hit.lease
        if self.by_layer:
            job = PassLoadJob(*load, next(self._job_ids))
            self.pins.add(job.id, itertools.chain.from_iterable(blocks))
            self.unconfirmed.add(job)
            self._new_loads.append(job)
        else:
            self._leases[request.request_id] = hit.lease
            self._new_loads.append(LoadJob(*load))

    def take_jobs(self, step: SchedulerOutput) -> tuple[list[LoadJob], list[StoreJob]]:
        self.lookups.sweep()
        state = step.kv_connector_block_state
        assert state is not None
        for request_id, tokens in step.num_scheduled_tokens.items():
            if tracked := self._tracked.get(request_id):
                computed = tracked.request.num_computed_tokens + tokens - self._unsettled_tokens
                end = min(computed // self._chunk, len(self._keys(tracked)))
                if end > tracked.stored_chunks and self._may_store(tracked):
                    self._store_tokens(tracked, state.resolve_block_ids(request_id), end)
        for request_id, states in state.boundary_state_offloads.items():
            if (tracked := self._tracked.get(request_id)) and self._may_store(tracked):
                self._store_states(tracked, states)
        jobs = self._new_loads, self._new_stores
        self._new_loads, self._new_stores = [], []
        return jobs

    def loads_ended(self, request_ids: Iterable[str], failed: set[str]) -> None:
        for request_id in request_ids:
            lease = self._leases.pop(request_id, 0)
            if request_id in failed:
                self._load_failed(request_id, lease)

    def pass_load_ended(self, load: PassLoadJob, succeeded: bool) -> None:
        """Sends or drops the stores of what was computed from it."""
        stores = self.unconfirmed.remove(load)
        if succeeded:
            self._new_stores += stores
        else:
            self._drop(stores)
            self._load_failed(load.request_id, load.lease)

    def drop_unsent_stores(self) -> None:
        self._drop(self._new_stores + self.unconfirmed.take_stores())
        self._new_stores = []

    def finished(self, request: Request) -> None:
        self.lookups.drop(request.request_id)
        tracked = self._tracked.pop(request.request_id, None)
        partial = any(group.needs != {Needs()} for group in self._groups)
        if partial and tracked and tracked.stored_chunks and self._may_store(tracked):
            # Copies nothing, but tells the daemon to keep the windows that a next turn needs.
            end = tracked.stored_chunks
            self._store(tracked, end - 1, end, self._no_blocks(1), ends_request=True)

    def _load_failed(self, request_id: str, lease: int) -> None:
        self._client.release(lease)  # A rank may never have reached the daemon.
        if tracked := self._tracked.get(request_id):
            tracked.may_load = False  # Or it could hit and fail for ever.

    def _drop(self, stores: Iterable[StoreJob]) -> None:
        for store in stores:
            self.pins.drop(store.id)

    def _track(self, request: Request) -> _Tracked | None:
        scope = self.scopes.of(request)
        tracked = self._tracked.pop(request.request_id, None)
        if scope is None:
            return None
        if tracked is None or tracked.scope != scope:
            tracked = _Tracked(request, scope, self._loading, self._storing)
        self._tracked[request.request_id] = tracked
        return tracked

    def _keys(self, tracked: _Tracked) -> list[bytes]:
        """vLLM's hashes are chained, so the last of each chunk stands for the whole prefix."""
        step = self._hashes_per_chunk
        for last in tracked.request.block_hashes[(len(tracked.keys) + 1) * step - 1 :: step]:
            tracked.keys.append(hashlib.sha256(tracked.scope + last).digest()[:16])
        return tracked.keys

    def _may_store(self, tracked: _Tracked) -> bool:
        """Not if the weights have changed under the request."""
        return tracked.may_store and self.scopes.of(tracked.request) == tracked.scope

    def _store_tokens(self, tracked: _Tracked, tables: _BlockTables, end: int) -> None:
        first, tracked.stored_chunks = tracked.stored_chunks, end
        blocks = self._no_blocks(end - first)
        for place, group in enumerate(self._groups):
            if not group.recurrent:
                blocks[place] = self._blocks(group, tables, first, end)
        ends_prompt = first < tracked.request.num_prompt_tokens // self._chunk <= end
        self._store(tracked, first, end, blocks, ends_request=ends_prompt)

    def _store_states(self, tracked: _Tracked, states: Iterable[tuple[int, int, int]]) -> None:
        """A recurrent group's table may point at running state, so vLLM names its snapshots."""
        places = {group.index: place for place, group in enumerate(self._groups)}
        by_end: dict[int, list[list[int]]] = defaultdict(lambda: self._no_blocks(1))
        for index, block, tokens in states:
            end, rest = divmod(tokens, self._chunk)
            if rest == 0 and index in places and end <= len(self._keys(tracked)):
                by_end[end][places[index]][-1] = block
        for end, blocks in by_end.items():
            self._store(tracked, end - 1, end, blocks, ends_request=True)

    def _store(
        self, tracked: _Tracked, first: int, end: int, blocks: list[list[int]], ends_request: bool
    ) -> None:
        job = StoreJob(next(self._job_ids), tracked.keys[:end], first, blocks, ends_request)
        self.pins.add(job.id, itertools.chain.from_iterable(blocks))
        if tracked.request.request_id in self.unconfirmed:
            self.unconfirmed.hold(tracked.request.request_id, job)
        else:
            self._new_stores.append(job)

    def _blocks(self, group: Group, tables: _BlockTables, first: int, end: int) -> list[int]:
        per_chunk = self._chunk // group.block_tokens
        return list(tables[group.index][first * per_chunk : end * per_chunk])

    def _no_blocks(self, chunks: int) -> list[list[int]]:
        return [[-1] * (chunks * self._chunk // group.block_tokens) for group in self._groups]
