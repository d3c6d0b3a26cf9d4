"""Attends to one Llama-3.1-8B layer's prefix on a GPU that has no room for it."""

import argparse
import statistics
import time
import uuid

import torch

import kvdepot
from kvdepot.attention import attend_to_prefix

HEADS, KV_HEADS, DIM, BLOCK_TOKENS, BLOCKS = 32, 8, 128, 256, 128
FREE_BYTES = 1 << 30
TOLERANCE = 0.01  # Of the largest output. bfloat16 has 8 bits of precision.


def attend_to_whole(queries: torch.Tensor, prefix: torch.Tensor) -> torch.Tensor:
    """The textbook form in float64, a head at a time."""
    outputs = []
    for head in range(HEADS):
        keys, values = prefix[:, :, head * KV_HEADS // HEADS].double()
        outputs.append((queries[:, head].double() @ keys.T * DIM**-0.5).softmax(-1) @ values)
    return torch.stack(outputs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", default="", help="of a daemon with a host pool of 8GiB")
    parser.add_argument("--blocks", type=int, default=4096, help=f"of {BLOCK_TOKENS} tokens")
    parser.add_argument("--queries", type=int, default=16)
    options = parser.parse_args()
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)

    prefix = torch.randn(2, options.blocks * BLOCK_TOKENS, KV_HEADS, DIM)
    queries = 3 * torch.randn(options.queries, HEADS, DIM)
    expected = attend_to_whole(queries, prefix)
    keys = kvdepot.keys_from_tokens(range(prefix.shape[1]), BLOCK_TOKENS)
    size, prefix = prefix.nbytes, prefix.cpu().unflatten(1, (-1, BLOCK_TOKENS))
    torch.cuda.empty_cache()

    cache = torch.zeros(2, BLOCKS, BLOCK_TOKENS, KV_HEADS, DIM)
    layer = kvdepot.Layer("only", cache, ("kv", "page", "slot", "head", "channel"))
    groups = [kvdepot.EngineGroup([layer], BLOCK_TOKENS)]
    namespace = kvdepot.Namespace("streamed attention", str(uuid.uuid4()))
    with kvdepot.Client(namespace, groups, socket=options.socket) as client:
        client.wait_until_attached(60)
        for first in range(0, len(keys), BLOCKS):
            count = min(BLOCKS, len(keys) - first)
            cache[:, :count] = prefix[:, first : first + count]
            client.store(keys[: first + count], [range(count)], first_chunk=first).wait()
        torch.cuda.empty_cache()
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - FREE_BYTES, dtype=torch.uint8)
        free = torch.cuda.mem_get_info()[0]

        seconds, errors = [], []
        for _ in range(6):
            start = time.perf_counter()
            state = attend_to_prefix(client, keys, queries, cache[0], cache[1], range(BLOCKS))
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            errors.append(float((state.values - expected).abs().max() / expected.abs().max()))
        del ballast

    median = statistics.median(seconds[1:])
    print(
        f"{torch.cuda.get_device_name()}: {size / 2**30:.2f} GiB through {cache.nbytes >> 20} MiB, "
        f"with {free / 2**30:.2f} GiB free: {median * 1000:.1f} ms, {size / median / 1e9:.1f} GB/s;"
        f" the largest error is {max(errors):.4f} of the largest output"
    )
    if not all(error < TOLERANCE for error in errors):
        raise SystemExit("the streamed attention differs from attention over the whole")


if __name__ == "__main__":
    main()
