import time
from collections import Counter
from dataclasses import dataclass

from kvdepot import Client, Hit, Lookup
from kvdepot._startup import log

# Seconds. A lookup usually takes less, and asking again would delay its request by a whole step.
_PATIENCE = 0.002
# A request that waits for blocks looks up again after this many, so that its lease is still good.
_STALE = 5.0


@dataclass(frozen=True)
class _Entry:
    lookup: Lookup
    keys: list[bytes]
    since: float


class Lookups:
    """The lookups of waiting requests. Every lease is either taken or released."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._entries: dict[str, _Entry] = {}
        self._abandoned: list[Lookup] = []
        self._last_error = ""
        self.counts = Counter[str]()

    def poll(self, request_id: str, keys: list[bytes]) -> Hit | None:
        """Starts a lookup unless the same one is at hand. None until it has been answered."""
        entry = self._entries.get(request_id)
        if entry is None or entry.keys != keys or entry.since < time.monotonic() - _STALE:
            self.drop(request_id)
            entry = _Entry(self._client.lookup(keys), keys, time.monotonic())
            self._entries[request_id] = entry
            entry.lookup.done(timeout=_PATIENCE)
        return entry.lookup.wait() if entry.lookup.done() else None

    def take(self, request_id: str) -> Hit:
        """Hands over the lease of a hit that `poll` has returned."""
        return self._entries.pop(request_id).lookup.wait()

    def drop(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            self._abandoned.append(entry.lookup)
            self.sweep()

    def sweep(self) -> None:
        """Releases what dropped lookups have found since."""
        for lookup in [each for each in self._abandoned if each.done()]:
            self._abandoned.remove(lookup)
            hit = lookup.wait()
            self._client.release(hit.lease)
            if hit.error:
                self.counts["failed_lookups"] += 1
                if hit.error.message != self._last_error:
                    log.warning("kvdepot's lookups are failing: %s", hit.error)
            self._last_error = hit.error.message if hit.error else ""
