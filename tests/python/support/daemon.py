import json
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

PROGRAMS = Path(sysconfig.get_path("scripts"))


def eventually(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(pause)


class Daemon:
    """The installed kvdepotd, on a socket of its own."""

    def __init__(self, pool="64MiB", settings="", prefix=(), programs=PROGRAMS):
        self._pool, self._prefix, self._programs = pool, prefix, programs
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        self.socket = f"{self._folder.name}/socket"
        self._settings = Path(self._folder.name, "settings.yaml")
        self.start(settings)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()

    def start(self, settings="", pool=None):
        self._settings.write_text(f"host_pool:\n  size: {pool or self._pool}\n{settings}")
        command = [self._programs / "kvdepotd", "--socket", self.socket, "--config", self._settings]
        self._process = subprocess.Popen([*self._prefix, *command])
        eventually(self._is_ready, seconds=120)

    def upgrade(self):
        """Goes from an earlier release's programs to the installed ones."""
        self._programs = PROGRAMS

    @property
    def pid(self):
        return self._process.pid

    def stop(self):
        """A clean stop writes the pool to the lower tiers."""
        self._process.terminate()
        assert self._process.wait() == 0

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        tasks = Path(f"/proc/{self._process.pid}/task")
        eventually(lambda: all("T (stopped)" in f.read_text() for f in tasks.glob("*/status")))
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def frozen_for(self, seconds, then_killed=False):
        """For a test whose own thread will be waiting for the daemon."""
        last = signal.SIGKILL if then_killed else signal.SIGCONT
        timer = threading.Timer(seconds, self._process.send_signal, [last])
        with self.frozen():
            timer.start()
            try:
                yield
            finally:
                timer.join()

    def run(self, *arguments):
        command = [self._programs / "kvdepot", "--socket", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def status(self):
        result = self.run("status", "--json")
        return json.loads(result.stdout) if result.returncode == 0 else None

    def holds(self, **expected):
        """Waits until the named holdings have these values."""

        def reached():
            holdings = self.status()["holdings"]
            return all(holdings[name] == value for name, value in expected.items())

        eventually(reached)

    def _is_ready(self):
        assert self._process.poll() is None, "kvdepotd has exited"
        status = self.status()
        pool = status and status["host_pool"]
        return pool and pool["ready_bytes"] == pool["capacity_bytes"]
