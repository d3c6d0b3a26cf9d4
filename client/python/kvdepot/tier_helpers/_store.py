"""What a helper needs of its store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvdepot.v1.tier_helper_pb2 import DescribeStoreResponse, ValueRange


class StoreError(Exception):
    """The store has failed. The text names the cause and the fix."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that one daemon shares."""

    view: memoryview
    address: int

    def part(self, of: ValueRange) -> memoryview:
        return self.view[of.buffer_offset : of.buffer_offset + of.bytes]


class Store(ABC):
    """Calls come on several threads. Each may raise StoreError, and `get` and `put` may also return
    one in place of a single result. tier_helper.proto says what each must do.
    """

    @abstractmethod
    def describe(self, record_prefix: str) -> DescribeStoreResponse: ...

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> Sequence[bool]: ...

    @abstractmethod
    def get(
        self, buffer: Buffer, ranges: Sequence[ValueRange]
    ) -> Sequence[int | StoreError | None]:
        """How many bytes of each were copied; None if it has no value."""

    @abstractmethod
    def put(
        self, buffer: Buffer, ranges: Sequence[ValueRange], *, replace: bool, keep: bool
    ) -> Sequence[bool | StoreError]:
        """Whether each was written; False if its key has kept an earlier value."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def keys(self, prefix: str) -> Iterator[str]: ...

    def register(self, address: int, size: int) -> None:  # noqa: B027
        """Before a buffer is used."""

    def unregister(self, address: int) -> None:  # noqa: B027
        """After it has been used for the last time."""

    def close(self) -> None:  # noqa: B027
        """Before the helper exits."""
