"""A fixed copy of one sequence's KV, since the daemon cannot map tensors that come and go."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kvdepot import EngineGroup, Layer


def cache_argument(model: PreTrainedModel) -> str:
    """The name that this release of transformers gives it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Buffer:
    """Token i is in slot i. Window layers keep every token too, so any prefix can be stored."""

    def __init__(self, sample: DynamicCache, tokens: int) -> None:
        """`sample` has been through a forward pass, and so shows the shape of every layer."""
        self.tokens = tokens
        self._windows: dict[int, int | None] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        layers: list[Any] = sample.layers
        for index, layer in enumerate(layers):
            if type(layer).__name__ == "DummyLayer":  # It uses another's KV, or none.
                continue
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise ValueError(
                    f"layer {index} keeps a {type(layer).__name__}; only full and sliding-window "
                    "attention can be cached"
                )
            if layer.keys is not None and layer.values is not None:
                self._windows[index] = getattr(layer, "sliding_window", None)
                self._tensors[index] = _grown(layer.keys, tokens), _grown(layer.values, tokens)

    def groups(self, chunk_tokens: int) -> list[EngineGroup]:
        """One for each size of window."""
        by_window: dict[int | None, list[Layer]] = {}
        for index, pair in self._tensors.items():
            window = self._windows[index]
            by_window.setdefault(window, []).extend(
                Layer(f"{index}.{name}", each[0], ("head", "slot", "channel"), window_tokens=window)
                for name, each in zip(("keys", "values"), pair, strict=True)
            )
        return [EngineGroup(layers, chunk_tokens) for layers in by_window.values()]

    def resume(self, cache: DynamicCache, tokens: int) -> None:
        """Makes an empty cache hold our first `tokens`, as views that its next update replaces."""
        for index, (keys, values) in self._tensors.items():
            layer: Any = cache.layers[index]
            first = 0
            if window := self._windows[index]:
                first = max(tokens - window + 1, 0)
                layer.cumulative_length = tokens
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys[:, :, first:tokens], values[:, :, first:tokens]

    def write(self, index: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        if (fit := min(keys.shape[2], self.tokens - start)) > 0:
            for tensor, states in zip(self._tensors[index], (keys, values), strict=True):
                tensor.narrow(2, start, fit).copy_(states.narrow(2, 0, fit))

    def write_full_layers(self, cache: DynamicCache, start: int) -> None:
        """These still have every token when a generation ends, so they need not slow its steps."""
        for index, window in self._windows.items():
            if window is None:
                layer: Any = cache.layers[index]
                self.write(index, start, layer.keys[:, :, start:], layer.values[:, :, start:])


class RecordingCache(DynamicCache):
    """Copies what its window layers are given, and will forget, to `buffer` while that is set."""

    buffer: Buffer | None = None

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.buffer is not None:
            if len(key_states) != 1:
                raise ValueError("PrefixCache runs one sequence; leave out beams and extra samples")
            if isinstance(layer := self.layers[layer_idx], DynamicSlidingWindowLayer):
                self.buffer.write(layer_idx, layer.get_seq_length(), key_states, value_states)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        if self.buffer is not None:
            raise ValueError("PrefixCache cannot take tokens back; leave out assisted decoding")
        super().crop(*args, **kwargs)


def _grown(sample: torch.Tensor, tokens: int) -> torch.Tensor:
    _, heads, _, dim = sample.shape
    return sample.new_zeros((1, heads, tokens, dim))
