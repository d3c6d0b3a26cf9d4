"""What the scheduler asks of every rank. Blocks are listed for each cached group; -1 is none."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoadJob:
    request_id: str
    keys: list[bytes]
    blocks: list[list[int]]
    lease: int
    # Each rank that is not on the scheduler's daemon has a lease of its own.
    remote_leases: Mapping[int, int] = field(default_factory=dict, kw_only=True)
    # Under the former keys. A request may have one load of each kind, sent in the same step.
    former: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class PassLoadJob(LoadJob):
    """A load by layer, under the forward pass of the step that it comes with."""

    id: int  # Unique among these and the stores.


@dataclass(frozen=True)
class StoreJob:
    id: int
    keys: list[bytes]  # From the chunk `keys_from` on.
    first_chunk: int
    blocks: list[list[int]]  # From the first chunk on.
    ends_request: bool
    keys_from: int = 0
    salt: str = ""
