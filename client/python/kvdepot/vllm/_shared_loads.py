from kvdepot.vllm._tracked import Tracked


class SharedLoads:
    """The prefixes that are being loaded, and will then be in vLLM's own prefix cache.

    A request that wants mostly the same chunks waits, and then shares those blocks.
    """

    def __init__(self, resumes_anywhere: bool) -> None:
        # With a window or a recurrent state, a load is of use only where it ends.
        self._resumes_anywhere = resumes_anywhere
        self._keys_by_request: dict[str, list[bytes]] = {}
        self._keys: set[bytes] = set()

    def add(self, tracked: Tracked, first: int, end: int) -> None:
        keys = tracked.keys.between(first if self._resumes_anywhere else end - 1, end)
        self._keys_by_request[tracked.id] = keys
        self._keys.update(keys)

    def remove(self, request_id: str) -> None:
        """Call it once the load has failed, or vLLM's cache has its blocks."""
        self._keys.difference_update(self._keys_by_request.pop(request_id, ()))

    def cover(self, tracked: Tracked, first: int, end: int) -> bool:
        """Whether they bring at least half of these chunks."""
        if not self._keys:
            return False
        # A key stands for all that comes before it.
        last = (first + end - 1) // 2 if self._resumes_anywhere else end - 1
        return tracked.keys.at(last) in self._keys
