from collections.abc import Iterator
from typing import Any

import torch


class Generation:
    """What `PrefixCache.generate` returns. It can be used as the model's own result would be.

    That is the tensor of sequences, or with `return_dict_in_generate`, the output. The output's
    fields, such as `scores`, are attributes either way.
    """

    output: Any  # From the model's `generate`, with `return_dict_in_generate`.
    hit_tokens: int  # How much of the prompt was loaded, and not computed.
    # If PrefixCache keeps them: the last layer's, on the host, for each token that the model has
    # read. Otherwise those of the output.
    hidden_states: torch.Tensor | None

    @property
    def sequences(self) -> torch.Tensor:
        sequences: torch.Tensor = self.output.sequences
        return sequences

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "output":  # Unpickling asks before there are fields.
            raise AttributeError(name)
        return getattr(self.output, name)


class _Sequences(Generation, torch.Tensor):
    # What is computed from it is a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        return (self.output if isinstance(index, str) else self.sequences)[index]


class _Output(Generation):
    def __getitem__(self, index: Any) -> Any:
        return self.output[index]

    def __contains__(self, name: object) -> bool:
        return name in self.output

    def __iter__(self) -> Iterator[str]:
        return iter(self.output)

    def __len__(self) -> int:
        return len(self.output)


def generation_of(
    output: Any, hit_tokens: int, hidden_states: torch.Tensor | None, as_dict: bool
) -> Generation:
    result: Generation = _Output() if as_dict else output.sequences.as_subclass(_Sequences)
    result.output, result.hit_tokens, result.hidden_states = output, hit_tokens, hidden_states
    return result
