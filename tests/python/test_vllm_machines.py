"""Engines whose ranks are on two daemons, of which the scheduler reaches only the first."""

import random
from types import SimpleNamespace

import pytest
from support.daemon import Daemon, eventually
from support.engine import FULL, MAMBA, MLA, SCHEDULER, WINDOW, make_model_folder
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

PROMPT = list(range(200))
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.fixture
def other():
    with Daemon() as running:
        yield running


@pytest.fixture
def start(start_engine, other):
    return lambda *layers, **options: start_engine(*layers, other_machine=other.socket, **options)


def assert_nothing_is_held(*daemons):
    for each in daemons:
        each.holds(leases=0, pending_transfers=0)


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ((FULL, WINDOW), TP),
        ((FULL, WINDOW), TP | {"gpu_calls": True, "overlapped": True}),
        ((MLA, MLA), {"tensor_parallel_size": 4}),
        ((FULL, FULL), PP),
        ((FULL, WINDOW, FULL), TP | PP),
        ((FULL, MAMBA), TP | {"enable_prefix_caching": True}),
        ((FULL, FULL), TP | {"settings": {"by_layer": True}, "scheduler_cls": SCHEDULER}),
    ],
)
def test_a_prompt_hits_after_a_restart(daemon, other, start, layers, options):
    assert start(layers, **options).hit(PROMPT) == 0
    engine = start(layers, **options)
    assert engine.hit(PROMPT, new_tokens=3) == 192
    assert not any(name.startswith("failed") for name in engine.stats)
    for each in (daemon, other):
        counters = each.status()["counters"]
        assert (counters["lookup_tokens"], counters["hit_tokens"]) == (2 * 192, 192)
    assert_nothing_is_held(daemon, other)


def test_the_ranks_agree_on_what_brute_force_finds(daemon, other, start_engine, start):
    """Each daemon gets windows at points of its own, from an engine whose other half is lost."""
    chance, layers = random.Random(1), (FULL, WINDOW)
    with Daemon() as lost:
        settings = {"socket": lost.socket}
        fillers = [
            start_engine(layers, other_machine=lost.socket, **TP),
            start(layers, settings=settings, **TP),
        ]
        engine, below_the_minimum = start(layers, **TP), 0
        for number in range(25):
            prompt = [1000 + number, *PROMPT, *PROMPT][:250]
            resumable = []
            for filler in fillers:
                stored = set()
                for end in chance.sample(range(1, 8), 2):
                    limits = {"max_load_tokens": 0}
                    filler.hit(prompt[: 32 * end + 1], limits=limits)
                    stored |= filler_windows(end)
                resumable.append({n for n in range(1, 8) if {max(n - 2, 0), n - 1} <= stored})
            agreed = max(resumable[0] & resumable[1], default=0)
            below_the_minimum += agreed < min(map(max, resumable))
            assert engine.hit(prompt, limits={"max_offload_tokens": 0}) == 32 * agreed
    assert below_the_minimum >= 3
    assert_nothing_is_held(daemon, other)


def filler_windows(end):
    """The chunks whose window layers are stored for a prompt of so many: its last two windows'."""
    return set(range(max(end - 3, 0), end))


@pytest.mark.parametrize("victim", [0, 1])
def test_without_one_daemon_all_is_computed_and_then_it_hits_again(daemon, other, start, victim):
    dead, alive = (daemon, other) if victim == 0 else (other, daemon)
    engine = start((FULL, WINDOW), **TP)
    engine.hit(PROMPT)
    dead.kill()
    assert engine.hit(PROMPT) == 0
    assert engine.stats["failed_lookups"] > 0
    assert_nothing_is_held(alive)
    dead.start()
    eventually(lambda: engine.hit(PROMPT) == 192)
    assert_nothing_is_held(daemon, other)


def test_a_daemon_that_dies_after_the_lookup_costs_a_recomputation(daemon, other, start):
    engine = start(**TP)
    engine.hit(PROMPT)
    request = engine.add(PROMPT)
    engine.step_until(lambda: engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0])
    other.kill()
    engine.drain()
    engine.assert_answered(request)
    assert engine.computed[request.request_id] == len(PROMPT)
    assert engine.stats["failed_loads"] == 1
    assert_nothing_is_held(daemon)


def test_a_frozen_daemon_or_an_abort_leaves_no_lease(daemon, other, start):
    engine = start(**TP, settings={"lookup_timeout": 0.3, "transfer_timeout": 0.3})
    engine.hit(PROMPT)
    for steps in range(3):
        request = engine.add(PROMPT)
        for _ in range(steps):
            engine.step()
        engine.abort(request)
        engine.drain()
        assert_nothing_is_held(daemon, other)
    with other.frozen():
        assert engine.hit(PROMPT) == 0
    assert_nothing_is_held(daemon)


def test_hints_and_lower_tiers_reach_the_other_machine(daemon, other, start, tmp_path):
    disk = f"disk: {{path: {tmp_path / 'disk'}, size: 64MiB}}"
    other.stop()
    other.start(disk)
    retain = KvHintAction("1", "cpu.retain", "1", {"lease_id": "a"})
    envelope = KvHintsEnvelope("0.1", "1", [retain])
    start(**TP).hit(PROMPT, kv_hints=envelope)
    for each in (daemon, other):
        each.holds(retentions=1)
    other.stop()
    other.start(disk)
    engine = start(**TP)
    assert engine.hit(PROMPT) == 192
    assert other.status()["tiers"][0]["hit_tokens"] == 192


def test_other_weights_on_the_other_machine_are_another_model(start, tmp_path):
    usual, changed = tmp_path / "model", make_model_folder(tmp_path / "changed", b"other weights")

    def hit(folder_there):
        engine = start(**TP)
        config = engine.ranks[1].kv_connector._vllm_config
        config.parallel_config.nnodes, config.model_config.model = 2, str(folder_there)
        handshake = engine.ranks[1].kv_connector.get_handshake_metadata()
        foreign = SimpleNamespace(weights="of another connector")
        engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, 0): foreign, (0, 1): handshake}
        )
        return engine.hit(PROMPT)

    missing = tmp_path / "missing"
    folders = [usual, usual, changed, changed, missing, missing]
    assert list(map(hit, folders)) == [0, 192, 0, 192, 0, 0]


@pytest.mark.parametrize("on_two_machines", [False, True])
def test_decode_context_parallelism(other, start_engine, on_two_machines):
    def start(dcp_size):
        socket = other.socket if on_two_machines else None
        return start_engine(
            (MLA, MLA),
            tensor_parallel_size=4,
            dcp_size=dcp_size,
            other_machine=socket,
            enable_prefix_caching=True,
            settings={"chunk_tokens": 64},
        )

    assert [start(size).hit(PROMPT, new_tokens=3) for size in (2, 4, 1)] == [0, 0, 0]
    for size in (2, 4):
        engine = start(size)
        assert engine.hit(PROMPT[:100]) == 64
        assert engine.hit(PROMPT, new_tokens=3) == 192
