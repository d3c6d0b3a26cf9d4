"""The options of an engine that change the KV of the same weights. options.toml lists them."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from kvdepot.connector.options import model_options, plain

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

TABLES: dict[str, dict[str, str]] = tomllib.loads(
    files("kvdepot.vllm").joinpath("options.toml").read_text()
)

_KEYED = ("keyed", None)
# These drafters work from the text alone, and have no KV.
_TEXT_DRAFTERS = {"ngram", "ngram_gpu", "suffix"}


def list_of(table: str, name: str) -> str | None:
    """The list in options.toml that has this name, if one does."""
    lists = TABLES[table].items()
    found = (kind for kind, names in lists if any(fnmatchcase(name, n) for n in names.split()))
    return next(found, None)


def keyed_options(config: VllmConfig) -> dict[str, object]:
    """Their values by name, in a form that is equal in every process."""
    options = {name: plain(value) for name, value, _ in _keyed_fields("vllm_config", config)}
    options |= {name: plain(read()) for name, read in _keyed_variables().items()}
    options["model"] = _model_options(config.model_config)
    if draft := draft_model_of(config):
        fields = _keyed_fields("model_config", draft)
        options["draft"] = _model_options(draft) | {name: plain(v) for name, v, _ in fields}
    return options


def changed_options(config: VllmConfig) -> list[str]:
    """The names of the keyed options that are not at their defaults."""
    # vLLM replaces a dtype of "auto" with the model's.
    auto = config.model_config.dtype
    fields = _keyed_fields("vllm_config", config)
    changed = [name for name, value, default in fields if value not in (default, auto)]
    return changed + [name for name in _keyed_variables() if name in os.environ]


def draft_model_of(config: VllmConfig) -> ModelConfig | None:
    """None unless the engine has a drafter with KV of its own."""
    drafter = config.speculative_config
    return drafter.draft_model_config if drafter and drafter.method not in _TEXT_DRAFTERS else None


def _keyed_fields(table: str, config: Any) -> Iterator[tuple[str, object, object]]:
    """The name, value and default of each, also in the tables below this one."""
    if table == "speculative_config" and config.method in _TEXT_DRAFTERS:
        return
    for name, field in config.__pydantic_fields__.items():
        value = getattr(config, name, None)
        if list_of(table, name) not in _KEYED or field.init_var:
            continue
        if name not in TABLES:
            yield f"{table}.{name}", value, field.get_default(call_default_factory=True)
        elif value is not None:
            yield from _keyed_fields(name, value)


def _keyed_variables() -> dict[str, Callable[[], object]]:
    """Each with vLLM's function that reads it."""
    from vllm.envs import environment_variables

    variables = environment_variables.items()
    return {name: read for name, read in variables if list_of("environment", name) in _KEYED}


def _model_options(model: ModelConfig) -> dict[str, object]:
    options = model_options(model.hf_config.to_dict(), model.max_model_len)
    if model.hf_config.model_type.startswith("llama4"):
        # vLLM scales Llama 4's queries by position if the engine takes long prompts.
        generation = model.try_get_generation_config() | model.override_generation_config
        tuned = generation.get("attn_temperature_tuning", model.max_model_len > 32768)
        options["attn_temperature_tuning"] = tuned
    return options
