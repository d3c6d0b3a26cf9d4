"""vLLM's scheduler, made safe for loads that fail under a forward pass. For --scheduler-cls.

vLLM has its own way to recover, `invalid_block_ids`, which cannot be used. It refuses hybrid
models. Before 0.36 it also rewinds the scheduler's count of a request's tokens but not the model
runner's, and keeps the output of the next step in flight. A preemption has none of these faults,
but a connector cannot ask for one.
"""

import time
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from kvdepot.vllm.connector import KvdepotConnector

__all__ = ["KvdepotScheduler"]


class KvdepotScheduler(Scheduler):
    """Until every rank has confirmed a load, no token or block of its request reaches anyone."""

    def __new__(cls, vllm_config: VllmConfig, *arguments: Any, **named: Any) -> "KvdepotScheduler":
        """Follows --async-scheduling, as vLLM's own choice of a class does."""
        chosen = _AsyncScheduler if vllm_config.scheduler_config.async_scheduling else cls
        return super().__new__(chosen)

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if not isinstance(self.connector, KvdepotConnector):
            raise ValueError(
                "kvdepot: KvdepotScheduler needs KvdepotConnector as the only connector"
            )
        self._kvdepot = self.connector
        self._allocate_slots = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate  # type: ignore[method-assign]

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        loads = self._kvdepot.confirm_loads(
            scheduler_output, model_runner_output.kv_connector_output
        )
        for request_id, succeeded in loads.items():
            if request := self.requests.get(request_id):
                (self._share if succeeded else self._start_over)(request)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _allocate(self, request: Request, *arguments: Any, **named: Any) -> KVCacheBlocks | None:
        """vLLM would offer the blocks to other requests as soon as they are allocated."""
        if named.get("num_external_computed_tokens") or self._kvdepot.is_unconfirmed(request):
            named["delay_cache_blocks"] = True
        return self._allocate_slots(request, *arguments, **named)

    def _share(self, request: Request) -> None:
        if request.status == RequestStatus.RUNNING and not self._kvdepot.is_unconfirmed(request):
            tokens = min(request.num_computed_tokens, request.num_tokens)
            self.kv_cache_manager.cache_blocks(request, tokens)

    def _start_over(self, request: Request) -> None:
        """Discards the output of this step, and of all later ones that are in flight."""
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        else:
            request.drop_stale_output = True  # It has been preempted meanwhile.


class _AsyncScheduler(KvdepotScheduler, AsyncScheduler):
    pass
