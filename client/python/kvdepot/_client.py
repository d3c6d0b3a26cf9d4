from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self

from kvdepot import _native
from kvdepot._layout import EngineGroup, describe, in_order, tensors_of
from kvdepot._results import DaemonInfo, Lookup, Operation
from kvdepot._waiting import wait_until

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Namespace:
    """What computed the KV. Workers share only if their namespaces, layouts and tenants agree."""

    model: str
    revision: str  # Identifies the weights: a commit hash, or a digest of the files.
    _: KW_ONLY
    ranks: int = 1
    attributes: Mapping[str, str] = field(default_factory=dict)  # All else that changes the bytes.


@dataclass(frozen=True, eq=False)
class Slots:
    """One slot for each token: a list, or a run of one of the client's `slot_buffers`."""

    slots: Sequence[int] | torch.Tensor


# Where one engine group keeps the chunks of a transfer: block ids, or slots. Negative means "none".
Addresses = Sequence[int] | Slots


class Client:
    """One rank's attachment to the daemon, or a scheduler's, which has no groups. Thread-safe.

    It attaches in the background, and again whenever the daemon has come back; meanwhile lookups
    miss and transfers fail, both at once. Only `close` and `wait_until_attached` wait for it.

    The tensors must all be on one device, and keep their memory until the client is closed. Those
    on the CPU are first moved into shared memory, with their contents and all their views. On a
    GPU, a transfer starts when all that is now enqueued on torch's current stream has run.

    `reserve_gpu` is the UUID of a GPU on which the daemon takes its memory, for good, before this
    client is attached. An engine that fills the GPU does that, without groups, before it measures.
    """

    def __init__(
        self,
        namespace: Namespace,
        groups: Sequence[EngineGroup] = (),
        *,
        socket: str | os.PathLike[str] = "",
        tenant: str = "",
        token: str = "",
        instance: str = "",
        rank: int = 0,
        chunk_tokens: int = 0,
        slot_buffers: Sequence[torch.Tensor] = (),
        lookup_timeout: float = 0.5,
        reserve_gpu: str = "",
    ) -> None:
        options = _native.ClientOptions()
        options.namespace = _native.Namespace(
            namespace.model, namespace.revision, namespace.ranks, dict(namespace.attributes)
        )
        options.socket = os.fspath(socket)
        options.tenant = tenant
        options.token = token
        options.instance = instance
        options.rank = rank
        options.chunk_tokens = chunk_tokens
        options.lookup_timeout = float(lookup_timeout)
        options.reserve_gpu = reserve_gpu

        self._groups = tuple(groups)
        self._tensors = [t for group in groups for each in group.layers for t in tensors_of(each)]
        self._tensors += slot_buffers
        self._layers = {layer.name: index for index, layer in enumerate(in_order(groups))}
        self._stream: Callable[[], int | None] = lambda: None
        if groups:
            from kvdepot import _devices

            device = _devices.device_of(self._tensors)
            self._stream = partial(_devices.current_stream, device)
            if device.type == "cpu":
                options.host_memory = _devices.share(self._tensors)
            options.layout = describe(groups)
            for buffer in slot_buffers:
                options.add_slot_buffer(_address_of_slots(buffer), len(buffer))
        self._client = _native.Client(options)
        self._chunk_tokens = self._client.chunk_tokens()
        self._close = weakref.finalize(self, _detach, self._client, self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what is pending, and gives the daemon two seconds to let go of the memory."""
        self._close()
        self._groups, self._tensors = (), []

    @property
    def chunk_tokens(self) -> int:
        """Tokens under one key: as given, or the least that holds whole blocks of every group."""
        return self._chunk_tokens

    @property
    def groups(self) -> Sequence[EngineGroup]:
        return self._groups

    @property
    def daemon_info(self) -> DaemonInfo | None:
        """None while it is not attached, or if the daemon is too old to tell."""
        info = self._client.daemon_info()
        return DaemonInfo(*info) if info else None

    def wait_until_attached(self, timeout: float = 10.0) -> None:
        """Raises `Error` with the reason if it is not; early, if the daemon refuses the layout."""
        wait_until(self._client.attach_wait_ends_within, timeout)
        self._client.wait_until_attached(0.0)

    def lookup(self, keys: Sequence[bytes], *, second_try: bool = False) -> Lookup:
        """Finds and leases the longest usable prefix. Leave out chunks that the engine holds.

        A `second_try` is for chunks that have just missed under other keys. The daemon's hit rate
        counts what it hits, but does not count its tokens as asked for again.
        """
        return Lookup(self._client.lookup(keys, second_try))

    def release(self, lease: int) -> None:
        """Gives up a lease for all ranks. One that has ended is ignored."""
        self._client.release(lease)

    def load(
        self,
        keys: Sequence[bytes],
        addresses: Sequence[Addresses],
        *,
        lease: int = 0,
        keep_lease: bool = False,
        by_layer: bool = False,
        timeout: float = 30.0,
    ) -> Operation:
        """Loads consecutive chunks, up to where the engine resumes, to one place for each group.

        Without a lease it loads whatever is still cached. Keep the lease to load a hit in parts.
        With `by_layer` the layers arrive in order, for `Operation.wait_for_layer`.
        """
        places = self._places(addresses, len(keys))
        load = self._client.load(
            keys, places, lease, keep_lease, by_layer, self._stream(), float(timeout)
        )
        return Operation(load, self._tensors, self._layers, self._stream)

    def store(
        self,
        keys: Sequence[bytes],
        addresses: Sequence[Addresses],
        *,
        first_chunk: int = 0,
        ends_request: bool = False,
        depends_on: Sequence[Operation] = (),
        timeout: float = 30.0,
        keys_from: int = 0,
    ) -> Operation:
        """Stores from `first_chunk` on. The keys start with the prompt, and the addresses there.

        Of the keys before `first_chunk`, only the last is needed. To leave out the others, give the
        chunk whose key comes first as `keys_from`.

        `ends_request` says that a later request may resume after the last key. `depends_on` has the
        loads that this KV is computed from; if one fails, nothing is stored. With CPU tensors, they
        must have ended.
        """
        places = self._places(addresses, keys_from + len(keys) - first_chunk)
        loads = [load._operation for load in depends_on]
        store = self._client.store(
            keys,
            places,
            first_chunk,
            keys_from,
            ends_request,
            loads,
            self._stream(),
            float(timeout),
        )
        return Operation(store, self._tensors, {}, self._stream)

    def _places(
        self, addresses: Sequence[Addresses], chunks: int
    ) -> list[Sequence[int] | _native.SlotList | int]:
        places: list[Sequence[int] | _native.SlotList | int] = []
        for group, each in enumerate(addresses):
            if isinstance(each, Sequence):
                places.append(each)
            elif not isinstance(each, Slots):
                raise TypeError(
                    f"addresses[{group}] is of type {type(each).__name__}; give a list of block "
                    "ids, or Slots, for each engine group"
                )
            elif isinstance(each.slots, Sequence):
                places.append(_native.SlotList(each.slots))
            elif len(each.slots) < chunks * self.chunk_tokens:
                raise ValueError(
                    f"addresses[{group}] has {len(each.slots)} slots, but {chunks} chunks need "
                    f"{chunks * self.chunk_tokens}"
                )
            else:
                places.append(_address_of_slots(each.slots))
        return places


def _detach(client: _native.Client, tensors: object) -> None:
    """Takes the tensors only so that they outlive the attachment."""
    client.close()


def _address_of_slots(slots: torch.Tensor) -> int:
    if str(slots.dtype) != "torch.int64" or slots.dim() != 1 or not slots.is_contiguous():
        raise ValueError("a slot buffer must be a contiguous int64 tensor with one axis")
    return slots.data_ptr()
