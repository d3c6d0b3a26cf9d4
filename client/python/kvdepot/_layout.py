"""Describes an engine's KV tensors. docs/layouts.md explains the fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, get_args

from kvdepot import _native

if TYPE_CHECKING:
    import torch

AxisRole = Literal["kv", "page", "slot", "head", "channel"]


@dataclass(frozen=True)
class Heads:
    """Which of a layer's KV heads a rank holds: as many as its head axis has, or else one."""

    first: int
    total: int  # In the whole model. It is 1 for MLA.

    def __post_init__(self) -> None:
        if not 0 <= self.first < self.total:
            raise ValueError(f"the first head is {self.first}; it must be below {self.total}")


@dataclass(frozen=True, eq=False)
class Layer:
    """The cache of one layer: a tensor, or keys and values, with a role for each axis."""

    name: str
    tensor: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    axes: Sequence[AxisRole]
    _: KW_ONLY
    window_tokens: int | None = None
    recurrent: bool = False
    pages_per_block: int = 1
    tokens_per_slot: int = 1
    replica_of: int | None = None  # The lowest rank that holds the same bytes.
    depth: int = 0  # Orders the forward pass, where it goes back and forth between groups.
    heads: Heads | None = None  # Stores each head apart, for any rank that holds it.

    def __post_init__(self) -> None:
        roles = get_args(AxisRole)
        if unknown := [role for role in self.axes if role not in roles]:
            raise ValueError(f"layer {self.name!r}: {unknown[0]!r} is not one of {roles}")
        for name in ("window_tokens", "pages_per_block", "tokens_per_slot", "replica_of"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"layer {self.name!r}: {name} is negative; leave it out for none")
        tensors = tensors_of(self)
        for tensor in tensors:
            if tensor.dim() != len(self.axes):
                raise ValueError(
                    f"layer {self.name!r} has the shape {tuple(tensor.shape)}, but "
                    f"{len(self.axes)} axes are named; give one role for each"
                )
            if tensor.dtype != tensors[0].dtype:
                raise ValueError(
                    f"layer {self.name!r} has keys and values of two types; make them two layers"
                )


@dataclass(frozen=True, eq=False)
class EngineGroup:
    """Layers that share one space of block ids in the engine, in the order of the forward pass."""

    layers: Sequence[Layer]
    tokens_per_block: int
    _: KW_ONLY
    null_block: int | None = None  # The engine's stand-in for "no block".


def tensors_of(layer: Layer) -> tuple[torch.Tensor, ...]:
    return layer.tensor if isinstance(layer.tensor, tuple) else (layer.tensor,)


def in_order(groups: Sequence[EngineGroup]) -> list[Layer]:
    """All layers as the forward pass meets them: by depth, and otherwise as they are listed."""
    layers = [layer for group in groups for layer in group.layers]
    return sorted(layers, key=lambda layer: layer.depth)


def describe(groups: Sequence[EngineGroup]) -> _native.Layout:
    """The C++ form, which holds the tensors' present addresses."""
    layers = in_order(groups)
    described = []
    for group in groups:
        indexes = [layers.index(layer) for layer in group.layers]
        described.append(_native.EngineGroup(indexes, group.tokens_per_block, group.null_block))
    return _native.Layout([_describe_layer(layer) for layer in layers], described)


def _describe_layer(layer: Layer) -> _native.Layer:
    tensors = tensors_of(layer)
    return _native.Layer(
        layer.name,
        _native.DataType(str(tensors[0].dtype).removeprefix("torch."), tensors[0].itemsize),
        [_describe_tensor(tensor, layer.axes) for tensor in tensors],
        layer.window_tokens,
        layer.recurrent,
        layer.pages_per_block,
        layer.tokens_per_slot,
        layer.replica_of,
        _native.Heads(layer.heads.first, layer.heads.total) if layer.heads else None,
    )


def _describe_tensor(tensor: torch.Tensor, roles: Sequence[AxisRole]) -> _native.Tensor:
    axes = [
        _native.Axis(_native.AxisRole[role], size, stride * tensor.itemsize)
        for role, size, stride in zip(roles, tensor.shape, tensor.stride(), strict=True)
    ]
    return _native.Tensor(tensor.data_ptr(), axes)
