import time
from collections import Counter
from dataclasses import dataclass, field

from kvdepot import Client, Hit, Lookup
from kvdepot._startup import log
from kvdepot.vllm._tracked import Tracked

# Seconds of one scheduler pass, for all its requests together. A lookup usually takes well under
# a millisecond, and is worth waiting for, since asking again delays its request by a whole step.
_WAITING_TIME = 0.0015
_STARTING_TIME = 0.002  # The waiting included.
# A request that waits for blocks looks up again after this many, so that its lease is still good.
_STALE = 5.0


@dataclass(frozen=True)
class Found:
    """A hit under the current keys, and its continuation under the former ones."""

    current: Hit
    former: Hit | None

    @property
    def chunks(self) -> int:
        return self.current.chunks + (self.former.chunks if self.former else 0)


@dataclass
class _Entry:
    question: tuple[Tracked, int, int]  # With the first chunk and the end.
    first_key: bytes
    since: float = field(default_factory=time.monotonic)
    lookups: list[tuple[Client, Lookup]] = field(default_factory=list)
    found: Found | None = None


class Lookups:
    """The lookups of waiting requests. Every lease is either taken or released."""

    def __init__(self, client: Client, former_client: Client | None) -> None:
        self._client = client
        self._former_client = former_client
        self._entries: dict[str, _Entry] = {}
        self._abandoned: list[tuple[Client, Lookup]] = []
        self._newest: Lookup | None = None
        self._spent = 0.0  # In this pass.
        self._last_error = ""
        self.counts = Counter[str]()

    def poll(self, tracked: Tracked, first: int, end: int) -> Found | None:
        """Starts a lookup unless the same one is at hand. None until it has been answered."""
        start = time.monotonic()
        entry = self._entries.get(tracked.id)
        if entry is None or entry.question != (tracked, first, end) or entry.since < start - _STALE:
            self.drop(tracked.id)
            if self._spent >= _STARTING_TIME and self._is_behind():
                return None
            entry = self._entries[tracked.id] = _Entry(
                (tracked, first, end), tracked.keys.at(first)
            )
        if entry.found is None:
            entry.found = self._advance(entry, start + _WAITING_TIME - self._spent)
            self._spent += time.monotonic() - start
        return entry.found

    def start_early(self, tracked: Tracked, first: int, end: int, most_chunks: int) -> None:
        """Starts a lookup that `poll` is likely to need soon, unless waiting requests have looked
        up too much already, or the same prefix; vLLM's own cache will then have that.
        """
        key = tracked.keys.at(first)
        others = self._entries.values()
        chunks = end - first + sum(each.question[2] - each.question[1] for each in others)
        if chunks <= most_chunks and all(each.first_key != key for each in others):
            entry = self._entries[tracked.id] = _Entry((tracked, first, end), key)
            self._start(entry, self._client, tracked.keys.between(first, end), deadline=0)

    def take(self, request_id: str) -> Found:
        """Hands over the leases of a hit that `poll` has returned."""
        found = self._entries.pop(request_id).found
        assert found is not None
        return found

    def drop(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            self._abandoned += [each for each in entry.lookups if not self._release(*each)]

    def end_pass(self) -> None:
        self._spent = 0.0
        self._abandoned = [each for each in self._abandoned if not self._release(*each)]

    def _advance(self, entry: _Entry, deadline: float) -> Found | None:
        tracked, first, end = entry.question
        if not entry.lookups:
            self._start(entry, self._client, tracked.keys.between(first, end), deadline)
        if not entry.lookups[0][1].done():
            return None
        hit = entry.lookups[0][1].wait()
        rest = first + hit.chunks
        if len(entry.lookups) == 1:
            if not self._former_client or tracked.former_keys is None or rest == end or hit.error:
                return Found(hit, None)
            self._start(
                entry, self._former_client, tracked.former_keys.between(rest, end), deadline
            )
        second = entry.lookups[1][1]
        return Found(hit, second.wait()) if second.done() else None

    def _start(self, entry: _Entry, client: Client, keys: list[bytes], deadline: float) -> None:
        was_behind = self._is_behind()
        self._newest = client.lookup(keys, second_try=bool(entry.lookups))
        entry.lookups.append((client, self._newest))
        if not was_behind:
            self._newest.done(timeout=max(deadline - time.monotonic(), 0))

    def _is_behind(self) -> bool:
        """Whether the daemon has yet to answer the last lookup."""
        return self._newest is not None and not self._newest.done()

    def _release(self, client: Client, lookup: Lookup) -> bool:
        """Gives up what a lookup has found. False if it has not ended yet."""
        if not lookup.done():
            return False
        hit = lookup.wait()
        client.release(hit.lease)
        if hit.error:
            self.counts["failed_lookups"] += 1
            if hit.error.message != self._last_error:
                log.warning("kvdepot's lookups are failing: %s", hit.error)
        self._last_error = hit.error.message if hit.error else ""
        return True
