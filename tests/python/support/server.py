import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from support.daemon import eventually


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@contextmanager
def running(command, environment):
    """Runs an engine, and at the end kills it with all its processes."""
    folder = Path(__file__).parent.parent
    process = subprocess.Popen(
        command, cwd=folder, env=os.environ | environment, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def await_health(http, *processes):
    def is_up():
        assert all(each.poll() is None for each in processes), "the engine has exited"
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    eventually(is_up, seconds=900, pause=0.5)
