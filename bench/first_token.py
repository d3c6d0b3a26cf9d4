"""Time to first token through transformers: recomputed, loaded by kvdepot, and already resident.

The model has Llama-3.1-8B's shape, and random weights. docs/transformers.md has the method.
"""

import argparse
import statistics
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache, DynamicCache, LlamaConfig

from kvdepot.transformers import PrefixCache
from kvdepot.transformers._buffer import cache_argument

ONE_TOKEN: dict[str, Any] = {
    "max_new_tokens": 1,
    "do_sample": False,
    "output_logits": True,
    "pad_token_id": 0,
}


def build_model(layers: int) -> Any:
    shape: dict[str, Any] = {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    factory: Any = AutoModelForCausalLM
    with torch.device("cuda"):
        return factory.from_config(LlamaConfig(**shape), dtype=torch.bfloat16).eval()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000, result


def kv_of(output: Any) -> list[torch.Tensor]:
    cache: Any = next(each for each in output.values() if isinstance(each, Cache))
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def measure(model: Any, socket: str, tokens: int, rounds: int) -> None:
    # One token beyond the prefix makes the resident case, and so the allowance, as short as can be.
    prompt = torch.randint(model.config.vocab_size, (1, tokens + 1), device="cuda")

    def generate(**options: Any) -> Any:
        mask = torch.ones_like(prompt)
        return model.generate(
            prompt, attention_mask=mask, return_dict_in_generate=True, **ONE_TOKEN, **options
        )

    revision = str(uuid.uuid4())  # The weights are random, so no other run may hit.
    with PrefixCache(model, revision=revision, max_tokens=tokens, socket=socket) as prefix_cache:
        computed = kv_of(prefix_cache.generate(prompt, **ONE_TOKEN).output)
        prefix = [tensor[:, :, :tokens].contiguous() for tensor in computed]
        del computed
        size = sum(tensor.nbytes for tensor in prefix)
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(pinned, device="cuda")

        logits: list[tuple[torch.Tensor, torch.Tensor]] = []

        def one_round() -> list[float]:
            recomputed_ms, _ = timed(generate)
            cache = DynamicCache(config=model.config)
            for layer, (keys, values) in enumerate(zip(prefix[::2], prefix[1::2], strict=True)):
                cache.update(keys, values, layer)
            resident_ms, resident = timed(lambda: generate(**{cache_argument(model): cache}))
            pcie_ms, _ = timed(lambda: target.copy_(pinned, non_blocking=True))

            # Otherwise the buffer would still hold the right bytes, and the check prove nothing.
            for pair in prefix_cache._buffer._tensors.values():
                for tensor in pair:
                    tensor.fill_(torch.nan)
            loaded_ms, loaded = timed(lambda: prefix_cache.generate(prompt, **ONE_TOKEN))
            if loaded.hit_tokens != tokens:
                raise SystemExit(f"only {loaded.hit_tokens} tokens hit; is the daemon's pool 8GiB?")
            loaded_prefix = (tensor[:, :, :tokens] for tensor in kv_of(loaded.output))
            if not all(map(torch.equal, loaded_prefix, prefix)):
                raise SystemExit("the loaded KV differs from the computed KV")
            logits.append((loaded.output.logits[0], resident.logits[0]))
            return [recomputed_ms, loaded_ms, resident_ms, pcie_ms]

        one_round()
        results = [one_round() for _ in range(rounds)]

    recomputed, loaded, resident, pcie = map(statistics.median, zip(*results, strict=True))
    ratios = [each[1] / (each[2] + each[3]) for each in results]
    print(
        f"{tokens} tokens, {size / 2**30:.2f} GiB: recomputed {recomputed:.1f} ms, loaded "
        f"{loaded:.1f} ms, resident {resident:.1f} ms, PCIe {pcie:.1f} ms "
        f"({size / pcie / 1e6:.1f} GB/s); loaded / (resident + PCIe) = "
        f"{loaded / (resident + pcie):.2f}, by round {min(ratios):.2f} to {max(ratios):.2f}"
    )
    # A kernel need not repeat itself exactly, so the resident rounds are the yardstick.
    gaps = (torch.stack([torch.cat(pair) for pair in logits]) - logits[0][1]).abs().amax((0, 2))
    print(f"  logits vary by up to {gaps[0]:.3f} when loaded, and {gaps[1]:.3f} when resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", default="", help="of a daemon with a host pool of 8GiB")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10240, 32768])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if any(tokens < 16 or tokens % 16 for tokens in options.tokens):
        parser.error("--tokens must be multiples of 16")

    print(torch.cuda.get_device_name())
    model = build_model(options.layers)
    for tokens in options.tokens:
        measure(model, options.socket, tokens, options.rounds)


if __name__ == "__main__":
    main()
