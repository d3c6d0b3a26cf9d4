import gc
import hashlib
import math
import pickle
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy
import pytest
import torch
from support.daemon import eventually
from support.tensors import noise, same_bytes

import kvdepot
from kvdepot import Client, EngineGroup, Layer, Namespace, Slots
from kvdepot.v1 import cache_pb2_grpc

MODEL = Namespace("test", "1")
AXES = ("kv", "page", "slot", "head", "channel")
KEYS = kvdepot.keys_from_tokens(range(12), 4)


def new_cache(device="cpu", dtype=torch.bfloat16):
    return noise((2, 10, 4, 2, 8), dtype, device)


def attach(daemon, cache, namespace=MODEL, **options):
    groups = [EngineGroup([Layer("only", cache, AXES)], 4)]
    client = Client(namespace, groups, socket=daemon.socket, **options)
    client.wait_until_attached(30)
    return client


def store(client, addresses=(1, 2, 3)):
    assert client.store(KEYS, [addresses]).wait().stored_objects == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_another_client_loads_the_bytes_and_nothing_else(daemon, device, dtype):
    source, target = new_cache(device, dtype), new_cache(device, dtype)
    expected = target.view(torch.uint8).clone()
    expected[:, [9, 0, 5]] = source.view(torch.uint8)[:, [1, 2, 3]]
    with attach(daemon, source) as writer:
        store(writer)
    with attach(daemon, target) as reader:
        hit = reader.lookup([*KEYS, bytes(16)]).wait()
        outcome = reader.load(KEYS, [[9, 0, 5]], lease=hit.lease).wait()
    assert (hit.chunks, hit.error, outcome.error) == (3, None, None)
    assert outcome.bytes == 3 * source[:, 0].nbytes
    assert same_bytes(target.view(torch.uint8), expected)
    daemon.holds(workers=0, leases=0, mapped_bytes=0)


def test_views_made_before_attaching_see_a_load(daemon, device):
    buffer = noise((3, 10, 2, 4, 8), torch.float16, device)
    before = buffer.clone()
    layer = Layer("pair", (buffer[1], buffer[2]), ("page", "head", "slot", "channel"))
    with Client(MODEL, [EngineGroup([layer], 4)], socket=daemon.socket) as client:
        client.wait_until_attached(30)
        store(client)
        assert client.load(KEYS, [[7, 8, 9]]).wait().error is None
    before[1:, 7:] = before[1:, 1:4]
    assert same_bytes(buffer, before)


def test_slots_come_from_a_list_or_a_buffer(daemon, device):
    cache = new_cache(device)
    flat, before = cache.flatten(1, 2), cache.flatten(1, 2).clone()
    order = torch.randperm(40).tolist()
    buffer = torch.tensor(order, device=device)
    with attach(daemon, cache, slot_buffers=[buffer]) as client:
        store(client, Slots(order[:12]))
        load = client.load(KEYS, [Slots(buffer[20:32])])
        assert load.wait().error is None
        assert load.slot_buffers_free()
        with pytest.raises(ValueError, match="has 11 slots, but 3 chunks need 12"):
            client.load(KEYS, [Slots(buffer[:11])])
    before[:, order[20:32]] = before[:, order[:12]]
    assert same_bytes(flat, before)


def test_a_store_waits_for_the_current_stream(daemon, device):
    if device.type != "cuda":
        pytest.skip("only a GPU has streams")
    cache, final = new_cache(device), new_cache(device)
    torch.cuda.synchronize()
    with attach(daemon, cache) as client, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        cache.copy_(final)
        store(client)
        client.load(KEYS, [[7, 8, 9]]).wait()
    assert same_bytes(cache[:, 7:], final[:, 1:4])


@pytest.mark.parametrize(
    "namespace", [Namespace("test", "2"), Namespace("test", "1", attributes={"scale": "2"})]
)
def test_another_namespace_misses(daemon, namespace):
    with attach(daemon, new_cache()) as writer, attach(daemon, new_cache(), namespace) as reader:
        store(writer)
        assert reader.lookup(KEYS).wait() == kvdepot.Hit(0, 0, None)


def test_a_failed_load_names_its_chunks(daemon):
    with attach(daemon, new_cache()) as client:
        store(client)
        outcome = client.load([KEYS[0], bytes(16), KEYS[2]], [[4, 5, 6]]).wait()
    assert (outcome.error.code, outcome.unfilled_chunks) == ("NOT_FOUND", [1])
    assert str(pickle.loads(pickle.dumps(outcome.error))).startswith("chunk 1 is not cached")


def test_a_missing_daemon_is_a_miss_until_it_returns(daemon):
    with attach(daemon, new_cache()) as client:
        daemon.kill()
        assert client.lookup(KEYS).wait().error.code == "UNAVAILABLE"
        assert client.load(KEYS, [[1, 2, 3]]).wait().unfilled_chunks == [0, 1, 2]
        daemon.start()
        client.wait_until_attached(30)
        store(client)


def test_a_flood_of_unique_prompts_never_blocks_and_what_is_shed_is_counted(daemon):
    cache = noise((2, 4, 16, 4, 1024), torch.bfloat16, "cpu")  # 256 KiB a block.
    groups = [EngineGroup([Layer("only", cache, AXES)], 16)]
    prompts = [kvdepot.keys_from_tokens([number] * 64, 16) for number in range(4000)]
    with Client(MODEL, groups, socket=daemon.socket) as client:
        client.wait_until_attached(30)
        with daemon.frozen():  # No store can end, so a call that waited would hang.
            stores = [client.store(keys, [range(4)], timeout=600) for keys in prompts]
            assert not any(each.done() for each in stores)
        outcomes = [each.wait() for each in stores]
    assert {(each.error, each.stored_objects + each.shed_objects) for each in outcomes} == {
        (None, 4)
    }
    shed = sum(each.shed_objects for each in outcomes)
    assert 0 < shed < 4 * len(prompts)
    assert daemon.status()["counters"]["shed_objects"] == shed
    daemon.holds(pending_transfers=0, mapped_bytes=0)


def test_other_threads_run_during_a_wait(daemon):
    with attach(daemon, new_cache()) as client, daemon.frozen():
        load = client.load(KEYS, [[1, 2, 3]], timeout=120)
        canceller = threading.Timer(0.1, load.cancel)
        canceller.start()
        assert load.done(timeout=60)
        assert load.wait().error.code == "CANCELLED"


def test_an_infinite_timeout_waits(daemon):
    with daemon.frozen_for(0.3):
        client = Client(
            MODEL,
            [EngineGroup([Layer("only", new_cache(), AXES)], 4)],
            socket=daemon.socket,
            lookup_timeout=60,
        )
        client.wait_until_attached(math.inf)
    with client:
        with daemon.frozen_for(0.3):
            assert client.lookup(KEYS).done(math.inf)
        with daemon.frozen_for(0.3):
            assert client.store(KEYS, [[1, 2, 3]]).done(math.inf)


def test_a_forgotten_client_detaches(daemon):
    client = attach(daemon, new_cache())
    daemon.holds(workers=1)
    del client
    gc.collect()
    daemon.holds(workers=0, mapped_bytes=0)


def test_keys_follow_the_documented_hash():
    def hashed(*parts):
        return hashlib.sha256(b"".join(parts)).digest()[:16]

    def string(data):
        return struct.pack("<Q", len(data)) + data

    root = hashed(string(b"kvdepot tokens 1"), string(b"lora"), string(b"salt"))
    first = hashed(string(root), string(struct.pack("<2i", 5, 6)))
    image = struct.pack("<Q", 3) + string(b"\0image")
    second = hashed(string(first), string(struct.pack("<2i", 7, 8)), image)
    scope = {"adapter": "lora", "salt": "salt"}
    keys = kvdepot.keys_from_tokens([5, 6, 7, 8, 9], 2, media=[(3, b"\0image")], **scope)
    assert keys == [first, second]

    root = hashed(string(b"kvdepot hashes 1"), string(b"lora"), string(b"salt"))
    assert kvdepot.keys_from_hashes([b"\0a"], **scope) == [hashed(string(root), string(b"\0a"))]


def test_bad_descriptions_are_refused_by_name(daemon):
    with pytest.raises(ValueError, match="'token' is not one of"):
        Layer("a", new_cache(), ("kv", "page", "token", "head", "channel"))
    with pytest.raises(ValueError, match="2 axes are named"):
        Layer("a", new_cache(), ("page", "channel"))
    with pytest.raises(ValueError, match="window_tokens is negative"):
        Layer("a", new_cache(), AXES, window_tokens=-1)
    with pytest.raises(ValueError, match="shares its memory with NumPy"):
        attach(daemon, torch.from_numpy(numpy.zeros((2, 10, 4, 2, 8), numpy.float16)))
    with pytest.raises(ValueError, match="put all on one GPU, or on the CPU"):
        attach(daemon, new_cache().to("meta"))
    with pytest.raises(ValueError, match="contiguous int64"):
        attach(daemon, new_cache(), slot_buffers=[torch.zeros(4, dtype=torch.int32)])
    with pytest.raises(kvdepot.Error, match="must be a multiple of 4"):
        attach(daemon, new_cache(), chunk_tokens=6)


def test_bad_calls_are_refused_by_name(daemon):
    with attach(daemon, new_cache()) as client:
        with pytest.raises(kvdepot.Error, match=r"keys\[1\] has 3 bytes"):
            client.lookup([KEYS[0], b"abc"])
        with pytest.raises(TypeError, match="for each engine group"):
            client.store(KEYS, [1, 2, 3])
        assert client.store(KEYS, [[1, 2, 10]]).wait().error.code == "OUT_OF_RANGE"
    with pytest.raises(kvdepot.Error, match="the client is closed"):
        client.lookup(KEYS)


def test_a_client_whose_memory_was_refused_attaches_to_the_next_daemon(daemon, tmp_path):
    """Failure case 50. A stand-in answers as a daemon does whose CUDA IPC import has failed."""

    class Refusal(cache_pb2_grpc.CacheServicer):
        def Attach(self, request, context):  # noqa: N802
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "cudaIpcOpenMemHandle failed")

    socket = Path(f"{daemon.socket}2")
    Path(f"{socket}.fd").symlink_to(f"{daemon.socket}.fd")
    server = grpc.server(ThreadPoolExecutor(1))
    cache_pb2_grpc.add_CacheServicer_to_server(Refusal(), server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    with Client(
        MODEL, [EngineGroup([Layer("only", new_cache(), AXES)], 4)], socket=socket
    ) as client:
        with pytest.raises(kvdepot.Error, match="cudaIpcOpenMemHandle"):
            client.wait_until_attached(30)
        server.stop(grace=None).wait()
        socket.unlink(missing_ok=True)
        socket.symlink_to(daemon.socket)
        eventually(lambda: client.daemon_info)
        assert client.store(KEYS, [[1, 2, 3]]).wait().stored_objects == 3


def test_a_store_needs_only_the_key_before_its_first(daemon):
    with attach(daemon, new_cache()) as client:
        client.store(KEYS[:2], [[1, 2]]).wait()
        refused = client.store(KEYS[2:], [[3]], first_chunk=2, keys_from=2).wait()
        assert "give the key before the first too" in refused.error.message
        assert client.store(KEYS[1:], [[3]], first_chunk=2, keys_from=1).wait().stored_objects == 1
        assert client.lookup(KEYS).wait().chunks == 3


def test_a_second_try_adds_its_hits_but_not_its_tokens(daemon):
    with attach(daemon, new_cache()) as client:
        client.store(KEYS[:2], [[1, 2]]).wait()
        assert client.lookup([key[::-1] for key in KEYS]).wait().chunks == 0
        assert client.lookup(KEYS, second_try=True).wait().chunks == 2
    counters = daemon.status()["counters"]
    assert (counters["lookup_tokens"], counters["hit_tokens"]) == (12, 8)


def test_hints_retain_release_and_prefetch(daemon, tmp_path):
    settings = f"disk:\n  path: {tmp_path}\n  size: 4MiB\n"
    daemon.kill()
    daemon.start(settings)
    with attach(daemon, new_cache()) as client:
        store(client)
        assert client.retain("chat", KEYS[:2], 60).wait() == kvdepot.Hit(2, 0, None)
        daemon.holds(retentions=1, retained_bytes=512)
        assert client.release_retained("chat").wait().error is None
        daemon.holds(retentions=0, retained_bytes=0)
        assert "24 hours" in client.retain("chat", KEYS, 1e6).wait().error.message
    daemon.stop()
    daemon.start(settings)
    with attach(daemon, new_cache(), fetch_timeout=60) as client:
        assert client.prefetch(KEYS).wait() == kvdepot.Hit(3, 0, None)
        daemon.holds(objects=3, leases=0)
        assert client.lookup(KEYS, session="chat", prefill_tokens_per_second=9).wait().chunks == 3
    with pytest.raises(kvdepot.Error, match="fetch_timeout must be from"):
        Client(MODEL, socket=daemon.socket, chunk_tokens=4, fetch_timeout=0)


@pytest.mark.parametrize(("gpu", "message"), [("0", "give a UUID"), ("GPU-1", "does not see")])
def test_a_gpu_that_cannot_be_reserved_is_named(daemon, gpu, message):
    with Client(
        MODEL, socket=daemon.socket, instance="a", chunk_tokens=4, reserve_gpu=gpu
    ) as client:
        with pytest.raises(kvdepot.Error, match=f"reserve_gpu.*{message}"):
            client.wait_until_attached(3)
        assert client.daemon_info is None
