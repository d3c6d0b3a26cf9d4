"""Which engines the linker refuses. _pools.py refuses the KV pools that it does not know."""

from typing import Any

from sglang.srt import runtime_context as context

from kvdepot.connector.settings import Settings


def check_supported(params: Any, settings: Settings) -> None:
    """`params` is SGLang's CacheInitParams."""
    parallel, features = context.get_parallel(), context.get_exec().features
    families = {slot.family for slot in params.tree_slots or ()}
    refusals = {
        "pipeline parallelism is not supported; leave out --pp-size": params.pp_size > 1,
        "context parallelism is not supported; leave out --dcp-size and --attn-cp-size": (
            parallel.dcp_size > 1 or params.attn_cp_size > 1
        ),
        "a drafter's KV is not cached; leave out --speculative-algorithm, or use NGRAM": (
            context.get_spec().speculative_algorithm not in (None, "NGRAM")
        ),
        "the daemon cannot follow KV that is unmapped; leave out --enable-memory-saver": (
            features.enable_memory_saver
        ),
        "a unified pool moves its pages; leave out --enable-unified-memory": (
            context.get_memory().enable_unified_memory
        ),
        "routed experts and indexer choices are not cached; leave out "
        "--enable-return-routed-experts and --enable-return-indexer-topk": (
            features.enable_return_routed_experts or features.enable_return_indexer_topk
        ),
        "a diffusion model cannot resume from a prefix": context.get_exec().dllm.dllm_algorithm,
        "the linker works through the radix cache; leave out --disable-radix-cache": params.disable,
        "recurrent state cannot be cut by head; turn share_across_tp off": (
            settings.share_across_tp and "state" in families
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(f"kvdepot: {reason}")
