"""vLLM's `cpu.retain` and `cpu.release` hints, which mean what they do to its own offloader."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from kvdepot import Client
from kvdepot.connector.startup import log
from kvdepot.vllm._daemons import Daemons
from kvdepot.vllm._tracked import Tracked

if TYPE_CHECKING:
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
    from vllm.v1.request import Request

_PROTOCOL = "0.1"
_USUAL_SECONDS, _MOST_SECONDS = 300.0, 3600.0
_LONGEST_NAME = 256


class Retention:
    """A release takes effect when its request arrives. A retain does when its request is admitted,
    so that a full pool takes the stores, and again at the end, for the answer and the whole time.
    """

    def __init__(self, daemons: Daemons, counts: Counter[str]) -> None:
        self._daemons = daemons
        self._counts = counts
        # For each request: its envelope's id, and the seconds for each lease.
        self._wanted: dict[str, tuple[str, dict[str, float]]] = {}
        self._last_complaint = ""

    def arrived(self, request: Request) -> None:
        if (envelope := request.kv_hints) is None:
            return
        leases: dict[str, float] = {}
        for name, seconds in self._read(envelope, request.session_id):
            if seconds is not None:
                leases[name] = max(seconds, leases.get(name, 0))
                continue
            leases.pop(name, None)
            self._daemons.hint(partial(Client.release_retained, name=name))
            # The samples of one request share an envelope, and do not cancel each other.
            for message_id, others in self._wanted.values():
                if message_id != envelope.message_id:
                    others.pop(name, None)
        if leases:
            self._wanted[request.request_id] = envelope.message_id, leases

    def apply(self, tracked: Tracked) -> None:
        _, leases = self._wanted.get(tracked.id, ("", {}))
        for name, seconds in leases.items():
            keys = tracked.keys.between(0, len(tracked.keys))
            self._daemons.hint(partial(Client.retain, name=name, keys=keys, seconds=seconds))

    def forget(self, request_id: str) -> None:
        self._wanted.pop(request_id, None)

    def _read(
        self, envelope: KvHintsEnvelope, session: str | None
    ) -> Iterator[tuple[str, float | None]]:
        """Each lease's name, with its seconds, or None for a release."""
        seen = set()
        for action in envelope.actions:
            if not action.action_type.startswith("cpu.") or action.action_id in seen:
                continue
            try:
                _check_kind(action, envelope.protocol_version)
                seen.add(action.action_id)
                yield _name_of(action, session), _seconds_of(action)
            except ValueError as error:
                self._counts["failed_hints"] += 1
                if str(error) != self._last_complaint:
                    log.warning("kvdepot ignores a hint %.50r: %s", action.action_type, error)
                self._last_complaint = str(error)


def _check_kind(action: KvHintAction, protocol: str) -> None:
    if action.action_type not in ("cpu.retain", "cpu.release"):
        raise ValueError("it knows only cpu.retain and cpu.release")
    if protocol != _PROTOCOL or action.action_version.partition(".")[0] != "1":
        raise ValueError(f"give protocol_version {_PROTOCOL} and action_version 1")


def _name_of(action: KvHintAction, session: str | None) -> str:
    name = action.payload.get("lease_id")
    if name is None:
        name = session
    if not isinstance(name, str) or not 1 <= len(name) <= _LONGEST_NAME:
        raise ValueError(f"give a lease_id or a session_id of 1 to {_LONGEST_NAME} characters")
    return name


def _seconds_of(action: KvHintAction) -> float | None:
    if action.action_type == "cpu.release":
        return None
    seconds = action.payload.get("ttl_s")
    if seconds is None:
        return _USUAL_SECONDS
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ValueError("give a ttl_s above 0, as a number")
    return float(min(max(seconds, 0.001), _MOST_SECONDS))
