import pytest
import torch

import kvdepot
from kvdepot import Client, EngineGroup, Layer, Namespace
from kvdepot.attention import attend_to_prefix

LAYERS, BLOCKS, BLOCK_TOKENS, KV_HEADS, DIM = 2, 9, 4, 2, 16
TOKENS = 23 * 8
KEYS = kvdepot.keys_from_tokens(range(TOKENS), 8)


def offload(daemon, prefix):
    """Stores [layer, K or V, token, head, dim] through a cache that holds a fifth of it."""
    cache = prefix.new_zeros(LAYERS, 2, BLOCKS, BLOCK_TOKENS, KV_HEADS, DIM)
    axes = ("kv", "page", "slot", "head", "channel")
    groups = [EngineGroup([Layer(str(i), cache[i], axes)], BLOCK_TOKENS) for i in range(LAYERS)]
    client = Client(Namespace("test", "1"), groups, socket=daemon.socket, chunk_tokens=8)
    client.wait_until_attached(30)
    for chunk, tokens in enumerate(prefix.split(8, dim=2)):
        cache[:, :, :2] = tokens.unflatten(2, (2, BLOCK_TOKENS))
        client.store(KEYS[: chunk + 1], [[0, 1]] * LAYERS, first_chunk=chunk).wait()
    cache.fill_(torch.nan)
    return client, cache


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("blocks", [[5, 1, 7, 2], [8, 7, 6, 5, 4, 3, 2, 1]])
def test_it_matches_attention_over_the_whole(daemon, device, dtype, tolerance, blocks):
    prefix = torch.randn(LAYERS, 2, TOKENS, KV_HEADS, DIM).to(device, dtype)
    queries = (3 * torch.randn(5, 3 * KV_HEADS, DIM)).to(device, dtype)
    client, cache = offload(daemon, prefix)
    with client:
        state = attend_to_prefix(client, KEYS, queries, *cache[1], blocks, group=1, scale=0.2)
        daemon.holds(leases=0)

    keys, values = prefix[1].double().repeat_interleave(3, dim=2)
    scores = 0.2 * torch.einsum("qhd,khd->hqk", queries.double(), keys)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    torch.testing.assert_close(tuple(state), expected, check_dtype=False, rtol=0, atol=tolerance)
    assert cache[0].isnan().all() and cache[1, :, 0].isnan().all()


def test_it_refuses_what_it_cannot_attend_to(daemon):
    client, cache = offload(daemon, torch.randn(LAYERS, 2, TOKENS, KV_HEADS, DIM))
    queries = torch.randn(1, KV_HEADS, DIM)
    with client:
        with pytest.raises(kvdepot.Error, match="only 23 of the prefix's 24 chunks"):
            attend_to_prefix(client, [*KEYS, bytes(16)], queries, *cache[0], range(4))
        with pytest.raises(kvdepot.Error, match="only 9 blocks"):
            attend_to_prefix(client, KEYS, queries, *cache[0], [0, 1, 2, 9])
        with pytest.raises(ValueError, match="at least 4 different blocks"):
            attend_to_prefix(client, KEYS, queries, *cache[0], [0, 1, 2, 2])
        with pytest.raises(ValueError, match="do not fit a key_cache"):
            attend_to_prefix(client, KEYS, queries, *cache[0].transpose(2, 3), range(4))
        daemon.holds(leases=0)
