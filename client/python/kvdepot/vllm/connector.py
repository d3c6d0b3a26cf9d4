"""The class that vLLM loads. It hands each of vLLM's calls to the scheduler's or a rank's half."""

from __future__ import annotations

from kvdepot.vllm import _releases  # First, for it refuses a release that lacks these imports.

# isort: split

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import KVTransferConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_world_group
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvdepot.connector.startup import log
from kvdepot.vllm._attachment import Attachment
from kvdepot.vllm._callers import enclosing_configs, share_before_other_connectors
from kvdepot.vllm._defaults import log_choices, preferred_layout
from kvdepot.vllm._forward_pass import ForwardPass
from kvdepot.vllm._gpu_share import GpuShare
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob
from kvdepot.vllm._remote import Answers, RemoteCall
from kvdepot.vllm._scheduler import Scheduler
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._stats import Metrics, Stats
from kvdepot.vllm._support import check_supported, may_span_machines, why_not_by_layer
from kvdepot.vllm._weights import Weights
from kvdepot.vllm._worker import Worker

if TYPE_CHECKING:
    from vllm.config.kv_transfer import KVCacheAccess

__all__ = ["KvdepotConnector"]


@dataclass
class _Jobs(KVConnectorMetadata):
    loads: list[LoadJob]
    pass_loads: list[PassLoadJob]
    stores: list[StoreJob]
    calls: list[RemoteCall]


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    weights: str | None  # Those of the rank's machine.


@dataclass
class _Report(KVConnectorWorkerMetadata):
    """The counters have, for each job, a number of ranks."""

    ended: Counter[int] = field(default_factory=Counter)  # They use its blocks no more.
    loaded: Counter[int] = field(default_factory=Counter)  # Their forward pass read the right KV.
    unawaited_layers: set[str] = field(default_factory=set)
    answers: Answers = field(default_factory=dict)

    def aggregate(self, other: KVConnectorWorkerMetadata) -> KVConnectorWorkerMetadata:
        assert isinstance(other, _Report)
        layers = self.unawaited_layers | other.unawaited_layers
        answers = self.answers | other.answers
        return _Report(self.ended + other.ended, self.loaded + other.loaded, layers, answers)


def _report_in(output: KVConnectorOutput | None) -> _Report:
    report = output.kv_connector_worker_meta if output else None
    return report if isinstance(report, _Report) else _Report()


class KvdepotConnector(KVConnectorBase_V1, SupportsHMA):
    _gpu_share = GpuShare()  # It is needed before there is an instance.

    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        check_supported(vllm_config, kv_cache_config, self._settings)
        self._attachment = Attachment(vllm_config, kv_cache_config, self._settings)
        self._report = _Report()
        self._pass: ForwardPass | None = None
        # By default vLLM fails the request, but a cache must never cost more than a recomputation.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        for outer in enclosing_configs():
            if outer.kv_load_failure_policy != "recompute" and role == KVConnectorRole.SCHEDULER:
                log.warning(
                    'kvdepot sets kv_load_failure_policy to "recompute", for all the connectors in '
                    "this MultiConnector"
                )
            outer.kv_load_failure_policy = "recompute"
        if role == KVConnectorRole.WORKER and vllm_config.device_config.device_type == "cpu":
            share_before_other_connectors()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """vLLM asks while it decides on its extensible KV cache, and refuses to start if the answer
        needs one that it cannot have. It asks again in each rank, as it allocates that cache.
        """
        from vllm.config.kv_transfer import KVCacheAccess

        given = kv_transfer_config.kv_connector_extra_config
        settings = Settings.parse(given)
        config = get_current_vllm_config_or_none()
        if config and _releases.has_extensible_cache(config) and torch.cuda.is_initialized():
            cls._gpu_share.reserve(settings)
            return KVCacheAccess.EXPORTS_FD
        if "virtual_memory" not in given:
            return KVCacheAccess.IN_PROCESS
        return KVCacheAccess.EXPORTS_FD if settings.virtual_memory else KVCacheAccess.LEGACY_IPC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        return preferred_layout(vllm_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        if hasattr(self, "_worker"):
            self._worker.detach()

    # The scheduler's calls.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        config = self._vllm_config
        scheduler = Scheduler(config, kv_cache_manager, self._attachment, self._settings)
        self._scheduler = scheduler
        if reason := why_not_by_layer(config, self._kv_cache_config):
            scheduler.load_whole(reason)
        log_choices(config, self._attachment, scheduler.by_layer, scheduler.client.daemon_info)

        # vLLM will not reset its cache, or sleep, while a block is held, and it has no hook before.
        # A reset only forgets hashes, so the stores that are under way can go on. But a sleep may
        # follow, and wipe the blocks of those that have not been sent.
        reset_hashes = kv_cache_manager.reset_prefix_cache

        def reset() -> bool:
            scheduler.stores.drop_all()
            with scheduler.pins.hidden():
                return reset_hashes()

        kv_cache_manager.reset_prefix_cache = reset  # type: ignore[method-assign]

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        own = [each for each in metadata.values() if isinstance(each, _Handshake)]
        self._scheduler.scopes.add_machines(each.weights for each in own)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrived(request)

    def may_load_async(self, request: Request) -> bool:
        return self._kv_transfer_config.is_kv_consumer and not self._scheduler.by_layer

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks.blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        sources = self._scheduler.hit_sources(request) if num_external_tokens else {}
        return {CacheHitSource[name]: tokens for name, tokens in sources.items()}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        loads, stores = self._scheduler.take_jobs(scheduler_output)
        background = [load for load in loads if not isinstance(load, PassLoadJob)]
        by_layer = [load for load in loads if isinstance(load, PassLoadJob)]
        return _Jobs(background, by_layer, stores, self._scheduler.remote.take_calls())

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        ended = connector_output.finished_recving or ()
        self._scheduler.loads_ended(ended, connector_output.failed_recving)
        report = _report_in(connector_output)
        self._scheduler.pins.release(report.ended)
        self._scheduler.remote.answered(report.answers)

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        self._scheduler.finished(request)
        return False, None

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.pins.frees_soon()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # KvdepotScheduler's calls.

    def is_unconfirmed(self, request: Request) -> bool:
        """Whether its KV comes from a load by layer that may yet turn out to have failed."""
        return request.request_id in self._scheduler.stores.unconfirmed

    def confirm_loads(
        self, step: SchedulerOutput, output: KVConnectorOutput | None
    ) -> dict[str, bool]:
        """For each request that this step loaded by layer, whether every rank vouches for it."""
        jobs, report = step.kv_connector_metadata, _report_in(output)
        if report.unawaited_layers:
            self._scheduler.load_whole(f"{min(report.unawaited_layers)} did not wait for its KV")
        succeeded = {}
        for load in jobs.pass_loads if isinstance(jobs, _Jobs) else ():
            everywhere = report.loaded[load.id] == self._vllm_config.parallel_config.world_size
            self._scheduler.pass_load_ended(load, everywhere)
            succeeded[load.request_id] = everywhere
        return succeeded

    # A rank's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        self._gpu_share.release()
        groups = self._attachment.groups_of(kv_caches)
        self._worker = Worker(
            partial(self._attachment.connect, groups),
            self._settings.transfer_timeout,
            partial(self._attachment.connect_former, groups=groups),
            self._attachment.rank,
        )
        if not _releases.ANNOUNCES_KV_CACHE:
            self._worker.attach()

    def get_handshake_metadata(self) -> KVConnectorHandshakeMetadata | None:
        """Every rank's KV depends on every machine's files, so one rank on each reads them."""
        config, rank = self._vllm_config, self._attachment.rank
        if self._settings.revision or not may_span_machines(config):
            return None
        if config.parallel_config.use_ray:
            reads = get_world_group().local_rank == 0
        else:
            reads = rank > 0 and rank % config.parallel_config.local_world_size == 0
        return _Handshake(Weights(config, self._settings).identity()) if reads else None

    def on_kv_cache_ready(self) -> None:
        self._worker.attach()

    def unregister_kv_caches(self) -> None:
        self._worker.detach()

    def restore_kv_caches(self) -> None:
        self._worker.attach()

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        """Starts the background loads, so that they run beside this step's forward pass.

        They follow what is on the stream by now: the earlier steps, and the zeroing and copying of
        new blocks. vLLM calls `start_load_kv` for them only after it has launched the pass.
        """
        super().bind_connector_metadata(connector_metadata)
        self._worker.start_calls(self._jobs().calls)
        self._worker.start_loads(self._jobs().loads)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._pass = self._worker.start_pass_loads(self._jobs().pass_loads)
        # A full CUDA graph is replayed without this, and calls no layer's hook. Waiting here spares
        # all other steps the piecewise graphs that `requires_piecewise_for_cudagraph` would force.
        if self._pass and forward_context.attn_metadata is None:
            self._pass.wait_for_all_layers()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._pass:
            self._pass.wait_for_layer(layer_name)

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """A store copies all layers, after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_stores(self._jobs().stores)
        if self._pass:
            loaded, unawaited_layers = self._pass.end()
            self._report.loaded.update(loaded)
            self._report.unawaited_layers |= unawaited_layers
            self._pass = None

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        self._worker.cancel_loads(finished_req_ids)
        # Now, to be in this step's statistics.
        self._report.ended.update(self._worker.poll_stores() + self._worker.poll_pass_loads())
        ended = self._worker.poll_loads()
        failed = {request_id for request_id, succeeded in ended.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        self._report.answers = self._worker.take_answers()
        report, self._report = self._report, _Report()
        return None if report == self._report else report

    def _jobs(self) -> _Jobs:
        jobs = self._get_connector_metadata()
        assert isinstance(jobs, _Jobs)
        return jobs

    # Statistics.

    def get_kv_connector_stats(self) -> Stats | None:
        on_rank = self.role == KVConnectorRole.WORKER
        data = (self._worker if on_rank else self._scheduler).statistics.take()
        return Stats(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **named: Any) -> Metrics:
        return Metrics(*arguments, **named)


# A MultiConnector finds the class of a child's statistics only by its name in this registry.
with suppress(ValueError):  # The user may have registered it.
    KVConnectorFactory.register_connector("KvdepotConnector", __name__, "KvdepotConnector")
