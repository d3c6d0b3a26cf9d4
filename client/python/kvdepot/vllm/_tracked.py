"""What the scheduler's half knows of one request."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from kvdepot.connector.lookups import keys_in_scope, prompt_id_of
from kvdepot.connector.startup import log
from kvdepot.vllm._scopes import Scope

if TYPE_CHECKING:
    from vllm.v1.request import Request

UNLIMITED = sys.maxsize


class Keys:
    """One key for each chunk that vLLM has hashed so far. Each is made when it is first needed."""

    def __init__(self, request: Request, scope: bytes, hashes_per_chunk: int) -> None:
        self._request = request
        self._scope = scope
        self._step = hashes_per_chunk
        self._first = 0  # The chunk of the first key that has been made.
        self._made: list[bytes] = []

    def __len__(self) -> int:
        return len(self._request.block_hashes) // self._step

    def at(self, chunk: int) -> bytes:
        return self._make(chunk, chunk + 1)[0]

    def between(self, first: int, end: int) -> list[bytes]:
        if not self._made:
            self._first = first
        if first < self._first:
            self._made[:0] = self._make(first, self._first)
            self._first = first
        self._made += self._make(self._first + len(self._made), end)
        return self._made[first - self._first : end - self._first]

    def _make(self, first: int, end: int) -> list[bytes]:
        """vLLM's hashes are chained, so the last of each chunk stands for the whole prefix."""
        step = self._step
        hashes = self._request.block_hashes[(first + 1) * step - 1 : end * step : step]
        return keys_in_scope(self._scope, hashes)


class Tracked:
    def __init__(self, request: Request, scope: Scope, hashes_per_chunk: int) -> None:
        self.request = request
        self.id = request.request_id
        self.scope = scope
        self.salt = request.cache_salt or ""
        self.keys = Keys(request, scope.current, hashes_per_chunk)
        self.former_keys = Keys(request, scope.former, hashes_per_chunk) if scope.former else None
        self.max_load_tokens = _limit_of(request, "max_load_tokens")
        self.max_store_tokens = _limit_of(request, "max_offload_tokens")

        self.local_tokens = 0  # What vLLM's own cache had, at the last lookup.
        self.daemon_is_away = False  # Then its stores would only hold blocks until they had failed.
        self.stored_chunks = 0  # The leading chunks that need no store.
        self.due_tokens = 0  # There is nothing to store until this many have been computed.
        self.hit_sources: dict[str, int] = {}  # The tokens of its load, by tier.

    def prompt_id(self) -> bytes:
        lora = self.request.lora_request
        return prompt_id_of(self.request.all_token_ids, self.salt, lora.lora_name if lora else None)


def _limit_of(request: Request, name: str) -> int:
    """Reads it as vLLM's own offloader does."""
    limit = (request.kv_transfer_params or {}).get(name)
    if type(limit) is int and limit >= 0:
        return limit
    if limit is not None:
        log.warning("kvdepot ignores %s=%.50r; give a whole number of at least 0", name, limit)
    return UNLIMITED
