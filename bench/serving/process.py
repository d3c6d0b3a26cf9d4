"""The servers that the benchmark starts. All listen on this machine alone."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]

_PATIENCE = 900.0  # Seconds.
_LOG_LINES = 10
_given_ports: set[int] = set()


class ServerError(Exception):
    """A server did not start, or did not answer as it should."""


def free_port() -> int:
    """Never the same one twice, since a server may take a minute to bind its own."""
    while True:
        with socket.create_server((HOST, 0)) as listener:
            port: int = listener.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Process:
    """A command with all its children, writing to a log. It can import this package."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log = log
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        self._command = command
        self._environment = {**os.environ, "PYTHONPATH": path, **environment}
        self._process = self._start()

    def restart(self, signal_number: int) -> None:
        """Starts the command again as soon as the signal has ended it."""
        self._process.send_signal(signal_number)
        self._process.wait()
        self._process = self._start()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not is_ready():
            if self._process.poll() is not None:
                raise self.error(f"exited with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self.error(f"was not ready after {_PATIENCE:g} s")
            time.sleep(0.1)

    def error(self, what: str) -> ServerError:
        lines = self.log.read_text(errors="replace").splitlines()
        # Its last lines often tell only that a child has failed.
        shown = [line for line in lines if re.search(r"\w+Error: ", line)] or lines
        return ServerError("\n".join([f"{what}; from {self.log}:", *shown[-_LOG_LINES:]]))

    def kill(self) -> None:
        """Returns once their memory is free."""
        if self._process.poll() is None:
            children = psutil.Process(self._process.pid).children(recursive=True)
        else:
            children = []
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
                    time.sleep(0.02)

    def _start(self) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as output:
            return subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
