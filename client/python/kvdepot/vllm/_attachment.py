"""How the scheduler and the ranks of one engine attach, each from its own copy of the config."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kvdepot import Client, EngineGroup, Namespace
from kvdepot._startup import log
from kvdepot.vllm import _former_keys, _releases
from kvdepot.vllm._groups import Group, block_tokens_of, cached_groups
from kvdepot.vllm._layout import engine_groups
from kvdepot.vllm._scopes import run_of
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._weights import source_of

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# Smaller chunks would mean a store every few steps of every request.
_USUAL_CHUNK_TOKENS = 64


class Attachment:
    """Makes one process's clients. All that identifies the engine is read once, here."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        self._config, self._cache, self._settings = config, cache, settings
        self.groups = cached_groups(cache)
        self.chunk_tokens = _chunk_tokens(cache, self.groups, settings.chunk_tokens)
        model, parallel = config.model_config, config.parallel_config
        self._rank = parallel.rank % parallel.world_size
        self._run = run_of(config)

        namespace = partial(
            Namespace,
            ranks=parallel.world_size,
            attributes={
                "engine": f"vllm {_releases.VERSION}",
                "split": f"tp {parallel.tensor_parallel_size} pp {parallel.pipeline_parallel_size}",
            },
        )
        # A digest would make every rank read every file, so the scheduler puts it in the keys.
        source = source_of(model)
        self.namespace = namespace(
            settings.model_name or source.name, settings.revision or source.commit or "unnamed"
        )
        self._former_namespace = namespace(
            model.model, settings.revision or _former_keys.commit_of(model) or "unnamed"
        )

    def connect(self, groups: Sequence[EngineGroup] = ()) -> Client:
        """A rank gives its `groups_of`; the scheduler has none."""
        trimmed = list(map(self._trim, groups, self.groups))
        return self._connect(self.namespace, self._run, trimmed)

    def connect_former(self, client: Client, groups: Sequence[EngineGroup] = ()) -> Client | None:
        """The client for the former keys, which is usually `client` itself. None if the daemon
        cannot hold anything under them, or nothing that can be trusted.
        """
        daemon = client.daemon_info
        if not (self._settings.former_keys and _releases.HAS_FORMER_KEYS):
            return None
        if daemon and not daemon.has_lower_tiers:
            return None
        if reason := _former_keys.why_ambiguous(self._config, self.groups):
            if not groups:
                log.warning("kvdepot loads nothing stored under version 1 of its keys: %s", reason)
            return None
        trims = any(group.is_trimmed(self.chunk_tokens) for group in self.groups)
        if self._former_namespace == self.namespace and not trims:
            return client
        return self._connect(self._former_namespace, f"{self._run} former keys", groups)

    def groups_of(self, kv_caches: Mapping[str, torch.Tensor]) -> list[EngineGroup]:
        replicas = self._cache.kv_tp_replicas
        replica_of = self._rank - self._rank % replicas if replicas > 1 else None
        modules = self._config.compilation_config.static_forward_context

        def with_backend(name: str) -> str:
            """Back ends pack a page of one shape in different ways; only a rank knows its own."""
            if (module := modules.get(name)) is None:
                return name
            backend = module.get_attn_backend().__name__
            return f"{name} {backend} {getattr(module, 'isa', '')}".strip()

        return [
            replace(
                group,
                layers=[
                    replace(layer, name=with_backend(layer.name), replica_of=replica_of)
                    for layer in group.layers
                ],
            )
            for group in engine_groups(kv_caches, self._cache)
        ]

    def _trim(self, described: EngineGroup, group: Group) -> EngineGroup:
        """If only a chunk's last blocks are stored, the daemon is told that they span the chunk."""
        stretch = self.chunk_tokens // group.block_tokens // group.stored_blocks(self.chunk_tokens)
        layers = [
            replace(layer, tokens_per_slot=layer.tokens_per_slot * stretch)
            for layer in described.layers
        ]
        return replace(described, layers=layers, tokens_per_block=group.block_tokens * stretch)

    def _connect(self, namespace: Namespace, run: str, groups: Sequence[EngineGroup]) -> Client:
        return Client(
            namespace,
            groups,
            socket=self._settings.socket,
            tenant=self._settings.tenant,
            token=self._settings.read_token(),
            instance=run,
            rank=self._rank,
            chunk_tokens=self.chunk_tokens,
            lookup_timeout=self._settings.lookup_timeout,
        )


def _chunk_tokens(cache: KVCacheConfig, groups: Sequence[Group], chosen: int) -> int:
    unit = math.lcm(*(block_tokens_of(group) for group in cache.kv_cache_groups))
    # vLLM would free the start of a longer chunk before the end had been computed.
    windows = [needs.window_tokens for group in groups for needs in group.needs]
    most = max(min(filter(None, windows), default=65536), unit)
    if chosen < 0 or chosen > most or chosen % unit:
        raise ValueError(
            f"kvdepot's setting 'chunk_tokens' must be a multiple of {unit}, and at most {most}"
        )
    # vLLM keeps a recurrent state at a few block boundaries, and each should end a chunk.
    usual = unit if any(group.recurrent for group in groups) else _USUAL_CHUNK_TOKENS
    return chosen or max(min(most, usual) // unit, 1) * unit
