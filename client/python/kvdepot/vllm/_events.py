"""Tells routers which of the prompts that this engine has seen its daemon holds.

vLLM asks a connector for events only in a step, but the daemon also evicts while the engine is
idle. So a thread asks the daemon about each known chunk in turn, and publishes what has changed.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_events import AllBlocksCleared, KVEventBatch

from kvdepot import Client
from kvdepot.connector.startup import log
from kvdepot.vllm._segments import Segment, Segments

if TYPE_CHECKING:
    from vllm.v1.request import Request

# A page takes well under a millisecond of the interpreter, which the scheduler needs too.
_PAGE_KEYS = 4096
_PAUSE_AFTER_PAGE = 0.05
_PAUSE_AFTER_ROUND = 0.2
_MOST_WAITING_REQUESTS = 16384


class Events:
    def __init__(self, publisher: Any, client: Client, segments: Segments, most_tokens: int):
        self._client = client
        self._segments = segments
        self._most_tokens = most_tokens
        # Requests with their scopes, and None where all that came before must be forgotten.
        self._news: deque[tuple[Request, bytes] | None] = deque()
        self._warnings: set[str] = set()

        # A reset of vLLM's own cache makes routers forget every medium, so all is sent again.
        self._lock = threading.Lock()
        self._were_cleared = False
        self._publish_batch = publisher.publish
        publisher.publish = self._publish_for_engine

        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvdepot-events", daemon=True)
        self._thread.start()

    def saw(self, request: Request, scope: bytes) -> None:
        """Call it again when the request has more tokens."""
        if len(self._news) < _MOST_WAITING_REQUESTS:
            self._news.append((request, scope))
        else:
            self._warn("leave out some requests, which come faster than they can be read")

    def forget_all(self) -> None:
        """For when nothing that was stored can hit in this engine any more."""
        self._news.append(None)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        try:
            while not self._closed.wait(_PAUSE_AFTER_ROUND):
                self._read_news()
                for page in self._pages():
                    self._update(page)
                    if self._closed.wait(_PAUSE_AFTER_PAGE):
                        return
                    self._read_news()
        except Exception:
            # vLLM shuts its publisher down just before the connector.
            if not self._closed.wait(10):
                log.exception("kvdepot has stopped publishing KV events")

    def _read_news(self) -> None:
        segments = self._segments
        for _ in range(len(self._news)):
            if news := self._news.popleft():
                segments.add(*news)
            while segments.tokens > (self._most_tokens if news else 0):
                oldest = segments.pop_oldest()
                if news and oldest.published:
                    self._warn("leave out the oldest prompts; raise the setting event_tokens")
                self._publish(oldest.update(b""))

    def _pages(self) -> Iterator[list[Segment]]:
        page: list[Segment] = []
        keys = 0
        for segment in list(self._segments.by_first_key.values()):
            page.append(segment)
            keys += len(segment.keys)
            if keys >= _PAGE_KEYS:
                yield page
                page, keys = [], 0
        if page:
            yield page

    def _update(self, page: list[Segment]) -> None:
        known = self._segments.by_first_key
        page = [segment for segment in page if known.get(segment.keys[0]) is segment]
        keys: list[bytes] = []
        salts: list[str] = []
        for segment in page:
            keys += segment.keys
            salts += [segment.salt] * len(segment.keys)
        # Nothing hits while the daemon is away, and then there are no places.
        answer = self._client.locate(keys, salts=salts if any(salts) else ()).wait()
        if answer.error:
            self._warn(f"show nothing while the daemon cannot be asked: {answer.error}")

        events: list[Any] = []
        end = 0
        for segment in page:
            first, end = end, end + len(segment.keys)
            events += segment.update(answer.places[first:end])
        self._publish(events)

    def _publish(self, events: list[Any]) -> None:
        with self._lock:
            were_cleared, self._were_cleared = self._were_cleared, False
            if events and not were_cleared:
                self._publish_batch(KVEventBatch(ts=time.time(), events=events))
        if were_cleared:
            self._segments.forget_what_was_published()

    def _publish_for_engine(self, batch: KVEventBatch) -> None:
        with self._lock:
            self._were_cleared |= any(type(event) is AllBlocksCleared for event in batch.events)
            self._publish_batch(batch)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("kvdepot's KV events %s", text)
