"""All that differs between the releases of vLLM that the connector supports.

Importing this raises an error for any other release, before an import from vLLM can fail.
"""

from __future__ import annotations

import re
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

OLDEST, NEWEST = (0, 33), (0, 36)

VERSION = version("vllm")
_RELEASE = tuple(int(number) for number in re.findall(r"\d+", VERSION)[:2])
if not OLDEST <= _RELEASE <= NEWEST:
    raise RuntimeError(
        f"kvdepot's connector supports vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
        f"but {VERSION} is installed; install one of those"
        + (", or a newer kvdepot" if _RELEASE > NEWEST else "")
    )

# Whether vLLM calls `on_kv_cache_ready`. If not, the cache is final when it is registered.
ANNOUNCES_KV_CACHE = _RELEASE >= (0, 35)
# Whether a MultiConnector gives each child only its own ranks' handshakes.
SEPARATES_HANDSHAKES = _RELEASE >= (0, 35)
# The connector that made the former keys ran in no other release.
HAS_FORMER_KEYS = _RELEASE == (0, 35)


def has_extensible_cache(config: VllmConfig) -> bool:
    return _RELEASE >= (0, 34) and config.cache_config.enable_extensible_kv_cache


def unsettled_tokens(config: VllmConfig) -> int:
    """The last computed tokens, whose KV a drafter will still rewrite."""
    if _RELEASE >= (0, 35):
        return config.num_reprefillable_tokens
    return max(config.num_prefill_lookahead_tokens - 1, 0)


def always_computed_tokens(cache: KVCacheConfig) -> int:
    """The last tokens of a prompt, which are never loaded.

    One gives the logits. Batch-invariant recurrent layers need two, since a single token would run
    on the kernels for decoding, which round differently.
    """
    if _RELEASE < (0, 36):
        return 1
    params = (group.manager_config.params for group in cache.kv_cache_groups)
    return 2 if any(getattr(each, "prefill_chunk_alignment", 1) > 1 for each in params) else 1


def event_fields_by_block(pool: BlockPool, request: Request, starts: range) -> dict[str, list[Any]]:
    """What vLLM's own BlockStored would have, for the blocks that start at these tokens."""
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, to_event_extra_keys

    is_recent = _RELEASE >= (0, 34)
    keys_of = pool.generate_event_extra_keys if is_recent else generate_block_hash_extra_keys
    extra_keys, next_media = [], 0
    for start in starts:
        keys, next_media = keys_of(request, start, start + starts.step, next_media)
        extra_keys.append(keys)
    fields: dict[str, list[Any]] = {"extra_keys": to_event_extra_keys(extra_keys) or []}
    if is_recent and pool.num_hash_lookahead_tokens:
        ends = (start + starts.step for start in starts)
        fields["lookahead_token_ids"] = [pool.get_lookahead_token_ids(request, end) for end in ends]
    return fields


def skips_external_kv(request: Request) -> bool:
    if _RELEASE >= (0, 34):
        return request.skip_reading_external_kv
    return bool(request.skip_reading_prefix_cache)  # type: ignore[attr-defined]
