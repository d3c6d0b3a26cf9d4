"""Finds the engine's own transfer config from inside a MultiConnector.

A child of MultiConnector is given a copy of the engine's config, in which its own transfer config
has replaced the outer one. vLLM offers no way back, so this looks at the callers' arguments.
"""

import inspect

from vllm.config import KVTransferConfig, VllmConfig


def enclosing_configs() -> list[KVTransferConfig]:
    """Of each MultiConnector that is now calling into this connector."""
    found = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        config = frame.f_locals.get("vllm_config")
        transfer = config.kv_transfer_config if isinstance(config, VllmConfig) else None
        if transfer and transfer.kv_connector == "MultiConnector":
            found[id(transfer)] = transfer
    return list(found.values())
