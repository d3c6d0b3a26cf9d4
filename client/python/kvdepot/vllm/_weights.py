"""Finds out from vLLM's config which weights an engine has."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot.connector.weights import Source, digest_of_folder, source_of
from kvdepot.vllm import _former_keys
from kvdepot.vllm._options import draft_model_of
from kvdepot.vllm._settings import Settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# The loaders that take the weights from the model's own files.
_FILE_LOADERS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "safetensors"}


def source_of_model(model: ModelConfig) -> Source:
    """With HF_HUB_OFFLINE, vLLM has replaced a model's name with its folder in the Hub's cache."""
    return source_of(model.model, getattr(model.revision, "resolved", model.revision))


class Weights:
    """Identifies the weights that this machine has. A folder is read only once."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self._config, self._revision = config, settings.revision
        # vLLM's instance id begins with the time of its start. Otherwise no file is old enough.
        started = re.match(r"\d{19}", config.instance_id)
        self.digest_of = partial(
            digest_of_folder, unchanged_since=int(started[0]) if started else 0
        )
        self._digest = cache(self.digest_of)

    def identity(self) -> str | None:
        """Of the model and of its drafter. None if that cannot be told."""
        return self._identify(draft_model_of(self._config), lambda it: source_of_model(it).commit)

    def former_identity(self) -> str | None:
        """What version 1 of the keys had in its place."""
        speculation = self._config.speculative_config
        draft = speculation.draft_model_config if speculation else None
        return self._identify(draft, _former_keys.commit_of)

    def _identify(
        self, draft: ModelConfig | None, commit_of: Callable[[ModelConfig], str | None]
    ) -> str | None:
        if self._revision:
            return self._revision
        if self._config.load_config.load_format not in _FILE_LOADERS:
            return None
        names = []
        for model in {it.model: it for it in (self._config.model_config, draft) if it}.values():
            name = commit_of(model) or self._digest(Path(model.model))
            if name is None or model.model_weights:
                return None
            names.append(name)
        return " ".join(names)
