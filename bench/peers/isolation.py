"""Runs one system in a process of its own, which may crash or hang without harm to the others."""

import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from results import Failure, Result

Run = Callable[[Path], Iterator[Result]]  # Takes the path for its server's log.

TAIL_LINES = 15


def run_isolated(system: str, run: Run, timeout: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        logs = Path(name)
        for result in _results(system, run, timeout, logs):
            if isinstance(result, Failure):
                result = replace(result, did_not_run=result.did_not_run.rstrip() + _tails(logs))
            yield result


def _results(system: str, run: Run, timeout: float, logs: Path) -> Iterator[Result]:
    # A fork inherits torch already imported. That is safe while the parent has not touched CUDA.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(system, run, logs, sender))
    child.start()
    sender.close()
    assert child.pid
    os.setpgid(child.pid, child.pid)  # The child does so too, as either may come first.
    deadline = time.monotonic() + timeout
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            result = receiver.recv()
            if result is None:
                return
            yield result
        yield Failure(system, None, f"it had not finished after {timeout:g} s")
    except EOFError:
        yield Failure(system, None, "its worker process died")
    finally:
        os.killpg(child.pid, signal.SIGKILL)  # The group includes its server.
        child.join()


def _work(system: str, run: Run, logs: Path, sender: Connection) -> None:
    os.setpgid(0, 0)
    with (logs / "worker").open("wb") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        for result in run(logs / "server"):
            sender.send(result)
    except Exception:
        sender.send(Failure(system, None, traceback.format_exc(limit=-3)))
    sender.send(None)


def _tails(logs: Path) -> str:
    text = ""
    for log in sorted(logs.iterdir()):
        plain = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(errors="replace"))
        if lines := plain.splitlines()[-TAIL_LINES:]:
            text += f"\nThe {log.name}'s log ends:\n  " + "\n  ".join(lines)
    return text
