"""What an operator learns of requests that go through vLLM's real scheduler."""

import json
import time
from collections import Counter

import pytest
from support.engine import FULL, PAGE_BYTES, WINDOW
from vllm.v1.metrics.cache_hit_source import CacheHitSource

PROMPT = list(range(130))  # Four chunks of 32 tokens.
CHUNK_BYTES = 4 * PAGE_BYTES


def other(number, length=130):
    return [1000 + number] * length


def story(daemon, request_id):
    """The request's last lookup."""
    result = daemon.run("explain", request_id, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["lookups"][-1]


def serve(engine, prompt, **options):
    request = engine.add(prompt, **options)
    engine.drain()
    engine.assert_answered(request)
    return request.request_id


def missed(daemon, engine, prompt, **options):
    """Serves a request, and returns its missed tokens by reason."""
    misses = story(daemon, serve(engine, prompt, **options))["misses"]
    counters = daemon.status()["counters"]
    missed_tokens = sum(each["tokens"] for each in counters["misses"])
    assert counters["hit_tokens"] + missed_tokens == counters["lookup_tokens"]
    return {each["reason"]: each["tokens"] for each in misses}


def restart(daemon, settings):
    daemon.stop()
    daemon.start(settings)


def test_new_evicted_shed_purged_and_drained(start_engine, daemon):
    restart(daemon, f"  eviction: lru\ntenants: {{default: {{quota: {4 * CHUNK_BYTES}}}}}")
    engine = start_engine()
    assert missed(daemon, engine, PROMPT) == {"never_seen": 128}
    assert missed(daemon, engine, PROMPT) == {}
    serve(engine, other(1))
    assert missed(daemon, engine, [*PROMPT, *other(2, 32)]) == {"evicted": 128, "never_seen": 32}
    assert missed(daemon, engine, [*PROMPT, *other(2, 32)]) == {"shed": 32}
    assert daemon.run("purge", "--all", "--yes").returncode == 0
    assert missed(daemon, engine, PROMPT) == {"purged": 128}
    assert daemon.run("drain").returncode == 0
    assert missed(daemon, engine, PROMPT) == {"drained": 128}


def test_expired(start_engine, daemon):
    restart(daemon, "max_age: 3s")
    engine = start_engine()
    serve(engine, PROMPT)
    time.sleep(3)
    assert missed(daemon, engine, PROMPT) == {"expired": 128}


def test_a_tier_is_down(start_engine, daemon):
    restart(daemon, "cluster.addresses: 127.0.0.1:1")
    assert missed(daemon, start_engine(), PROMPT) == {"tier_down": 128}


def test_a_rank_is_absent(start_engine, daemon):
    engine = start_engine(tensor_parallel_size=2)
    engine.ranks[1].kv_connector.unregister_kv_caches()
    assert missed(daemon, engine, PROMPT) == {"rank_absent": 128}


def test_a_window_is_missing(start_engine, daemon):
    engine = start_engine(layers=(FULL, WINDOW))
    serve(engine, list(range(250)))
    assert missed(daemon, engine, [*range(100), 7]) == {"window_missing": 96}


@pytest.mark.parametrize(
    ("change", "option"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, "model.architecture.rms_norm_eps"),
        ({"settings": {"revision": "tuned"}}, "revision"),
        ({"settings": {"chunk_tokens": 64}}, "chunk_tokens"),
    ],
)
def test_another_identity_is_named_by_the_option(start_engine, daemon, change, option):
    serve(start_engine(), PROMPT)
    changed = start_engine(**change)
    serve(changed, other(1))  # So that the next request has an id of its own.
    assert missed(daemon, changed, PROMPT) == {"other_identity": 128}
    assert option in [each["option"] for each in story(daemon, "1")["differences"]]
    assert missed(daemon, changed, PROMPT, cache_salt="another user") == {"never_seen": 128}


def test_a_purge_by_cache_salt_reaches_the_disk(start_engine, daemon, tmp_path):
    disk = f"disk: {{path: {tmp_path}/disk, size: 64MiB}}"
    salts = ["alice", "bob\ud800", None]
    restart(daemon, disk)
    engine = start_engine()
    for salt in salts:
        serve(engine, PROMPT, cache_salt=salt)
    restart(daemon, disk)
    assert daemon.run("purge", "--salt", "alice", "--yes").returncode == 0
    engine = start_engine()
    assert [engine.hit(PROMPT, cache_salt=salt) for salt in salts] == [0, 128, 128]


def test_vllm_and_the_daemon_count_the_same_hits_by_tier(start_engine, daemon, tmp_path):
    disk = f"disk: {{path: {tmp_path}/disk, size: 64MiB}}"
    restart(daemon, disk)
    serve(start_engine(), PROMPT)
    restart(daemon, disk)
    engine = start_engine()
    serve(engine, other(1))  # It measures the prefill rate.
    serve(engine, PROMPT[:70])
    serve(engine, PROMPT)
    assert engine.hit_sources == Counter({CacheHitSource.DISK: 128, CacheHitSource.HOST: 64})
    (model,) = daemon.status()["models"]
    assert {hit["tier"]: hit["tokens"] for hit in model["hits"]} == engine.hit_sources
    assert model["saved_prefill_ms"] > 0


def test_a_prompt_in_vllms_own_cache_is_explained_pinned_and_raises_no_warning(
    start_engine, daemon
):
    engine = start_engine(enable_prefix_caching=True)
    serve(engine, PROMPT)
    repeat = serve(engine, PROMPT)
    assert "128 tokens were in the engine's own cache" in daemon.run("explain", repeat).stdout
    assert "Pinned 2 objects" in daemon.run("pin", "--request", repeat, "--tokens", "70").stdout
    for number in range(100):
        serve(engine, other(number, 40))
    assert daemon.status()["warnings"] == []
