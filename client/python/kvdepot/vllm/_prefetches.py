from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from kvdepot import Client
from kvdepot.vllm._daemons import Daemons

if TYPE_CHECKING:
    from vllm.v1.request import Request


class Prefetches:
    """vLLM looks a request up only when it could run. Until then, its hit can be brought up from a
    lower tier. Requests go in the order of arrival, and no more of them than `most_chunks` allows,
    so that a long queue does not evict what was fetched for its front.
    """

    def __init__(self, daemons: Daemons, most_chunks: int) -> None:
        self._daemons = daemons
        self._most_chunks = most_chunks
        self._waiting: dict[str, Request] = {}
        self._chunks: dict[str, int] = {}  # Of those that have been prefetched, and still wait.

    def add(self, request: Request) -> None:
        self._waiting[request.request_id] = request

    def remove(self, request_id: str) -> None:
        """For a request that is looked up, or has ended."""
        self._waiting.pop(request_id, None)
        self._chunks.pop(request_id, None)

    def send_next(self, keys_of: Callable[[Request], list[bytes]]) -> None:
        """One in each pass, since the keys of a long prompt take a millisecond to make."""
        daemon = self._daemons.client.daemon_info if self._waiting else None
        if not daemon or not daemon.has_lower_tiers:
            return
        if sum(self._chunks.values()) >= self._most_chunks:
            return
        request = self._waiting.pop(next(iter(self._waiting)))
        if keys := keys_of(request):
            self._chunks[request.request_id] = len(keys)
            self._daemons.hint(partial(Client.prefetch, keys=keys, salt=request.cache_salt or ""))
