import time
from collections.abc import Mapping, Sequence

from kvdepot import EngineGroup, Operation

# Seconds beyond its timeout, after which a load is with a daemon that froze while writing.
_GRACE = 0.5


class ForwardPass:
    """One rank's forward pass over the loads that arrive under it."""

    def __init__(
        self, loads: Mapping[int, Operation], groups: Sequence[EngineGroup], timeout: float
    ) -> None:
        self._loads = loads
        self._deadline = time.monotonic() + timeout + _GRACE
        # By vLLM's name, which ours follows with the back end.
        self._unawaited = {
            layer.name.split()[0]: layer.name for group in groups for layer in group.layers
        }

    def wait_for_layer(self, name: str) -> None:
        """Ignores a layer that has no KV of its own. The one that it borrows from has waited."""
        if layer := self._unawaited.pop(name, None):
            for load in self._loads.values():
                load.wait_for_layer(layer)

    def wait_for_all_layers(self) -> None:
        for name in list(self._unawaited):
            self.wait_for_layer(name)

    def end(self) -> tuple[list[int], set[str]]:
        """Returns the loads that the pass is known to have read right, and the layers that never
        waited. This waits for the loads, as the step's output would anyway.
        """
        loaded = []
        for job, load in self._loads.items():
            if not load.done(timeout=max(self._deadline - time.monotonic(), 0)):
                load.cancel()
            elif load.wait().error is None and not self._unawaited:
                loaded.append(job)
        return loaded, set(self._unawaited)
