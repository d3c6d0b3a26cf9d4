"""What decides the KV that a model computes."""

import hashlib
import json

import torch
import transformers
from transformers import PreTrainedModel

from kvdepot import Namespace
from kvdepot.connector.weights import digest_of_tensors, source_of


def namespace_of(model: PreTrainedModel, revision: str) -> Namespace:
    config = model.config.to_dict()
    config.pop("_name_or_path", None)
    settings = json.dumps(config, sort_keys=True, default=str)
    return Namespace(
        model.config.model_type,
        revision or digest_of_tensors(model.state_dict()),
        attributes={
            "engine": f"transformers {transformers.__version__}",
            "config": hashlib.sha256(settings.encode()).hexdigest(),
            "attention": str(model.config._attn_implementation),
            "device": model.device.type,
        },
    )


def name_of(model: PreTrainedModel) -> str:
    """What it was loaded as. The namespace has only its type, so that copies share their KV."""
    return source_of(str(model.name_or_path)).name if model.name_or_path else ""


def check_supported(model: PreTrainedModel) -> None:
    """Refuses a model whose KV depends on more than its weights and the tokens so far."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise ValueError("an encoder-decoder model has no prefix to cache")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval()")
    if torch.is_autocast_enabled(model.device.type):
        raise ValueError("autocast changes the KV; load the model in that dtype instead")
    if getattr(model, "peft_config", None):
        raise ValueError("the model has PEFT adapters, which can be switched; merge them first")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise ValueError(f"with {kind!r} RoPE, a prefix's KV depends on what follows it")


def edits_of(parameters: list[torch.nn.Parameter]) -> list[tuple[int, int]]:
    """Changes when the weights are edited in place or moved, as far as torch keeps count."""
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in parameters]
