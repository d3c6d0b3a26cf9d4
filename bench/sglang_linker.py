"""Times the SGLang linker on SGLang's own KV pools, beside one contiguous copy of as many bytes.

It needs a running daemon whose host pool holds the prompt twice, and no model. Each round stores a
new prompt from shuffled pages, poisons the pool, loads the prompt into other pages, and compares
every byte. A transfer is timed from SGLang's call until SGLang would see it end, without the
lookup. A ratio is the copy's median time over the linker's.
"""

import argparse
import json
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.server_args import ServerArgs

from kvdepot.sglang import KvdepotLinker

PAGE = 64
POISON = 0x5A


def configure_sglang(device: str, **arguments: Any) -> Any:
    """Does what SGLang's scheduler does first. The model is only a config, of Llama's defaults."""
    with tempfile.TemporaryDirectory() as folder:
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
        Path(folder, "config.json").write_text(json.dumps(config))
        server_args = ServerArgs(
            model_path=folder, device=device, attention_backend="torch_native", **arguments
        )
        server_args.resolve_once()
    runtime_context.publish(server_args, role="scheduler")
    return server_args


def linker_on(
    pool: Any, server_args: Any, settings: dict[str, Any], *components: Any, **params: Any
) -> KvdepotLinker:
    """`components` are what the radix tree keeps besides full attention."""
    allocator = SimpleNamespace(get_kvcache=lambda: pool, device=pool.device, state=None)
    return KvdepotLinker(
        server_args,
        CacheInitParams(False, None, allocator, pool.page_size, **params),
        components={ComponentType.FULL, *components},
        extra_config={"model_name": "pools", "revision": "1"} | settings,
    )


def slots_of(pages: torch.Tensor, page_size: int) -> torch.Tensor:
    return (pages[:, None] * page_size + torch.arange(page_size, device=pages.device)).flatten()


def store(linker: KvdepotLinker, transfers: list[Any]) -> bool:
    linker.offload(transfers)
    while not linker.num_completed_offloads():
        time.sleep(0)
    return linker.pop_completed_offload()


def _load(linker: KvdepotLinker, transfers: list[Any]) -> bool:
    return linker.prefetch(transfers).result()


def _pool_of(kind: str, tokens: int, device: str) -> tuple[Any, list[torch.Tensor]]:
    """With the shape of Llama-3.1-8B, or of DeepSeek-V3."""
    common = {"size": tokens, "page_size": PAGE, "dtype": torch.bfloat16, "device": device}
    if kind == "mla":
        shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": 61}
        pool = MLATokenToKVPool(**common, **shape, enable_memory_saver=False)
        return pool, pool.kv_buffer
    shape = {"head_num": 8, "head_dim": 128, "layer_num": 32}
    pool = MHATokenToKVPool(**common, **shape, enable_memory_saver=False)
    return pool, pool.k_buffer + pool.v_buffer


def _seconds_of(work: Callable[[], object], device: str) -> float:
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    start = time.perf_counter()
    if work() is False:
        raise RuntimeError("a transfer has failed")
    runtime.synchronize()
    return time.perf_counter() - start


def measure(kind: str, options: argparse.Namespace, server_args: Any) -> dict[str, object]:
    device, pages = options.device, options.tokens // PAGE
    pool, tensors = _pool_of(kind, 2 * options.tokens, device)
    linker = linker_on(pool, server_args, {"socket": options.socket})
    layers = [each.view(torch.uint8) for each in tensors]
    size = options.tokens * sum(each[0].numel() for each in layers)
    host = torch.ones(size, dtype=torch.uint8, pin_memory=device == "cuda")
    flat = host.to(device, copy=True)
    timed = partial(_seconds_of, device=device)

    def one_round() -> tuple[float, ...]:
        hashes = [secrets.token_hex(32) for _ in range(pages)]
        sources, targets = slots_of(torch.randperm(2 * pages, device=device), PAGE).chunk(2)
        contents = [each.random_()[sources] for each in layers]
        store_limit = timed(lambda: host.copy_(flat, non_blocking=True))
        transfer = PoolTransfer(PoolName.KV, keys=hashes, device_indices=sources)
        stored = timed(partial(store, linker, [transfer]))
        for each in layers:
            each.fill_(POISON)
        load_limit = timed(lambda: flat.copy_(host, non_blocking=True))
        transfer.device_indices = targets
        if linker.lookup("", [transfer])[-1:] != [pages]:
            raise RuntimeError("the prompt did not hit; give the daemon a larger host pool")
        loaded = timed(partial(_load, linker, [transfer]))
        for each, content in zip(layers, contents, strict=True):
            expected = torch.full_like(each, POISON).index_copy_(0, targets, content)
            if not torch.equal(each, expected):
                raise RuntimeError("a load has left wrong bytes")
        return loaded, load_limit, stored, store_limit

    one_round()
    rounds = [one_round() for _ in range(options.rounds)]
    linker.close()
    loaded, load_limit, stored, store_limit = map(statistics.median, zip(*rounds, strict=True))
    return {
        "pool": type(pool).__name__,
        "bytes": size,
        "load_gb_per_s": size / loaded / 1e9,
        "load_ratio": load_limit / loaded,
        "store_gb_per_s": size / stored / 1e9,
        "store_ratio": store_limit / stored,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", default="")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if min(options.rounds, options.tokens) < 1 or options.tokens % PAGE:
        parser.error(f"--rounds must be positive, and --tokens a positive multiple of {PAGE}")
    server_args = configure_sglang(options.device)
    for kind in ("mha", "mla"):
        print(json.dumps(measure(kind, options, server_args)), flush=True)


if __name__ == "__main__":
    main()
