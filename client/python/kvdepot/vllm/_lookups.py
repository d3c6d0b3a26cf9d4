import time
from dataclasses import dataclass, field

from kvdepot.connector.lookups import UnusedLookups
from kvdepot.vllm._daemons import Daemons, EngineHit, EngineLookup
from kvdepot.vllm._prefill_rates import PrefillRates
from kvdepot.vllm._tracked import Tracked

# Seconds of one scheduler pass, for all its requests together. A lookup usually takes well under
# a millisecond, and is worth waiting for, since asking again delays its request by a whole step.
_WAITING_TIME = 0.0015
_STARTING_TIME = 0.002  # For starting lookups, with that waiting.
# A request that waits for blocks looks up again after this many, so that its lease is still good.
_STALE = 5.0


@dataclass(frozen=True)
class Found:
    """A hit under the current keys, and its continuation under the former ones."""

    current: EngineHit
    former: EngineHit | None

    @property
    def chunks(self) -> int:
        return self.current.chunks + (self.former.chunks if self.former else 0)

    def sources(self, tokens: int, chunk_tokens: int) -> dict[str, int]:
        """Divides the tokens that are loaded among the tiers, by their names in CacheHitSource."""
        hits = [self.current, self.former] if self.former else [self.current]
        disk = min(sum(hit.disk_chunks for hit in hits) * chunk_tokens, tokens)
        cluster = min(sum(hit.cluster_chunks for hit in hits) * chunk_tokens, tokens - disk)
        sources = {"HOST": tokens - disk - cluster, "DISK": disk, "EXTERNAL_UNSPECIFIED": cluster}
        return {source: count for source, count in sources.items() if count}


@dataclass
class _Entry:
    question: tuple[Tracked, int, int]  # With the first chunk and the end.
    first_key: bytes
    pending_at: float = field(default_factory=time.monotonic)  # When it was last unanswered.
    lookups: list[tuple[Daemons, EngineLookup]] = field(default_factory=list)
    found: Found | None = None

    def is_stale(self, now: float) -> bool:
        if self.found is None and not self.lookups[-1][1].done():
            self.pending_at = now  # A fetch from a lower tier may take longer than that.
        return self.pending_at < now - _STALE


class Lookups:
    """The lookups of waiting requests. Every lease is either taken or released."""

    def __init__(
        self, daemons: Daemons, former: Daemons | None, prefill_rates: PrefillRates
    ) -> None:
        self._daemons = daemons
        self._former = former
        self._entries: dict[str, _Entry] = {}
        self._unused = UnusedLookups[EngineHit]()
        self._newest: EngineLookup | None = None
        self._spent = 0.0  # In this pass.
        self._prefill_rates = prefill_rates

    def poll(self, tracked: Tracked, first: int, end: int) -> Found | None:
        """Starts a lookup unless the same one is at hand. None until it has been answered."""
        start = time.monotonic()
        entry = self._entries.get(tracked.id)
        if entry is None or entry.question != (tracked, first, end) or entry.is_stale(start):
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
            self._start(entry, self._daemons, tracked.keys.between(first, end), deadline=0)

    def tell_of_own_hit(self, tracked: Tracked, chunks: int) -> None:
        """For a request that needs no lookup, so that the daemon can still explain and pin it."""
        lookup = self._daemons.lookup(
            [], request_id=tracked.id, first_chunk=chunks, parent_key=tracked.keys.at(chunks - 1)
        )
        self._unused.add(lookup, self._daemons.release)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def take(self, request_id: str) -> Found:
        """Hands over the leases of a hit that `poll` has returned."""
        found = self._entries.pop(request_id).found
        assert found is not None
        return found

    def drop(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            for daemons, lookup in entry.lookups:
                self._unused.add(lookup, daemons.release)

    def has_unused(self) -> bool:
        return len(self._unused) > 0

    def end_pass(self) -> None:
        self._spent = 0.0
        self._unused.poll()

    def _advance(self, entry: _Entry, deadline: float) -> Found | None:
        tracked, first, end = entry.question
        if not entry.lookups:
            self._start(entry, self._daemons, tracked.keys.between(first, end), deadline)
        if not entry.lookups[0][1].done():
            return None
        hit = entry.lookups[0][1].wait()
        rest = first + hit.chunks
        if len(entry.lookups) == 1:
            is_final = rest == end or hit.error or hit.remote_ranks
            if is_final or not self._former or tracked.former_keys is None:
                return Found(hit, None)
            self._start(entry, self._former, tracked.former_keys.between(rest, end), deadline)
        second = entry.lookups[1][1]
        return Found(hit, second.wait()) if second.done() else None

    def _start(self, entry: _Entry, daemons: Daemons, keys: list[bytes], deadline: float) -> None:
        was_behind = self._is_behind()
        (tracked, _, end), second_try = entry.question, bool(entry.lookups)
        first, tokens = end - len(keys), len(keys) * daemons.client.chunk_tokens
        self._newest = daemons.lookup(
            keys,
            second_try=second_try,
            prefill_tokens_per_second=self._prefill_rates.tokens_per_second(
                tokens, tracked.request
            ),
            session="" if second_try else tracked.request.session_id or "",
            prefills=self._prefill_rates.prefills(),
            salt=tracked.salt,
            request_id=tracked.id,
            first_chunk=first,
            prompt_id=b"" if first or second_try else tracked.prompt_id(),
        )
        entry.lookups.append((daemons, self._newest))
        if not was_behind:
            self._newest.done(timeout=max(deadline - time.monotonic(), 0))

    def _is_behind(self) -> bool:
        """Whether the daemon has yet to answer the last lookup."""
        return self._newest is not None and not self._newest.done()
