from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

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

    A daemon that is silent for `lookup_timeout` seconds is taken for frozen. `fetch_timeout` is how
    long a lookup may take while a live one fetches from a lower tier. Without it the daemon
    decides; but a `lookup_timeout` other than the default then limits this too.

    `reserve_gpu` is the UUID of a GPU on which the daemon takes its memory, for good, before this
    client is attached. An engine that fills the GPU does that, without groups, before it measures.

    Neither `display_name` nor `key_options` decides what is shared. Operators see the first in
    place of the model. The second names the options that the keys cover, so that they can be told
    which one has changed.

    `instance_ranks` takes the place of the namespace's `ranks`, so that engines of other
    tensor-parallel sizes share the objects. Every layer must then give its `heads`.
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
        fetch_timeout: float | None = None,
        reserve_gpu: str = "",
        display_name: str = "",
        key_options: Mapping[str, str] | None = None,
        instance_ranks: int = 0,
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
        options.instance_ranks = instance_ranks
        options.chunk_tokens = chunk_tokens
        options.lookup_timeout = float(lookup_timeout)
        if fetch_timeout is not None:
            options.fetch_timeout = float(fetch_timeout)
        options.reserve_gpu = reserve_gpu
        options.display_name = display_name
        options.key_options = dict(key_options or {})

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

    def lookup(
        self,
        keys: Sequence[bytes],
        *,
        second_try: bool = False,
        prefill_tokens_per_second: float = 0.0,
        session: str = "",
        prefills: int = 1,
        salt: str = "",
        request_id: str = "",
        first_chunk: int = 0,
        parent_key: bytes | None = None,
        prompt_id: bytes = b"",
        ranks: Literal["all", "local", "own"] = "all",
    ) -> Lookup:
        """Finds and leases the longest usable prefix. Leave out chunks that the engine holds.

        A `second_try` is for chunks that have just missed under other keys. The daemon's hit rate
        counts what it hits, but does not count its tokens as asked for again. With the rate at
        which the engine would compute them, a slower fetch from a lower tier is given up;
        `prefills` requests would share that rate. `session` names the conversation, which helps
        eviction to follow it from turn to turn. Give the keys' `salt` here and with every store
        and prefetch, so that a purge by salt finds them.

        The next are for `kvdepot explain`: how many chunks the engine holds, the key of the last of
        those, and a hash of the prompt's start that does not cover `key_options`.

        `ranks` limits it to those that have attached to this daemon, or to the caller's own. The
        engine must then resume from a length that is in the `lengths` of every hit.
        """
        if ranks not in _native.LookupRanks.__members__:
            raise ValueError(f'ranks is {ranks!r}; give "all", "local" or "own"')
        lookup = self._client.lookup(
            keys,
            second_try,
            prefill_tokens_per_second,
            _encoded(session),
            prefills,
            _encoded(salt),
            _encoded(request_id),
            first_chunk,
            [] if parent_key is None else [parent_key],
            prompt_id,
            _native.LookupRanks[ranks],
        )
        return Lookup(lookup)

    def release(self, lease: int) -> None:
        """Gives up a lease for all ranks. One that has ended is ignored."""
        self._client.release(lease)

    def retain(self, name: str, keys: Sequence[bytes], seconds: float) -> Lookup:
        """Makes a prompt's chunks the last to be evicted, also if they are stored later.

        Under a name that is in use, it adds the keys and never shortens the time. As for every
        hint, the result has the leading chunks that the host pool then holds, and no lease.
        """
        return Lookup(self._client.retain(_encoded(name), keys, float(seconds)))

    def release_retained(self, name: str) -> Lookup:
        """Ends that early, whichever engine of the namespace asked for it."""
        return Lookup(self._client.release_retained(_encoded(name)))

    def prefetch(self, keys: Sequence[bytes], *, salt: str = "") -> Lookup:
        """Brings what a lookup of these keys would need from the lower tiers into the host pool."""
        return Lookup(self._client.prefetch(keys, _encoded(salt)))

    def locate(self, keys: Sequence[bytes], *, salts: Sequence[str] = ()) -> Lookup:
        """Says in `Hit.places` which of these chunks, of any prompts, the machine holds. It changes
        nothing. Give a salt for each key, or none.
        """
        return Lookup(self._client.locate(keys, [_encoded(salt) for salt in salts]))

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
        salt: str = "",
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
            _encoded(salt),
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


def _encoded(text: str) -> bytes:
    """A request's JSON can put half of a surrogate pair into any of its texts."""
    return text.encode(errors="surrogatepass")


def _detach(client: _native.Client, tensors: object) -> None:
    """Takes the tensors only so that they outlive the attachment."""
    client.close()


def _address_of_slots(slots: torch.Tensor) -> int:
    if str(slots.dtype) != "torch.int64" or slots.dim() != 1 or not slots.is_contiguous():
        raise ValueError("a slot buffer must be a contiguous int64 tensor with one axis")
    return slots.data_ptr()
