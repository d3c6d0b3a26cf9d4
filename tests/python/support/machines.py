"""Two machines on this one. Each has its own network and shared memory, and a cable joins them."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

from support.daemon import Daemon

CARD = "cable"


@dataclass
class Machine:
    address: str
    prefix: list[str]  # Runs the command that follows it there.
    daemon: Daemon


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def two_machines():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode != 0:
        pytest.skip("needs `ip`, and the right to make network namespaces")
    names = [f"kvdepot-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add {CARD} netns {names[0]} type veth peer name {CARD} netns {names[1]}")
        machines = []
        for number, name in enumerate(names):
            address = f"192.0.2.{number + 1}"
            ip(f"-n {name} address add {address}/24 dev {CARD}")
            for card in (CARD, "lo"):
                ip(f"-n {name} link set {card} up")
            own_memory = 'mount -t tmpfs none /dev/shm && exec "$@"'
            prefix = ["ip", "netns", "exec", name, "unshare", "--ipc", "sh", "-c", own_memory, "sh"]
            machines.append(Machine(address, prefix, stack.enter_context(Daemon(prefix=prefix))))
        yield machines
