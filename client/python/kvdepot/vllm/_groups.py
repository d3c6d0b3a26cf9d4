"""Reads vLLM's KVCacheConfig, by the names of its classes, so that vLLM need not be installed.

A group either has a `manager_config` and a spec for each layer, or, in earlier releases, one
`kv_cache_spec` whose class also says which blocks are kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Needs:
    """What it takes to resume after a prefix. By default, all of it."""

    window_tokens: int | None = None
    recurrent: bool = False


@dataclass(frozen=True)
class Group:
    """One of vLLM's groups that a prefix hit has to fill."""

    index: int  # Among all of vLLM's groups.
    block_tokens: int
    needs: frozenset[Needs]  # Known even on a pipeline stage that has none of its layers.
    layers: dict[str, tuple[Any, Needs]]  # With each layer's spec.
    dcp_size: int = 1  # The ranks that each hold a part of every block's tokens.

    @property
    def recurrent(self) -> bool:
        return Needs(recurrent=True) in self.needs

    @property
    def resumes_anywhere(self) -> bool:
        """Whether all its blocks are stored, as for full attention."""
        return not self.recurrent and self.window_tokens is None

    @property
    def window_tokens(self) -> int | None:
        """The longest of its layers' windows, if each has one."""
        windows = [needs.window_tokens or 0 for needs in self.needs]
        return max(windows) if windows and all(windows) else None

    def reach(self, chunk_tokens: int) -> int:
        """The chunks that its window spans. Requires that it has one."""
        return math.ceil((self.window_tokens or 0) / chunk_tokens)

    def stored_blocks(self, chunk_tokens: int) -> int:
        """How many of a chunk's last blocks are stored: all, unless the window is shorter."""
        blocks = chunk_tokens // self.block_tokens
        needed = math.ceil((self.window_tokens or chunk_tokens) / self.block_tokens)
        return next((each for each in range(needed, blocks) if blocks % each == 0), blocks)

    def is_trimmed(self, chunk_tokens: int) -> bool:
        return self.stored_blocks(chunk_tokens) < chunk_tokens // self.block_tokens

    def trim(self, ids: list[int], chunk_tokens: int) -> list[int]:
        """Of the block ids of whole chunks, those that are stored."""
        if not self.is_trimmed(chunk_tokens):
            return ids
        blocks, stored = chunk_tokens // self.block_tokens, self.stored_blocks(chunk_tokens)
        return [each for place, each in enumerate(ids) if place % blocks >= blocks - stored]

    def block_ids(
        self, tables: Sequence[Sequence[Any]], first: int, end: int, chunk_tokens: int
    ) -> list[int]:
        """Of these chunks, given a request's blocks in each of vLLM's groups."""
        blocks = chunk_tokens // self.block_tokens
        return [block.block_id for block in tables[self.index][first * blocks : end * blocks]]


def cached_groups(config: Any, dcp_size: int = 1) -> list[Group]:
    """Leaves out scratch groups, which vLLM itself rebuilds after a hit."""
    groups = config.kv_cache_groups
    indexes = getattr(config, "prefix_cacheable_group_ids", range(len(groups)))
    return [_read(index, groups[index], dcp_size) for index in indexes]


def block_tokens_of(group: Any, dcp_size: int) -> int:
    """Of one of vLLM's groups, cached or not."""
    return int(_blocks_of(group).block_size) * _dcp_size_of(group, dcp_size)


def _blocks_of(group: Any) -> Any:
    return group if hasattr(group, "manager_config") else group.kv_cache_spec


def _dcp_size_of(group: Any, dcp_size: int) -> int:
    """Decode context parallelism splits only some kinds of layer."""
    return dcp_size if dcp_size > 1 and _blocks_of(group).dcp_sharded else 1


def _read(index: int, group: Any, dcp_size: int) -> Group:
    tokens, dcp_size = block_tokens_of(group, dcp_size), _dcp_size_of(group, dcp_size)
    if hasattr(group, "manager_config"):
        needs = _needs_of_manager(group.manager_config)
        layers = {name: (spec, needs) for name, spec in group.kv_cache_specs.items()}
        return Group(index, tokens, frozenset([needs]), layers, dcp_size)

    spec = group.kv_cache_spec
    specs, all_specs = dict.fromkeys(group.layer_names, spec), [spec]
    if _is_a(spec, "UniformTypeKVCacheSpecs"):
        specs = {name: spec.kv_cache_specs[name] for name in group.layer_names}
        all_specs = list(specs.values())
    layers = {name: (each, _needs_of_spec(each)) for name, each in specs.items()}
    return Group(index, tokens, frozenset(map(_needs_of_spec, all_specs)), layers, dcp_size)


def _needs_of_manager(config: Any) -> Needs:
    # A subclass keeps other blocks than its base does, so only the exact name counts.
    params = config.params
    match config.manager_cls.__name__:
        case "FullAttentionManager":
            return Needs()
        case "SlidingWindowManager":
            return Needs(params.sliding_window + params.extra_retained_tokens)
        case "ChunkedLocalAttentionManager":
            return Needs(params.attention_chunk_size)
        case "MambaManager" if params.enable_prefix_caching:
            return Needs(recurrent=True)
        case "MambaManager":
            raise ValueError(
                "MambaManager keeps no state to resume from; pass --enable-prefix-caching"
            )
        case name:
            raise _not_understood(name)


def _needs_of_spec(spec: Any) -> Needs:
    if _is_a(spec, "SlidingWindowSpec"):
        return Needs(spec.sliding_window + getattr(spec, "extra_retained_tokens", 0))
    match type(spec).__name__:
        case "FullAttentionSpec" | "MLAAttentionSpec":
            return Needs()  # Even with a `sliding_window`: vLLM keeps all its blocks.
        case "ChunkedLocalAttentionSpec":
            return Needs(spec.attention_chunk_size)
        case "MambaSpec" if getattr(spec, "mamba_cache_mode", None) == "none":
            raise ValueError(
                "MambaSpec keeps no state to resume from; pass --enable-prefix-caching"
            )
        case "MambaSpec":
            return Needs(recurrent=True)
        case name:
            raise _not_understood(name)


def _is_a(spec: Any, name: str) -> bool:
    return any(each.__name__ == name for each in type(spec).__mro__)


def _not_understood(name: str) -> ValueError:
    return ValueError(f"kvdepot does not know which blocks a {name} needs; serve without kvdepot")
