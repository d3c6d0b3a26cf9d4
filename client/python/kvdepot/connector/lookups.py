"""What engines do with lookups: name their prompts, agree on a length, and give up unused hits."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Generic, Protocol, TypeVar

from kvdepot import Hit

_Hit = TypeVar("_Hit", bound=Hit)
_Answer_co = TypeVar("_Answer_co", covariant=True)

_NAMING_TOKENS = 64


def keys_in_scope(scope: bytes, hashes: Iterable[bytes]) -> list[bytes]:
    """From an engine's chained hashes. `scope` is a digest of what those do not cover."""
    return [sha256(scope + each).digest()[:16] for each in hashes]


def prompt_id_of(tokens: Sequence[int], salt: str, adapter: str | None) -> bytes:
    """Names a prompt's start alike in engines whose keys differ."""
    return sha256(ascii((salt, adapter, list(tokens[:_NAMING_TOKENS]))).encode()).digest()[:16]


def longest_common(hits: Sequence[Hit]) -> int:
    """The longest prefix from which the ranks of all these hits can resume.

    It may be shorter than the shortest hit, since a window or a recurrent state serves one length.
    """
    return max(set(hits[0].lengths).intersection(*(hit.lengths for hit in hits[1:])), default=0)


class Pending(Protocol[_Answer_co]):
    def done(self, timeout: float = 0.0) -> bool: ...
    def wait(self) -> _Answer_co: ...


class UnusedLookups(Generic[_Hit]):
    """Lookups whose hit will not be loaded. Each is released once it has been answered."""

    def __init__(self) -> None:
        self._pending: list[tuple[Pending[_Hit], Callable[[_Hit], None]]] = []

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, lookup: Pending[_Hit], release: Callable[[_Hit], None]) -> None:
        if lookup.done():
            release(lookup.wait())
        else:
            self._pending.append((lookup, release))

    def poll(self) -> None:
        pending, self._pending = self._pending, []
        for lookup, release in pending:
            self.add(lookup, release)
