"""Loads by layer, and the stores that depend on them. It runs without vLLM."""

import time

import pytest
import torch
from support.tensors import noise, same_bytes

import kvdepot
from kvdepot import Client, EngineGroup, Layer, Namespace

AXES = ("kv", "page", "slot", "head", "channel")
NAMES = ("first", "second", "third")
KEYS = kvdepot.keys_from_tokens(range(12), 4)
PAUSE = 0.5


@pytest.fixture
def cache(device):
    return noise((len(NAMES), 2, 10, 4, 2, 8), torch.bfloat16, device)


@pytest.fixture
def client(daemon, cache):
    """Has stored two chunks from blocks 1 and 2. Its second layer is in a group of its own."""
    first, second, third = (Layer(name, cache[i], AXES, depth=i) for i, name in enumerate(NAMES))
    groups = [EngineGroup([first, third], 4), EngineGroup([second], 4)]
    with Client(Namespace("test", "1"), groups, socket=daemon.socket) as client:
        client.wait_until_attached(30)
        assert client.store(KEYS[:2], [[1, 2]] * 2).wait().stored_objects == 4
        yield client


def load(client, keys=KEYS[:2], **options):
    return client.load(keys, [[7, 8]] * 2, by_layer=True, **options)


def store_on_top(client, load):
    return client.store(KEYS, [[3]] * 2, first_chunk=2, depends_on=[load])


def stream_of(device):
    if device.type != "cuda":
        pytest.skip("only a GPU has streams")
    torch.cuda.synchronize()
    return torch.cuda.current_stream()


@pytest.mark.parametrize("layers", [NAMES, range(3)], ids=["names", "indexes"])
def test_each_layer_is_there_after_its_wait(daemon, client, cache, layers):
    seen = cache.clone()
    with daemon.frozen_for(PAUSE):
        loading = load(client)
        for index, layer in enumerate(layers):
            loading.wait_for_layer(layer)
            seen[index].copy_(cache[index])
    assert loading.wait().error is None
    assert same_bytes(seen[:, :, 7:9], cache[:, :, 1:3])


def test_the_stream_waits_and_the_host_does_not(daemon, client, device):
    stream = stream_of(device)
    with daemon.frozen():
        loading = load(client)
        loading.wait_for_layer("first")
        time.sleep(PAUSE)
        assert not stream.query()
    stream.synchronize()
    assert loading.wait().error is None


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "frozen"])
def test_a_lost_daemon_ends_the_wait(daemon, client, cache, killed):
    start = time.monotonic()
    with daemon.frozen_for(PAUSE, then_killed=True) if killed else daemon.frozen():
        loading = load(client, timeout=60 if killed else PAUSE)
        loading.wait_for_layer("third")
        if cache.is_cuda:
            torch.cuda.synchronize()
        assert PAUSE <= time.monotonic() - start < 30
        outcome = loading.wait()
    assert outcome.error.code == ("UNAVAILABLE" if killed else "DEADLINE_EXCEEDED")
    assert outcome.unfilled_chunks == [0, 1]


@pytest.mark.parametrize("fails", [False, True], ids=["loaded", "failed"])
def test_a_store_follows_the_load_that_it_depends_on(daemon, client, cache, fails):
    with daemon.frozen_for(PAUSE):  # On a GPU, the store is sent before the load has ended.
        loading = load(client, [KEYS[0], bytes(16)] if fails else KEYS[:2])
        loading.wait_for_layer("third")
        if not cache.is_cuda:
            loading.wait()
        storing = store_on_top(client, loading)
    error = storing.wait().error
    assert (error and error.code) == ("ABORTED" if fails else None)
    daemon.holds(pending_transfers=0, objects=4 if fails else 6)
    assert client.lookup(KEYS).wait().chunks == (2 if fails else 3)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_wrong_uses_are_refused_by_name(daemon, client):
    with daemon.frozen():
        loading = load(client)
        for layer in ("fourth", 3, -1):
            with pytest.raises(ValueError, match=f"loads no layer {layer!r}"):
                loading.wait_for_layer(layer)
        early = store_on_top(client, loading)
        assert "has not ended" in early.wait().error.message
        with pytest.raises(ValueError, match="loads no layer 0"):
            early.wait_for_layer(0)
