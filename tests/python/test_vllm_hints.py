"""vLLM's hints, and hits from a lower tier, through its real scheduler."""

import random
import time

import pytest
from support import releases
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvdepot import Client, Lookup
from kvdepot.vllm import _lookups

PROMPT = list(range(150))  # Four chunks of 32, and a bit.
CHUNK_BYTES = 2048


def hints(*actions, message_id="1", protocol="0.1"):
    """Each action is its type and its payload."""
    listed = [KvHintAction(str(i), kind, "1.0", load) for i, (kind, load) in enumerate(actions)]
    return {"kv_hints": KvHintsEnvelope(protocol, message_id, listed)}


def retain(name="lease", **payload):
    return "cpu.retain", {"lease_id": name, **payload}


def release(name="lease"):
    return "cpu.release", {"lease_id": name}


def flood(engine, first):
    for number in range(first, first + 20):
        engine.hit([number] * 150)


def spy_on(monkeypatch, name):
    """Returns a list that gets the arguments of each call of that method of the client."""
    calls, method = [], getattr(Client, name)

    def record(self, *arguments, **named):
        calls.append((*arguments, named))
        return method(self, *arguments, **named)

    monkeypatch.setattr(Client, name, record)
    return calls


@pytest.fixture
def move_to_disk(daemon, tmp_path):
    """Gives the daemon a disk tier. The result moves all that the pool holds there."""
    settings = f"disk:\n  path: {tmp_path / 'disk'}\n  size: 16MiB\n"

    def restart():
        daemon.stop()
        daemon.start(settings)

    restart()
    return restart


def test_a_retained_conversation_outlasts_a_flood_until_it_is_released(start_engine, daemon):
    daemon.kill()
    daemon.start("  eviction: lru\ntenants: {default: {quota: 64KiB}}\n")
    engine = start_engine()
    request = engine.add(PROMPT, new_tokens=50, **hints(retain(ttl_s=600)))
    engine.drain()
    daemon.holds(retentions=1, retained_bytes=6 * CHUNK_BYTES)  # With the answer.
    flood(engine, 1000)
    assert engine.hit(list(request.all_token_ids)) == 192

    start_engine().hit([5], **hints(release()))
    daemon.holds(retentions=0, retained_bytes=0)
    flood(engine, 2000)
    assert engine.hit(PROMPT) == 0
    assert engine.stats["failed_hints"] == 0


def test_a_release_cancels_the_retains_of_running_requests_but_not_its_own(start_engine, daemon):
    engine = start_engine()
    running = engine.add(PROMPT, new_tokens=20, **hints(retain("old")))
    engine.step_until(lambda: running.num_output_tokens)
    daemon.holds(retentions=1)
    for _ in range(2):
        engine.add([7] * 40, **hints(release("old"), release(), retain(), message_id="2"))
    engine.drain()
    daemon.holds(retentions=1, retained_bytes=CHUNK_BYTES)


def test_hints_mean_what_they_mean_to_the_offloader_of_vllm(start_engine, monkeypatch):
    reference = pytest.importorskip("vllm.v1.kv_offload.cpu.hints")
    engine, chance = start_engine(), random.Random(1)
    retains, ends = spy_on(monkeypatch, "retain"), spy_on(monkeypatch, "release_retained")
    names = ["x", "y", "\U0001f600" * 256, "z" * 257, "", 1, None]
    for _ in range(200):
        actions = [
            KvHintAction(
                chance.choice("abcdef"),
                chance.choice(["cpu.retain"] * 4 + ["cpu.release", "cpu.other", "disk.retain"]),
                chance.choice(["1", "1.2", "1.0", "2.0"]),
                {
                    "lease_id": chance.choice(names),
                    "ttl_s": chance.choice([None, 1, 2.5, 10**400, 1e9, 0, -1, True, "5"]),
                },
            )
            for _ in range(6)
        ]
        envelope = KvHintsEnvelope(chance.choice(["0.1"] * 9 + ["0.2"]), "1", actions)
        if releases.RELEASE >= (0, 36):
            session = chance.choice([None, "x", "agent 7"])
            parsed = reference.parse_cpu_actions(envelope, session)
            expected = parsed.releases, parsed.retains
        else:
            session, expected = None, reference.parse_cpu_actions(envelope)
        retains.clear(), ends.clear()
        engine.hit([1, 2], kv_hints=envelope, session_id=session)
        sent = [it["name"] for (it,) in ends], {it["name"]: it["seconds"] for (it,) in retains}
        assert sent == expected


def test_a_hint_that_is_malformed_or_fails_is_counted_and_logged(start_engine, daemon, caplog):
    engine = start_engine()
    engine.hit(PROMPT, **hints(retain(ttl_s="long"), ("other.hint", {}), ("cpu.invalidate", {})))
    assert engine.stats["failed_hints"] == 2
    assert "give a ttl_s above 0" in caplog.text and "cpu.invalidate" in caplog.text
    daemon.kill()
    engine.hit(PROMPT, new_tokens=5, **hints(release()))
    assert engine.stats["failed_hints"] == 3
    assert "hints are failing" in caplog.text


def test_a_lookup_names_its_session_and_the_measured_prefill_rate(start_engine, monkeypatch):
    engine, lookups = start_engine(), spy_on(monkeypatch, "lookup")
    start = time.monotonic()
    engine.hit(PROMPT, session_id="agent 7")
    seconds = time.monotonic() - start
    for number in range(3):
        engine.add_hit([1000 + number] * 150)
    first, alone, *_, shared = (options for _, options in lookups)
    engine.drain()
    assert (first["session"], first["prefill_tokens_per_second"]) == ("agent 7", 0)
    assert alone["session"] == ""
    assert alone["prefill_tokens_per_second"] >= 150 / seconds
    assert (alone["prefills"], shared["prefills"]) == (1, 3)


def test_a_request_that_must_wait_has_its_hit_prefetched(start_engine, daemon, move_to_disk):
    long_prompt = list(range(200))
    start_engine().hit(long_prompt)
    move_to_disk()
    engine = start_engine(
        max_num_seqs=1, max_num_batched_tokens=32, settings={"former_keys": False}
    )
    running = engine.add([1, 2], new_tokens=20)
    engine.step()
    waiting = engine.add(long_prompt)
    engine.step()
    daemon.holds(objects=6, leases=0)
    assert not running.is_finished() and daemon.status()["counters"]["lookup_tokens"] == 0
    engine.drain()
    engine.assert_answered(waiting)
    assert engine.computed[waiting.request_id] == 200 - 192
    (disk,) = daemon.status()["tiers"]
    assert (disk["read_bytes"], disk["hit_tokens"]) == (6 * CHUNK_BYTES, 0)


def test_prefetches_stay_within_what_the_gpu_holds(start_engine, move_to_disk, monkeypatch):
    engine = start_engine(max_num_seqs=1, max_num_batched_tokens=32, blocks=36)  # 18 chunks.
    prefetches = spy_on(monkeypatch, "prefetch")
    engine.add([1, 2], new_tokens=20)
    waiting = [engine.add([1000 + number] * 200) for number in range(8)]
    for _ in range(10):
        engine.step()
    assert len(prefetches) == 3
    engine.abort(waiting[1])
    engine.step()
    assert len(prefetches) == 4
    engine.drain()


def test_a_slow_fetch_is_waited_for_while_others_run(start_engine, move_to_disk, monkeypatch):
    start_engine().hit(PROMPT)
    move_to_disk()
    engine, lookups = start_engine(settings={"former_keys": False}), spy_on(monkeypatch, "lookup")
    with monkeypatch.context() as slow:
        slow.setattr(_lookups, "_STALE", 0)
        slow.setattr(Lookup, "done", lambda self, timeout=0.0: False)
        waiting, other = engine.add(PROMPT), engine.add([1, 2], new_tokens=10)
        engine.step_until(other.is_finished)
    engine.drain()
    assert (len(lookups), engine.computed[waiting.request_id]) == (1, 150 - 128)
