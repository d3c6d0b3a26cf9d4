"""The linker on SGLang's own pool classes, with every byte compared."""

import argparse
import random
import secrets
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang", reason="`./run test engines` installs SGLang")

from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from bench.sglang_linker import configure_sglang, linker_on, measure, slots_of, store
from kvdepot.sglang._slots import SlotRing

PAGE, PAGES = 16, 32
COMMON = {"size": PAGE * PAGES, "page_size": PAGE, "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 16, "dtype": torch.bfloat16}


def make_pool(kind, device):
    """Returns it, and the tensors of each of its parts, with their slots or pages first."""
    common = COMMON | {"device": device.type}
    if kind == "latent":
        shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "dtype": torch.bfloat16}
        pool = pools.MLATokenToKVPool(**common, **shape, layer_num=2)
        return pool, {PoolName.KV: pool.kv_buffer}
    if kind == "window":
        ids = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
        pool = SWAKVPool(**common, **HEADS, **ids, size_swa=PAGE * PAGES)
        parts = {PoolName.KV: pool.full_kv_pool, PoolName.SWA: pool.swa_kv_pool}
        return pool, {name: part.k_buffer + part.v_buffer for name, part in parts.items()}
    if kind == "recurrent":
        state = SimpleNamespace(
            shape=SimpleNamespace(conv=[(24, 3)], temporal=(2, 8, 8)),
            dtype=SimpleNamespace(conv=torch.bfloat16, temporal=torch.float32),
            is_kda=False,
        )
        mamba = pools.MambaPool(
            size=PAGES,
            spec_state_size=0,
            cache_params=state,
            mamba_layer_ids=[0, 2],
            device=device.type,
        )
        pool = pools.HybridLinearKVPool(
            **common, **HEADS, full_attention_layer_ids=[1], mamba_pool=mamba
        )
        return pool, {
            PoolName.KV: pool.full_kv_pool.k_buffer + pool.full_kv_pool.v_buffer,
            PoolName.MAMBA: [*mamba.mamba_cache.temporal, *mamba.mamba_cache.conv[0]],
        }
    changes = {
        "full": {},
        "hnd": {"kv_cache_layout": "hnd"},
        "fp8": {"dtype": torch.float8_e4m3fn},
        "narrow values": {"v_head_dim": 8},
    }
    pool = pools.MHATokenToKVPool(**common, **HEADS | changes[kind], layer_num=2)
    return pool, {PoolName.KV: pool.k_buffer + pool.v_buffer}


@pytest.fixture
def start(daemon, device):
    linkers = []

    def start(pool, *components, settings=None, arguments=None, **params):
        server_args = configure_sglang(device.type, **arguments or {})
        settings = {"socket": daemon.socket} | (settings or {})
        linkers.append(linker_on(pool, server_args, settings, *components, **params))
        return linkers[-1]

    yield start
    for linker in linkers:
        linker.close()


@pytest.mark.parametrize(
    "kind", ["full", "hnd", "fp8", "narrow values", "latent", "window", "recurrent"]
)
def test_what_is_stored_loads_exactly_into_other_slots(daemon, device, start, kind):
    pool, parts = make_pool(kind, device)
    component = {"window": [ComponentType.SWA], "recurrent": [ComponentType.MAMBA]}.get(kind, [])
    linker = start(pool, *component, sliding_window_size=20)
    hashes = [secrets.token_hex(32) for _ in range(6)]
    last_pages = {PoolName.KV: 6, PoolName.SWA: 2, PoolName.MAMBA: 1}

    def place():
        """The transfers, and the rows of each part that they name."""
        transfers, rows = [], {}
        for name in parts:
            pages = torch.randperm(PAGES, device=device)[: last_pages[name]]
            slots = pages if name == PoolName.MAMBA else slots_of(pages, PAGE)
            transfers.append(PoolTransfer(name, keys=hashes[-len(pages) :], device_indices=slots))
            rows[name] = pages if kind == "hnd" else slots
        return transfers, rows

    tensors = [(name, it.view(torch.uint8)) for name, part in parts.items() for it in part]
    transfers, rows = place()
    contents = [tensor.random_()[rows[name]] for name, tensor in tensors]
    assert linker.lookup("", transfers) == []
    assert store(linker, transfers)

    transfers, rows = place()
    assert linker.lookup("", transfers) == ([6] if component else [1, 2, 3, 4, 5, 6])
    expected = [tensor.random_().clone() for _, tensor in tensors]
    assert linker.prefetch(transfers).result()
    for (name, tensor), image, content in zip(tensors, expected, contents, strict=True):
        assert torch.equal(tensor, image.index_copy_(0, rows[name], content))
    daemon.holds(leases=0)


def test_a_hit_that_is_not_loaded_is_released(daemon, device, start):
    linker = start(make_pool("full", device)[0])
    slots = torch.arange(2 * PAGE, device=device)
    transfers = [PoolTransfer(PoolName.KV, keys=["aa", "bb"], device_indices=slots)]
    store(linker, transfers)

    def another_rank_misses(can_resume, operation):
        can_resume[1:] = 0

    result = linker.submit_lookup("", transfers).result()
    assert linker.select_prefetch_path(result, 2, None, another_rank_misses)[0] == 0
    daemon.holds(leases=0)

    with daemon.frozen():
        aborted = linker.submit_lookup("", transfers)
        assert not aborted.cancel() and not aborted.done()
    aborted.result()
    assert linker.select_prefetch_path([], 2, None, lambda *_: None)[0] == 0
    daemon.holds(leases=0)

    result = linker.submit_lookup("", transfers).result()
    assert linker.select_prefetch_path(result, 2, None, lambda *_: None)[0] == 2
    daemon.holds(leases=1)
    linker.num_completed_offloads()  # SGLang had no room for it, and has gone on.
    daemon.holds(leases=0)


def test_a_reset_ends_all_that_is_under_way(daemon, device, start):
    linker = start(make_pool("full", device)[0])
    slots = torch.arange(PAGE, device=device)
    transfers = [PoolTransfer(PoolName.KV, keys=["aa"], device_indices=slots)]
    with daemon.frozen():
        futures = [linker.submit_lookup("", transfers), linker.prefetch(transfers)]
        linker.offload(transfers)
        linker.reset()
        assert [each.result(0) for each in futures] == [[], False]
        assert linker.num_completed_offloads() == 0


def test_what_is_not_supported_is_refused_by_name(device, start):
    pool, window = (make_pool(kind, device)[0] for kind in ("full", "window"))
    sparse = type("SparsePool", (pools.MHATokenToKVPool,), {})
    for message, attempt in {
        "did you mean 'tenant'": lambda: start(pool, settings={"tennant": "a"}),
        "pipeline parallelism": lambda: start(pool, pp_size=2),
        "context parallelism": lambda: start(pool, attn_cp_size=2),
        "--enable-memory-saver": lambda: start(pool, arguments={"enable_memory_saver": True}),
        "a SparsePool": lambda: start(sparse(**COMMON, **HEADS, layer_num=1, device=device.type)),
        r"SWAKVPool whose radix tree keeps \['kv'\]": lambda: start(window, sliding_window_size=9),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_the_ring_never_reuses_slots_that_the_daemon_has_yet_to_read(device):
    ring, chance, unread, as_lists = SlotRing(100, device, None), random.Random(1), {}, 0

    def transfer(slots):
        unread[number] = slots[0].slots
        return SimpleNamespace(slot_buffers_free=lambda own=number: own not in unread)

    for number in range(500):
        tokens = chance.randint(1, 40)
        ring.start(tokens, [torch.full((tokens,), number, device=device)], transfer)
        as_lists += isinstance(unread[number], list)
        torch.get_device_module(device).synchronize()
        assert all(slot == own for own, slots in unread.items() for slot in list(slots))
        while unread and chance.random() < 0.6:
            del unread[chance.choice(list(unread))]
    assert 10 < as_lists < 250


def test_the_benchmark_runs(daemon, device):
    options = argparse.Namespace(socket=daemon.socket, device=device.type, tokens=64, rounds=1)
    assert measure("mha", options, configure_sglang(device.type))["bytes"] == 8 << 20
