"""What the daemon answers: lookups, loads and stores under way, and how they end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvdepot import _native
from kvdepot._error import Error
from kvdepot._waiting import wait_until


@dataclass(frozen=True)
class DaemonInfo:
    """How the daemon is set up."""

    host_pool_bytes: int
    gpu_bytes: int  # About what it takes on each GPU in use, with its CUDA context.
    codec: str
    has_lower_tiers: bool


@dataclass(frozen=True)
class Hit:
    """The longest prefix that every rank can resume from."""

    chunks: int
    lease: int  # Any rank of the instance may load under it. Load it or release it.
    error: Error | None  # Why it is a miss, if that is not the cache's content.
    # The prefix that is cached but for a window or a recurrent state. If it is longer than the hit,
    # store those for its end, where this prompt leaves an earlier one.
    shared_chunks: int = field(default=0, compare=False)
    # The parts of the hit that were fetched from the lower tiers.
    disk_chunks: int = field(default=0, compare=False)
    cluster_chunks: int = field(default=0, compare=False)
    # For a lookup of the caller's own rank, or with remote ranks: every length from which the ranks
    # can resume, in ascending order. The lease serves each, but keeps only the longest one's
    # windows from eviction.
    lengths: Sequence[int] = field(default=(), compare=False)
    remote_ranks: Sequence[int] = field(default=(), compare=False)  # A local lookup left them out.
    # From `locate`, for each key: bit 0 is set if the host pool has it, and bit 1 if the disk does.
    places: bytes = field(default=b"", compare=False, repr=False)


@dataclass(frozen=True)
class Outcome:
    """How a load or store ended."""

    error: Error | None
    bytes: int
    # For a load that failed: the chunks to recompute. All others hold the exact bytes.
    unfilled_chunks: Sequence[int]
    # For a store: what became of its objects, one for each chunk and transfer group.
    stored_objects: int
    present_objects: int  # Already cached.
    skipped_objects: int  # A null block or a gap, or declined by a full pool.
    shed_objects: int  # Dropped under overload.


class Lookup:
    """From `Client.lookup`, `locate` or a hint. It ends within the client's `lookup_timeout`,
    unless the daemon is fetching from a lower tier.
    """

    def __init__(self, lookup: _native.Lookup) -> None:
        self._lookup = lookup

    def done(self, timeout: float = 0.0) -> bool:
        """Whether it has ended, or does so within `timeout` seconds. It goes on either way."""
        return wait_until(self._lookup.wait_for, timeout)

    def wait(self) -> Hit:
        wait_until(self._lookup.wait_for)
        return Hit(*self._lookup.result())


class Operation:
    """From `Client.load` or `Client.store`. Dropping it does not cancel it.

    Once it has ended, however it ended, its blocks are the worker's again. That is soon after its
    timeout at the latest, unless the daemon freezes while it is writing some chunks of a load.
    """

    def __init__(
        self,
        operation: _native.Operation,
        memory: object,
        layers: Mapping[str, int],
        current_stream: Callable[[], int | None],
    ) -> None:
        self._operation = operation
        self._memory = memory  # A frozen daemon may write to it after the client has been closed.
        self._layers = layers  # A store has none.
        self._current_stream = current_stream

    def done(self, timeout: float = 0.0) -> bool:
        """Whether it has ended, or does so within `timeout` seconds. It goes on either way."""
        return wait_until(self._operation.wait_for, timeout)

    def wait(self) -> Outcome:
        wait_until(self._operation.wait_for)
        return Outcome(*self._operation.result())

    def wait_for_layer(self, layer: str | int) -> None:
        """Waits until a load has written this layer, given by name or index, and all before it.

        For GPU tensors it returns at once, and torch's current stream waits. A failure ends the
        wait too, so check the outcome before using what was computed.
        """
        index = self._layers.get(layer, -1) if isinstance(layer, str) else layer
        if not 0 <= index < len(self._layers):
            raise ValueError(f"this operation loads no layer {layer!r}")
        if (stream := self._current_stream()) is None:
            wait_until(partial(self._operation.layer_wait_ends_within, index))
        else:
            self._operation.enqueue_wait_for_layer(index, stream)

    def cancel(self) -> range:
        """Stops it without waiting. Returns the chunks that may be written until it has ended."""
        return range(*self._operation.cancel())

    def slot_buffers_free(self) -> bool:
        """Whether the daemon has its own copy of the slot buffers, or no longer needs them."""
        return self._operation.slot_buffers_free()
