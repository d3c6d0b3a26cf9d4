"""What a request's keys cover besides vLLM's block hashes: above all, which weights computed it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot._startup import log
from kvdepot.vllm._files import digest_of, last_change
from kvdepot.vllm._settings import Settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

# The loaders that take the weights from the model's own files.
_FILE_LOADERS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "safetensors"}


def run_of(config: VllmConfig) -> str:
    """Names this run of the engine, alike in its scheduler and its ranks."""
    assert config.kv_transfer_config is not None
    return f"{config.kv_transfer_config.engine_id} {config.instance_id}"


def commit_of(model: ModelConfig) -> str | None:
    revision = getattr(model.revision, "resolved", model.revision) or ""
    # A folder may be given any revision, and vLLM ignores it.
    on_hub = re.fullmatch("[0-9a-f]{40}", revision) and not Path(model.model).exists()
    return revision if on_hub else None


@dataclass
class _Adapter:
    files: tuple[str, int | None]  # Its path, and when that had last changed.
    identity: str | None  # None once the engine may hold either of two versions.


class Scopes:
    """Where weights cannot be identified, the scope names this run, so that no other hits it."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self._run = run_of(config)
        # vLLM's instance id begins with the time of its start. Otherwise no file is old enough.
        started = re.match(r"\d{19}", config.instance_id)
        self._started = int(started[0]) if started else 0
        self._adapter_revisions = settings.adapter_revisions
        self._adapters: dict[int, _Adapter] = {}
        self._resets = 0

        weights = settings.revision or self._weights(config)
        if weights is None or config.weight_transfer_config is not None:
            log.warning(
                "kvdepot cannot tell which weights the engine has, so it shares nothing with other "
                "runs; see 'Weights and adapters' in its docs/vllm.md"
            )
            weights = self._run
        self._base = _hash(weights, _options_of(config))
        # With both of its caches off, vLLM numbers a request's images and does not hash them.
        media = config.model_config.multimodal_config
        self._media_are_hashed = config.cache_config.enable_prefix_caching or bool(
            media is None or media.mm_processor_cache_gb
        )

    def of(self, request: Request) -> bytes | None:
        """None if the request must not be cached."""
        # A streaming session takes tokens back, and then writes over their blocks.
        if request.resumable or (request.mm_features and not self._media_are_hashed):
            return None
        if request.lora_request is None:
            return self._base
        adapter = self._adapter(request.lora_request)
        return _hash(self._base.hex(), adapter) if adapter else None

    def reset(self) -> None:
        """The weights may have changed in memory, so nothing else is like this engine any more."""
        self._resets += 1
        self._base = _hash(self._run, "reset", self._resets)

    def _weights(self, config: VllmConfig) -> str | None:
        if config.load_config.load_format not in _FILE_LOADERS:
            return None
        models = [config.model_config]
        if draft := config.speculative_config and config.speculative_config.draft_model_config:
            models.append(draft)
        names = []
        for model in {model.model: model for model in models}.values():
            name = commit_of(model) or digest_of(Path(model.model), self._started)
            if name is None or model.model_weights:
                return None
            names.append(name)
        return " ".join(names)

    def _adapter(self, lora: LoRARequest) -> str | None:
        folder = Path(lora.lora_path).expanduser()
        files = lora.lora_path, last_change(folder)
        if lora.lora_int_id not in self._adapters:
            self._adapters[lora.lora_int_id] = _Adapter(
                files,
                self._adapter_revisions.get(lora.lora_name)
                or digest_of(folder, self._started)
                or f"{self._run} {lora.lora_int_id}",
            )
        adapter = self._adapters[lora.lora_int_id]
        # vLLM reads an adapter again when asked to, and whenever it has evicted it.
        if lora.load_inplace or files != adapter.files:
            adapter.identity = None
        return adapter.identity


def _options_of(config: VllmConfig) -> list[object]:
    """Those that change the KV of the same weights, and that the layout does not show."""
    model = config.model_config
    architecture = model.hf_config.to_dict()
    architecture.pop("_name_or_path", None)
    media = dict(vars(model.multimodal_config)) if model.multimodal_config else {}
    media.pop("mm_shm_cache_buffer_name", None)  # Random in each run.
    return [
        architecture,
        model.dtype,
        model.quantization,
        model.max_model_len,  # It chooses between the scales of some kinds of RoPE.
        model.disable_sliding_window,
        media,
        config.cache_config.cache_dtype,
        config.speculative_config and config.speculative_config.method,
    ]


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).digest()
