"""The size of a prompt's KV, and of its pages."""

from dataclasses import dataclass

GIB = 2**30
BLOCK_TOKENS = 16
HEAD_SIZE = 128
ELEMENT_BYTES = 2
CHUNK_TOKENS = 256  # LMCache stores only whole chunks, and this is its default.


@dataclass(frozen=True)
class Shape:
    heads: int
    tokens: int
    layers: int

    @property
    def blocks(self) -> int:
        return self.tokens // BLOCK_TOKENS

    @property
    def page_bytes(self) -> int:
        """One block's keys, or its values, in one layer."""
        return BLOCK_TOKENS * self.heads * HEAD_SIZE * ELEMENT_BYTES

    @property
    def prompt_bytes(self) -> int:
        return 2 * self.layers * self.blocks * self.page_bytes

    @property
    def prompts(self) -> int:
        """In one round: as many as `kvdepot-bench transfer` takes."""
        return min(max(GIB // self.prompt_bytes, 2), 8)


def default_tokens(heads: int, layers: int) -> int:
    """As many as fit in 1 GiB."""
    chunks = GIB // Shape(heads, CHUNK_TOKENS, layers).prompt_bytes
    return max(chunks, 1) * CHUNK_TOKENS


def pool_gib(shapes: list[Shape]) -> int:
    """Holds any round with a third to spare, so that no server starts to evict."""
    largest = max(shape.prompts * shape.prompt_bytes for shape in shapes)
    return -(-largest * 3 // (2 * GIB))
