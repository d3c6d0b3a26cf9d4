from dataclasses import dataclass

from kvdepot.connector import settings


@dataclass(frozen=True)
class Settings(settings.Settings):
    """The connector's `kv_connector_extra_config`. docs/vllm.md describes each."""

    chunk_tokens: int = 0
    virtual_memory: bool = True
    by_layer: bool = False
    former_keys: bool = True
    event_tokens: int = 8_000_000
