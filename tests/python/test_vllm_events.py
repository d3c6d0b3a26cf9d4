"""KV events, on the ZMQ port of vLLM's real scheduler."""

import random
import time

import pytest
from support.daemon import eventually
from support.engine import FULL, WINDOW
from support.releases import BLOCK
from support.routers import Router
from vllm.config import KVEventsConfig

PROMPT = list(range(150))  # Four chunks of 32, and a bit.


@pytest.fixture
def start_routed(start_engine, daemon):
    routers = []

    def start(*layers, **options):
        endpoint = f"ipc://{daemon.socket}.events{len(routers)}"
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint)
        engine = start_engine(*layers, kv_events_config=events, **options)
        routers.append(Router(endpoint, BLOCK))
        time.sleep(0.5)  # ZMQ drops what is published before a subscription has arrived.
        return engine, routers[-1]

    yield start
    for router in routers:
        router.close()


def comes_to(router, prompt, tokens, *media):
    eventually(lambda: router.tokens_of(prompt, media or ("CPU", "STORAGE")) == tokens)


def test_a_router_ends_with_the_prefixes_that_hit(daemon, start_engine, start_routed):
    daemon.kill()
    daemon.start("  max_objects: 60\n")
    engine, router = start_routed()
    chance, prompts = random.Random(0), [PROMPT]
    for _ in range(40):
        shared = chance.choice(prompts)[: chance.randrange(150)]
        prompts.append(shared + [chance.randrange(1000) for _ in range(150 - len(shared))])
        engine.hit(prompts[-1])
    prompts.pop(0)
    reader = start_engine(role="kv_consumer")

    def agrees():
        hits = [reader.hit(prompt) for prompt in prompts]
        # A hit is whole chunks, though another prompt's chunk may start with the same block.
        eventually(lambda: [router.tokens_of(prompt) // 32 * 32 for prompt in prompts] == hits)
        return hits

    first = agrees()
    assert 0 < sum(first) < 128 * len(prompts)
    other = start_engine()  # It evicts while the first is idle.
    for start in range(2000, 2012):
        for _ in range(2):
            other.hit(range(start, start + 150))
    assert sum(agrees()) < sum(first)
    engine.hit(prompts[0])
    assert agrees()[0] == 128
    assert daemon.run("purge", "--all", "--yes").returncode == 0
    assert sum(agrees()) == 0
    other.hit(prompts[1])
    assert agrees()[1] == 128


def test_the_media_follow_the_tiers_through_restarts(daemon, start_routed, tmp_path):
    on_disk = f"disk: {{path: {tmp_path}/disk, size: 16MiB}}"
    daemon.kill()
    daemon.start(on_disk)
    engine, router = start_routed()
    engine.hit(PROMPT, cache_salt="a user")
    comes_to(router, PROMPT, 128, "CPU")
    comes_to(router, PROMPT, 128, "STORAGE")
    daemon.stop()
    comes_to(router, PROMPT, 0)
    daemon.start(on_disk)
    comes_to(router, PROMPT, 128, "STORAGE")
    assert router.tokens_of(PROMPT, ["CPU"]) == 0
    assert engine.hit(PROMPT[:70], cache_salt="a user") == 64
    comes_to(router, PROMPT, 64, "CPU")
    assert daemon.run("purge", "--salt", "a user", "--yes").returncode == 0
    comes_to(router, PROMPT, 0)


def test_events_are_like_vllms_own_and_outlast_a_reset_of_its_cache(start_routed):
    engine, router = start_routed((WINDOW, FULL), enable_prefix_caching=True)
    request = engine.add(PROMPT[:60], 40, cache_salt="a user")
    engine.drain()
    tokens = list(request.all_token_ids)
    comes_to(router, tokens, 96)

    def blocks(medium):
        stores = [each for each in router.events if each["type"] == "BlockStored"]
        return {
            (block, each["group_idx"], each["kv_cache_spec_kind"], str(extra_keys))
            for each in stores
            if each["medium"] == medium and each["kv_cache_spec_kind"] == "full_attention"
            for block, extra_keys in zip(each["block_hashes"], each["extra_keys"], strict=True)
        }

    assert blocks("CPU") == blocks("GPU") != set()
    assert engine.scheduler.reset_prefix_cache()
    engine.hit(range(500, 510))
    comes_to(router, tokens, 0, "GPU")
    comes_to(router, tokens, 96)
    assert engine.scheduler.connector.reset_cache()
    comes_to(router, tokens, 0)


def test_the_table_is_bounded_and_keeps_the_newest_prompts(start_routed):
    engine, router = start_routed(settings={"event_tokens": 500})
    prompts = [list(range(start, start + 150)) for start in range(3)]
    for prompt in prompts[0], prompts[1], prompts[0], prompts[2]:
        engine.hit(prompt)
        comes_to(router, prompt, 128)
    assert [router.tokens_of(prompt) for prompt in prompts] == [128, 0, 128]
