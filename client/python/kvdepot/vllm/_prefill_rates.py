from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.request import Request

# The tokens to compute and the length of the prompt, each as a power of two. A token costs more in
# a short prefill, which does not fill a step, and behind a long context.
_Size = tuple[int, int]
_NEW_WEIGHT = 0.25


class PrefillRates:
    """Measures how long this engine takes from a request's first step to its first token."""

    def __init__(self) -> None:
        self._waiting: dict[str, Request] = {}
        self._prefilling: dict[str, tuple[Request, int, float]] = {}  # With tokens and start.
        self._seconds_per_token: dict[_Size, float] = {}

    def arrived(self, request: Request) -> None:
        self._waiting[request.request_id] = request

    def scheduled(self, tokens_by_request: Mapping[str, int]) -> None:
        """Once in each pass."""
        for request, _, _ in list(self._prefilling.values()):
            if request.num_output_tokens:
                self.finished(request)
        for request_id in self._waiting.keys() & tokens_by_request.keys():
            request = self._waiting.pop(request_id)
            tokens = request.num_tokens - request.num_computed_tokens
            self._prefilling[request_id] = request, tokens, time.monotonic()

    def finished(self, request: Request) -> None:
        self._waiting.pop(request.request_id, None)
        _, tokens, start = self._prefilling.pop(request.request_id, (request, 0, 0))
        if tokens > 0 and request.num_output_tokens:
            size, seconds = _size(tokens, request), (time.monotonic() - start) / tokens
            before = self._seconds_per_token.get(size, seconds)
            self._seconds_per_token[size] = before + _NEW_WEIGHT * (seconds - before)

    def tokens_per_second(self, tokens: int, request: Request) -> float:
        """What a request would get that has to compute so many; 0 if none like it has been seen."""
        own = _size(tokens, request)
        alike = [
            (abs(size[0] - own[0]) + abs(size[1] - own[1]), seconds)
            for size, seconds in self._seconds_per_token.items()
            if size[0] >= own[0] - 2 and size[1] >= own[1] - 2
        ]
        return 1 / min(alike)[1] if alike else 0.0

    def prefills(self) -> int:
        """The requests that wait for a first token, and so share the engine. Under load, even a
        slow fetch is worth waiting for.
        """
        return max(len(self._waiting) + len(self._prefilling), 1)


def _size(tokens: int, request: Request) -> _Size:
    return tokens.bit_length(), request.num_prompt_tokens.bit_length()
