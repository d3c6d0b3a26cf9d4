"""A rank's half of the connector, on tensors laid out as vLLM does. It runs without vLLM."""

from types import SimpleNamespace

import pytest
import torch
from support.daemon import eventually
from support.tensors import noise, same_bytes

import kvdepot
from kvdepot.vllm import engine_groups
from kvdepot.vllm._jobs import LoadJob, StoreJob
from kvdepot.vllm._worker import Worker

KEYS = kvdepot.keys_from_tokens(range(96), 32)
BLOCKS = 30


def group_of(manager, names, **params):
    config = SimpleNamespace(manager_cls=type(manager, (), {}), params=SimpleNamespace(**params))
    return SimpleNamespace(
        manager_config=config, block_size=16, kv_cache_specs=dict.fromkeys(names)
    )


CONFIG = SimpleNamespace(
    num_blocks=BLOCKS,
    kv_cache_groups=[
        group_of("FullAttentionManager", "ab"),
        group_of("SlidingWindowManager", "cd", sliding_window=32, extra_retained_tokens=0),
    ],
)


def allocate(order, heads, device):
    """As [layer, block, head, token, content], over memory in the given order."""
    sizes = {"L": 2, "B": BLOCKS, "H": heads, "N": 16, "C": 256}
    physical = noise([sizes[axis] for axis in order], torch.int16, device)
    return physical.permute([order.index(axis) for axis in "LBHNC"])


def start_worker(daemon, buffer):
    # Both groups lie over the same bytes, and a block belongs to one of them at a time.
    layers = dict(zip("abcd", [*buffer, *buffer], strict=True))
    groups = engine_groups(layers, CONFIG)
    namespace = kvdepot.Namespace("test", "1")
    worker = Worker(
        lambda: kvdepot.Client(namespace, groups, socket=daemon.socket, chunk_tokens=32), timeout=30
    )
    worker.attach()
    daemon.holds(workers=1)  # Opening a busy GPU may take longer than `attach` waits.
    return worker


def poll(until_ended):
    results = []
    eventually(lambda: results.append(until_ended()) or results[-1])
    return results[-1]


# On a GPU the daemon stages the small pages, and copies the large ones directly.
@pytest.mark.parametrize("heads", [2, 16])
@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_a_store_sleep_and_load(daemon, device, order, heads):
    buffer = allocate(order, heads, device)
    computed = torch.empty_like(buffer).random_()
    worker = start_worker(daemon, buffer)
    if device.type == "cuda":
        torch.cuda._sleep(10**8)  # The forward pass is still running when the store is started.
    buffer.copy_(computed)
    worker.start_stores([StoreJob(7, KEYS, 0, [[9, 3, 4, 1, 8, 2], [0, 0, 0, 5, 6, 7]], True)])
    assert poll(worker.poll_stores) == [7]

    worker.detach()
    daemon.holds(mapped_bytes=0)
    expected = buffer.random_().clone()
    worker.attach()
    blocks = [[-1, 20, 12, 29, 14, 15], [0, 0, 0, 0, 17, 16]]
    worker.start_loads([LoadJob("request", KEYS, blocks, lease=0)])
    assert poll(worker.poll_loads) == {"request": True}
    expected[:, [20, 12, 29, 14, 15, 17, 16]] = computed[:, [3, 4, 1, 8, 2, 6, 7]]
    assert same_bytes(buffer, expected)
    worker.detach()


def test_failures_are_reported_and_not_raised(daemon, device):
    worker = start_worker(daemon, allocate("LBHNC", 2, device))
    blocks = [[1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 7, 8]]
    worker.start_loads([LoadJob("not cached", KEYS, blocks, lease=0)])
    assert poll(worker.poll_loads) == {"not cached": False}
    daemon.kill()
    worker.start_stores([StoreJob(1, KEYS, 0, blocks, False)])
    assert poll(worker.poll_stores) == [1]
    worker.detach()
    worker.start_loads([LoadJob("asleep", KEYS, blocks, lease=0)])
    assert worker.poll_loads() == {"asleep": False}
    assert worker.statistics.counts == {"failed_loads": 2, "failed_stores": 1}
