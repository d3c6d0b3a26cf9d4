"""How the scheduler and the ranks of one engine attach, each from its own copy of the config."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kvdepot import Client, EngineGroup, Namespace
from kvdepot.connector.startup import log
from kvdepot.vllm import _former_keys, _releases
from kvdepot.vllm._groups import Group, block_tokens_of, cached_groups
from kvdepot.vllm._heads import heads_in
from kvdepot.vllm._layout import engine_groups
from kvdepot.vllm._scopes import run_of
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._weights import source_of_model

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
        model, parallel = config.model_config, config.parallel_config
        self._dcp_size = parallel.decode_context_parallel_size
        self.groups = cached_groups(cache, self._dcp_size)
        self.chunk_tokens = _chunk_tokens(cache, self.groups, settings.chunk_tokens, self._dcp_size)
        self.rank = parallel.rank % parallel.world_size
        self._run = run_of(config)

        # A digest would make every rank read every file, so the scheduler puts it in the keys.
        source = source_of_model(model)
        names = settings.model_name or source.name, settings.revision or source.commit or "unnamed"
        self.namespace = self._namespace(*names, settings.share_across_tp)
        if not settings.share_across_tp:
            names = model.model, settings.revision or _former_keys.commit_of(model) or "unnamed"
        self._former_namespace = self._namespace(*names, is_shared=False)

    def connect(
        self, groups: Sequence[EngineGroup] = (), key_options: Mapping[str, str] | None = None
    ) -> Client:
        """A rank gives its `groups_of`, and the scheduler what its keys cover."""
        groups = list(map(self._trim, groups, self.groups))
        if self._settings.share_across_tp:
            groups = list(map(self._by_head, groups, self.groups))
        return self._connect(self.namespace, self._run, groups, key_options)

    def connect_former(self, client: Client, groups: Sequence[EngineGroup] = ()) -> Client | None:
        """The client for what was stored before `share_across_tp` was turned on; or without that,
        for version 1 of the keys, which is usually `client` itself. None if the daemon cannot hold
        any such thing, or none that can be trusted.
        """
        run, daemon = f"{self._run} former keys", client.daemon_info
        if not self._settings.former_keys or self._dcp_size > 1:
            return None
        if self._settings.share_across_tp:
            trimmed = list(map(self._trim, groups, self.groups))
            return self._connect(self._former_namespace, run, trimmed)
        if not _releases.HAS_FORMER_KEYS or (daemon and not daemon.has_lower_tiers):
            return None
        if reason := _former_keys.why_ambiguous(self._config, self.groups):
            if not groups:
                log.warning("kvdepot loads nothing stored under version 1 of its keys: %s", reason)
            return None
        trims = any(group.is_trimmed(self.chunk_tokens) for group in self.groups)
        if self._former_namespace == self.namespace and not trims:
            return client
        return self._connect(self._former_namespace, run, groups)

    def groups_of(self, kv_caches: Mapping[str, torch.Tensor]) -> list[EngineGroup]:
        replicas = self._cache.kv_tp_replicas
        replica_of = self.rank - self.rank % replicas if replicas > 1 else None
        return [
            replace(
                group,
                layers=[
                    replace(layer, name=self._with_packing(layer.name), replica_of=replica_of)
                    for layer in group.layers
                ],
            )
            for group in engine_groups(kv_caches, self._cache, dcp_size=self._dcp_size)
        ]

    def _with_packing(self, name: str) -> str:
        """A page of one shape can be filled in different ways; only a rank knows its own."""
        parts = [name]
        if (module := self._config.compilation_config.static_forward_context.get(name)) is not None:
            parts += [module.get_attn_backend().__name__, getattr(module, "isa", "")]
        if self._dcp_size > 1:
            parts += [f"interleave {self._config.parallel_config.cp_kv_cache_interleave_size}"]
        return " ".join(map(str, parts)).strip()

    def _namespace(self, model: str, revision: str, is_shared: bool) -> Namespace:
        parallel = self._config.parallel_config
        tp = "any" if is_shared else parallel.tensor_parallel_size
        dcp = f" dcp {self._dcp_size}" if self._dcp_size > 1 else ""
        attributes = {
            "engine": f"vllm {_releases.VERSION}",
            "split": f"tp {tp} pp {parallel.pipeline_parallel_size}{dcp}",
        }
        ranks = 1 if is_shared else parallel.world_size
        return Namespace(model, revision, ranks=ranks, attributes=attributes)

    def _by_head(self, described: EngineGroup, group: Group) -> EngineGroup:
        layers = []
        for layer in described.layers:
            name = layer.name.split()[0]
            assert not isinstance(layer.tensor, tuple)
            heads = heads_in(name, group.layers[name][0], layer.tensor, self._config)
            layers.append(replace(layer, heads=heads, replica_of=None))
        return replace(described, layers=layers)

    def _trim(self, described: EngineGroup, group: Group) -> EngineGroup:
        """If only a chunk's last blocks are stored, the daemon is told that they span the chunk."""
        stretch = self.chunk_tokens // group.block_tokens // group.stored_blocks(self.chunk_tokens)
        layers = [
            replace(layer, tokens_per_slot=layer.tokens_per_slot * stretch)
            for layer in described.layers
        ]
        return replace(described, layers=layers, tokens_per_block=group.block_tokens * stretch)

    def _connect(
        self,
        namespace: Namespace,
        run: str,
        groups: Sequence[EngineGroup],
        key_options: Mapping[str, str] | None = None,
    ) -> Client:
        is_shared = self._settings.share_across_tp and namespace is self.namespace
        return self._settings.client_factory()(
            namespace,
            groups,
            instance=run,
            rank=self.rank,
            instance_ranks=self._config.parallel_config.world_size if is_shared else 0,
            chunk_tokens=self.chunk_tokens,
            key_options=key_options,
        )


def _chunk_tokens(cache: KVCacheConfig, groups: Sequence[Group], chosen: int, dcp_size: int) -> int:
    unit = math.lcm(*(block_tokens_of(group, dcp_size) for group in cache.kv_cache_groups))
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
