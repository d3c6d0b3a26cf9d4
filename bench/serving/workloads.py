"""The workloads. Every system gets the same prompts, in the same order."""

import itertools
import json
import lzma
import random
import signal
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Event, Semaphore

import numpy

from .deployment import Deployment
from .load import Figures, Request, measure, send
from .shapes import Shape

DOCUMENTS = 16
_AT_A_TIME = 6
_QUESTION_TOKENS = 24


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    headline: str  # The figure by which systems are compared.
    run_round: Callable[[Deployment, int], Figures]
    loads_documents: bool = False  # It needs `store_documents` first.


def _tokens(shape: Shape, count: int, *seed: object) -> list[int]:
    generator = numpy.random.default_rng(zlib.crc32(repr(seed).encode()))
    tokens: list[int] = generator.integers(shape.vocabulary, size=count).tolist()
    return tokens


@cache
def document(shape: Shape, number: int) -> list[int]:
    return _tokens(shape, shape.document_tokens, "document", number)


def _long_document(shape: Shape) -> list[int]:
    return document(shape, 0) + _tokens(shape, 3 * shape.document_tokens, "long")


def _ask(
    shape: Shape, documents: Iterable[int], output_tokens: int, *seed: object
) -> list[Request]:
    """A new question about each."""
    return [
        Request(document(shape, each) + _tokens(shape, _QUESTION_TOKENS, i, seed), output_tokens)
        for i, each in enumerate(documents)
    ]


def _repeats(deployment: Deployment, times: int) -> int:
    """Without an offloader every repetition takes long, and as long as the one before."""
    return times if deployment.system.offloads else 1


def store_documents(deployment: Deployment) -> None:
    if deployment.system.offloads:
        send(deployment, _ask(deployment.shape, range(DOCUMENTS), 1, "store"), 2)


def _long_prompt(deployment: Deployment, number: int) -> Figures:
    shape, text = deployment.shape, _long_document(deployment.shape)
    if number == 0 and deployment.system.offloads:
        send(deployment, [Request([*text, 0], 1)], 1)
    batches = [
        [Request(text + _tokens(shape, _QUESTION_TOKENS, "long", number, i), 1)]
        for i in range(_repeats(deployment, 3))
    ]
    return measure(deployment, batches, 1, forget=True)


def _documents(output_tokens: int, count: int) -> Callable[[Deployment, int], Figures]:
    def run_round(deployment: Deployment, number: int) -> Figures:
        # In a fixed order, a document has always left the GPU before it comes again.
        order = (i % DOCUMENTS for i in range(count if deployment.system.offloads else 12))
        requests = _ask(deployment.shape, order, output_tokens, "documents", number, count)
        return measure(deployment, [requests], _AT_A_TIME, forget=True)

    return run_round


def _burst(deployment: Deployment, number: int) -> Figures:
    batches = [
        _ask(deployment.shape, [i] * _AT_A_TIME, 8, "burst", number, i)
        for i in range(_repeats(deployment, 4))
    ]
    return measure(deployment, batches, _AT_A_TIME, forget=True)


def _no_reuse(
    concurrency: int, share: int, output_share: int
) -> Callable[[Deployment, int], Figures]:
    """A prompt and an answer are these fractions of a document."""

    def run_round(deployment: Deployment, number: int) -> Figures:
        shape = deployment.shape
        prompt, output = shape.document_tokens // share, shape.document_tokens // output_share
        requests = [
            Request(_tokens(shape, prompt, "no reuse", concurrency, number, i), output)
            for i in range(2 * concurrency)
        ]
        return measure(deployment, [requests], concurrency, forget=False)

    return run_round


def _full_pool(deployment: Deployment, number: int) -> Figures:
    """With the documents and the 12 new ones, the pool has been given more than it holds."""
    new = range(100 + 12 * number, 112 + 12 * number)
    if deployment.system.offloads:
        send(deployment, _ask(deployment.shape, new, 1, "store"), 2)
    return measure(deployment, [_ask(deployment.shape, new, 1, "ask")], _AT_A_TIME, forget=True)


def trace_block_tokens(shape: Shape) -> int:
    """What each block of 512 tokens in the agents' trace is scaled down to."""
    return shape.document_tokens // 512


def agents(trace: Path, requests_per_round: int) -> Workload:
    """Replays the trace from its middle, in order, with all lengths scaled down."""
    opener = lzma.open if trace.suffix == ".xz" else open
    with opener(trace, "rt") as file:
        lines = [line for line in file if line.strip()]

    def run_round(deployment: Deployment, number: int) -> Figures:
        shape, first = deployment.shape, len(lines) // 2 + number * requests_per_round
        block_tokens = trace_block_tokens(shape)
        block = cache(lambda block_id: _tokens(shape, block_tokens, "agents", block_id))
        requests = []
        for entry in map(json.loads, lines[first : first + requests_per_round]):
            prompt = [token for each in entry["hash_ids"][:1024] for token in block(each)]
            requests.append(Request(prompt, max(entry["output_length"] * block_tokens // 512, 1)))
        return measure(deployment, [requests], _AT_A_TIME, forget=False)

    return Workload("agents", "coding agents' trace", "requests_per_s", run_round)


def _replicas(deployment: Deployment, number: int) -> Figures:
    order = list(range(DOCUMENTS))
    if number == 0:  # Each replica sees each document once.
        for _ in range(2):
            send(deployment, _ask(deployment.shape, order, 1, "store"), 2)
            order = [*order[1:], order[0]]
    chance = random.Random(number)
    shuffled = [each for _ in range(2) for each in chance.sample(order, len(order))]
    requests = _ask(deployment.shape, shuffled[:24], 64, "replicas", number)
    return measure(deployment, [requests], _AT_A_TIME, forget=False)


def _after_restart(deployment: Deployment, number: int) -> Figures:
    """Each round asks about other documents, so that each is the first request for its own."""
    requests = _ask(deployment.shape, range(3 * number, 3 * number + 3), 1, "restart")
    return measure(deployment, [requests], 3, forget=False)


def _daemon_restart(deployment: Deployment, number: int) -> Figures:
    """Even rounds kill the daemon, and odd ones stop it. A request that fails ends the run."""
    restart, shape = deployment.setting.restart_server, deployment.shape
    assert restart is not None
    turns, hits, done = itertools.count(), Semaphore(0), Event()
    missed: list[float] = []  # When each request that missed was sent.

    def ask_until_done() -> None:
        while not done.is_set():
            turn, sent = next(turns), time.monotonic()
            (request,) = _ask(shape, [turn % DOCUMENTS], 1, "daemon", number, turn)
            if deployment.engines[0].complete(request.prompt).cached_tokens < shape.document_tokens:
                missed.append(sent)
            else:
                hits.release()

    def await_hits(count: int) -> None:
        if not all(hits.acquire(timeout=60) for _ in range(count)):
            raise deployment.engines[0].process.error("had no hit for a minute")

    with ThreadPoolExecutor(_AT_A_TIME) as threads:
        clients = [threads.submit(ask_until_done) for _ in range(_AT_A_TIME)]
        try:
            await_hits(DOCUMENTS)
            signalled = time.monotonic()
            restart(signal.SIGTERM if number % 2 else signal.SIGKILL)
            while hits.acquire(blocking=False):
                pass
            await_hits(4 * DOCUMENTS)
        finally:
            done.set()
            for client in clients:
                client.result()
    after = [sent - signalled for sent in missed if sent > signalled]
    return {"last_miss_ms": 1e3 * max(after, default=0), "missed_requests": len(after)}


MOST_ROUNDS_AFTER_RESTART = DOCUMENTS // 3
_RATE = "requests_per_s"
ONE_ENGINE = [
    Workload("long-prompt", "TTFT on 32K offloaded tokens", "ttft_ms", _long_prompt, True),
    Workload("documents", "documents, 64 tokens out", _RATE, _documents(64, 18), True),
    Workload("documents-1", "documents, 1 token out", _RATE, _documents(1, 64), True),
    Workload("burst", "one document, 6 questions at once", _RATE, _burst, True),
    Workload("no-reuse", "no reuse, 48 at a time", _RATE, _no_reuse(48, 8, 64)),
    Workload("no-reuse-256", "no reuse, 256 at a time", _RATE, _no_reuse(256, 64, 128)),
]
DAEMON_RESTART = Workload(
    "daemon-restart", "the last miss after a daemon restart", "last_miss_ms", _daemon_restart, True
)
FULL_POOL = Workload("full-pool", "12 new documents in a full pool", _RATE, _full_pool)
REPLICAS = Workload("replicas", "two replicas", _RATE, _replicas)
RESTART = Workload("restart", "TTFT after an engine restart", "ttft_ms", _after_restart)
