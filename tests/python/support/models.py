"""Models for the tests of transformers. As a program: models.py SOCKET PROMPTS RESULTS."""

import sys

import torch
import transformers

from kvdepot.transformers import PrefixCache

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse keeper wrote down every ship that passed, with its flag, its heading and the "
    "state of the sea. "
) * 3 + "One morning, after forty years of this, he opened the book and"
SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # With these two, the context decides each token, and the model does not repeat itself.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
WINDOW = 24
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def load_model(name, **changes):
    if name == "pretrained":
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    torch.manual_seed(0)
    if name == "full":
        config = transformers.LlamaConfig(**SMALL, **changes)
    else:
        changes.setdefault(
            "layer_types", ["sliding_attention", "full_attention", "sliding_attention"]
        )
        shape = SMALL | {"num_hidden_layers": len(changes["layer_types"])}
        config = transformers.Gemma3TextConfig(
            **shape, head_dim=32, sliding_window=WINDOW, **changes
        )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def plain_generate(model, prompt):
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **GREEDY)


def kv_of(output):
    cache = next(each for each in output.values() if isinstance(each, transformers.Cache))
    return [torch.stack([layer.keys, layer.values]) for layer in cache.layers]


def generate_each(socket, prompts):
    """For each model's name: the hit, the tokens, the hidden states and the KV."""
    results = {}
    for name, prompt in prompts.items():
        model = load_model(name)
        with PrefixCache(model, socket=socket, max_tokens=256, hidden_states=True) as cache:
            run = cache.generate(prompt, **GREEDY)
        results[name] = run.hit_tokens, run.sequences, run.hidden_states, kv_of(run.output)
    return results


if __name__ == "__main__":
    socket, prompts, results = sys.argv[1:]
    torch.save(generate_each(socket, torch.load(prompts)), results)
