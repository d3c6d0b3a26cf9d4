"""Small models with random weights, in shapes that vLLM's GPU kernels take."""

import json
import re

import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY = 1024
HIDDEN = 512
LAYERS = 4
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 1024,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 4096,
    # With these two, every block of the context shows in the log probabilities.
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}


def _config_of(kind):
    match kind:
        case "full":
            return transformers.LlamaConfig(**_COMMON, **_HEADS)
        case "drafter":
            return transformers.LlamaConfig(**_COMMON | {"num_hidden_layers": 1}, **_HEADS)
        case "window":
            kinds = ["sliding_attention", "full_attention"] * (LAYERS // 2)
            return transformers.Gemma3TextConfig(
                **_COMMON, **_HEADS, sliding_window=128, layer_types=kinds
            )
        case "mla":
            heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
            return transformers.DeepseekV3Config(
                **_COMMON, **heads, q_lora_rank=256, first_k_dense_replace=LAYERS
            )
        case "recurrent":
            return transformers.Qwen3_5TextConfig(
                **_COMMON,
                **_HEADS | {"head_dim": 256},
                layer_types=["linear_attention", "full_attention"] * (LAYERS // 2),
                linear_num_key_heads=2,
                linear_num_value_heads=4,
            )


def save_model(kind, folder):
    torch.manual_seed(len(kind))
    model = transformers.AutoModelForCausalLM.from_config(_config_of(kind), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def save_adapter(folder, rank=8):
    """A LoRA adapter for the keys and values of the `full` model."""
    targets = ["k_proj", "v_proj"]
    rows = _HEADS["num_key_value_heads"] * _HEADS["head_dim"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{half}.weight": (
            0.1 * torch.randn(shape)
        ).bfloat16()
        for layer in range(LAYERS)
        for target in targets
        for half, shape in (("lora_A", (rank, HIDDEN)), ("lora_B", (rows, rank)))
    }
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_vision_model(folder):
    """A LLaVA that makes 256 tokens of an image, and whose words are "w3" to "w1023"."""
    words = ["<unk>", "<image>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="</s>", additional_special_tokens=["<image>"]
        ),
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)
    vision = transformers.CLIPVisionConfig(
        hidden_act="gelu",
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        patch_size=14,
    )
    text = _config_of("full")
    text.architectures = ["LlamaForCausalLM"]
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=1, image_seq_length=256
    )
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    # vLLM expects the names that the published checkpoints have.
    file = folder / "model.safetensors"
    weights = {
        re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): w.clone()
        for name, w in safetensors.torch.load_file(file).items()
    }
    safetensors.torch.save_file(weights, file)
    return folder
