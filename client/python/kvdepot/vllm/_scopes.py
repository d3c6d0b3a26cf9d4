"""What a request's keys cover besides vLLM's block hashes: above all, which weights computed it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot.connector.options import described, digest_of_values
from kvdepot.connector.startup import log
from kvdepot.connector.weights import Watch
from kvdepot.vllm import _former_keys
from kvdepot.vllm._options import keyed_options
from kvdepot.vllm._settings import Settings
from kvdepot.vllm._weights import Weights

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request


def run_of(config: VllmConfig) -> str:
    """Names this run of the engine, alike in its scheduler and its ranks.

    Read it only while the engine starts, for vLLM renews its instance id afterwards.
    """
    assert config.kv_transfer_config is not None
    return f"{config.kv_transfer_config.engine_id} {config.instance_id}"


@dataclass(frozen=True)
class Scope:
    current: bytes
    former: bytes | None  # What earlier stores had in its place, if those can be trusted.

    def with_adapter(self, adapter: str) -> Scope:
        former = self.former and digest_of_values(self.former.hex(), adapter)
        return Scope(digest_of_values(self.current.hex(), adapter), former)


@dataclass
class _Adapter:
    path: str
    files: Watch
    scope: Scope | None  # None once the engine may hold either of two versions.
    identity: str


class Scopes:
    """Where weights cannot be identified, the scope names this run, so that no other hits it."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._run = run_of(config)
        self._weights = Weights(config, settings)
        self._adapters: dict[int, _Adapter] = {}
        self._resets = 0

        options = keyed_options(config)
        self._options = json.dumps(options, default=repr, sort_keys=True)
        self._identity = None if config.weight_transfer_config else self._weights.identity()
        self._base = self._scope_of(self._identity)
        self.key_options = described({"weights": self._identity or self._run, **options})

        # With both of its caches off, vLLM numbers a request's images and does not hash them.
        media = config.model_config.multimodal_config
        self._media_are_hashed = config.cache_config.enable_prefix_caching or bool(
            media is None or media.mm_processor_cache_gb
        )

    def add_former(self) -> None:
        """Gives requests their former scopes too. Call it before the first."""
        if self._identity is None:
            return
        former = self._base.current  # Only the namespace changes with share_across_tp.
        if not self._settings.share_across_tp:
            options = _former_keys.options_of(self._config)
            former = digest_of_values(self._weights.former_identity(), options)
        self._base = Scope(self._base.current, former)

    def add_machines(self, identities: Iterable[str | None]) -> None:
        """Takes what the engine's other machines have as its weights. Call it before a request."""
        if self._identity and (others := set(identities) - {self._identity}):
            known = sorted(filter(None, others))
            self._base = self._scope_of(None if None in others else f"{self._identity} {known}")

    def of(self, request: Request) -> Scope | None:
        """None if the request must not be cached."""
        # A streaming session takes tokens back, and then writes over their blocks.
        if request.resumable or (request.mm_features and not self._media_are_hashed):
            return None
        return self._of_adapter(request.lora_request) if request.lora_request else self._base

    def reset(self) -> None:
        """The weights may have changed in memory, so nothing else is like this engine any more."""
        self._resets += 1
        self._base = Scope(digest_of_values(self._run, "reset", self._resets), None)
        for adapter in self._adapters.values():
            adapter.scope = adapter.scope and self._base.with_adapter(adapter.identity)

    def _scope_of(self, weights: str | None) -> Scope:
        if weights is None:
            log.warning(
                "kvdepot cannot tell which weights the engine has, so it shares nothing with other "
                "runs; see 'Which engines share' in its docs/vllm.md"
            )
        parts = "kvdepot vllm keys 2", weights or self._run, self._options
        return Scope(digest_of_values(*parts), None)

    def _of_adapter(self, lora: LoRARequest) -> Scope | None:
        adapter = self._adapters.get(lora.lora_int_id)
        if adapter is None:
            folder = Path(lora.lora_path).expanduser()
            files = Watch(folder)
            identity = (
                self._settings.adapter_revisions.get(lora.lora_name)
                or self._weights.digest_of(folder)
                or f"{self._run} {lora.lora_int_id}"
            )
            adapter = _Adapter(lora.lora_path, files, self._base.with_adapter(identity), identity)
            self._adapters[lora.lora_int_id] = adapter
        # vLLM reads an adapter again when asked to, and whenever it has evicted it.
        if lora.load_inplace or lora.lora_path != adapter.path or adapter.files.have_changed():
            adapter.scope = None
        return adapter.scope
