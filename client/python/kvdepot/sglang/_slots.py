"""Hands SGLang's slots to the daemon on the GPU, so that the scheduler never waits for them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvdepot import Operation, Slots


@dataclass(frozen=True)
class _Run:
    start: int
    end: int
    transfer: Operation
    sources: object  # They must outlive the copies from them, which run on another stream.


class SlotRing:
    """A slot buffer that transfers take runs of in turn."""

    def __init__(self, slots: int, device: torch.device, forward_stream: object) -> None:
        self.buffer = torch.zeros(slots, dtype=torch.int64, device=device)
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream()
        self._forward_stream = forward_stream
        self._runs: deque[_Run] = deque()

    def start(
        self,
        tokens: int,
        tails: Sequence[torch.Tensor],
        transfer: Callable[[list[Slots]], Operation],
    ) -> Operation:
        """Starts a transfer of so many tokens. Each group has slots for only the last of them.

        The transfer waits for the slots and for the forward pass that is in flight, which may still
        use the pages. Neither of SGLang's streams waits for anything.
        """
        self._stream.wait_stream(self._runtime.current_stream())
        if self._forward_stream is not None:
            self._stream.wait_stream(self._forward_stream)
        size = tokens * len(tails)
        start = self._find_room(size)
        with self._runtime.stream(self._stream):
            if start is None:  # Lists need no room, but reading them waits for the GPU.
                return transfer([Slots([-1] * (tokens - len(it)) + it.tolist()) for it in tails])
            rows = self.buffer[start : start + size].fill_(-1).view(len(tails), tokens)
            for row, tail in zip(rows, tails, strict=True):
                row[tokens - len(tail) :] = tail
            operation = transfer([Slots(row) for row in rows])
        self._runs.append(_Run(start, start + size, operation, tails))
        return operation

    def _find_room(self, size: int) -> int | None:
        while self._runs and self._runs[0].transfer.slot_buffers_free():
            self._runs.popleft()
        oldest, end = (self._runs[0].start, self._runs[-1].end) if self._runs else (0, 0)
        if self._runs and end <= oldest:
            return end if end + size <= oldest else None
        if end + size <= len(self.buffer):
            return end
        return 0 if size <= oldest else None
