"""Stores a prompt's KV and loads it into other blocks.

Start kvdepotd, then: python round_trip.py [SOCKET]
"""

import sys

import torch

import kvdepot

device = "cuda" if torch.cuda.is_available() else "cpu"
cache = torch.zeros((2, 8, 16, 4, 64), dtype=torch.bfloat16, device=device)
layer = kvdepot.Layer("layers.0", cache, axes=("kv", "page", "slot", "head", "channel"))

with kvdepot.Client(
    kvdepot.Namespace(model="example", revision="1"),
    [kvdepot.EngineGroup([layer], tokens_per_block=16)],
    socket=sys.argv[1] if len(sys.argv) > 1 else "",
) as client:
    # An engine need not wait: until the client is attached, every lookup is a miss.
    client.wait_until_attached()

    # "Compute" a prompt of two blocks into blocks 0 and 1, and store it.
    keys = kvdepot.keys_from_tokens(range(1000, 1032), client.chunk_tokens)
    cache[:, :2] = torch.arange(64, device=device) * torch.arange(32, device=device).view(
        2, 16, 1, 1
    )
    client.store(keys, [[0, 1]], ends_request=True).wait()

    # Later, in this process or another: look it up, and load the hit into blocks 5 and 6.
    hit = client.lookup(keys).wait()
    outcome = client.load(keys[: hit.chunks], [[5, 6][: hit.chunks]], lease=hit.lease).wait()
    if outcome.error:
        sys.exit(outcome.error.message)  # An engine would recompute outcome.unfilled_chunks.

same = torch.equal(cache[:, :2], cache[:, 5:7])
print(hit.chunks, "chunks hit, and their bytes", "match" if same else "differ")
