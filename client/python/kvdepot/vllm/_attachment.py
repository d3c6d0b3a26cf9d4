"""How the scheduler and the ranks of one engine attach, each from its own copy of the config."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

from kvdepot import Client, EngineGroup, Namespace
from kvdepot.vllm._groups import cached_groups
from kvdepot.vllm._layout import engine_groups
from kvdepot.vllm._scopes import commit_of, run_of
from kvdepot.vllm._settings import Settings

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# Smaller chunks would mean a store every few steps of every request.
_USUAL_CHUNK_TOKENS = 64
_SCHEDULER = "kvdepot.vllm.scheduler.KvdepotScheduler"


def check_supported(config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
    parallel = config.parallel_config
    hash_name = config.cache_config.prefix_caching_hash_algo
    refusals = {
        f"keys need a cryptographic hash, not {hash_name}; leave out --prefix-caching-hash-algo": (
            not hash_name.startswith("sha256")
        ),
        'sleep mode needs the setting "virtual_memory": true': (
            config.model_config.enable_sleep_mode and not settings.virtual_memory
        ),
        f'the setting "by_layer" needs --scheduler-cls {_SCHEDULER}': (
            settings.by_layer and config.scheduler_config.scheduler_cls != _SCHEDULER
        ),
        "context parallelism is not supported": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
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


def groups_of_rank(
    config: VllmConfig, cache: KVCacheConfig, kv_caches: Mapping[str, torch.Tensor]
) -> list[EngineGroup]:
    rank = _rank(config)
    replica_of = rank - rank % cache.kv_tp_replicas if cache.kv_tp_replicas > 1 else None
    modules = config.compilation_config.static_forward_context

    def with_backend(name: str) -> str:
        """Back ends pack a page of one shape in different ways, and only a rank knows its own."""
        if (module := modules.get(name)) is None:
            return name
        return f"{name} {module.get_attn_backend().__name__} {getattr(module, 'isa', '')}".strip()

    return [
        replace(
            group,
            layers=[
                replace(layer, name=with_backend(layer.name), replica_of=replica_of)
                for layer in group.layers
            ],
        )
        for group in engine_groups(kv_caches, cache)
    ]


def connect(
    config: VllmConfig, cache: KVCacheConfig, settings: Settings, groups: Sequence[EngineGroup] = ()
) -> Client:
    parallel = config.parallel_config
    namespace = Namespace(
        config.model_config.model,
        # A digest would make every rank read every file, so the scheduler puts it in the keys.
        settings.revision or commit_of(config.model_config) or "unnamed",
        ranks=parallel.world_size,
        attributes={
            "engine": f"vllm {version('vllm')}",
            "split": f"tp {parallel.tensor_parallel_size} pp {parallel.pipeline_parallel_size}",
        },
    )
    return Client(
        namespace,
        groups,
        socket=settings.socket,
        tenant=settings.tenant,
        token=settings.read_token(),
        instance=run_of(config),
        rank=_rank(config),
        chunk_tokens=_chunk_tokens(cache, settings.chunk_tokens),
        lookup_timeout=settings.lookup_timeout,
    )


def _rank(config: VllmConfig) -> int:
    return config.parallel_config.rank % config.parallel_config.world_size


def _chunk_tokens(cache: KVCacheConfig, chosen: int) -> int:
    unit = math.lcm(*(group.block_size for group in cache.kv_cache_groups))
    # vLLM would free the start of a longer chunk before the end had been computed.
    windows = [needs.window_tokens for group in cached_groups(cache) for needs in group.needs]
    most = max(min(filter(None, windows), default=65536), unit)
    if chosen < 0 or chosen > most or chosen % unit:
        raise ValueError(
            f"kvdepot's setting 'chunk_tokens' must be a multiple of {unit}, and at most {most}"
        )
    return chosen or max(min(most, _USUAL_CHUNK_TOKENS) // unit, 1) * unit
