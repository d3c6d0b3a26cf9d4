from dataclasses import dataclass

from kvdepot import Heads


@dataclass(frozen=True)
class Split:
    """How a model's KV heads are divided among tensor-parallel ranks, and which rank this is.

    Engines split the heads evenly and in order. With more ranks than heads, neighbouring ranks hold
    the same one.
    """

    model_heads: int
    tp_rank: int
    tp_size: int

    def heads_of(self, layer: str, held: int) -> Heads:
        """Which of a layer's heads this rank has, given that it holds so many."""
        if held > 1 or self.tp_size == 1:
            return Heads(self.tp_rank * held, self.tp_size * held)
        if self.tp_size % self.model_heads:
            raise ValueError(
                f"kvdepot cannot tell which head of layer {layer!r} each of {self.tp_size} ranks "
                f"holds, as the model has {self.model_heads}; turn share_across_tp off"
            )
        return Heads(self.tp_rank * self.model_heads // self.tp_size, self.model_heads)
