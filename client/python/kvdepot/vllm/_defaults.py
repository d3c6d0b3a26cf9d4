"""What the connector asks of vLLM unless it is told otherwise, and the line that reports it."""

import logging

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from kvdepot import DaemonInfo
from kvdepot.vllm import _releases
from kvdepot.vllm._attachment import Attachment
from kvdepot.vllm._callers import enclosing_configs

# vLLM prints only its own loggers' information.
_log = logging.getLogger("vllm.kvdepot")


def preferred_layout(config: VllmConfig) -> str | None:
    """With BLNHC a block holds all its layers in one piece, which DMA can move in one copy.

    A page is the same as in vLLM's default, LBNHC, so the two layouts share what they store. Where
    that is not the default, or the layers are not all alike, the choice is left to vLLM. So it is
    in a MultiConnector, which refuses children that ask for different layouts.
    """
    model = config.model_config
    if not current_platform.is_cuda() or current_platform.is_device_capability_family(100):
        return None
    mixed = model.is_hybrid or model.get_sliding_window() or config.speculative_config
    return None if mixed or model.use_mla or enclosing_configs() else "BLNHC"


def log_choices(
    config: VllmConfig, attachment: Attachment, by_layer: bool, daemon: DaemonInfo | None
) -> None:
    extensible = "on" if _releases.has_extensible_cache(config) else "off"
    choices = [
        f"layout {config.cache_config.kv_cache_layout}",
        f"extensible KV cache {extensible}",
        f"chunks of {attachment.chunk_tokens} tokens",
        "loads by layer" if by_layer else "loads in the background",
    ]
    if daemon:
        choices += [
            f"codec {daemon.codec}",
            f"host pool {daemon.host_pool_bytes / (1 << 30):.1f} GiB",
            f"the daemon takes about {daemon.gpu_bytes >> 20} MiB of each GPU",
        ]
    _log.info("kvdepot caches %r: %s", attachment.namespace.model, ", ".join(choices))
