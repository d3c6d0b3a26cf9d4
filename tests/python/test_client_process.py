"""What a client does when its process is forked or interrupted."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import kvdepot
from kvdepot import Client, EngineGroup, Layer, Namespace

AXES = ("kv", "page", "slot", "head", "channel")
KEYS = kvdepot.keys_from_tokens(range(8), 4)

PROGRAM = """
import os, signal, sys, torch, kvdepot

def attach():
    layer = kvdepot.Layer("only", cache, ("kv", "page", "slot", "head", "channel"))
    groups = [kvdepot.EngineGroup([layer], 4)]
    client = kvdepot.Client(kvdepot.Namespace("test", "1"), groups, socket=sys.argv[1])
    client.wait_until_attached(30)
    return client

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def refusal(call):
    try:
        call()
    except kvdepot.Error as error:
        return error

cache = torch.ones(2, 4, 4, 2, 8)
keys = kvdepot.keys_from_tokens(range(8), 4)
client = attach()
assert client.store(keys, [[0, 1]]).wait().stored_objects == 2
"""


def run(daemon, text):
    command = [sys.executable, "-c", PROGRAM + text, daemon.socket, str(daemon.pid)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_forked_child_is_told_the_fix_exits_and_leaves_its_parent_unharmed(daemon):
    """Failure case 54. The child tries to cancel a load that its parent has under way."""
    printed = run(
        daemon,
        """
def use_everything():
    load.cancel()
    print(refusal(attach), refusal(client.wait_until_attached), sep="\\n")
    print(client.lookup(keys).wait().error, client.store(keys, [[0, 1]]).wait().error, sep="\\n")
    print(load.wait().error, flush=True)
    in_child(lambda: None)

cache[:, 2:] = 0
os.kill(int(sys.argv[2]), signal.SIGSTOP)
load = client.load(keys, [[2, 3]], timeout=100)
in_child(lambda: None)
in_child(use_everything)
os.kill(int(sys.argv[2]), signal.SIGCONT)
assert load.wait().error is None and cache.all()
assert client.lookup(keys).wait().chunks == 2
""",
    )
    assert printed.count("fork before making the first client") == 5


def test_a_child_that_is_forked_after_the_client_was_closed_makes_its_own(daemon):
    text = "client.close()\nin_child(lambda: print(attach().lookup(keys).wait().chunks))"
    assert run(daemon, text) == "2\n"


WAITS = {
    "lookup": lambda client: client.lookup(KEYS).wait(),
    "lookup-done": lambda client: client.lookup(KEYS).done(timeout=600),
    "load": lambda client: client.load(KEYS, [[1, 2]], timeout=600).wait(),
    "load-done": lambda client: client.load(KEYS, [[1, 2]], timeout=600).done(timeout=600),
    "layer": lambda client: client.load(KEYS, [[1, 2]], timeout=600).wait_for_layer(0),
    "attach": lambda _: Client(Namespace("a", "1"), socket="/nowhere").wait_until_attached(600),
}


@pytest.fixture
def python_handles_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.timeout(60)
@pytest.mark.usefixtures("python_handles_ctrl_c")
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_every_wait(daemon, wait):
    """Failure case 55. Otherwise a wait would outlast the test's own time limit."""
    groups = [EngineGroup([Layer("only", torch.ones(2, 4, 4, 2, 8), AXES)], 4)]
    with Client(Namespace("test", "1"), groups, socket=daemon.socket, lookup_timeout=600) as client:
        client.wait_until_attached(30)
        with daemon.frozen(), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            WAITS[wait](client)
