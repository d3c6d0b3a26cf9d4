"""vLLM's cache config to engine groups. The current form is in test_vllm_scheduler.py as well.

The installed vLLM no longer has the classes of the earlier form, so these have their names, bases
and fields.
"""

from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

from kvdepot.vllm import engine_groups

BLOCKS = 6


@dataclass
class AttentionSpec:
    block_size: int = 16
    tokens_per_state: int | Fraction = 1


@dataclass
class FullAttentionSpec(AttentionSpec):
    sliding_window: int | None = None


@dataclass
class SlidingWindowSpec(AttentionSpec):
    sliding_window: int = 0


class SlidingWindowMLASpec(SlidingWindowSpec): ...


class MLAAttentionSpec(FullAttentionSpec): ...


class SinkFullAttentionSpec(FullAttentionSpec): ...


class CrossAttentionSpec(AttentionSpec): ...


@dataclass
class MambaSpec:
    block_size: int = 16


@dataclass
class UniformTypeKVCacheSpecs:
    kv_cache_specs: dict
    block_size: int = 16


def pages(count=BLOCKS, slots=16):
    return torch.zeros(count, 2, slots, 8)


def convert(*groups, **tensors):
    """Each group is its spec, and the names of its layers."""
    listed = [
        SimpleNamespace(kv_cache_spec=spec, layer_names=list(names)) for spec, names in groups
    ]
    config = SimpleNamespace(num_blocks=BLOCKS, kv_cache_groups=listed)
    return engine_groups({name: pages() for _, names in groups for name in names} | tensors, config)


def windows(groups):
    return [{layer.name: layer.window_tokens for layer in group.layers} for group in groups]


def test_no_config_means_one_group():
    (group,) = groups = engine_groups({"a": pages(), "b": pages()})
    assert windows(groups) == [{"a": None, "b": None}]
    assert (group.tokens_per_block, group.null_block) == (16, 0)


def test_a_sliding_window_spec_or_a_subclass_gives_a_window():
    groups = convert(
        (SlidingWindowSpec(sliding_window=64), "ab"), (SlidingWindowMLASpec(sliding_window=32), "c")
    )
    assert windows(groups) == [{"a": 64, "b": 64}, {"c": 32}]


def test_a_full_attention_spec_gives_none_even_with_a_sliding_window():
    groups = convert((FullAttentionSpec(sliding_window=64), "a"), (MLAAttentionSpec(), "b"))
    assert windows(groups) == [{"a": None}, {"b": None}]


def test_uniform_type_specs_are_resolved_layer_by_layer():
    specs = {
        "a": FullAttentionSpec(sliding_window=64),
        "b": SlidingWindowMLASpec(sliding_window=32),
        "on another stage": CrossAttentionSpec(),
    }
    assert windows(convert((UniformTypeKVCacheSpecs(specs), "ab"))) == [{"a": None, "b": 32}]


def test_recurrent_state_is_opaque():
    (group,) = convert((MambaSpec(), "a"), a=pages(slots=1))
    assert group.layers[0].recurrent and "slot" not in group.layers[0].axes


def test_kernel_blocks_are_told_from_compression():
    split, compressed = convert(
        (FullAttentionSpec(), "a"),
        (MLAAttentionSpec(tokens_per_state=4), "b"),
        a=pages(4 * BLOCKS, slots=4),
        b=pages(slots=4),
    )
    assert (split.layers[0].pages_per_block, split.layers[0].tokens_per_slot) == (4, 1)
    assert (compressed.layers[0].pages_per_block, compressed.layers[0].tokens_per_slot) == (1, 4)


def test_a_layer_that_borrows_kv_is_not_copied():
    shared = pages()
    assert windows(convert((FullAttentionSpec(), "ab"), a=shared, b=shared)) == [{"a": None}]


@pytest.mark.parametrize(
    ("spec", "tensor", "message"),
    [
        (CrossAttentionSpec(), pages(), "a CrossAttentionSpec needs"),
        (SinkFullAttentionSpec(), pages(), "a SinkFullAttentionSpec needs"),
        (
            FullAttentionSpec(),
            torch.zeros(2, BLOCKS, 16, 2, 8),
            r"'a' has a Tensor of .*\(2, 6, 16",
        ),
        (FullAttentionSpec(), [pages(), pages()], "'a' has a list"),
        (FullAttentionSpec(), pages(slots=4), r"'a' \(FullAttentionSpec\).* not 6 blocks of 16"),
        (FullAttentionSpec(), pages(BLOCKS + 1), "not 6 blocks of 16"),
        (FullAttentionSpec(tokens_per_state=Fraction(1, 2)), pages(slots=32), "at 1/2 a slot"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(spec, tensor, message):
    with pytest.raises(ValueError, match=message):
        convert((spec, "a"), a=tensor)
