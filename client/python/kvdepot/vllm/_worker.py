from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from kvdepot import Client, Operation, Outcome
from kvdepot._startup import await_daemon, log
from kvdepot.vllm._forward_pass import ForwardPass
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob

_Id = TypeVar("_Id")


class Worker:
    """One rank's half of the connector. It starts transfers and polls them."""

    def __init__(self, connect: Callable[[], Client], timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        self._client: Client | None = connect()
        # None for a job that came while the engine was asleep.
        self._loads: dict[str, Operation | None] = {}
        self._pass_loads: dict[int, Operation | None] = {}
        self._stores: dict[int, Operation | None] = {}
        self.counts = Counter[str]()

    def attach(self) -> None:
        """After a sleep the tensors have new memory, which takes a new client to export."""
        if self._client is None:
            self._client = self._connect()
        await_daemon(self._client)

    def detach(self) -> None:
        """Cancels what is pending; the next polls report it."""
        if self._client is not None:
            self._client.close()
            self._client = None

    def start_loads(self, jobs: Iterable[LoadJob]) -> ForwardPass | None:
        """Returns the step's forward pass, if that has loads to wait for."""
        awaited = {}
        for job in jobs:
            if isinstance(job, PassLoadJob):
                load = self._pass_loads[job.id] = self._load(job, by_layer=True)
                if load:
                    awaited[job.id] = load
            else:
                self._loads[job.request_id] = self._load(job, by_layer=False)
        if self._client and awaited:
            return ForwardPass(awaited, self._client.groups, self._timeout)
        return None

    def start_stores(self, jobs: Iterable[StoreJob]) -> None:
        """Call it once the step's forward pass has been enqueued."""
        for job in jobs:
            self._stores[job.id] = None
            if self._client:
                self._stores[job.id] = self._client.store(
                    job.keys,
                    job.blocks,
                    first_chunk=job.first_chunk,
                    ends_request=job.ends_request,
                    timeout=self._timeout,
                )

    def cancel_loads(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if load := self._loads.get(request_id):
                load.cancel()

    def poll_loads(self) -> dict[str, bool]:
        """Whether each load that has ended since the last call succeeded."""
        return {
            request_id: self._count_load(f"request {request_id}", outcome)
            for request_id, outcome in _take_ended(self._loads).items()
        }

    def poll_pass_loads(self) -> list[int]:
        """The loads by layer that have ended since the last call, and so write no more."""
        ended = _take_ended(self._pass_loads)
        for outcome in ended.values():
            self._count_load("a hit by layer", outcome)
        return list(ended)

    def poll_stores(self) -> list[int]:
        """The stores that have ended since the last call, and so read their blocks no more."""
        ended = _take_ended(self._stores)
        for outcome in ended.values():
            self._count("stores", "stored_bytes", outcome)
        return list(ended)

    def _load(self, job: LoadJob, by_layer: bool) -> Operation | None:
        if self._client is None:
            return None
        return self._client.load(
            job.keys, job.blocks, lease=job.lease, by_layer=by_layer, timeout=self._timeout
        )

    def _count_load(self, what: str, outcome: Outcome | None) -> bool:
        if outcome and outcome.error and outcome.error.code != "CANCELLED":
            log.warning("kvdepot could not load %s: %s", what, outcome.error)
        return self._count("loads", "loaded_bytes", outcome)

    def _count(self, transfers: str, size: str, outcome: Outcome | None) -> bool:
        if outcome is None or outcome.error:
            self.counts[f"failed_{transfers}"] += 1
            return False
        self.counts.update(
            {transfers: 1, size: outcome.bytes, "shed_objects": outcome.shed_objects}
        )
        return True


def _take_ended(pending: dict[_Id, Operation | None]) -> dict[_Id, Outcome | None]:
    ended = [key for key, transfer in pending.items() if transfer is None or transfer.done()]
    return {key: transfer.wait() if (transfer := pending.pop(key)) else None for key in ended}
