"""Cache scatter and gather, FP8, and the merge of attention states. See docs/kernels.md.

Each runs where its tensors are: on torch's current stream, or on the calling thread. Axes are in
the stated order whatever their order in memory, so pass a transposed view for another layout.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch

from kvdepot import _devices, _native

__all__ = [
    "AttentionState",
    "gather_kv",
    "gather_mla",
    "merge_attn_states",
    "scatter_kv",
    "scatter_mla",
]


class AttentionState(NamedTuple):
    """Attention over part of a sequence."""

    values: torch.Tensor  # [tokens, heads, dim]
    log_sum_exp: torch.Tensor  # [heads, tokens] in float32; infinite where the part is empty


def scatter_kv(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    key_scales: torch.Tensor | None = None,
    value_scales: torch.Tensor | None = None,
) -> None:
    """Writes [tokens, heads, dim] to the int64 `slots` of [blocks, block size, heads, dim].

    A slot out of range is skipped. An FP8 cache needs float32 scales: one, or one for each head.
    """
    tensors = [keys, values, key_cache, value_cache]
    _copy(_native.scatter_kv, tensors, slots, [key_scales, value_scales])


def gather_kv(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    key_scales: torch.Tensor | None = None,
    value_scales: torch.Tensor | None = None,
) -> None:
    """The reverse of `scatter_kv`: writes `keys` and `values`."""
    tensors = [keys, values, key_cache, value_cache]
    _copy(_native.gather_kv, tensors, slots, [key_scales, value_scales])


def scatter_mla(
    latent: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
) -> None:
    """Writes two [tokens, dim] side by side to the `slots` of [blocks, block size, both dims]."""
    _copy(_native.scatter_mla, [latent, rotary, cache], slots, [scale])


def gather_mla(
    latent: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
) -> None:
    """The reverse of `scatter_mla`: writes `latent` and `rotary`."""
    _copy(_native.gather_mla, [latent, rotary, cache], slots, [scale])


def merge_attn_states(
    first: AttentionState, second: AttentionState, *, out: AttentionState | None = None
) -> AttentionState:
    """Attention over both parts. `out` may be one of them."""
    if out is None:
        out = AttentionState(*map(torch.empty_like, first))
    device = _devices.device_of([*first, *second, *out])
    states = [(_view(values), _view(log_sum_exp)) for values, log_sum_exp in (first, second, out)]
    _launch(_native.merge_attn_states, device, *states)
    return out


def _copy(
    kernel: Callable[..., None],
    tensors: list[torch.Tensor],
    slots: torch.Tensor,
    scales: list[torch.Tensor | None],
) -> None:
    device = _devices.device_of([*tensors, slots, *(each for each in scales if each is not None)])
    arrays = [_array("slots", slots, torch.int64)]
    arrays += [(0, 0) if each is None else _array("scales", each, torch.float32) for each in scales]
    _launch(kernel, device, *map(_view, tensors), *arrays)


def _launch(kernel: Callable[..., None], device: torch.device, *arguments: object) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel(*arguments, _devices.current_stream(device))


def _view(tensor: torch.Tensor) -> _native.Strided:
    elements = _native.Element.__members__
    element = elements.get(str(tensor.dtype).removeprefix("torch."))
    if element is None:
        raise ValueError(f"a tensor is {tensor.dtype}; the kernels take {', '.join(elements)}")
    return _native.Strided(tensor.data_ptr(), element, tensor.shape, tensor.stride())


def _array(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> tuple[int, int]:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous tensor of {dtype}")
    return tensor.data_ptr(), tensor.numel()
