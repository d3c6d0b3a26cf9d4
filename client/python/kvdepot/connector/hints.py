from kvdepot import Lookup
from kvdepot.connector.statistics import Statistics


class SentHints:
    """Nobody waits for a hint, so this counts and logs those that fail."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._pending: list[Lookup] = []

    def add(self, hint: Lookup) -> None:
        self._pending.append(hint)

    def poll(self) -> None:
        pending, self._pending = self._pending, []
        for hint in pending:
            if hint.done():
                self._statistics.call_ended("hints", hint.wait().error)
            else:
                self._pending.append(hint)
