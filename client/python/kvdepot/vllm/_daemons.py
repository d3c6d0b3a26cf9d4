"""The daemons of one engine as its scheduler sees them: its own, and one on each other machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kvdepot import Client, Hit, Lookup
from kvdepot.connector.hints import SentHints
from kvdepot.connector.lookups import longest_common
from kvdepot.connector.statistics import Statistics
from kvdepot.vllm._remote import RemoteRanks


@dataclass(frozen=True)
class EngineHit(Hit):
    """What every rank can load. `lease` is for the ranks of the scheduler's own daemon."""

    remote_leases: Mapping[int, int] = field(default_factory=dict)  # By rank.


class EngineLookup:
    """One lookup on the scheduler's own daemon, and one by each rank that is on another."""

    def __init__(
        self, local: Lookup, remote: RemoteRanks, look_up: Callable[[Client], Lookup], ranks: int
    ) -> None:
        self._local = local
        self._remote = remote
        self._look_up = look_up
        self._ranks = ranks
        # They are asked even if it misses here, or their daemons' eviction would see only the hits.
        self._question = remote.ask(look_up)
        self._hit: EngineHit | None = None

    def done(self, timeout: float = 0.0) -> bool:
        """Waits only for the scheduler's own daemon."""
        if self._hit is None and self._local.done(timeout):
            self._hit = self._agree(self._local.wait())
        return self._hit is not None

    def wait(self) -> EngineHit:
        """Requires that it is done."""
        assert self._hit is not None
        return self._hit

    def _agree(self, local: Hit) -> EngineHit | None:
        if not local.error and list(local.remote_ranks) != list(self._question.ranks):
            self._remote.abandon(self._question)
            self._remote.ranks = local.remote_ranks
            self._question = self._remote.ask(self._look_up)
        has_local_ranks = len(local.remote_ranks) < self._ranks
        if not local.remote_ranks or (has_local_ranks and local.chunks == 0):
            self._remote.abandon(self._question)
            return EngineHit(**vars(local))
        if not self._question.is_answered():
            return None

        answers = self._question.answers
        hits = [*answers.values(), local] if has_local_ranks else [*answers.values()]
        return EngineHit(
            chunks=longest_common(hits),
            lease=local.lease,
            error=next((hit.error for hit in hits if hit.error), None),
            shared_chunks=min(hit.shared_chunks for hit in hits),
            disk_chunks=max(hit.disk_chunks for hit in hits),
            cluster_chunks=max(hit.cluster_chunks for hit in hits),
            remote_ranks=local.remote_ranks,
            remote_leases={rank: hit.lease for rank, hit in answers.items()},
        )


class Daemons:
    """The scheduler's own daemon tells which ranks are remote: those that it has never seen."""

    def __init__(self, client: Client, statistics: Statistics, ranks: int = 1) -> None:
        """Without `ranks`, all of them must be on the client's daemon."""
        self.client = client
        self.remote = RemoteRanks()
        self.hints = SentHints(statistics)
        self._statistics = statistics
        self._ranks = ranks
        self._asked: Literal["all", "local"] = "local" if ranks > 1 else "all"
        self.remote.ranks = client.lookup([], ranks=self._asked).wait().remote_ranks

    def lookup(self, keys: Sequence[bytes], **options: Any) -> EngineLookup:
        """Takes the options of `Client.lookup`."""
        local = self.client.lookup(keys, ranks=self._asked, **options)
        look_up = partial(Client.lookup, keys=keys, ranks="own", **options)
        return EngineLookup(local, self.remote, look_up, self._ranks)

    def release(self, hit: EngineHit) -> None:
        """For a hit or a miss that is not loaded, or whose load has failed."""
        self.client.release(hit.lease)
        self.remote.release(hit.remote_leases)
        if not (hit.error and hit.remote_ranks):  # Such a rank has counted its own failure.
            self._statistics.call_ended("lookups", hit.error)

    def hint(self, send: Callable[[Client], Lookup]) -> None:
        """Gives a hint to every daemon. `send` must be picklable."""
        self.hints.add(send(self.client))
        self.remote.hint(send)
