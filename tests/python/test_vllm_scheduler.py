"""vLLM's scheduler drives the connector. The pretend model checks all KV before it uses it."""

import random
import time

import pytest
from support.daemon import eventually
from support.engine import FULL, LOCAL, MAMBA, MLA, PAGE_BYTES, SCHEDULER, WINDOW
from vllm.v1.request import RequestStatus

from kvdepot import Lookup

PROMPT = list(range(150))  # Four chunks of 32, and a bit.
HYBRID = (WINDOW, FULL, WINDOW, FULL)
WITH_OWN_CACHE = {"enable_prefix_caching": True}


def other_prompt(number, tokens=150):
    return [1000 + number] * tokens


def start_loading(engine, daemon):
    """Returns a request that has hit, and whose load will be sent in the next step."""
    request = engine.add_hit(PROMPT)
    daemon.holds(leases=1)
    return request


def test_a_miss_then_a_hit_after_a_restart(start_engine, daemon):
    first = start_engine()
    assert first.hit(PROMPT) == 0
    first.close()
    second = start_engine()
    assert second.hit(PROMPT) == 128
    assert second.hit(other_prompt(1)) == 0
    size = 128 * 2 * 2 * 8 * 2  # Tokens, layers, heads, K and V's channels, bytes.
    assert (first.stats["stored_bytes"], second.stats["loaded_bytes"]) == (size, size)
    daemon.holds(leases=0, pending_transfers=0)


@pytest.mark.parametrize("gpu_calls", [False, True])
def test_a_load_runs_beside_the_forward_pass_of_its_own_step(start_engine, daemon, gpu_calls):
    start_engine().hit(PROMPT)
    engine = start_engine(gpu_calls=gpu_calls)
    engine.add([1, 2], new_tokens=5)
    request = start_loading(engine, daemon)
    (model,) = engine.models
    forward = model.forward

    def forward_until_loaded(*arguments):
        eventually(lambda: daemon.status()["counters"]["loaded_bytes"], seconds=10)
        return forward(*arguments)

    model.forward = forward_until_loaded
    engine.drain()
    engine.assert_answered(request)
    assert engine.computed[request.request_id] == 150 - 128


def test_partial_hits(start_engine):
    engine = start_engine()
    engine.hit(PROMPT)
    assert engine.hit(PROMPT[:70] + other_prompt(1, 40)) == 64
    assert engine.hit(PROMPT[:70] + other_prompt(1, 60)) == 96
    assert engine.hit(PROMPT[:128]) == 96  # The last token must be computed.
    assert engine.hit(PROMPT[:20]) == 0


def test_generated_tokens_are_cached_too(start_engine):
    engine = start_engine(HYBRID)
    request = engine.add(PROMPT[:50], new_tokens=60)
    engine.drain()
    assert engine.hit([*request.all_token_ids, 1, 2, 3]) == 96


@pytest.mark.parametrize("layers", [(FULL, FULL), HYBRID], ids=["full", "hybrid"])
def test_a_hit_continues_one_in_vllms_own_cache(start_engine, layers):
    start_engine(layers).hit(PROMPT)
    engine = start_engine(layers, role="kv_consumer", **WITH_OWN_CACHE)
    engine.hit(PROMPT[:50])
    before = engine.stats["loaded_bytes"]
    assert engine.hit(PROMPT) == 128  # vLLM's own 48 tokens end in the middle of a chunk.
    assert 0 < engine.stats["loaded_bytes"] - before < 128 * len(layers) * 32
    assert engine.stats["stores"] == 0


@pytest.mark.parametrize(
    ("layers", "options", "branch"),
    [
        (HYBRID, {}, 96),
        (HYBRID, {"layout": "BLHNC", **WITH_OWN_CACHE}, 96),
        ((WINDOW, WINDOW), {}, 96),
        ((LOCAL, FULL), {}, 96),
        ((MAMBA, FULL, MAMBA), {"settings": {"chunk_tokens": 16}, **WITH_OWN_CACHE}, 0),
    ],
    ids=["window", "window-blocks-outermost", "only-windows", "chunked-local", "mamba"],
)
def test_hybrid_groups(start_engine, layers, options, branch):
    assert start_engine(layers, **options).hit(PROMPT) == 0
    whole = 144 if MAMBA in layers else 128
    assert start_engine(layers, **options).hit(PROMPT, new_tokens=20) == whole
    assert start_engine(layers, **options).hit(PROMPT[:100] + other_prompt(1, 20)) == branch


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_layout(start_engine, layout):
    engine = start_engine(layout=layout)
    assert [engine.hit(PROMPT), engine.hit(other_prompt(1))] == [0, 0]
    engine.models[0].scramble()
    assert engine.hit(PROMPT) == 128


def test_a_block_of_several_kernel_blocks(start_engine):
    start_engine(kernel_block=4).hit(PROMPT)
    assert start_engine(kernel_block=4).hit(PROMPT) == 128


def test_tensor_and_pipeline_ranks(start_engine, daemon):
    split = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    assert start_engine(HYBRID, **split).hit(PROMPT) == 0
    engine = start_engine(HYBRID, **split)
    assert engine.hit(PROMPT, new_tokens=5) == 128
    assert engine.stats["loads"] == 4
    assert start_engine(HYBRID, tensor_parallel_size=4).hit(PROMPT) == 0
    engine.ranks[2].kv_connector.shutdown()
    assert engine.hit(PROMPT) == 0
    assert engine.stats["failed_lookups"] == 1


def test_ranks_with_the_same_latents_store_one_copy(start_engine, daemon):
    start_engine((MLA, MLA), tensor_parallel_size=2).hit(PROMPT)
    daemon.holds(objects=4)
    assert start_engine((MLA, MLA), tensor_parallel_size=2).hit(PROMPT) == 128


def test_a_preempted_request_resumes_from_the_cache(start_engine):
    engine = start_engine(blocks=20)
    requests = [engine.add(other_prompt(number, 100), new_tokens=100) for number in range(2)]
    engine.drain()
    for request in requests:
        engine.assert_answered(request)
    assert requests[1].num_preemptions > 0
    assert engine.stats["loads"] > 0
    assert engine.computed[requests[1].request_id] < 200 + 32 * requests[1].num_preemptions


@pytest.mark.parametrize("ending", ["abort", "preemption", "window"])
def test_blocks_are_not_reused_under_a_store(start_engine, daemon, ending):
    layers = HYBRID if ending == "window" else (FULL, FULL)
    engine = start_engine(layers, blocks=80, role="kv_producer", settings={"transfer_timeout": 120})
    with daemon.frozen():
        request = engine.add(PROMPT, new_tokens=50)
        engine.step_until(lambda: request.num_output_tokens > 0)
        if ending == "preemption":
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        if ending != "window":
            engine.abort(request)
        # These are too short to be stored, and go through all the free blocks.
        others = [engine.add(other_prompt(number, 30)) for number in range(80)]
        engine.step_until(lambda: all(each.is_finished() for each in others))
    engine.drain()
    assert start_engine(layers).hit(PROMPT) == 128


def test_an_abort_releases_its_lease(start_engine, daemon):
    engine = start_engine()
    engine.hit(PROMPT)
    engine.abort(start_loading(engine, daemon))
    engine.drain()
    daemon.holds(leases=0)


def test_an_abort_during_a_load(start_engine, daemon):
    engine = start_engine(settings={"transfer_timeout": 120})
    engine.hit(PROMPT)
    request = start_loading(engine, daemon)
    with daemon.frozen():
        engine.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        engine.abort(request)
        engine.drain()
        other = engine.add(other_prompt(1, 25), new_tokens=5)  # It takes the blocks of the load.
        engine.step()
    daemon.holds(leases=0, pending_transfers=0)
    engine.drain()
    engine.assert_answered(other)
    assert engine.stats["failed_loads"] == 1


@pytest.mark.parametrize(
    ("layers", "options"),
    [((FULL, FULL), {}), (HYBRID, WITH_OWN_CACHE), (HYBRID, {"tensor_parallel_size": 2})],
    ids=["full", "hybrid", "one-rank-of-two"],
)
def test_a_failed_load_is_recomputed(start_engine, daemon, layers, options):
    start_engine(layers, **options).hit(PROMPT)
    engine = start_engine(layers, **options)
    request = start_loading(engine, daemon)
    # The lease's share goes with the attachment, but the cache would still hit.
    engine.ranks[-1].kv_connector.unregister_kv_caches()
    engine.ranks[-1].kv_connector.restore_kv_caches()
    engine.drain()
    engine.assert_answered(request)
    assert (engine.computed[request.request_id], engine.stats["failed_loads"]) == (150, 1)
    daemon.holds(leases=0)


def test_the_daemon_is_killed_during_a_load_and_returns(start_engine, daemon):
    engine = start_engine(HYBRID)
    engine.hit(PROMPT)
    request = start_loading(engine, daemon)
    with daemon.frozen():
        engine.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        daemon.kill()
    engine.drain()
    engine.assert_answered(request)
    assert (engine.hit(PROMPT), engine.stats["failed_loads"]) == (0, 1)
    daemon.start()
    daemon.holds(workers=2)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 128]


def test_an_engine_starts_without_a_daemon_and_caches_once_it_comes(start_engine, daemon):
    daemon.kill()
    engine = start_engine()
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 0]
    assert engine.stats == {"failed_lookups": 2}
    daemon.start()
    eventually(lambda: engine.hit(PROMPT) == 128)


def test_an_engine_starts_beside_a_frozen_daemon_and_caches_once_it_goes_on(start_engine, daemon):
    with daemon.frozen():
        engine = start_engine()
        start = time.monotonic()
        assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 0]
        assert time.monotonic() - start < 5
    assert engine.stats == {"failed_lookups": 2}
    eventually(lambda: engine.hit(PROMPT) == 128)


def test_a_frozen_daemon_is_a_miss(start_engine, daemon):
    engine = start_engine(settings={"transfer_timeout": 0.5})
    engine.hit(PROMPT)
    with daemon.frozen():
        start = time.monotonic()
        assert engine.hit(PROMPT) == 0
        assert time.monotonic() - start < 5
        assert engine.hit(PROMPT[:20], new_tokens=30) == 0
    assert engine.stats["failed_stores"] == 1


def test_sleep_unmaps_the_cache_and_keeps_the_hits(start_engine, daemon):
    engine = start_engine()
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    awake = daemon.status()["holdings"]["mapped_bytes"]
    engine.ranks[0].kv_connector.unregister_kv_caches()
    assert daemon.status()["holdings"]["mapped_bytes"] <= awake - 128 * 2 * PAGE_BYTES
    engine.models[0].scramble()
    engine.ranks[0].vllm_config.instance_id = "renewed"  # Failure case 39: vLLM does so.
    engine.ranks[0].kv_connector.restore_kv_caches()
    assert engine.hit(PROMPT) == 128


def test_a_reset_parts_new_weights_from_old(start_engine):
    engine = start_engine()
    engine.hit(PROMPT)
    running = engine.add(other_prompt(1), new_tokens=30)
    engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.models[0].weights = "second"
    engine.drain()
    engine.assert_answered(running)
    assert [engine.hit(PROMPT), engine.hit(PROMPT), engine.hit(other_prompt(2))] == [0, 128, 0]
    restarted = start_engine()
    assert [restarted.hit(PROMPT), restarted.hit(other_prompt(2))] == [128, 0]


def test_salts_and_prompt_logprobs_miss(start_engine, daemon):
    engine = start_engine()
    assert [engine.hit(PROMPT, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 128]
    assert engine.hit(PROMPT, prompt_logprobs=1) == 0
    daemon.holds(leases=0)


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ((FULL, FULL), {"blocks": 40}),
        ((FULL, FULL), {"blocks": 40, "overlapped": True, **WITH_OWN_CACHE}),
        (HYBRID, {"blocks": 60, "overlapped": True, "pipeline_parallel_size": 2}),
        (HYBRID, {"blocks": 60, **WITH_OWN_CACHE}),
        ((MAMBA, FULL), {"blocks": 40, "overlapped": True, **WITH_OWN_CACHE}),
    ],
    ids=["full", "overlapped", "pipeline", "window", "mamba"],
)
def test_random_traffic(start_engine, daemon, layers, options):
    chance = random.Random(7)
    engine = start_engine(layers, **options)
    requests, aborted = [], []
    for number in range(60):
        earlier = [list(each.all_token_ids) for each in requests[-12:]]
        stem = chance.choice([*earlier, PROMPT])[: chance.choice([40, 100, 170, 170])]
        tail = other_prompt(number, chance.randrange(1, 20))
        requests.append(engine.add(stem + tail, new_tokens=chance.randrange(1, 60)))
        for _ in range(chance.randrange(12)):
            engine.step()
        if chance.random() < 0.25 and not (victim := chance.choice(requests[-5:])).is_finished():
            engine.abort(victim)
            aborted.append(victim)
    engine.drain()
    for request in set(requests) - set(aborted):
        engine.assert_answered(request)
    assert aborted and engine.stats["loads"] > 0
    daemon.holds(leases=0, pending_transfers=0, in_use_objects=0)


def test_a_multi_connector_can_report_our_statistics(start_engine):
    multi = start_engine(in_multi_connector=True).scheduler.connector
    sent = {"KvdepotConnector": {"loads": 2}}
    assert multi.build_kv_connector_stats(sent).reduce() == sent


def test_a_failed_load_is_recomputed_inside_a_multi_connector(start_engine, daemon):
    """Failure case 42."""
    engine = start_engine(in_multi_connector=True)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 128]
    request = start_loading(engine, daemon)
    daemon.kill()
    engine.drain()
    engine.assert_answered(request)
    assert engine.stats["failed_loads"] == 1


LARGE = {"blocks": 1200, "max_model_len": 2048, "max_num_seqs": 32, **WITH_OWN_CACHE}


@pytest.mark.parametrize("layers", [(FULL, FULL), HYBRID], ids=["full", "hybrid"])
@pytest.mark.parametrize("by_layer", [False, True], ids=["background", "by-layer"])
def test_requests_that_share_an_offloaded_prefix_load_it_once(start_engine, layers, by_layer):
    """Failure case 43."""
    shared = list(range(1024))
    first = start_engine(layers, max_num_batched_tokens=2048, **LARGE)
    first.hit([*shared, 0])
    first.hit(PROMPT[::-1])
    options = {"scheduler_cls": SCHEDULER, "settings": {"by_layer": True}} if by_layer else {}
    engine = start_engine(layers, max_num_batched_tokens=2048, **LARGE, **options)
    pool = engine.scheduler.kv_cache_manager.block_pool
    requests = [engine.add_hit(shared + other_prompt(n, 20), new_tokens=8) for n in range(16)]
    other = engine.add_hit(PROMPT[::-1])
    engine.step()
    assert requests[0].num_computed_tokens > 0 and other.num_computed_tokens > 0
    engine.step_until(lambda: all(each.num_output_tokens for each in requests))
    groups = 1 if layers[0] is FULL else 2
    assert pool.num_gpu_blocks - pool.get_num_free_blocks() <= (64 + 16 * 2 + 16) * groups
    engine.drain()
    for request in requests:
        engine.assert_answered(request)
        assert engine.computed[request.request_id] == 20 + 7
    assert engine.stats["loads"] == 2


def test_a_short_common_start_makes_no_request_wait(start_engine):
    prompts = [PROMPT[:32] + other_prompt(number, 200) for number in range(2)]
    first = start_engine(**WITH_OWN_CACHE)
    assert [first.hit(prompt) for prompt in prompts] == [0, 32]
    engine = start_engine(**WITH_OWN_CACHE)
    requests = [engine.add_hit(prompt) for prompt in prompts]
    engine.step()
    assert [each.status for each in requests] == [RequestStatus.WAITING_FOR_REMOTE_KVS] * 2
    engine.drain()


def test_a_pass_waits_for_at_most_2_ms_of_lookups(start_engine, daemon, monkeypatch):
    """Failure case 44."""
    engine = start_engine(settings={"lookup_timeout": 120})
    decoding = engine.add(PROMPT[:20], new_tokens=11)
    engine.step()
    waits, done = [], Lookup.done
    monkeypatch.setattr(
        Lookup, "done", lambda self, timeout=0.0: waits.append(timeout) or done(self, timeout)
    )
    with daemon.frozen():
        waiting = [engine.add(other_prompt(number, 40)) for number in range(200)]
        for _ in range(10):
            waits.clear()
            engine.step()
            assert waits and sum(waits) <= 0.002
        assert decoding.is_finished() and not any(each.num_computed_tokens for each in waiting)
    engine.drain()
    for request in waiting:
        engine.assert_answered(request)


def test_a_request_limits_what_is_stored_and_loaded_for_it(start_engine, daemon):
    """Failure case 46."""
    engine = start_engine()
    engine.hit(PROMPT, new_tokens=50, limits={"max_offload_tokens": 0})
    daemon.holds(objects=0)
    engine.hit(PROMPT, limits={"max_offload_tokens": 100})
    loaded = [
        engine.hit(PROMPT, limits={"max_load_tokens": limit, "max_offload_tokens": 0})
        for limit in (0, 70, 1000, "70", -1, True)
    ]
    assert loaded == [0, 64, 96, 96, 96, 96]


def test_replicated_latents_cross_once(start_engine, daemon):
    """Failure case 47. The daemon is frozen so that all eight stores come at once."""
    engine = start_engine((MLA, MLA), role="kv_producer", tensor_parallel_size=8)
    with daemon.frozen():
        engine.add(PROMPT[:40])
        engine.step()
    engine.drain()
    assert (engine.stats["stores"], engine.stats["stored_bytes"]) == (8, 32 * 2 * 16 * 2)
    assert start_engine((MLA, MLA), tensor_parallel_size=8).hit(PROMPT) == 32


def test_a_step_of_thousands_of_stores_sheds_none(start_engine, daemon):
    """Failure case 48."""
    sizes = {"blocks": 8000, "max_num_seqs": 2500, "max_num_batched_tokens": 2500 * 32}
    engine = start_engine((FULL,), role="kv_producer", settings={"transfer_timeout": 120}, **sizes)
    with daemon.frozen():
        for number in range(2500):
            engine.add(other_prompt(number, 32))
        engine.step()
    engine.drain()
    assert (engine.stats["stores"], engine.stats["shed_objects"]) == (2500, 0)
    daemon.holds(objects=2500)
