"""The class that SGLang loads. There is one on each rank, and it asks only about that rank's KV."""

import itertools
import logging
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    LayerWiseLoadCounter,
    UnifiedCacheLinker,
)

from kvdepot import Hit, Operation, Slots
from kvdepot.connector.heads import Split
from kvdepot.connector.jobs import Jobs
from kvdepot.connector.lookups import UnusedLookups
from kvdepot.connector.settings import Settings
from kvdepot.connector.startup import await_daemon, log
from kvdepot.connector.statistics import Statistics
from kvdepot.sglang._futures import PolledFuture
from kvdepot.sglang._identity import Identity
from kvdepot.sglang._pools import groups_of
from kvdepot.sglang._releases import prefix_of_lookup, prefix_of_offload
from kvdepot.sglang._slots import SlotRing
from kvdepot.sglang._support import check_supported

_MOST_KEYS = 65536  # The protocol's limit.
_RING_SLOTS = 1 << 20
_SMALLEST_GOOD_PAGE = 16

_Transfers = Sequence[PoolTransfer]


class _Lengths(list[int]):
    """A lookup's result. SGLang hands it back once every rank has its own."""

    def __init__(self, hit: Hit) -> None:
        super().__init__(hit.lengths)
        self.lease = hit.lease


class KvdepotLinker(UnifiedCacheLinker):  # type: ignore[misc]
    # In its other load mode, SGLang aborts a request whose load has failed.
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Collection[Any],
        extra_config: Mapping[str, Any] | None = None,
        forward_stream: object = None,
    ) -> None:
        settings = Settings.parse(extra_config or {})
        check_supported(params, settings)
        model = model_config_of(server_args)
        ranks = params.attn_tp_cache_group or params.tp_cache_group
        self._identity = identity = Identity(model, ranks, settings)
        split = Split(model.get_total_num_kv_heads(), identity.rank, identity.ranks)
        self.pools = groups_of(params, components, split if settings.share_across_tp else None)
        self.layer_done_counter = LayerWiseLoadCounter(0)

        self._page_size: int = params.page_size
        self._timeout = settings.transfer_timeout
        device = torch.device(params.token_to_kv_pool_allocator.device)
        self._slots = SlotRing(_RING_SLOTS, device, forward_stream)
        self._client = settings.client_factory()(
            identity.namespace,
            list(self.pools.values()),
            instance=identity.run,
            rank=identity.rank,
            instance_ranks=identity.ranks if settings.share_across_tp else 0,
            slot_buffers=[self._slots.buffer],
            key_options=identity.key_options,
        )
        await_daemon(self._client)
        self._log_choices()

        self._statistics = Statistics()
        self._futures = weakref.WeakSet[Future[Any]]()
        self._unused = UnusedLookups[Hit]()
        self._lease = 0  # For the load that SGLang is about to start, if it finds room.
        self._stores = Jobs[int]("stores", self._statistics)
        self._started_stores = 0
        self._popped_stores = 0
        self._ended_stores: dict[int, bool] = {}

    # Lookups.

    def submit_lookup(
        self, rid: str, transfers: _Transfers, peer_hint: str | None = None
    ) -> Future[_Lengths]:
        prefix = prefix_of_lookup(self._page_size)
        lookup = self._client.lookup(
            self._identity.keys(_hashes_in(transfers)[:_MOST_KEYS]),
            ranks="own",
            request_id=rid,
            session=prefix.session,
            salt=prefix.salt,
            first_chunk=prefix.pages,
            parent_key=self._identity.keys([prefix.last_hash])[0] if prefix.last_hash else None,
            prompt_id=prefix.prompt_id,
        )

        def result() -> _Lengths:
            self._statistics.call_ended("lookups", (hit := lookup.wait()).error)
            return _Lengths(hit)

        def stop() -> None:
            self._unused.add(lookup, lambda hit: self._client.release(hit.lease))

        self._futures.add(future := PolledFuture(lookup, result, stop))
        return future

    def lookup(self, rid: str, transfers: _Transfers) -> list[int]:
        lengths = self.submit_lookup(rid, transfers).result()
        self._keep_lease(lengths.lease)
        return lengths

    def select_prefetch_path(
        self, result: list[int], num_pages: int, prefetch_size: object, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[_Transfers], Future[bool]]]:
        """Agrees with the other ranks on a length. SGLang's own way would look it up again."""
        can_resume = torch.zeros(num_pages + 1, dtype=torch.int)
        can_resume[[0, *result]] = 1
        reduce(can_resume, torch.distributed.ReduceOp.MIN)
        pages = int(can_resume.nonzero().max())
        self._keep_lease(result.lease if isinstance(result, _Lengths) else 0)
        if pages == 0:
            self._keep_lease(0)
        return pages, self.prefetch

    def _keep_lease(self, lease: int) -> None:
        """Releases any other that no load has taken."""
        self._unused.poll()
        if lease != self._lease:
            self._client.release(self._lease)
        self._lease = lease

    # Loads.

    def prefetch(self, transfers: _Transfers) -> Future[bool]:
        keys, start = self._identity.keys(_hashes_in(transfers)), time.monotonic()
        lease, self._lease = self._lease, 0
        load = self._start(
            transfers,
            lambda slots: self._client.load(keys, slots, lease=lease, timeout=self._timeout),
        )

        def result() -> bool:
            if not self._statistics.transfer_ended("loads", load.wait()):
                self._client.release(lease)  # The load may never have reached the daemon.
                return False
            # SGLang reports these to routers.
            self.total_prefetch_reqs += 1
            self.total_prefetch_tokens += len(keys) * self._page_size
            self.total_prefetch_busy_us += int((time.monotonic() - start) * 1e6)
            return True

        self._futures.add(future := PolledFuture(load, result, load.cancel))
        return future

    # Stores. SGLang expects every rank to accept each, and takes their results in order.

    def offload(self, transfers: _Transfers, session_id: str | None = None) -> bool:
        prefix = prefix_of_offload()
        parent = [prefix.last_hash] if prefix.last_hash else []
        keys = self._identity.keys([*parent, *_hashes_in(transfers)])

        def store(slots: list[Slots]) -> Operation:
            return self._client.store(
                keys,
                slots,
                first_chunk=prefix.pages,
                keys_from=prefix.pages - len(parent),
                ends_request=True,
                salt=prefix.salt,
                timeout=self._timeout,
            )

        self._stores.add(self._started_stores, self._start(transfers, store))
        self._started_stores += 1
        return True

    def num_completed_offloads(self) -> int:
        self._keep_lease(0)
        self._ended_stores |= self._stores.take_ended()
        in_order = itertools.count(self._popped_stores)
        return sum(1 for _ in itertools.takewhile(self._ended_stores.__contains__, in_order))

    def pop_completed_offload(self) -> bool:
        self._popped_stores += 1
        return self._ended_stores.pop(self._popped_stores - 1)

    def _start(self, transfers: _Transfers, start: Callable[[list[Slots]], Operation]) -> Operation:
        slots = {each.name: each.device_indices for each in transfers}
        full = slots[PoolName.KV]
        if (state := slots.get(PoolName.MAMBA)) is not None:
            # To the daemon, the state's slot is a block that holds the last page's tokens.
            tokens = torch.arange(self._page_size, device=state.device)
            slots[PoolName.MAMBA] = state * self._page_size + tokens
        return self._slots.start(len(full), [slots.get(it, full[:0]) for it in self.pools], start)

    def reset(self) -> None:
        for future in self._futures:
            future.cancel()
        for future in self._futures:
            future.result()
        self._keep_lease(0)
        self._stores.end_all()
        self._ended_stores.clear()
        self._popped_stores = self._started_stores
        self._identity.flushed()

    def close(self) -> None:
        self.reset()
        self._client.close()

    # SGLang calls these four only in its other load mode.

    def load(self, rid: str, transfers: _Transfers) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def _log_choices(self) -> None:
        if self._identity.rank > 0:
            return
        pools = ", ".join(map(str, self.pools))
        logging.getLogger("sglang.kvdepot").info(
            "kvdepot caches %r: pools %s, chunks of %d tokens",
            *(self._identity.namespace.model, pools, self._page_size),
        )
        if self._page_size < _SMALLEST_GOOD_PAGE:
            log.warning("kvdepot stores each page apart, which is slow; pass --page-size 64")


def _hashes_in(transfers: _Transfers) -> list[str]:
    """The full-attention pool has every page's. Each other pool has some of the last."""
    return next(list(each.keys) for each in transfers if each.name == PoolName.KV)
