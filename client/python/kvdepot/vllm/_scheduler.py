from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvdepot.connector.startup import await_daemon, log
from kvdepot.connector.statistics import Statistics
from kvdepot.vllm import _releases
from kvdepot.vllm._attachment import Attachment
from kvdepot.vllm._daemons import Daemons, EngineHit
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob
from kvdepot.vllm._lookups import Found, Lookups
from kvdepot.vllm._pins import Pins
from kvdepot.vllm._prefetches import Prefetches
from kvdepot.vllm._prefill_rates import PrefillRates
from kvdepot.vllm._retention import Retention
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
        self._always_computed = _releases.always_computed_tokens(manager.kv_cache_config)
        self._early_tokens = _EARLY_STEPS * config.scheduler_config.max_num_batched_tokens
        self.by_layer = settings.by_layer
        self._trims_former = settings.share_across_tp  # Version 1 stored whole chunks.

        self.scopes = Scopes(config, settings)
        self.client = attachment.connect(key_options=self.scopes.key_options)
        await_daemon(self.client)
        ranks = config.parallel_config.world_size
        self.statistics = Statistics()
        self._daemons = Daemons(self.client, self.statistics, ranks)
        self.remote = self._daemons.remote
        self._former: Daemons | None = None
        if former_client := attachment.connect_former(self.client):
            if former_client is not self.client:
                await_daemon(former_client)
            self._former = Daemons(former_client, self.statistics)
            self.scopes.add_former()
        self.pins = Pins(manager.block_pool, ranks)
        self._prefill_rates = PrefillRates()
        self.lookups = Lookups(self._daemons, self._former, self._prefill_rates)
        self._retention = Retention(self._daemons, self.statistics.counts)
        gpu_chunks = manager.block_pool.num_gpu_blocks // self._hashes_per_chunk
        self._prefetches = Prefetches(self._daemons, gpu_chunks)
        self.stores = Stores(config, manager, self._groups, self._chunk, self.scopes, self.pins)
        self._shared_loads = SharedLoads(all(group.resumes_anywhere for group in self._groups))

        self._tracked: dict[str, Tracked] = {}
        self._leases: dict[str, list[tuple[Daemons, EngineHit]]] = {}  # Of the loads under way.
        self._new_loads: list[LoadJob] = []

        self._events = None
        has_events = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        if has_events and self._loading and settings.event_tokens > 0:
            # These import vLLM, which the rest of the scheduler's half does not need.
            from kvdepot.vllm._callers import event_publisher
            from kvdepot.vllm._events import Events
            from kvdepot.vllm._segments import Segments

            group = max(self._groups, key=lambda each: each.resumes_anywhere)
            segments = Segments(manager, group, self._chunk)
            self._events = Events(event_publisher(), self.client, segments, settings.event_tokens)

    def reset(self) -> None:
        self.scopes.reset()
        if self._events:
            self._events.forget_all()

    def close(self) -> None:
        if self._events:
            self._events.close()
        self.client.close()
        if self._former:
            self._former.client.close()

    def needs_steps(self) -> bool:
        """Whether it has work that only further steps can finish."""
        awaits_ranks = bool(self.remote.ranks) and self.lookups.has_unused()
        return len(self.pins) > 0 or self.remote.needs_steps() or awaits_ranks

    def load_whole(self, reason: str) -> None:
        if self.by_layer:
            log.warning("kvdepot loads whole hits in the background, not by layer: %s", reason)
        self.by_layer = False

    def arrived(self, request: Request) -> None:
        self._prefill_rates.arrived(request)
        self._retention.arrived(request)
        self._look_up_early(request)
        if request.request_id not in self.lookups:
            self._prefetches.add(request)

    def match(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        """How many tokens after `local_tokens` can be loaded, or None to be asked again; and
        whether the request then waits for them while others run.
        """
        self._shared_loads.remove(request.request_id)
        self._prefetches.remove(request.request_id)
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
                self._retention.apply(tracked)
                self.stores.begin(tracked, stored_chunks=0)
                first, end = self._loadable(tracked, tracked.local_tokens)
                if 0 < end <= first:
                    self.lookups.tell_of_own_hit(tracked, end)
            return
        assert tracked is not None
        self._retention.apply(tracked)
        found = self.lookups.take(tracked.id)
        tracked.hit_sources = found.sources(external_tokens, self._chunk)
        first = tracked.local_tokens // self._chunk
        middle, end = first + found.current.chunks, first + found.chunks
        if tracked.local_tokens + external_tokens != end * self._chunk:
            raise RuntimeError(f"vLLM changed the length of request {tracked.id}'s hit")
        self.stores.begin(tracked, stored_chunks=middle if found.current.chunks else 0)
        if self._has_own_cache:
            self._shared_loads.add(tracked, first, end)

        leases = self._leases[tracked.id] = []
        if first < middle:
            keys, hit = tracked.keys.between(first, middle), found.current
            blocks = self._targets(tracked, tables, first, middle, trimmed=True)
            load = LoadJob(tracked.id, keys, blocks, hit.lease, remote_leases=hit.remote_leases)
            if self._goes_by_layer(found):
                job_id = self.pins.add(itertools.chain.from_iterable(blocks))
                load = PassLoadJob(**vars(load), id=job_id)
                self.stores.unconfirmed.add(load)
                del self._leases[tracked.id]
            leases.append((self._daemons, hit))
            self._new_loads.append(load)
        if middle < end:
            assert found.former and self._former and tracked.former_keys is not None
            keys, lease = tracked.former_keys.between(middle, end), found.former.lease
            blocks = self._targets(tracked, tables, middle, end, trimmed=self._trims_former)
            leases.append((self._former, found.former))
            self._new_loads.append(LoadJob(tracked.id, keys, blocks, lease, former=True))

    def hit_sources(self, request: Request) -> dict[str, int]:
        tracked = self._tracked.get(request.request_id)
        return tracked.hit_sources if tracked else {}

    def take_jobs(self, step: SchedulerOutput) -> tuple[list[LoadJob], list[StoreJob]]:
        self.lookups.end_pass()
        self._prefill_rates.scheduled(step.num_scheduled_tokens)
        self._prefetches.send_next(self._keys_to_load)
        self._daemons.hints.poll()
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
            hit = EngineHit(len(load.keys), load.lease, None, remote_leases=load.remote_leases)
            self._load_failed(load.request_id, [(self._daemons, hit)])

    def finished(self, request: Request) -> None:
        if tracked := self._tracked.get(request.request_id):
            self._retention.apply(tracked)
            if self._events and tracked.scope == self.scopes.of(request):
                self._events.saw(request, tracked.scope.current)
        self._retention.forget(request.request_id)
        self._prefill_rates.finished(request)
        self._prefetches.remove(request.request_id)
        self._untrack(request)

    def _look_up_early(self, request: Request) -> None:
        """Looks a request up while it waits for the next pass. A pass may admit hundreds of short
        ones, and could not wait for so many answers.
        """
        if request.num_tokens > self._early_tokens or not (tracked := self._track(request)):
            return
        first, end = self._loadable(tracked, self._cached_tokens(request))
        if first < end and not self._shared_loads.cover(tracked, first, end):
            self.lookups.start_early(tracked, first, end, self._early_tokens // self._chunk)

    def _keys_to_load(self, request: Request) -> list[bytes]:
        if not (tracked := self._track(request)):
            return []
        first, end = self._loadable(tracked, self._cached_tokens(request))
        return tracked.keys.between(first, end) if first < end else []

    def _untrack(self, request: Request) -> None:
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
        most = tracked.request.num_tokens - self._always_computed
        last = min(most, local_tokens + tracked.max_load_tokens)
        return local_tokens // self._chunk, min(last // self._chunk, len(tracked.keys))

    def _goes_by_layer(self, found: Found) -> bool:
        return self.by_layer and found.chunks == found.current.chunks

    def _load_failed(self, request_id: str, leases: Iterable[tuple[Daemons, EngineHit]]) -> None:
        for daemons, hit in leases:
            daemons.release(hit)  # A rank may never have reached its daemon.
        self._shared_loads.remove(request_id)
        self.stores.windows.forget(request_id)
        if tracked := self._tracked.get(request_id):
            tracked.max_load_tokens = 0  # Otherwise it could hit and fail for ever.

    def _track(self, request: Request) -> Tracked | None:
        scope = self.scopes.of(request)
        tracked = self._tracked.get(request.request_id)
        if tracked and tracked.scope == scope:
            return tracked
        self._untrack(request)
        if scope is None:
            return None
        tracked = self._tracked[request.request_id] = Tracked(
            request, scope, self._hashes_per_chunk
        )
        if self._events:
            self._events.saw(request, scope.current)
        if not self._loading:
            tracked.max_load_tokens = 0
        if not self._storing:
            tracked.max_store_tokens = 0
        return tracked

    def _targets(
        self, tracked: Tracked, tables: Tables, first: int, end: int, trimmed: bool
    ) -> list[list[int]]:
        """For each group, the blocks that a load of these chunks writes."""
        targets = []
        for group in self._groups:
            # The first chunk may begin in blocks of vLLM's own hit, which others are reading.
            shared = max(tracked.local_tokens - first * self._chunk, 0) // group.block_tokens
            blocks = [-1] * shared + group.block_ids(tables, first, end, self._chunk)[shared:]
            targets.append(group.trim(blocks, self._chunk) if trimmed else blocks)
        return targets
