"""Computes a real model's KV for a text, on the CPU, for `kvdepot-bench transfer --sample`.

The file holds bfloat16 in the order [layer, K and V, token, head, element]. The options that
describe it to the benchmark are printed.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write the sample")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(" ".join(arguments.text.read_text().split())).input_ids[: arguments.tokens]
    if len(prompt) < arguments.tokens:
        parser.error(f"the text has only {len(prompt)} tokens; lower --tokens")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    with torch.no_grad():
        cache = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1).past_key_values
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    layers, _, heads, _, head_size = kv.shape
    arguments.file.write_bytes(kv.transpose(2, 3).contiguous().view(torch.int16).numpy().tobytes())
    print(f"--sample {arguments.file} --layers {layers} --heads {heads} --head-size {head_size}")


if __name__ == "__main__":
    main()
