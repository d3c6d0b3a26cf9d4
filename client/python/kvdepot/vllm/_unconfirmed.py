from kvdepot.vllm._jobs import PassLoadJob, StoreJob


class Unconfirmed:
    """The loads by layer whose step has not come back, and the stores that wait for them.

    A rank cannot decide about those stores, for its KV is computed from the other ranks' too.
    """

    def __init__(self) -> None:
        self._stores: dict[int, list[StoreJob]] = {}  # By load.
        self._latest: dict[str, int] = {}  # A request that was preempted may have two loads.

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._latest

    def add(self, load: PassLoadJob) -> None:
        self._stores[load.id] = []
        self._latest[load.request_id] = load.id

    def hold(self, request_id: str, store: StoreJob) -> None:
        self._stores[self._latest[request_id]].append(store)

    def remove(self, load: PassLoadJob) -> list[StoreJob]:
        """Returns the stores that waited for it. Loads are removed in the order of their steps."""
        if self._latest[load.request_id] == load.id:
            del self._latest[load.request_id]
        return self._stores.pop(load.id)

    def take_stores(self) -> list[StoreJob]:
        stores = [store for held in self._stores.values() for store in held]
        self._stores = {load: [] for load in self._stores}
        return stores
