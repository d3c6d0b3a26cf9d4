"""Finds what vLLM does not give a connector, in the frames of its callers."""

import inspect
from collections.abc import Iterator
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from kvdepot._devices import share


def enclosing_configs() -> list[KVTransferConfig]:
    """Of each MultiConnector that is now calling into this connector. Its children are given a copy
    of the engine's config, in which their own transfer config has replaced the outer one.
    """
    found = {}
    for config in _locals_named("vllm_config"):
        transfer = config.kv_transfer_config if isinstance(config, VllmConfig) else None
        if transfer and transfer.kv_connector == "MultiConnector":
            found[id(transfer)] = transfer
    return list(found.values())


def share_before_other_connectors() -> None:
    """A cache in host memory must move to where the daemon can map it. In a MultiConnector, that
    has to happen before NIXL or any other connector takes the cache's addresses.
    """
    outer: Any = None
    for caller in _locals_named("self"):
        if type(caller).__name__ == "MultiConnector":
            outer = caller
    if outer is None:
        return
    register = outer.register_kv_caches

    def share_and_register(kv_caches: dict[str, Any]) -> None:
        share(kv_caches.values())
        register(kv_caches)

    outer.register_kv_caches = share_and_register


def event_publisher() -> Any:
    """That of the scheduler which is now calling into this connector."""
    for caller in _locals_named("self"):
        if publisher := getattr(caller, "kv_event_publisher", None):
            return publisher
    raise RuntimeError("kvdepot cannot find this scheduler's KV event publisher; turn events off")


def _locals_named(name: str) -> Iterator[object]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_locals.get(name)
