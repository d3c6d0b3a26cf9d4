"""Hidden states and other per-token outputs, kept by slot so that they are cached with the KV."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from kvdepot import EngineGroup, Layer

__all__ = ["MissingRowsError", "ScheduledRequest", "TokenOutputs"]

_MOST_OPEN_STEPS = 64


class MissingRowsError(LookupError):
    """A hit covers tokens whose rows were neither saved nor loaded."""


@dataclass(frozen=True)
class ScheduledRequest:
    """A request's share of one step."""

    id: str
    blocks: Sequence[int]  # From the start of the prompt.
    start: int  # Tokens that it had before this step.
    tokens: int  # Tokens that it computes in this step.
    _: KW_ONLY
    hit: bool = False  # Whether those it had came from a cache, so that it needs their rows too.


@dataclass(frozen=True)
class _Step:
    """A copy, on the host, of all that a step returns. Later steps may reuse the blocks."""

    requests: Sequence[ScheduledRequest]
    rows: dict[str, torch.Tensor]
    marks: torch.Tensor
    copied: torch.cuda.Event | None


class TokenOutputs:
    """Rows for every slot of a paged cache of `blocks` blocks.

    `rows` gives the shape and type of one token's row of each output. Give the client `group`, and
    address it with the blocks of a full-attention group. Each step is `announce`, the forward pass,
    `save`, and later, on any thread, either `materialize` or `discard`.
    """

    def __init__(
        self,
        rows: Mapping[str, tuple[Sequence[int], torch.dtype]],
        blocks: int,
        tokens_per_block: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self._forms = {name: (tuple(shape), dtype) for name, (shape, dtype) in rows.items()}
        slots = blocks * tokens_per_block
        self._bytes = {
            name: torch.zeros(
                (slots, math.prod(shape) * dtype.itemsize), dtype=torch.uint8, device=device
            )
            for name, (shape, dtype) in self._forms.items()
        }
        # One more than the position of the token whose rows a slot holds, or 0. The marks are
        # cached with the rows, so they also vouch for what the daemon has loaded.
        self._marks = torch.zeros(slots, dtype=torch.int32, device=device)
        layers = [
            Layer(f"output {name} {self._forms[name]}", table, ("slot", "channel"))
            for name, table in self._bytes.items()
        ]
        layers.append(Layer("output marks", self._marks, ("slot",)))
        self._group = EngineGroup(layers, tokens_per_block)
        self._blocks = blocks
        self._copier = torch.cuda.Stream(device) if self._marks.is_cuda else None
        self._announced: tuple[Sequence[ScheduledRequest], torch.Tensor] | None = None
        self._steps: dict[int, _Step] = {}
        self._ids = itertools.count(1)

    @property
    def group(self) -> EngineGroup:
        return self._group

    def announce(self, requests: Sequence[ScheduledRequest]) -> None:
        """Begins a step. The requests are in the order of their tokens in its outputs."""
        if len({request.id for request in requests}) != len(requests):
            raise ValueError("a request is announced twice in one step")
        for request in requests:
            self._check(request)
        slots = self._slots(requests, with_hits=False)
        # If this step is never saved, an earlier request's rows must not pass for its own.
        self._marks.index_fill_(0, slots, 0)
        self._announced = tuple(requests), slots

    def save(self, outputs: Mapping[str, torch.Tensor]) -> int:
        """Keeps the announced step's rows, without the padding after them, and returns its id.

        With CUDA this only enqueues work, on the current stream and on one of its own.
        """
        if self._announced is None:
            raise RuntimeError("no step is announced; call announce before each save")
        if len(self._steps) >= _MOST_OPEN_STEPS:
            raise RuntimeError(f"{len(self._steps)} steps are open; materialize or discard each")
        requests, slots = self._announced
        if outputs.keys() != self._forms.keys():
            raise ValueError(f"the outputs are {list(outputs)}, but must be {list(self._forms)}")
        for name, output in outputs.items():
            self._bytes[name].index_copy_(0, slots, self._as_bytes(name, output, len(slots)))
        marks = _marks_of(requests, with_hits=False)
        self._marks.index_copy_(0, slots, self._to_device(marks))
        self._announced = None

        step = next(self._ids)
        self._steps[step] = self._snapshot(requests)
        return step

    def materialize(self, step: int) -> dict[str, dict[str, torch.Tensor]]:
        """For each request and output, on the host: the hit's rows, and then this step's."""
        saved = self._close(step)
        if saved.copied is not None:
            saved.copied.synchronize()
        result = {}
        first = 0
        for request in saved.requests:
            expected = _marks_of([request], with_hits=True)
            own = slice(first, first := first + len(expected))
            if len(missing := expected[saved.marks[own] != expected]):
                raise MissingRowsError(
                    f"request {request.id!r} lacks the rows of {len(missing)} tokens, from token "
                    f"{int(missing[0]) - 1}; save every step, and cache `group` with the KV"
                )
            result[request.id] = {
                name: saved.rows[name][own].view(dtype).view(len(expected), *shape)
                for name, (shape, dtype) in self._forms.items()
            }
        return result

    def discard(self, step: int) -> None:
        """Drops a step's result. Its rows stay in their slots."""
        self._close(step)

    def _close(self, step: int) -> _Step:
        saved = self._steps.pop(step, None)
        if saved is None:
            raise ValueError(
                f"step {step} is unknown, or has been materialized or discarded; use each id from "
                "save exactly once"
            )
        return saved

    def _check(self, request: ScheduledRequest) -> None:
        end = request.start + request.tokens
        needed = -(-end // self._group.tokens_per_block)
        if min(request.start, request.tokens) < 0 or len(request.blocks) < needed:
            raise ValueError(
                f"request {request.id!r} computes tokens {request.start} to {end} in "
                f"{len(request.blocks)} blocks; it needs {needed} blocks, and counts from 0"
            )
        blocks = self._blocks_of(request, _tokens_of(request, with_hits=True))
        if min(blocks, default=0) < 0 or max(blocks, default=0) >= self._blocks:
            raise ValueError(f"request {request.id!r} has a block outside 0 to {self._blocks - 1}")

    def _blocks_of(self, request: ScheduledRequest, tokens: range) -> Sequence[int]:
        size = self._group.tokens_per_block
        return request.blocks[tokens.start // size : -(-tokens.stop // size)]

    def _slots(self, requests: Sequence[ScheduledRequest], *, with_hits: bool) -> torch.Tensor:
        size = self._group.tokens_per_block
        parts = [torch.empty(0, dtype=torch.int64)]
        for request in requests:
            tokens = _tokens_of(request, with_hits)
            blocks = self._blocks_of(request, tokens)
            slots = torch.tensor(blocks, dtype=torch.int64)[:, None] * size + torch.arange(size)
            parts.append(slots.flatten()[tokens.start % size :][: len(tokens)])
        return self._to_device(torch.cat(parts))

    def _as_bytes(self, name: str, output: torch.Tensor, tokens: int) -> torch.Tensor:
        shape, dtype = self._forms[name]
        table = self._bytes[name]
        if (output.shape[1:], output.dtype, output.device) != (shape, dtype, table.device) or (
            len(output) < tokens
        ):
            raise ValueError(
                f"output {name!r} is {output.dtype} {tuple(output.shape)} on {output.device}, but "
                f"the step needs {tokens} rows of {dtype} {shape} on {table.device}"
            )
        rows = output.detach()[:tokens].flatten().contiguous()
        return rows.view(torch.uint8).view(tokens, table.shape[1])

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._copier is None:
            return tensor
        return tensor.pin_memory().to(self._marks.device, non_blocking=True)

    def _snapshot(self, requests: Sequence[ScheduledRequest]) -> _Step:
        slots = self._slots(requests, with_hits=True)
        copies = [table.index_select(0, slots) for table in (*self._bytes.values(), self._marks)]
        copied = None
        if self._copier is not None:
            self._copier.wait_stream(torch.cuda.current_stream(slots.device))
            with torch.cuda.stream(self._copier):
                for copy in copies:
                    copy.record_stream(self._copier)
                copies = [copy.to("cpu", non_blocking=True) for copy in copies]
                copied = self._copier.record_event()
        *rows, marks = copies
        return _Step(requests, dict(zip(self._bytes, rows, strict=True)), marks, copied)


def _tokens_of(request: ScheduledRequest, with_hits: bool) -> range:
    return range(0 if with_hits and request.hit else request.start, request.start + request.tokens)


def _marks_of(requests: Sequence[ScheduledRequest], *, with_hits: bool) -> torch.Tensor:
    spans = [range(0), *(_tokens_of(request, with_hits) for request in requests)]
    return torch.cat([torch.arange(each.start, each.stop, dtype=torch.int32) for each in spans]) + 1
