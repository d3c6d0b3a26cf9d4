"""Version 1 of the connector's keys, under which a disk or a cluster may still hold KV.

The connector stores nothing under them. It looks there for what the current keys miss, and stores
what it loads from there again. What this file computes is a stored format, and must not change.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvdepot.vllm._groups import Group
from kvdepot.vllm._options import changed_options

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# The names, or their beginnings, of the keyed options that `options_of` covers too.
_COVERED = (
    "cache_config.cache_dtype",
    "cache_config.kv_cache_dtype_skip_layers",  # It shows in the layout.
    "model_config.disable_sliding_window",
    "model_config.dtype",
    "multimodal_config.",
    "speculative_config.method",
)
# These change only recurrent state. vLLM sets some of them on some processors, for any model.
_OF_RECURRENT_STATE = ("cache_config.mamba_", "mamba_config.", "VLLM_SSM_")


def why_ambiguous(config: VllmConfig, groups: Sequence[Group]) -> str | None:
    """Why an engine that computes other KV may have had the same keys as this one."""
    if any(group.recurrent for group in groups):
        return "they did not cover the layout and dtype of recurrent state"
    uncovered = [
        name
        for name in changed_options(config)
        if not name.startswith(_COVERED + _OF_RECURRENT_STATE)
        and not name.endswith("model_config.quantization")
    ]
    return f"they did not cover {uncovered[0]}" if uncovered else None


def commit_of(model: ModelConfig) -> str | None:
    revision = getattr(model.revision, "resolved", model.revision) or ""
    on_hub = re.fullmatch("[0-9a-f]{40}", revision) and not Path(model.model).exists()
    return revision if on_hub else None


def options_of(config: VllmConfig) -> list[object]:
    model = config.model_config
    architecture = model.hf_config.to_dict()
    architecture.pop("_name_or_path", None)
    media = dict(vars(model.multimodal_config)) if model.multimodal_config else {}
    media.pop("mm_shm_cache_buffer_name", None)
    return [
        architecture,
        model.dtype,
        model.quantization,
        model.max_model_len,
        model.disable_sliding_window,
        media,
        config.cache_config.cache_dtype,
        config.speculative_config and config.speculative_config.method,
    ]
