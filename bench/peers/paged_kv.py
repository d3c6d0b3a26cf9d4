"""A worker's KV on the GPU, and the check of what was loaded into it."""

import random

import torch
from shape import BLOCK_TOKENS, HEAD_SIZE, Shape

DEVICE = "cuda"
POISON = 0x5A5A


class PagedKv:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._used = shape.prompts * shape.blocks
        self.blocks = self._used + shape.blocks // 4 + 1
        size = (2, self.blocks, BLOCK_TOKENS, shape.heads, HEAD_SIZE)
        self.layers = {
            f"layer.{index}": torch.empty(size, dtype=torch.bfloat16, device=DEVICE)
            for index in range(shape.layers)
        }

    @property
    def _bits(self) -> list[torch.Tensor]:
        """Random bytes hold NaNs, which never compare equal as floats."""
        return [layer.view(torch.int16) for layer in self.layers.values()]

    def place(self) -> list[list[int]]:
        """Shuffled block ids for each prompt of a round. Block 0 is vLLM's null block."""
        ids = random.sample(range(1, self.blocks), self._used)
        step = self.shape.blocks
        return [ids[start : start + step] for start in range(0, len(ids), step)]

    def fill(self, placement: list[list[int]]) -> list[torch.Tensor]:
        """Makes all bytes random, and returns a copy of the placed blocks."""
        ids = torch.tensor(placement, device=DEVICE).flatten()
        contents = [bits.random_(-(2**15), 2**15)[:, ids] for bits in self._bits]
        torch.cuda.synchronize()
        return contents

    def poison(self) -> None:
        for bits in self._bits:
            bits.fill_(POISON)
        torch.cuda.synchronize()

    def verify(self, placement: list[list[int]], contents: list[torch.Tensor]) -> None:
        """The placed blocks must hold the contents, and all others must still be poisoned."""
        ids = torch.tensor(placement, device=DEVICE).flatten()
        for name, bits, content in zip(self.layers, self._bits, contents, strict=True):
            expected = torch.full_like(bits, POISON)
            expected[:, ids] = content
            if not torch.equal(bits, expected):
                wrong = int((bits != expected).sum())
                raise RuntimeError(f"after a load, {wrong} elements of {name} are wrong")
