"""Says which KV heads a rank holds, for sharing between tensor-parallel sizes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvdepot import Heads
from kvdepot.connector.heads import Split

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig


def heads_in(name: str, spec: Any, tensor: torch.Tensor, config: VllmConfig) -> Heads:
    """`tensor` is [block, head, token, content]. Raises ValueError if it cannot be cut by head."""
    _, held, _, content = tensor.shape
    parallel = config.parallel_config
    if spec.max_tp_shards == 1 and held == 1:
        return Heads(0, 1)
    # A page that has scales among its values may not keep each head's with that head.
    if held != spec.num_kv_heads or content != spec.head_size + spec.head_size_v:
        raise ValueError(
            f"kvdepot cannot cut layer {name!r}, of the shape {tuple(tensor.shape)}, into heads of "
            "plain keys and values; turn share_across_tp off"
        )
    tp_size = parallel.tensor_parallel_size
    split = Split(config.model_config.get_total_num_kv_heads(), parallel.rank % tp_size, tp_size)
    return split.heads_of(name, held)
