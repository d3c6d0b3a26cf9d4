"""Times kvdepot's kernels beside vLLM's own compiled ones, on the same tensors.

It needs a GPU, vLLM and the kvdepot wheel. Each pair must write the same result. The exit status is
1 if ours is the slower at any size.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from graph_timing import microseconds, sets_for
from vllm import _custom_ops as vllm_ops

from kvdepot import kernels

BLOCK = 16
LATENT, ROTARY = 512, 64


@dataclass
class Pair:
    """Two ways to write `outputs`. Each takes the number of a set of inputs."""

    sets: int
    outputs: list[torch.Tensor]
    ours: Callable[[int], object]
    vllm: Callable[[int], object]
    tolerance: float = 0


def noise(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(sizes, dtype=dtype, device="cuda")


def random_slots(sets: int, tokens: int) -> tuple[torch.Tensor, int]:
    """Distinct ones for all sets, and the blocks of the cache that they are in."""
    blocks = sets * tokens // BLOCK + 1
    return torch.randperm(blocks * BLOCK, device="cuda")[: sets * tokens].view(sets, -1), blocks


def scatter(tokens: int, fp8: bool) -> Pair:
    sets = sets_for(tokens * 8192)
    slots, blocks = random_slots(sets, tokens)
    keys, values = noise(2, sets, tokens, 8, 128)
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    cache = torch.zeros(2, blocks, BLOCK, 8, 128, dtype=dtype, device="cuda")
    raw = cache.view(torch.uint8) if fp8 else cache
    scale = torch.full((1,), 0.5, device="cuda")
    scales = {"key_scales": scale, "value_scales": scale} if fp8 else {}
    return Pair(
        sets,
        [raw],
        lambda i: kernels.scatter_kv(keys[i], values[i], cache[0], cache[1], slots[i], **scales),
        lambda i: vllm_ops.reshape_and_cache_flash(
            keys[i], values[i], raw[0], raw[1], slots[i], "fp8" if fp8 else "auto", scale, scale
        ),
    )


def scatter_mla(tokens: int) -> Pair:
    sets = sets_for(tokens * 4 * (LATENT + ROTARY))
    slots, blocks = random_slots(sets, tokens)
    latent, rotary = noise(sets, tokens, LATENT), noise(sets, tokens, ROTARY)
    cache, scale = noise(blocks, BLOCK, LATENT + ROTARY), torch.ones(1, device="cuda")
    return Pair(
        sets,
        [cache],
        lambda i: kernels.scatter_mla(latent[i], rotary[i], cache, slots[i]),
        lambda i: vllm_ops.concat_and_cache_mla(
            latent[i], rotary[i], cache, slots[i], "auto", scale
        ),
    )


def gather_mla(tokens: int) -> Pair:
    """vLLM gathers only by block table, so the slots here are those of shuffled blocks."""
    sets, blocks = sets_for(tokens * 4 * (LATENT + ROTARY)), -(-tokens // BLOCK)
    tables = torch.randperm(sets * blocks, device="cuda").view(sets, 1, blocks)
    places = tables[:, 0, :, None] * BLOCK + torch.arange(BLOCK, device="cuda")
    slots, tables = places.flatten(1)[:, :tokens], tables.int()
    cache, rows = noise(sets * blocks, BLOCK, LATENT + ROTARY), noise(sets, tokens, LATENT + ROTARY)
    bounds = torch.tensor([0, tokens], dtype=torch.int32, device="cuda")
    return Pair(
        sets,
        [rows],
        lambda i: kernels.gather_mla(rows[i, :, :LATENT], rows[i, :, LATENT:], cache, slots[i]),
        lambda i: vllm_ops.cp_gather_cache(cache, rows[i], tables[i], bounds, 1),
    )


def merge(tokens: int) -> Pair:
    sets = sets_for(3 * tokens * 64 * (2 * 128 + 4))
    values = noise(3, sets, tokens, 64, 128, dtype=torch.float16)
    sums = noise(3, sets, 64, tokens, dtype=torch.float32)

    def states(i: int) -> list[kernels.AttentionState]:
        return [kernels.AttentionState(values[part, i], sums[part, i]) for part in range(3)]

    def ours(i: int) -> None:
        first, second, out = states(i)
        kernels.merge_attn_states(first, second, out=out)

    def vllm(i: int) -> None:
        first, second, out = states(i)
        vllm_ops.merge_attn_states(out.values, *first, *second, out.log_sum_exp)

    return Pair(sets, [values[2], sums[2]], ours, vllm, tolerance=2e-3)


CASES: dict[str, Callable[[int], Pair]] = {
    "scatter": partial(scatter, fp8=False),
    "scatter FP8": partial(scatter, fp8=True),
    "scatter MLA": scatter_mla,
    "gather MLA": gather_mla,
    "merge": merge,
}


def compare(pair: Pair) -> tuple[float, float]:
    """The microseconds of ours and of vLLM's."""
    times, results = [], []
    for launch in pair.ours, pair.vllm:
        for output in pair.outputs:
            output.zero_()
        times.append(microseconds(pair.sets, launch))
        results.append([output.clone() for output in pair.outputs])
    assert all(output.any() for output in results[0])
    torch.testing.assert_close(results[0], results[1], rtol=pair.tolerance, atol=pair.tolerance)
    return times[0], times[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [1, 16, 256, 1_000, 10_000, 100_000]
    parser.add_argument("--tokens", type=int, nargs="+", default=sizes)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{'operation':14}{'tokens':>8}{'us':>10}{'vLLM us':>10}{'speed-up':>10}")
    is_behind = False
    for name, make in CASES.items():
        for tokens in arguments.tokens:
            ours, theirs = compare(make(tokens))
            print(f"{name:14}{tokens:8}{ours:10.2f}{theirs:10.2f}{theirs / ours:10.2f}", flush=True)
            is_behind |= ours > theirs
    print(f"On the {torch.cuda.get_device_name()}; the outputs agree.")
    return is_behind


if __name__ == "__main__":
    sys.exit(main())
