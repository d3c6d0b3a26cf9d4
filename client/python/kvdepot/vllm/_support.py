"""Which engines the connector refuses, and which cannot load by layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvdepot.vllm import _releases
from kvdepot.vllm._callers import enclosing_configs
from kvdepot.vllm._groups import cached_groups
from kvdepot.vllm._settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_SCHEDULER = "kvdepot.vllm.scheduler.KvdepotScheduler"


def may_span_machines(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    return parallel.nnodes_within_dp > 1 or parallel.use_ray


def check_supported(config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
    parallel = config.parallel_config
    hash_name = config.cache_config.prefix_caching_hash_algo
    refusals = {
        f"keys need a cryptographic hash, not {hash_name}; leave out --prefix-caching-hash-algo": (
            not hash_name.startswith("sha256")
        ),
        "sleep mode needs vLLM's extensible KV cache; use vLLM 0.34 or later, and leave out "
        '--kv-cache-memory-bytes, --num-gpu-blocks-override and "virtual_memory": false': (
            config.model_config.enable_sleep_mode and not _releases.has_extensible_cache(config)
        ),
        f'the setting "by_layer" needs --scheduler-cls {_SCHEDULER}': (
            settings.by_layer and config.scheduler_config.scheduler_cls != _SCHEDULER
        ),
        "prefill context parallelism is not supported": parallel.prefill_context_parallel_size > 1,
        "decode context parallelism splits tokens, not heads; turn share_across_tp off": (
            settings.share_across_tp and parallel.decode_context_parallel_size > 1
        ),
        "recurrent state cannot be cut by head; turn share_across_tp off": (
            settings.share_across_tp and any(group.recurrent for group in cached_groups(cache))
        ),
        "in this release's MultiConnector, other machines cannot say which weights they have; set "
        '"revision"': (
            may_span_machines(config)
            and not (settings.revision or _releases.SEPARATES_HANDSHAKES)
            and bool(enclosing_configs())
        ),
        "the external launcher's schedulers would not agree on hits; use another executor": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
        "auxiliary outputs are not cached; turn them off": config.aux_output_config.enabled,
        "this model cannot resume from a prefix": (
            config.model_config.is_diffusion
            or not config.model_config.is_prefix_caching_supported
            or not cached_groups(cache)
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(f"kvdepot: {reason}")


def why_not_by_layer(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    obstacles = {
        "recurrent layers do not wait for their state": any(
            group.recurrent for group in cached_groups(cache)
        ),
        "a drafter runs after its step has been reported": config.speculative_config is not None,
        "micro-batches run on streams of their own": config.parallel_config.use_ubatching,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
