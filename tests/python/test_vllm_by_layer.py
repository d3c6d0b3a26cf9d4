"""Hits that are loaded under the forward pass, with vLLM's scheduler and the pretend model."""

import itertools
import random

import pytest
import torch
from support.engine import FULL, LOCAL, MAMBA, SCHEDULER, WINDOW
from vllm.v1.request import RequestStatus

import kvdepot
from kvdepot._layout import in_order
from kvdepot.vllm._support import why_not_by_layer

PROMPT = list(range(150))  # Four chunks of 32, and a bit.
LONGER = PROMPT + [7] * 70  # After the hit it takes two steps, each of which completes a chunk.
PLAIN = (FULL, FULL)
HYBRID = (WINDOW, FULL, WINDOW, FULL)
OWN_CACHE = {"enable_prefix_caching": True}
OVERLAPPED = {"overlapped": True, **OWN_CACHE}
TENSOR = {"tensor_parallel_size": 2}
PIPELINE = {"pipeline_parallel_size": 2}

ENGINES = pytest.mark.parametrize(
    ("layers", "options"),
    [
        pytest.param(PLAIN, {}, id="plain"),
        pytest.param(PLAIN, TENSOR | OVERLAPPED | {"gpu_calls": True}, id="tensor-overlapped"),
        pytest.param(HYBRID, TENSOR | OWN_CACHE, id="hybrid-tensor"),
        pytest.param(HYBRID, PIPELINE | OVERLAPPED, id="hybrid-pipeline-overlapped"),
        pytest.param((LOCAL, FULL), OVERLAPPED, id="chunked-local-overlapped"),
    ],
)


@pytest.fixture
def start(start_engine):
    """Starts an engine that loads by layer, after one that does not has stored the prompt."""

    def start(layers=PLAIN, settings=None, **options):
        settings = settings or {}
        first = start_engine(layers, settings=settings, **options)
        first.hit(PROMPT)
        first.close()
        by_layer = {"by_layer": True, **settings}
        return start_engine(layers, settings=by_layer, scheduler_cls=SCHEDULER, **options)

    return start


def add_failing(engine, prompt=LONGER, new_tokens=5):
    """The last rank's share of the lease goes with its attachment, so its load alone fails."""
    engine.may_misread = True
    request = engine.add_hit(prompt, new_tokens)
    engine.ranks[-1].kv_connector.unregister_kv_caches()
    engine.ranks[-1].kv_connector.restore_kv_caches()
    return request


@ENGINES
def test_a_hit_is_loaded_in_the_step_that_uses_it(start, start_engine, daemon, layers, options):
    engine = start(layers, **options)
    request = engine.add_hit(LONGER)
    with daemon.frozen_for(0.3):  # A layer that did not wait would come too early.
        engine.step()
    assert (request.status, engine.computed[request.request_id]) == (RequestStatus.RUNNING, 64)
    engine.drain()
    engine.assert_answered(request)
    assert (engine.computed[request.request_id], request.num_preemptions) == (220 - 128, 0)
    assert engine.stats["loads"] == len(engine.ranks)
    assert start_engine(layers, **options).hit(LONGER) == 192
    daemon.holds(leases=0, pending_transfers=0)


def test_a_request_that_ends_in_that_step_is_stored_and_shared(start, start_engine):
    engine = start(**OWN_CACHE)
    assert engine.hit(LONGER[:180]) == 128
    assert (engine.hit(LONGER[:180]), engine.stats["loads"]) == (176, 1)
    assert start_engine().hit(LONGER) == 160


def test_a_hit_continues_one_in_vllms_own_cache(start):
    engine = start(HYBRID, **OWN_CACHE)
    assert [engine.hit(PROMPT[:110]), engine.hit(PROMPT)] == [96, 128]


def test_layers_are_described_in_order_and_with_their_type(start, monkeypatch):
    described = []
    describe = kvdepot._client.describe
    monkeypatch.setattr(
        kvdepot._client, "describe", lambda groups: described.append(groups) or describe(groups)
    )
    start(HYBRID)
    assert len(described[-1]) == 2
    assert [(layer.name, layer.tensor.dtype) for layer in in_order(described[-1])] == [
        (f"model.layers.{i}.attn", torch.bfloat16) for i in range(4)
    ]


def test_a_full_graph_waits_for_all_layers_first(start, daemon):
    engine = start()
    engine.full_graph = True
    request = engine.add_hit(PROMPT[:129])
    with daemon.frozen_for(0.3):
        engine.step()
    engine.assert_answered(request)


@ENGINES
def test_nothing_comes_of_a_load_that_failed_on_one_rank(
    start, start_engine, daemon, layers, options
):
    engine = start(layers, **options)
    request = add_failing(engine)
    engine.drain()
    engine.assert_answered(request)
    assert engine.misread[request.request_id] == (2 if "overlapped" in options else 1)
    assert (engine.stats["failed_loads"], request.num_preemptions) == (1, 1)
    engine.may_misread = False
    assert engine.hit(LONGER) >= 192  # The model checks what was stored, and what vLLM has kept.
    assert start_engine(layers, **options).hit(LONGER) == 192
    daemon.holds(leases=0, pending_transfers=0)


@pytest.mark.parametrize("options", [OWN_CACHE, OVERLAPPED], ids=["in-turn", "overlapped"])
def test_other_requests_do_not_share_a_failed_load(start, options):
    engine = start(max_num_batched_tokens=256, **options)
    failing = add_failing(engine)
    same_step = engine.add([*LONGER, 1])
    engine.step()
    next_step = engine.add([*LONGER, 2])
    engine.drain()
    for request in (failing, same_step, next_step):
        engine.assert_answered(request)
    assert set(engine.misread) == {failing.request_id}


@pytest.mark.parametrize("ending", ["abort", "preemption", "reset"])
def test_a_request_leaves_before_its_load_is_known_to_have_failed(start, start_engine, ending):
    engine = start(**TENSOR, **OVERLAPPED)
    request = add_failing(engine, LONGER[:180])
    engine.step()
    assert engine.misread and not request.num_output_tokens
    if ending == "abort":
        engine.abort(request)
    elif ending == "preemption":  # As for want of blocks, which keeps the output in flight.
        engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    else:
        engine.scheduler.reset_prefix_cache()
    engine.drain()
    if ending != "abort":
        engine.assert_answered(request)
    assert start_engine(**TENSOR).hit(LONGER) == (128 if ending == "abort" else 160)


def test_a_store_that_was_held_back_does_not_outlast_a_sleep(start, start_engine):
    engine = start()
    request = engine.add_hit(LONGER[:180])
    engine.step()
    engine.assert_answered(request)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.models[0].scramble()
    engine.drain()
    assert start_engine().hit(LONGER) == 128


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "frozen"])
def test_the_daemon_is_lost_in_the_middle_of_the_pass(start, daemon, killed):
    engine = start(HYBRID, settings={"transfer_timeout": 60 if killed else 1}, **OVERLAPPED)
    engine.may_misread = True
    request = engine.add_hit(LONGER, new_tokens=5)
    with daemon.frozen_for(0.5, then_killed=True) if killed else daemon.frozen():
        engine.step()
    engine.drain()
    engine.assert_answered(request)
    assert engine.misread[request.request_id]
    assert (engine.stats["failed_loads"], request.num_preemptions) == (1, 1)


def test_a_daemon_that_froze_while_writing_keeps_only_those_blocks(start, monkeypatch):
    engine = start(settings={"transfer_timeout": 1})
    pool = engine.scheduler.kv_cache_manager.block_pool
    with monkeypatch.context() as patch:
        patch.setattr(kvdepot.Operation, "done", lambda self, timeout=0: not self._layers)
        request = engine.add_hit(PROMPT)
        engine.step_until(request.is_finished)
        engine.step_until(lambda: len(engine.scheduler.connector._scheduler.pins) == 1)
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1 - 128 // 16
    engine.drain()
    engine.assert_answered(request)
    assert request.num_preemptions == 1


def test_a_layer_that_never_waits_ends_loading_by_layer(start, caplog):
    engine = start()
    engine.may_misread = True
    engine.layers_without_hook = ["model.layers.0.attn"]
    first = engine.add(PROMPT)
    engine.drain()
    engine.assert_answered(first)
    assert first.num_preemptions == 1
    second = engine.add_hit(PROMPT)
    engine.step()
    assert second.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.drain()
    engine.assert_answered(second)
    assert caplog.text.count("not by layer: model.layers.0.attn did not wait") == 1


def test_recurrent_layers_are_loaded_whole(start, caplog):
    engine = start((MAMBA, FULL), settings={"chunk_tokens": 16}, **OWN_CACHE)
    request = engine.add_hit(PROMPT)
    engine.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.drain()
    engine.assert_answered(request)
    assert caplog.text.count("not by layer: recurrent layers") == 1


def test_so_are_those_of_an_engine_with_a_drafter_or_micro_batches(start_engine):
    scheduler = start_engine().scheduler
    config, cache = scheduler.vllm_config, scheduler.kv_cache_config
    assert why_not_by_layer(config, cache) is None
    config.parallel_config.enable_dbo = True  # vLLM starts with neither on a CPU.
    assert "micro-batches" in why_not_by_layer(config, cache)
    config.speculative_config = object()
    assert "drafter" in why_not_by_layer(config, cache)


def test_it_is_refused_without_its_scheduler(start_engine):
    with pytest.raises(ValueError, match=f"needs --scheduler-cls {SCHEDULER}"):
        start_engine(settings={"by_layer": True})


@ENGINES
def test_random_traffic_with_failures(start, start_engine, daemon, monkeypatch, layers, options):
    chance = random.Random(7)
    engine = start(layers, blocks=60, **options)
    engine.may_misread = True
    load, calls = kvdepot.Client.load, itertools.count(1)

    def unreliable(client, keys, *arguments, **named):
        lost = next(calls) % 5 == 0
        return load(client, [key[::-1] if lost else key for key in keys], *arguments, **named)

    requests, aborted = [], []
    with monkeypatch.context() as patch:
        patch.setattr(kvdepot.Client, "load", unreliable)
        for number in range(60):
            earlier = [list(each.all_token_ids) for each in requests[-20:]]
            stem = chance.choice([*earlier, PROMPT])[: chance.choice([40, 100, 170, 170])]
            tail = [1000 + number] * chance.randrange(1, 50)
            requests.append(engine.add(stem + tail, new_tokens=chance.randrange(1, 30)))
            for _ in range(chance.randrange(12)):
                engine.step()
            victim = chance.choice(requests[-5:])
            if chance.random() < 0.25 and not victim.is_finished():
                engine.abort(victim)
                aborted.append(victim)
        engine.drain()
    for request in set(requests) - set(aborted):
        engine.assert_answered(request)
    assert aborted and engine.stats["loads"] > 0 and engine.stats["failed_loads"] > 0
    daemon.holds(leases=0, pending_transfers=0, in_use_objects=0)
    checker = start_engine(layers, role="kv_consumer", **options | {"enable_prefix_caching": False})
    assert sum(checker.hit(request.all_token_ids) for request in requests) > 0
