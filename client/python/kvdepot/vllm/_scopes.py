"""What a request's keys cover besides vLLM's block hashes: above all, which weights computed it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot._startup import log
from kvdepot.vllm import _former_keys
from kvdepot.vllm._files import Watch, digest_of
from kvdepot.vllm._options import draft_model_of, keyed_options
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._weights import source_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

# The loaders that take the weights from the model's own files.
_FILE_LOADERS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "safetensors"}


def run_of(config: VllmConfig) -> str:
    """Names this run of the engine, alike in its scheduler and its ranks.

    Read it only while the engine starts, for vLLM renews its instance id afterwards.
    """
    assert config.kv_transfer_config is not None
    return f"{config.kv_transfer_config.engine_id} {config.instance_id}"


@dataclass(frozen=True)
class Scope:
    current: bytes
    former: bytes | None  # What version 1 of the keys had in its place, if that can be trusted.

    def with_adapter(self, adapter: str) -> Scope:
        former = self.former and _hash(self.former.hex(), adapter)
        return Scope(_hash(self.current.hex(), adapter), former)


@dataclass
class _Adapter:
    path: str
    files: Watch
    scope: Scope | None  # None once the engine may hold either of two versions.
    identity: str


class Scopes:
    """Where weights cannot be identified, the scope names this run, so that no other hits it."""

    def __init__(self, config: VllmConfig, settings: Settings, with_former: bool = False) -> None:
        self._run = run_of(config)
        # vLLM's instance id begins with the time of its start. Otherwise no file is old enough.
        started = re.match(r"\d{19}", config.instance_id)
        self._digest_of = partial(digest_of, unchanged_since=int(started[0]) if started else 0)
        self._adapter_revisions = settings.adapter_revisions
        self._adapters: dict[int, _Adapter] = {}
        self._resets = 0

        digest = cache(self._digest_of)
        draft = draft_model_of(config)
        weights = settings.revision or _identify(
            config, draft, lambda model: source_of(model).commit or digest(Path(model.model))
        )
        former = None
        if weights is None or config.weight_transfer_config is not None:
            log.warning(
                "kvdepot cannot tell which weights the engine has, so it shares nothing with other "
                "runs; see 'Weights and adapters' in its docs/vllm.md"
            )
            weights = self._run
        elif with_former:
            speculation = config.speculative_config
            former_weights = settings.revision or _identify(
                config,
                speculation.draft_model_config if speculation else None,
                lambda model: _former_keys.commit_of(model) or digest(Path(model.model)),
            )
            former = _hash(former_weights, _former_keys.options_of(config))
        options = json.dumps(keyed_options(config), default=repr, sort_keys=True)
        self._base = Scope(_hash("kvdepot vllm keys 2", weights, options), former)
        # With both of its caches off, vLLM numbers a request's images and does not hash them.
        media = config.model_config.multimodal_config
        self._media_are_hashed = config.cache_config.enable_prefix_caching or bool(
            media is None or media.mm_processor_cache_gb
        )

    def of(self, request: Request) -> Scope | None:
        """None if the request must not be cached."""
        # A streaming session takes tokens back, and then writes over their blocks.
        if request.resumable or (request.mm_features and not self._media_are_hashed):
            return None
        return self._of_adapter(request.lora_request) if request.lora_request else self._base

    def reset(self) -> None:
        """The weights may have changed in memory, so nothing else is like this engine any more."""
        self._resets += 1
        self._base = Scope(_hash(self._run, "reset", self._resets), None)
        for adapter in self._adapters.values():
            adapter.scope = adapter.scope and self._base.with_adapter(adapter.identity)

    def _of_adapter(self, lora: LoRARequest) -> Scope | None:
        adapter = self._adapters.get(lora.lora_int_id)
        if adapter is None:
            folder = Path(lora.lora_path).expanduser()
            files = Watch(folder)
            identity = (
                self._adapter_revisions.get(lora.lora_name)
                or self._digest_of(folder)
                or f"{self._run} {lora.lora_int_id}"
            )
            adapter = _Adapter(lora.lora_path, files, self._base.with_adapter(identity), identity)
            self._adapters[lora.lora_int_id] = adapter
        # vLLM reads an adapter again when asked to, and whenever it has evicted it.
        if lora.load_inplace or lora.lora_path != adapter.path or adapter.files.have_changed():
            adapter.scope = None
        return adapter.scope


def _identify(
    config: VllmConfig, draft: ModelConfig | None, name_of: Callable[[ModelConfig], str | None]
) -> str | None:
    """Names the weights of the model and of its drafter, unless that cannot be done."""
    if config.load_config.load_format not in _FILE_LOADERS:
        return None
    names = []
    for model in {each.model: each for each in (config.model_config, draft) if each}.values():
        name = name_of(model)
        if name is None or model.model_weights:
            return None
        names.append(name)
    return " ".join(names)


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).digest()
