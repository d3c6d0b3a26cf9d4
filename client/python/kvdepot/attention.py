"""Attention over a cached prefix that need not fit on the GPU."""

from collections.abc import Generator, Sequence
from contextlib import closing

import torch

from kvdepot import Client, Error, Operation
from kvdepot.kernels import AttentionState, gather_kv, merge_attn_states

__all__ = ["attend_to_prefix"]


def attend_to_prefix(
    client: Client,
    chunk_keys: Sequence[bytes],
    queries: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    blocks: Sequence[int],
    *,
    group: int = 0,
    scale: float | None = None,
) -> AttentionState:
    """Attention of [tokens, heads, dim] queries over every token under `chunk_keys`, in float32.

    The prefix passes through `blocks`, which are free blocks of the client's engine group `group`;
    half of them load while the other half is attended to. The two caches view one layer of that
    group as [blocks, block size, KV heads, dim]. No other group is loaded, so give each layer a
    group of its own. Raises `Error` unless the whole prefix is cached.
    """
    _check(client, group, queries, key_cache)
    tokens, heads, _ = queries.shape
    _, block_tokens, kv_heads, _ = key_cache.shape
    # Made before the loop, where a copy from the host would wait for the stream.
    first_slots = torch.tensor(blocks, device=queries.device) * block_tokens
    slots = first_slots[:, None] + torch.arange(block_tokens, device=queries.device)
    total = AttentionState(
        queries.new_zeros((tokens, heads, value_cache.shape[3]), dtype=torch.float32),
        queries.new_full((heads, tokens), -torch.inf, dtype=torch.float32),
    )
    with closing(_load_in_pieces(client, chunk_keys, group, blocks)) as pieces:
        for filled in pieces:
            piece_slots = slots[filled].flatten()
            piece_keys = queries.new_empty((len(piece_slots), kv_heads, key_cache.shape[3]))
            piece_values = queries.new_empty((len(piece_slots), kv_heads, value_cache.shape[3]))
            gather_kv(piece_keys, piece_values, key_cache, value_cache, piece_slots)
            piece = _attend(queries, piece_keys, piece_values, scale)
            merge_attn_states(total, piece, out=total)
    return total


def _check(client: Client, group: int, queries: torch.Tensor, key_cache: torch.Tensor) -> None:
    if not 0 <= group < len(client.groups):
        raise ValueError(f"group is {group}, but the client has {len(client.groups)} groups")
    if any(layer.window_tokens or layer.recurrent for layer in client.groups[group].layers):
        raise ValueError(f"group {group} does not keep the whole prefix; name a full-attention one")
    block_tokens = client.groups[group].tokens_per_block
    if (
        (queries.dim(), key_cache.dim()) != (3, 4)
        or key_cache.shape[1] != block_tokens
        or queries.shape[1] % key_cache.shape[2] != 0
    ):
        raise ValueError(
            f"queries of {tuple(queries.shape)} do not fit a key_cache of {tuple(key_cache.shape)};"
            f" give [tokens, heads, dim], and [blocks, {block_tokens}, a divisor of heads, dim]"
        )


def _load_in_pieces(
    client: Client, keys: Sequence[bytes], group: int, blocks: Sequence[int]
) -> Generator[slice, None, None]:
    """Yields the part of `blocks` that holds each piece, once the next is on its way."""
    blocks_per_chunk = [client.chunk_tokens // each.tokens_per_block for each in client.groups]
    piece_chunks = len(blocks) // 2 // blocks_per_chunk[group]
    if piece_chunks == 0 or len(set(blocks)) != len(blocks) or min(blocks) < 0:
        raise ValueError(f"give at least {2 * blocks_per_chunk[group]} different blocks")
    hit = client.lookup(keys).wait()

    def start(piece: int) -> tuple[Operation, slice]:
        part = keys[piece * piece_chunks : (piece + 1) * piece_chunks]
        first = piece % 2 * piece_chunks * blocks_per_chunk[group]
        filled = slice(first, first + len(part) * blocks_per_chunk[group])
        addresses: list[Sequence[int]] = [[-1] * len(part) * each for each in blocks_per_chunk]
        addresses[group] = blocks[filled]
        return client.load(part, addresses, lease=hit.lease, keep_lease=True), filled

    load = None
    try:
        if hit.chunks < len(keys):
            raise hit.error or Error(
                "NOT_FOUND", f"only {hit.chunks} of the prefix's {len(keys)} chunks are cached"
            )
        load, filled = start(0)
        for piece in range(-(-len(keys) // piece_chunks)):
            if error := load.wait().error:
                raise error
            ready = filled
            # This is ordered after the work on the piece before, which last read those blocks.
            load, filled = start(piece + 1)
            yield ready
    finally:
        if load is not None:
            load.cancel()
            load.wait()
        client.release(hit.lease)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
) -> AttentionState:
    tokens, heads, _ = queries.shape
    kv_heads = keys.shape[1]
    # Without a mask, the heads that share a KV head are just more queries of it.
    grouped = queries.transpose(0, 1).reshape(1, kv_heads, -1, queries.shape[2]).contiguous()
    inputs = grouped, keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    # These are behind torch's scaled_dot_product_attention, which drops the log-sum-exp.
    if queries.is_cuda:
        output, log_sum_exp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *inputs, None, True, scale=scale
        )
    else:
        output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, scale=scale
        )
    return AttentionState(
        output.reshape(heads, tokens, -1).transpose(0, 1).float(),
        log_sum_exp[..., : grouped.shape[2]].reshape(heads, tokens),
    )
