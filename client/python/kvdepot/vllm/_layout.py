from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvdepot import AxisRole, EngineGroup, Layer
from kvdepot.vllm._groups import Group, cached_groups

if TYPE_CHECKING:
    import torch

NULL_BLOCK = 0

_ATTENTION: tuple[AxisRole, ...] = ("page", "head", "slot", "channel")
_OPAQUE: tuple[AxisRole, ...] = ("page", "channel", "channel", "channel")


def engine_groups(
    kv_caches: Mapping[str, torch.Tensor], kv_cache_config: Any = None, *, dcp_size: int = 1
) -> list[EngineGroup]:
    """Describes vLLM's [block, head, token, content] tensors, given its KVCacheConfig.

    Without a config, all layers are one group of full attention. With one, `dcp_size` is the size
    of decode context parallelism. Raises ValueError, naming the class or the layer, for whatever it
    does not understand.
    """
    if kv_cache_config is not None:
        groups = cached_groups(kv_cache_config, dcp_size)
        return [_describe(group, kv_caches, kv_cache_config.num_blocks) for group in groups]
    layers = [Layer(name, _tensor_of(name, kv_caches), _ATTENTION) for name in kv_caches]
    sizes = {tensor.shape[2] for tensor in kv_caches.values()}
    if len(sizes) != 1:
        raise ValueError(f"the layers have blocks of {sorted(sizes)} tokens; give the config")
    return [EngineGroup(_without_borrowers(layers), sizes.pop(), null_block=NULL_BLOCK)]


def _describe(group: Group, kv_caches: Mapping[str, torch.Tensor], blocks: int) -> EngineGroup:
    layers = []
    for name, (spec, needs) in group.layers.items():
        tensor = _tensor_of(name, kv_caches)
        pages, _, slots, _ = tensor.shape
        # Both make a page hold fewer slots than a block has tokens, so neither is inferred from it.
        pages_per_block = pages // blocks
        tokens_per_slot = 1 if needs.recurrent else getattr(spec, "tokens_per_state", 1)
        tokens_per_slot *= group.dcp_size  # A slot here stands for one on each of those ranks.
        held = pages_per_block * slots * tokens_per_slot
        if (
            pages % blocks
            or not isinstance(tokens_per_slot, int)
            or held != (1 if needs.recurrent else group.block_tokens)
        ):
            raise ValueError(
                f"layer {name!r} ({type(spec).__name__}) has the shape {tuple(tensor.shape)}, "
                f"not {blocks} blocks of {group.block_tokens} tokens at {tokens_per_slot} a slot"
            )
        layer = Layer(
            name,
            tensor,
            _OPAQUE if needs.recurrent else _ATTENTION,
            window_tokens=needs.window_tokens,
            recurrent=needs.recurrent,
            pages_per_block=pages_per_block,
            tokens_per_slot=tokens_per_slot,
            depth=_depth_of(name),
        )
        layers.append(layer)
    return EngineGroup(_without_borrowers(layers), group.block_tokens, null_block=NULL_BLOCK)


def _depth_of(name: str) -> int:
    """As in "model.layers.7.attn". A wrong order would only make a layer wait for later ones."""
    number = re.search(r"\.(\d+)(\.|$)", name)
    return int(number[1]) if number else 0


def _tensor_of(name: str, kv_caches: Mapping[str, torch.Tensor]) -> torch.Tensor:
    tensor = kv_caches.get(name)
    shape = getattr(tensor, "shape", ())
    if tensor is None or len(shape) != len(_ATTENTION):
        raise ValueError(
            f"layer {name!r} has a {type(tensor).__name__} of the shape {tuple(shape)}; kvdepot "
            "understands only one tensor of [block, head, token, content]"
        )
    return tensor


def _without_borrowers(layers: list[Layer]) -> list[Layer]:
    """A layer that shares another's KV is given the same tensor."""
    owners: dict[int, Layer] = {}
    for layer in layers:
        owners.setdefault(id(layer.tensor), layer)
    return list(owners.values())
