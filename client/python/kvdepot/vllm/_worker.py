from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from kvdepot import Client, Operation, Outcome
from kvdepot._startup import await_daemon, log
from kvdepot.vllm._forward_pass import ForwardPass
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob

_Id = TypeVar("_Id")
# The transfers of each job. One is None if its job came while the engine was asleep.
_Pending = dict[_Id, list[Operation | None]]

# The daemon sheds stores beyond twice as many, so further ones wait here, with their blocks held.
_MOST_STORES = 1024


class Worker:
    """One rank's half of the connector. It starts transfers and polls them."""

    def __init__(
        self,
        connect: Callable[[], Client],
        timeout: float,
        connect_former: Callable[[Client], Client | None] = lambda _: None,
    ) -> None:
        self._connect = connect
        self._connect_former = connect_former
        self._timeout = timeout
        self._client: Client | None = connect()
        self._former_client: Client | None = None
        self._loads: _Pending[str] = {}
        self._pass_loads: _Pending[int] = {}
        self._stores: _Pending[int] = {}
        self._waiting_stores: deque[StoreJob] = deque()
        self.counts = Counter[str]()

    def attach(self) -> None:
        """After a sleep the tensors have new memory, which takes a new client to export."""
        if self._client is None:
            self._client = self._connect()
        await_daemon(self._client)
        self._former_client = self._former_client or self._connect_former(self._client)
        if self._former_client and self._former_client is not self._client:
            await_daemon(self._former_client)

    def detach(self) -> None:
        """Cancels what is pending; the next polls report it."""
        for client in filter(None, (self._client, self._former_client)):
            client.close()
        self._client = self._former_client = None
        self.start_stores([])

    def start_loads(self, jobs: Iterable[LoadJob]) -> ForwardPass | None:
        """Returns the step's forward pass, if that has loads to wait for."""
        awaited = {}
        for job in jobs:
            if isinstance(job, PassLoadJob):
                load = self._load(job, by_layer=True)
                self._pass_loads[job.id] = [load]
                if load:
                    awaited[job.id] = load
            else:
                self._loads.setdefault(job.request_id, []).append(self._load(job, by_layer=False))
        if self._client and awaited:
            return ForwardPass(awaited, self._client.groups, self._timeout)
        return None

    def start_stores(self, jobs: Iterable[StoreJob]) -> None:
        """Call it once the step's forward pass has been enqueued."""
        self._waiting_stores += jobs
        while self._waiting_stores and (len(self._stores) < _MOST_STORES or not self._client):
            job = self._waiting_stores.popleft()
            self._stores[job.id] = [self._store(job)]

    def cancel_loads(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            for load in filter(None, self._loads.get(request_id, ())):
                load.cancel()

    def poll_loads(self) -> dict[str, bool]:
        """For each request whose loads have ended since the last call, whether all succeeded."""
        return {
            request_id: self._count_loads(f"request {request_id}", outcomes)
            for request_id, outcomes in _take_ended(self._loads).items()
        }

    def poll_pass_loads(self) -> list[int]:
        """The loads by layer that have ended since the last call, and so write no more."""
        ended = _take_ended(self._pass_loads)
        for outcomes in ended.values():
            self._count_loads("a hit by layer", outcomes)
        return list(ended)

    def poll_stores(self) -> list[int]:
        """The stores that have ended since the last call, and so read their blocks no more."""
        ended = _take_ended(self._stores)
        for (outcome,) in ended.values():
            self._count("stores", "stored_bytes", outcome)
        return list(ended)

    def _load(self, job: LoadJob, by_layer: bool) -> Operation | None:
        client = self._former_client if job.former else self._client
        if client is None:
            return None
        return client.load(
            job.keys, job.blocks, lease=job.lease, by_layer=by_layer, timeout=self._timeout
        )

    def _store(self, job: StoreJob) -> Operation | None:
        if self._client is None:
            return None
        return self._client.store(
            job.keys,
            job.blocks,
            first_chunk=job.first_chunk,
            keys_from=job.keys_from,
            ends_request=job.ends_request,
            timeout=self._timeout,
        )

    def _count_loads(self, what: str, outcomes: Iterable[Outcome | None]) -> bool:
        succeeded = True
        for outcome in outcomes:
            if outcome and outcome.error and outcome.error.code != "CANCELLED":
                log.warning("kvdepot could not load %s: %s", what, outcome.error)
            succeeded &= self._count("loads", "loaded_bytes", outcome)
        return succeeded

    def _count(self, transfers: str, size: str, outcome: Outcome | None) -> bool:
        if outcome is None or outcome.error:
            self.counts[f"failed_{transfers}"] += 1
            return False
        self.counts.update(
            {transfers: 1, size: outcome.bytes, "shed_objects": outcome.shed_objects}
        )
        return True


def _take_ended(pending: _Pending[_Id]) -> dict[_Id, list[Outcome | None]]:
    ended = [
        key
        for key, transfers in pending.items()
        if all(each is None or each.done() for each in transfers)
    ]
    return {key: [each.wait() if each else None for each in pending.pop(key)] for key in ended}
