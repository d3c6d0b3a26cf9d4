"""Describes SGLang's KV pools to the daemon."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvdepot import AxisRole, EngineGroup, Heads, Layer
from kvdepot.connector.heads import Split

_AXES: dict[str, tuple[AxisRole, ...]] = {
    "nhd": ("slot", "head", "channel"),
    "hnd": ("page", "head", "slot", "channel"),
}


def groups_of(
    params: Any, components: Collection[Any], split: Split | None
) -> dict[str, EngineGroup]:
    """An engine group for each of SGLang's pools, by its PoolName. `params` is its CacheInitParams.
    `split` is given if engines of other sizes are to share.

    Raises ValueError, naming the class, for a pool that it does not understand. A subclass may keep
    more than its base does, so only the exact class counts.
    """
    allocator = params.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    is_hybrid = type(pool) in (SWAKVPool, HybridLinearKVPool)
    layers = {PoolName.KV: _attention("full", pool.full_kv_pool if is_hybrid else pool, split)}
    if type(pool) is SWAKVPool:
        windows = [slot.window for slot in params.tree_slots or () if slot.window]
        window = max(windows, default=params.sliding_window_size)
        window_layers = _attention("window", pool.swa_kv_pool, split)
        layers[PoolName.SWA] = [replace(each, window_tokens=window) for each in window_layers]
    if type(pool) is HybridLinearKVPool:
        layers[PoolName.MAMBA] = _recurrent(pool.mamba_pool, allocator.state)

    kept = {"kv" if each.name == "FULL" else each.name.lower() for each in components}
    if kept != set(map(str, layers)):
        raise _unsupported(f"a {type(pool).__name__} whose radix tree keeps {sorted(kept)}")
    return {name: EngineGroup(each, params.page_size) for name, each in layers.items()}


def _attention(kind: str, pool: Any, split: Split | None) -> list[Layer]:
    if getattr(pool, "post_capture_active", False):
        raise _unsupported("a pool that is sized later, by SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    if type(pool) is MLATokenToKVPool:
        shared: dict[str, Any] = {"heads": Heads(0, 1)} if split else {"replica_of": 0}
        return [
            Layer(f"{kind} {index} {pool.dtype}", latent, _AXES["nhd"], **shared)
            for index, latent in enumerate(pool.kv_buffer)
        ]
    if type(pool) is not MHATokenToKVPool:
        raise _unsupported(f"a {type(pool).__name__}")
    if pool.is_quantized_kv_cache or pool.kv_cache_layout not in _AXES:
        raise _unsupported(f"{pool.dtype} KV with the layout {pool.kv_cache_layout} or with scales")

    axes, layers = _AXES[pool.kv_cache_layout], []
    for index, (keys, values) in enumerate(zip(pool.k_buffer, pool.v_buffer, strict=True)):
        name = f"{kind} {index} {pool.dtype}"  # The tensors of either FP8 are uint8.
        heads = split.heads_of(name, pool.head_num) if split else None
        if keys.shape == values.shape:
            layers.append(Layer(name, (keys, values), axes, heads=heads))
        else:
            layers.append(Layer(f"{name} keys", keys, axes, heads=heads))
            layers.append(Layer(f"{name} values", values, axes, heads=heads))
    return layers


def _recurrent(pool: Any, state: Any) -> list[Layer]:
    if state and (state.ckpt_pool or state.short_conv_pool.enabled or state.ngram_pool.enabled):
        raise _unsupported("int8 checkpoints of recurrent state, or state outside the MambaPool")
    # Each is [layer, slot, ...].
    parts: list[torch.Tensor] = [pool.mamba_cache.temporal, *pool.mamba_cache.conv]
    layers = []
    for number, part in enumerate(parts):
        for index, tensor in enumerate(part if part.numel() else ()):
            axes: list[AxisRole] = ["page"]
            axes += ["channel"] * (tensor.dim() - 1)
            layers.append(Layer(f"state {index} part {number}", tensor, axes, recurrent=True))
    return layers


def _unsupported(what: str) -> ValueError:
    return ValueError(f"kvdepot cannot cache {what}; serve this model without kvdepot")
