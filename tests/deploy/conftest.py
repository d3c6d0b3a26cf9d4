"""The deployment files and the docs, checked with the real tools. CTest sets KVDEPOT_BUILD."""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KVDEPOT_BUILD", ROOT / "build"))
os.environ["PATH"] = f"{BUILD / 'bin'}:{os.environ['PATH']}"


def run(*command, **options):
    """Returns the standard output of a command that must succeed."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=280, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        return page.read().decode()


def eventually(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Daemon:
    def __init__(self, socket):
        self.socket = socket

    def cli(self, *arguments):
        return json.loads(run("kvdepot", "--socket", self.socket, "--json", *arguments))


@pytest.fixture
def folder():
    # pytest's own folders have names too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


@pytest.fixture
def start(folder):
    """Starts a program that is stopped when the test ends."""
    processes = []

    def start(*command, **options):
        processes.append(subprocess.Popen(list(map(str, command)), **options))

    yield start
    for process in reversed(processes):
        process.terminate()
        process.wait(60)


@pytest.fixture
def start_daemon(folder, start):
    def start_daemon(*flags):
        daemon = Daemon(folder / "kvdepot.sock")
        start("kvdepotd", *flags, "--socket", daemon.socket, "--host-pool-size", "16MiB")
        daemon.cli("health", "--wait", "60s")
        return daemon

    return start_daemon
