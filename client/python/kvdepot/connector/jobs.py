from typing import Generic, Literal, TypeVar

from kvdepot import Error, Operation
from kvdepot.connector.statistics import Statistics

_Id = TypeVar("_Id")


class Jobs(Generic[_Id]):
    """One rank's loads, or its stores, that are under way. A job has one transfer or several."""

    def __init__(self, kind: Literal["loads", "stores"], statistics: Statistics) -> None:
        self._kind = kind
        self._statistics = statistics
        self._transfers: dict[_Id, list[Operation | None]] = {}

    def __len__(self) -> int:
        return len(self._transfers)

    def add(self, job: _Id, transfer: Operation | None) -> None:
        """None stands for a transfer that could not start, as when the engine is asleep."""
        self._transfers.setdefault(job, []).append(transfer)

    def cancel(self, job: _Id) -> None:
        """It uses its blocks until `take_ended` has reported it. An unknown job is ignored."""
        for transfer in filter(None, self._transfers.get(job, ())):
            transfer.cancel()

    def take_ended(self) -> dict[_Id, bool]:
        """For each job that has ended since the last call, whether all its transfers succeeded."""
        ended = [
            job
            for job, transfers in self._transfers.items()
            if all(each is None or each.done() for each in transfers)
        ]
        return {job: all(list(map(self._count, self._transfers.pop(job)))) for job in ended}

    def end_all(self) -> None:
        """Cancels every job, and forgets them once none uses its blocks any more."""
        for job in self._transfers:
            self.cancel(job)
        for transfers in self._transfers.values():
            for transfer in filter(None, transfers):
                transfer.wait()
        self.take_ended()

    def _count(self, transfer: Operation | None) -> bool:
        if transfer is None:
            return self._statistics.call_ended(self._kind, Error("CANCELLED", "it never started"))
        return self._statistics.transfer_ended(self._kind, transfer.wait())
