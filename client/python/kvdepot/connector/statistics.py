"""What a connector counts, and the warnings that go with its failures."""

from collections import Counter
from typing import Literal

from kvdepot import Error, Outcome
from kvdepot.connector.startup import log

COUNTERS = {
    "loads": "Loads that succeeded, counted on each rank.",
    "loaded_bytes": "Bytes that those loads copied.",
    "failed_loads": "Loads that failed or were cancelled, counted on each rank.",
    "stores": "Stores that succeeded, counted on each rank.",
    "stored_bytes": "Bytes that those stores added to the cache.",
    "failed_stores": "Stores that failed or were cancelled, counted on each rank.",
    "shed_objects": "Objects that the daemon dropped under overload.",
    "failed_lookups": "Lookups that missed because the daemon or a rank was away.",
    "failed_hints": "Retain, release and prefetch hints that were malformed or were not applied.",
}
_BYTES = {"loads": "loaded_bytes", "stores": "stored_bytes"}


class Statistics:
    """One process's counters. A failure is also logged, unless it repeats the one before."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._last_errors: dict[str, str] = {}

    def call_ended(self, calls: str, error: Error | None) -> bool:
        """`calls` is "lookups", "hints", "loads" or "stores". Returns whether it succeeded."""
        if error is None:
            self._last_errors.pop(calls, None)
            return True
        self.counts[f"failed_{calls}"] += 1
        if error.code != "CANCELLED" and error.message != self._last_errors.get(calls):
            log.warning("kvdepot's %s are failing: %s", calls, error)
            self._last_errors[calls] = error.message
        return False

    def transfer_ended(self, transfers: Literal["loads", "stores"], outcome: Outcome) -> bool:
        """Returns whether it succeeded."""
        if not self.call_ended(transfers, outcome.error):
            return False
        self.counts.update(
            {transfers: 1, _BYTES[transfers]: outcome.bytes, "shed_objects": outcome.shed_objects}
        )
        return True

    def take(self) -> dict[str, int]:
        """What has been counted since the last call."""
        counts = dict(+self.counts)
        self.counts.clear()
        return counts
