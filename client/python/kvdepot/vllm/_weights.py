"""Names a model alike however its path is spelled, and identifies its weights."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot.vllm._files import is_hub_snapshot

if TYPE_CHECKING:
    from vllm.config import ModelConfig


@dataclass(frozen=True)
class Source:
    """Where a model comes from."""

    name: str  # Its name on the Hub, or its folder's resolved path.
    commit: str | None  # On the Hub. Without one, only a digest of the files identifies it.


def source_of(model: ModelConfig) -> Source:
    if not Path(model.model).exists():
        revision = getattr(model.revision, "resolved", model.revision) or ""
        return Source(model.model, revision if re.fullmatch("[0-9a-f]{40}", revision) else None)
    # A folder may be given any revision, and vLLM ignores it.
    folder = Path(model.model).resolve()
    # With HF_HUB_OFFLINE, vLLM replaces a model's name with its folder in the Hub's cache.
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", str(folder)):
        return Source(cached[1].replace("--", "/"), cached[2] if is_hub_snapshot(folder) else None)
    return Source(str(folder), None)
