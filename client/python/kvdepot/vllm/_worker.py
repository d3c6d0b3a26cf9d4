from collections import deque
from collections.abc import Callable, Iterable

from kvdepot import Client, Operation
from kvdepot.connector.jobs import Jobs
from kvdepot.connector.startup import await_daemon
from kvdepot.connector.statistics import Statistics
from kvdepot.vllm._forward_pass import ForwardPass
from kvdepot.vllm._jobs import LoadJob, PassLoadJob, StoreJob
from kvdepot.vllm._remote import Answers, RankCalls, RemoteCall

# The daemon sheds stores beyond twice as many, so further ones wait here, with their blocks held.
_MOST_STORES = 1024


class Worker:
    """One rank's half of the connector. It starts transfers and polls them."""

    def __init__(
        self,
        connect: Callable[[], Client],
        timeout: float,
        connect_former: Callable[[Client], Client | None] = lambda _: None,
        rank: int = 0,
    ) -> None:
        self._connect = connect
        self._connect_former = connect_former
        self._timeout = timeout
        self._client: Client | None = connect()
        self._former_client: Client | None = None
        self._rank = rank
        self.statistics = Statistics()
        self._calls = RankCalls(rank, self.statistics)
        self._loads = Jobs[str]("loads", self.statistics)
        self._pass_loads = Jobs[int]("loads", self.statistics)
        self._stores = Jobs[int]("stores", self.statistics)
        self._waiting_stores: deque[StoreJob] = deque()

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

    def start_calls(self, calls: Iterable[RemoteCall]) -> None:
        self._calls.start(calls, self._client)

    def take_answers(self) -> Answers:
        return self._calls.take_answers()

    def start_loads(self, jobs: Iterable[LoadJob]) -> None:
        for job in jobs:
            self._loads.add(job.request_id, self._load(job, by_layer=False))

    def start_pass_loads(self, jobs: Iterable[PassLoadJob]) -> ForwardPass | None:
        """Returns the step's forward pass, if that has loads to wait for."""
        awaited = {}
        for job in jobs:
            load = self._load(job, by_layer=True)
            self._pass_loads.add(job.id, load)
            if load:
                awaited[job.id] = load
        if self._client and awaited:
            return ForwardPass(awaited, self._client.groups, self._timeout)
        return None

    def start_stores(self, jobs: Iterable[StoreJob]) -> None:
        """Call it once the step's forward pass has been enqueued."""
        self._waiting_stores += jobs
        while self._waiting_stores and (len(self._stores) < _MOST_STORES or not self._client):
            job = self._waiting_stores.popleft()
            self._stores.add(job.id, self._store(job))

    def cancel_loads(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._loads.cancel(request_id)

    def poll_loads(self) -> dict[str, bool]:
        """For each request whose loads have ended since the last call, whether all succeeded."""
        return self._loads.take_ended()

    def poll_pass_loads(self) -> list[int]:
        """The loads by layer that have ended since the last call, and so write no more."""
        return list(self._pass_loads.take_ended())

    def poll_stores(self) -> list[int]:
        """The stores that have ended since the last call, and so read their blocks no more."""
        return list(self._stores.take_ended())

    def _load(self, job: LoadJob, by_layer: bool) -> Operation | None:
        client = self._former_client if job.former else self._client
        if client is None:
            return None
        lease = job.remote_leases.get(self._rank, job.lease)
        return client.load(
            job.keys, job.blocks, lease=lease, by_layer=by_layer, timeout=self._timeout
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
            salt=job.salt,
            timeout=self._timeout,
        )
