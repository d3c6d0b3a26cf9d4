"""What the scheduler asks of every rank. Blocks are listed for each cached group; -1 is none."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoadJob:
    request_id: str
    keys: list[bytes]
    blocks: list[list[int]]
    lease: int


@dataclass(frozen=True)
class PassLoadJob(LoadJob):
    """A load by layer, under the forward pass of the step that it comes with."""

    id: int  # Unique among these and the stores.


@dataclass(frozen=True)
class StoreJob:
    id: int
    keys: list[bytes]  # From the start of the prompt.
    first_chunk: int
    blocks: list[list[int]]  # From the first chunk on.
    ends_request: bool
