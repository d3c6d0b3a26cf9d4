"""Times a Triton merge of attention states, as a baseline for `kvdepot-bench kernels`.

Takes token counts as arguments, and prints a JSON list with the microseconds of the fastest tiling
at each. The sizes and the method are those of merge_trial.cc and rig.cc.
"""

import json
import sys

import torch
import triton
import triton.language as tl
from graph_timing import microseconds, sets_for

HEADS = 64
DIM = 128
# Heads and warps of one program. One head with four warps is what vLLM's Triton merge uses.
TILINGS = ((1, 4), (1, 1), (4, 2), (8, 4), (16, 4))


@triton.jit  # type: ignore[untyped-decorator]
def merge(
    values: tl.tensor,
    sums: tl.tensor,
    values_apart: tl.tensor,
    sums_apart: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Merges `tile` heads of one token. The second input and the output follow the first input."""
    token = tl.program_id(0).to(tl.int64) // (heads // tile)
    head = tl.program_id(0) % (heads // tile) * tile + tl.arange(0, tile)[:, None]
    sum_at = sums + head * (tl.num_programs(0) // (heads // tile)) + token
    value_at = values + (token * heads + head) * dim + tl.arange(0, dim)[None, :]

    first, second = tl.load(value_at), tl.load(value_at + values_apart)
    first_sum, second_sum = tl.load(sum_at), tl.load(sum_at + sums_apart)
    first_sum = tl.where(first_sum == float("inf"), float("-inf"), first_sum)
    second_sum = tl.where(second_sum == float("inf"), float("-inf"), second_sum)
    larger = tl.maximum(first_sum, second_sum)
    first_weight, second_weight = tl.exp(first_sum - larger), tl.exp(second_sum - larger)
    total = first_weight + second_weight
    blend = first * (first_weight / total) + second * (second_weight / total)
    tl.store(value_at + values_apart + values_apart, blend)
    tl.store(sum_at + sums_apart + sums_apart, tl.log(total) + larger)


def time_tiling(values: torch.Tensor, sums: torch.Tensor, tile: int, warps: int) -> float:
    """Times one tiling, and checks its last tokens against torch."""
    _, sets, tokens, _, _ = values.shape

    def launch(i: int) -> None:
        merge[(tokens * HEADS // tile,)](
            values[0, i],
            sums[0, i],
            values.stride(0),
            sums.stride(0),
            HEADS,
            DIM,
            tile,
            num_warps=warps,
        )

    values[2] = float("nan")
    time = microseconds(sets, launch)
    weights = sums[:2, -1, :, -64:].softmax(0).transpose(1, 2)[..., None]
    torch.testing.assert_close(values[2, -1, -64:], (values[:2, -1, -64:] * weights).sum(0).half())
    torch.testing.assert_close(sums[2, -1], sums[:2, -1].logsumexp(0))
    return time


def fastest(tokens: int) -> float:
    """The microseconds of the best tiling."""
    sets = sets_for(3 * tokens * HEADS * (2 * DIM + 4))
    values = torch.randn(3, sets, tokens, HEADS, DIM, dtype=torch.float16, device="cuda")
    sums = torch.randn(3, sets, HEADS, tokens, device="cuda")
    times = {tiling: time_tiling(values, sums, *tiling) for tiling in TILINGS}
    print(tokens, times, file=sys.stderr)
    return min(times.values())


if __name__ == "__main__":
    print(json.dumps([fastest(int(tokens)) for tokens in sys.argv[1:]]))
