"""The prompts that an engine has seen, kept so that KV events can name their tokens."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvdepot.vllm import _releases
from kvdepot.vllm._tracked import Keys

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

    from kvdepot.vllm._groups import Group

_MEDIA = {1: "CPU", 2: "STORAGE"}  # By the bits of Hit.places.
_TOKENS_FOR_A_SEGMENT = 100  # A segment takes about as much memory as this many tokens.


@dataclass(eq=False, slots=True)
class Segment:
    """Consecutive chunks that one request was the first to have."""

    parent: Segment | None
    parent_chunks: int  # How many of the parent's come before it.
    keys: list[bytes]
    salt: str
    tokens: array[int]
    hashes: list[Any]  # vLLM's: that of the block before it, and then one for each block.
    fields_by_block: dict[str, list[Any]]  # These two are more arguments of BlockStored.
    fields: dict[str, Any]
    # Where prompts part in the middle of a chunk, several chunks start with the same blocks. So for
    # these chunks, all segments count together how many hold each block in each medium.
    holders: Counter[tuple[Any, str]]
    branch_chunks: set[int] = field(default_factory=lambda: {0})
    published: bytes = b""  # The places of its leading chunks, as routers have been told.

    def branch_at(self, chunk: int) -> None:
        """For when another segment has begun in place of this chunk."""
        if chunk not in self.branch_chunks and chunk < len(self.published):
            for bit, medium in _MEDIA.items():
                if self.published[chunk] & bit:
                    self._count(chunk, medium, 1)
        self.branch_chunks.add(chunk)

    def update(self, places: bytes) -> list[BlockStored | BlockRemoved]:
        """Returns what routers must hear. A chunk counts only if all before it do, so update the
        parent first.
        """
        if self.parent and len(self.parent.published) < self.parent_chunks:
            places = b""
        places = places.partition(b"\0")[0]
        if places == self.published:
            return []
        chunks = len(self.keys)
        before, after = self.published.ljust(chunks, b"\0"), places.ljust(chunks, b"\0")
        self.published = places

        stored: list[BlockStored] = []
        removed: list[BlockRemoved] = []
        end = 0
        branches = (i if i in self.branch_chunks else None for i in range(chunks))
        for (old, new, branch), run in groupby(zip(before, after, branches, strict=True)):
            first, end = end, end + len(list(run))
            for bit, medium in _MEDIA.items():
                if not (old ^ new) & bit:
                    continue
                shared = (
                    0 if branch is None else self._count(branch, medium, 1 if new & bit else -1)
                )
                blocks = self._blocks_of(first, end)[shared:]
                if blocks and new & bit:
                    stored.append(self._stored(blocks.start, blocks.stop, medium))
                elif blocks:
                    hashes = self.hashes[blocks.start + 1 : blocks.stop + 1]
                    removed.append(BlockRemoved(hashes, medium, self.fields["group_idx"]))
        # A router may forget a block that is in no medium for a moment.
        return [*stored, *reversed(removed)]

    def _blocks_of(self, first_chunk: int, end_chunk: int) -> range:
        each = (len(self.hashes) - 1) // len(self.keys)
        return range(first_chunk * each, end_chunk * each)

    def _count(self, chunk: int, medium: str, change: int) -> int:
        """Returns how many of the chunk's leading blocks another chunk holds too."""
        shared = 0
        for block in self._blocks_of(chunk, chunk + 1):
            name = self.hashes[block + 1], medium
            before = self.holders.pop(name, 0)
            if after := before + change:
                self.holders[name] = after
            shared += min(before, after) > 0
        return shared

    def _stored(self, first: int, end: int, medium: str) -> BlockStored:
        size = self.fields["block_size"]
        return BlockStored(
            block_hashes=self.hashes[first + 1 : end + 1],
            parent_block_hash=self.hashes[first],
            token_ids=self.tokens[first * size : end * size].tolist(),
            medium=medium,
            **self.fields,
            **{name: values[first:end] for name, values in self.fields_by_block.items()},
        )


class Segments:
    """A tree of them, which holds each chunk once."""

    def __init__(self, manager: KVCacheManager, group: Group, chunk_tokens: int) -> None:
        self._pool = manager.block_pool
        self._block_tokens, self._chunk_tokens = group.block_tokens, chunk_tokens
        kind, window = manager.kv_cache_event_metadata[group.index]
        self._fields = {
            "block_size": group.block_tokens,
            "group_idx": group.index,
            "kv_cache_spec_kind": kind,
            "kv_cache_spec_sliding_window": window,
        }
        self.by_first_key: dict[bytes, Segment] = {}  # A parent comes before its children.
        self._by_last_use = OrderedDict[Segment, None]()  # A parent comes after its children.
        self._holders = Counter[tuple[Any, str]]()
        self.tokens = 0  # With an allowance for each segment.

    def add(self, request: Request, scope: bytes) -> None:
        keys = Keys(request, scope, self._chunk_tokens // self._pool.hash_block_size)
        end = len(keys)
        path: list[Segment] = []
        first = shared = 0
        while first < end and (segment := self.by_first_key.get(keys.at(first))):
            shared = _shared_chunks(segment, keys, first, end)
            first += shared
            path.append(segment)
        if first < end:
            lora = request.lora_request
            start, stop = first * self._chunk_tokens, end * self._chunk_tokens
            segment = Segment(
                parent=path[-1] if path else None,
                parent_chunks=shared,
                keys=keys.between(first, end),
                salt=request.cache_salt or "",
                tokens=array("I", request.all_token_ids[start:stop]),
                hashes=self._hashes_of(request, start, stop),
                fields_by_block=_releases.event_fields_by_block(
                    self._pool, request, range(start, stop, self._block_tokens)
                ),
                fields=self._fields
                | {"lora_id": lora and lora.adapter_id, "lora_name": lora and lora.name},
                holders=self._holders,
            )
            if path:
                path[-1].branch_at(shared)
            self.by_first_key[segment.keys[0]] = segment
            self.tokens += len(segment.tokens) + _TOKENS_FOR_A_SEGMENT
            path.append(segment)
        for segment in reversed(path):
            self._by_last_use[segment] = None
            self._by_last_use.move_to_end(segment)

    def forget_what_was_published(self) -> None:
        self._holders.clear()
        for segment in self.by_first_key.values():
            segment.published = b""

    def pop_oldest(self) -> Segment:
        """It has no children."""
        segment, _ = self._by_last_use.popitem(last=False)
        del self.by_first_key[segment.keys[0]]
        self.tokens -= len(segment.tokens) + _TOKENS_FOR_A_SEGMENT
        return segment

    def _hashes_of(self, request: Request, start: int, stop: int) -> list[Any]:
        hashes, hashed = request.block_hashes, self._pool.hash_block_size
        return [
            maybe_convert_block_hash(hashes[end // hashed - 1]) if end else None
            for end in range(start, stop + 1, self._block_tokens)
        ]


def _shared_chunks(segment: Segment, keys: Keys, first: int, end: int) -> int:
    """Keys are chained, so all that follow a difference differ too."""
    chunks = range(min(len(segment.keys), end - first))
    return bisect_left(chunks, True, key=lambda i: segment.keys[i] != keys.at(first + i))
