"""Chooses the sliding-window blocks to store, which are only those that a later request resumes on.

A resume point is a chunk boundary for which the window before it is stored. They are the points at
which vLLM's own prefix cache keeps a window, and the end of the answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvdepot.vllm._groups import Group
from kvdepot.vllm._layout import NULL_BLOCK
from kvdepot.vllm._tracked import Tracked

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

Tables = Sequence[Sequence["KVCacheBlock"]]  # One for each of vLLM's groups.

# A later prompt often differs in its last tokens, which are a question. So it may resume anywhere
# in this many, or in the last window if that is shorter.
_QUESTION_TOKENS = 256


@dataclass
class Step:
    """One request in the step that is being scheduled."""

    tables: Tables
    computed_tokens: int  # Before the step.


@dataclass
class _Request:
    last_point: int
    # By group index and chunk. vLLM frees a block once it has left the window, which may be before
    # the next resume point is known, so the last chunks are held here.
    held: dict[tuple[int, int], list[KVCacheBlock]] = field(default_factory=dict)


class Windows:
    def __init__(
        self, groups: Sequence[Group], chunk_tokens: int, pool: BlockPool, interval: int | None
    ) -> None:
        """`interval` is vLLM's --prefix-cache-retention-interval."""
        self._chunk = chunk_tokens
        self._pool = pool
        self._groups = [group for group in groups if group.window_tokens]
        self._requests: dict[str, _Request] = {}
        shortest = min((group.window_tokens or 0 for group in self._groups), default=0)
        self._question_chunks = max(min(_QUESTION_TOKENS, shortest) // chunk_tokens, 1)
        # Windows that touch each other make every boundary between them a resume point.
        closest = max(shortest // chunk_tokens, 1) * chunk_tokens
        self._interval = 0 if interval == 0 else max(interval or 0, closest)

    def begin(self, tracked: Tracked) -> None:
        """For a request that is admitted. The window for its stored chunks is stored too."""
        self.forget(tracked.id)
        if self._groups:
            self._requests[tracked.id] = _Request(last_point=tracked.stored_chunks)

    def forget(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            for blocks in request.held.values():
                self._pool.free_blocks(blocks)

    def forget_all(self) -> None:
        for request_id in list(self._requests):
            self.forget(request_id)

    def last_point(self, tracked: Tracked) -> int | None:
        """None if the model has no windows, or the request has been forgotten."""
        request = self._requests.get(tracked.id)
        return request.last_point if request else None

    def points(self, tracked: Tracked, first: int, end: int) -> list[int]:
        """The resume points after `first` chunks, up to `end`, in order."""
        if tracked.id not in self._requests:
            return []
        request = tracked.request
        last = min(request.num_prompt_tokens, tracked.max_store_tokens) // self._chunk
        # The same prompt may have to resume a chunk before its end, to compute its last token.
        points = {last, last - 1, last - self._question_chunks}
        points.add(request.shared_prefix_boundary // self._chunk)
        if self._interval:
            start = first * self._chunk // self._interval * self._interval
            tokens = range(start, (end + 1) * self._chunk, self._interval)
            points.update(each // self._chunk for each in tokens)
        return sorted(point for point in points if first < point <= end)

    def take(
        self, tracked: Tracked, point: int, step: Step | None
    ) -> dict[int, tuple[int, list[int]]]:
        """Makes this the last resume point. For each window group's index, returns the first chunk
        that the point needs and the one before it did not, and the block ids from there on.
        """
        request = self._requests[tracked.id]
        taken = {}
        for group in self._groups:
            first = max(point - group.reach(self._chunk), request.last_point)
            ids = []
            for chunk in range(first, point):
                blocks = self._blocks(request, group, chunk, step)
                ids += [block.block_id for block in blocks] or [NULL_BLOCK] * self._size(group)
            taken[group.index] = first, ids
        request.last_point = point
        return taken

    def hold(self, tracked: Tracked, step: Step, computed_chunks: int) -> None:
        """Holds what the next resume point may need, and lets go of the rest."""
        request = self._requests.get(tracked.id)
        if request is None:
            return
        held = {}
        for group in self._groups:
            first = max(tracked.stored_chunks - group.reach(self._chunk), request.last_point)
            for chunk in range(first, computed_chunks):
                blocks = request.held.pop((group.index, chunk), None)
                if blocks is None:
                    blocks = self._blocks(request, group, chunk, step)
                    self._pool.touch(blocks)
                held[group.index, chunk] = blocks
        for blocks in request.held.values():
            self._pool.free_blocks(blocks)
        request.held = held

    def _size(self, group: Group) -> int:
        return group.stored_blocks(self._chunk)

    def _blocks(
        self, request: _Request, group: Group, chunk: int, step: Step | None
    ) -> list[KVCacheBlock]:
        """The blocks of a chunk's object, or none if some are gone."""
        if (group.index, chunk) in request.held or step is None:
            return request.held.get((group.index, chunk), [])
        end = (chunk + 1) * self._chunk // group.block_tokens
        blocks = list(step.tables[group.index][end - self._size(group) : end])
        present = [block for block in blocks if not block.is_null]
        if present and (chunk + 1) * self._chunk > step.computed_tokens:
            # A block that vLLM freed before the chunk's end is read by no request that resumes
            # there or later, and no load writes it. Any other block can fill its place.
            present[:0] = present[:1] * (len(blocks) - len(present))
        return present if len(present) == self._size(group) else []
