from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvdepot import Client
from kvdepot._startup import await_daemon, log
from kvdepot.vllm import _releases
from kvdepot.vllm._attachment import Attachment
from kvdepot.vllm._groups import Group
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob
from kvdepot.vllm._lookups import Found, Lookups
from kvdepot.vllm._pins import Pins
from kvdepot.vllm._scopes import Scopes
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._shared_loads import SharedLoads
from kvdepot.vllm._stores import Stores
from kvdepot.vllm._tracked import Tracked
from kvdepot.vllm._windows import Tables

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

# New requests are looked up at once, as far as this many steps could prefill them.
_EARLY_STEPS = 4


class Scheduler:
    """The scheduler's half of the connector: it decides what every rank loads and stores."""

    def __init__(
        self,
        config: VllmConfig,
        manager: KVCacheManager,
        attachment: Attachment,
        settings: Settings,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._loading = config.kv_transfer_config.is_kv_consumer
        self._storing = config.kv_transfer_config.is_kv_producer
        self._groups = attachment.groups
        self._chunk = attachment.chunk_tokens
        self._hashes_per_chunk = self._chunk // manager.block_pool.hash_block_size
        self._has_own_cache = config.cache_config.enable_prefix_caching
        self._manager = manager
        self._early_tokens = _EARLY_STEPS * config.scheduler_config.max_num_batched_tokens
        self.by_layer = settings.by_layer

        self.client = attachment.connect()
        await_daemon(self.client)
        self._former_client = attachment.connect_former(self.client)
        self.scopes = Scopes(config, settings, with_former=self._former_client is not None)
        self.pins = Pins(manager.block_pool, config.parallel_config.world_size)
        self.lookups = Lookups(self.client, self._former_client)
        self.stores = Stores(config, manager, self._groups, self._chunk, self.scopes, self.pins)
        self._shared_loads = SharedLoads(all(group.resumes_anywhere for group in self._groups))
        if self._former_client and self._former_client is not self.client:
            await_daemon(self._former_client)

        self._tracked: dict[str, Tracked] = {}
        self._leases: dict[str, list[tuple[Client, int]]] = {}  # Of the loads under way.
        self._new_loads: list[LoadJob] = []

    def close(self) -> None:
        self.client.close()
        if self._former_client:
            self._former_client.close()

    def load_whole(self, reason: str) -> None:
        if self.by_layer:
            log.warning("kvdepot loads whole hits in the background, not by layer: %s", reason)
        self.by_layer = False

    def arrived(self, request: Request) -> None:
        """Looks a request up while it waits for the next pass. A pass may admit hundreds of short
        ones, and could not wait for so many answers.
        """
        if request.num_tokens > self._early_tokens or not (tracked := self._track(request)):
            return
        first, end = self._loadable(tracked, self._cached_tokens(request))
        if first < end and not self._shared_loads.cover(tracked, first, end):
            self.lookups.start_early(tracked, first, end, self._early_tokens // self._chunk)

    def match(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        """How many tokens after `local_tokens` can be loaded, or None to be asked again; and
        whether the request then waits for them while others run.
        """
        self._shared_loads.remove(request.request_id)
        tracked = self._track(request)
        if tracked is None:
            return 0, False
        tracked.local_tokens = local_tokens
        first, end = self._loadable(tracked, local_tokens)
        if end <= first:
            return 0, False
        if self._shared_loads.cover(tracked, first, end):
            return None, False
        found = self.lookups.poll(tracked, first, end)
        if found is None:
            return None, False
        tracked.daemon_is_away = found.current.error is not None
        end = first + found.chunks
        if found.chunks and self._shared_loads.cover(tracked, first, end):
            return None, False
        # vLLM keeps a window or a state at this point, for the next request that branches there.
        if branch := max(found.current.shared_chunks, found.chunks):
            tokens = (first + branch) * self._chunk
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, tokens)
        if found.chunks == 0:
            return 0, False
        return end * self._chunk - local_tokens, not self._goes_by_layer(found)

    def allocated(self, request: Request, tables: Tables, external_tokens: int) -> None:
        """vLLM calls this when it admits a request, and again when a load for it has ended."""
        self._shared_loads.remove(request.request_id)
        tracked = self._tracked.get(request.request_id)
        if external_tokens == 0:
            self.lookups.drop(request.request_id)
            if tracked and request.num_computed_tokens == 0:
                self.stores.begin(tracked, stored_chunks=0)
            return
        assert tracked is not None
        found = self.lookups.take(tracked.id)
        first = tracked.local_tokens // self._chunk
        middle, end = first + found.current.chunks, first + found.chunks
        if tracked.local_tokens + external_tokens != end * self._chunk:
            raise RuntimeError(f"vLLM changed the length of request {tracked.id}'s hit")
        self.stores.begin(tracked, stored_chunks=middle if found.current.chunks else 0)
        if self._has_own_cache:
            self._shared_loads.add(tracked, first, end)

        leases = self._leases[tracked.id] = []
        if first < middle:
            keys, lease = tracked.keys.between(first, middle), found.current.lease
            blocks = [
                group.trim(self._targets(tracked, group, tables, first, middle), self._chunk)
                for group in self._groups
            ]
            leases.append((self.client, lease))
            if self._goes_by_layer(found):
                job_id = self.pins.add(itertools.chain.from_iterable(blocks))
                job = PassLoadJob(tracked.id, keys, blocks, lease, id=job_id)
                self.stores.unconfirmed.add(job)
                del self._leases[tracked.id]
                self._new_loads.append(job)
            else:
                self._new_loads.append(LoadJob(tracked.id, keys, blocks, lease))
        if middle < end:
            assert found.former and self._former_client and tracked.former_keys is not None
            keys, lease = tracked.former_keys.between(middle, end), found.former.lease
            blocks = [self._targets(tracked, each, tables, middle, end) for each in self._groups]
            leases.append((self._former_client, lease))
            self._new_loads.append(LoadJob(tracked.id, keys, blocks, lease, former=True))

    def take_jobs(self, step: SchedulerOutput) -> tuple[list[LoadJob], list[StoreJob]]:
        self.lookups.end_pass()
        for request_id in step.preempted_req_ids or ():
            if request_id not in step.num_scheduled_tokens and request_id in self._tracked:
                self.stores.end(self._tracked[request_id])
        for request_id, tokens in step.num_scheduled_tokens.items():
            tracked = self._tracked.get(request_id)
            if tracked and tracked.request.num_computed_tokens + tokens >= tracked.due_tokens:
                self.stores.advance(tracked, tokens)
        assert step.kv_connector_block_state is not None
        for request_id, states in step.kv_connector_block_state.boundary_state_offloads.items():
            if tracked := self._tracked.get(request_id):
                self.stores.store_states(tracked, states)
        loads, self._new_loads = self._new_loads, []
        return loads, self.stores.take_unsent()

    def loads_ended(self, request_ids: Iterable[str], failed: set[str]) -> None:
        for request_id in request_ids:
            leases = self._leases.pop(request_id, [])
            if request_id in failed:
                self._load_failed(request_id, leases)

    def pass_load_ended(self, load: PassLoadJob, succeeded: bool) -> None:
        """Sends or drops the stores of what was computed from it."""
        self._shared_loads.remove(load.request_id)
        stores = self.stores.unconfirmed.remove(load)
        if succeeded:
            self.stores.send(stores)
        else:
            self.stores.drop(stores)
            self._load_failed(load.request_id, [(self.client, load.lease)])

    def finished(self, request: Request) -> None:
        self.lookups.drop(request.request_id)
        self._shared_loads.remove(request.request_id)
        if tracked := self._tracked.pop(request.request_id, None):
            self.stores.end(tracked)

    def _cached_tokens(self, request: Request) -> int:
        """What vLLM's own prefix cache has of it now. Asking changes nothing."""
        if not self._has_own_cache:
            return 0
        hashes = request.block_hashes
        most = min(request.num_tokens - 1, len(hashes) * self._manager.block_pool.hash_block_size)
        return self._manager.coordinator.find_longest_cache_hit(hashes, most)[1]

    def _loadable(self, tracked: Tracked, local_tokens: int) -> tuple[int, int]:
        """The first chunk that may be loaded, and the end of those."""
        if _releases.skips_external_kv(tracked.request):
            return 0, 0
        # The last token is always computed, for its logits.
        last = min(tracked.request.num_tokens - 1, local_tokens + tracked.max_load_tokens)
        return local_tokens // self._chunk, min(last // self._chunk, len(tracked.keys))

    def _goes_by_layer(self, found: Found) -> bool:
        return self.by_layer and found.chunks == found.current.chunks

    def _load_failed(self, request_id: str, leases: Iterable[tuple[Client, int]]) -> None:
        for client, lease in leases:
            client.release(lease)  # A rank may never have reached the daemon.
        self._shared_loads.remove(request_id)
        self.stores.windows.forget(request_id)
        if tracked := self._tracked.get(request_id):
            tracked.max_load_tokens = 0  # Or it could hit and fail for ever.

    def _track(self, request: Request) -> Tracked | None:
        scope = self.scopes.of(request)
        tracked = self._tracked.get(request.request_id)
        if tracked and tracked.scope == scope:
            return tracked
        self.finished(request)
        if scope is None:
            return None
        tracked = self._tracked[request.request_id] = Tracked(
            request, scope, self._hashes_per_chunk
        )
        if not self._loading:
            tracked.max_load_tokens = 0
        if not self._storing:
            tracked.max_store_tokens = 0
        return tracked

    def _targets(
        self, tracked: Tracked, group: Group, tables: Tables, first: int, end: int
    ) -> list[int]:
        """The blocks that a load of these chunks writes."""
        # The first chunk may begin in blocks of vLLM's own hit, which others are reading.
        shared = max(tracked.local_tokens - first * self._chunk, 0) // group.block_tokens
        return [-1] * shared + group.block_ids(tables, first, end, self._chunk)[shared:]
