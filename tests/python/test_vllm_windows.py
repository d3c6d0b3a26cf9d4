"""Which window blocks and recurrent states are stored, and where a request then resumes."""

import pytest
from support import releases
from support.engine import FULL, LOCAL, MAMBA, WINDOW
from vllm.config import VllmConfig

OWN_CACHE = {"enable_prefix_caching": True}
# As in DeepSeek-V4, a large state has small blocks and a window far shorter than a chunk.
COMPRESSED = (releases.full(block_size=64), releases.window(8, block_size=4, head_size=64))
KINDS = {
    "window": ((WINDOW, FULL), 32),
    "only-windows": ((WINDOW, WINDOW), 32),
    "two-windows": ((releases.window(100), WINDOW, FULL), 32),
    "chunked-local": ((LOCAL, FULL), 32),
    "short-window": (COMPRESSED, 64),
    "recurrent": ((MAMBA, FULL), 16),
}


def prompt_of(number, tokens):
    return list(range(1000 * number, 1000 * number + tokens))


def read_ahead(monkeypatch, tokens):
    """Makes vLLM schedule and hash as it does for a drafter that reads so many tokens ahead."""
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", tokens)
    if releases.RELEASE < (0, 34):
        monkeypatch.setattr(VllmConfig, "num_hash_lookahead_tokens", tokens)
    else:
        monkeypatch.setattr(VllmConfig, "_resolve_num_hash_lookahead_tokens", lambda _: tokens)


@pytest.mark.parametrize("ahead", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_resumes_from_disk_where_vllms_own_cache_does(
    start_engine, daemon, tmp_path, monkeypatch, kind, ahead
):
    """Failure case 45. Only what a resume point needs is written to a disk."""
    if (kind, ahead) == ("only-windows", 3):
        pytest.skip("vLLM's own prefix cache raises an IndexError here")
    read_ahead(monkeypatch, ahead)
    layers, chunk = KINDS[kind]
    options = {"settings": {"chunk_tokens": 0 if kind == "recurrent" else chunk}, **OWN_CACHE}
    options |= {"blocks": 400, "max_num_batched_tokens": 80}
    disk = f"disk:\n  path: {tmp_path / 'disk'}\n  size: 64MiB\n"
    daemon.kill()
    daemon.start(disk)
    prompts = [prompt_of(n, tokens) for n, tokens in enumerate([*range(189, 197), 128, 160, 208])]
    engine = start_engine(layers, **options)
    own_hits = [[engine.hit(prompt), engine.hit(prompt)][1] for prompt in prompts]
    assert max(own_hits) >= 192
    engine.close()
    daemon.stop()
    daemon.start(disk)
    engine = start_engine(layers, role="kv_consumer", **options)
    for prompt, own_hit in zip(prompts, own_hits, strict=True):
        assert engine.hit(prompt) >= own_hit // chunk * chunk, f"{len(prompt)} tokens"


def test_a_prompt_that_ends_a_chunk_resumes_from_a_full_pool(start_engine, daemon):
    daemon.kill()
    daemon.start(pool="1MiB")
    layers = (releases.window(40, head_size=32), releases.full(head_size=32))
    engine = start_engine(layers)
    for number in range(24):
        engine.hit(prompt_of(number, 192))
    assert daemon.status()["counters"]["evicted_objects"] > 0
    assert [engine.hit(prompt_of(number, 192)) for number in (22, 23)] == [160, 160]


@pytest.mark.skipif(releases.RELEASE < (0, 36), reason="this release aligns no prefill")
def test_batch_invariant_recurrent_layers_never_resume_on_a_single_token(start_engine):
    layer = releases.recurrent(
        prefill_chunk_alignment=16, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=16
    )
    options = {"settings": {"chunk_tokens": 0}, **OWN_CACHE}
    start_engine((layer, FULL), **options).hit(prompt_of(0, 49))

    def hit(tokens):
        return start_engine((layer, FULL), role="kv_consumer", **options).hit(prompt_of(0, tokens))

    assert [hit(49), hit(50)] == [0, 48]


def test_only_the_windows_of_resume_points_leave_the_gpu(start_engine):
    """Failure case 49."""
    tokens = 20_000
    sizes = {"blocks": 1500, "max_model_len": 20_480, "max_num_batched_tokens": 1000}
    options = {"settings": {"chunk_tokens": 0}, "hf_overrides": {"max_position_embeddings": 20_480}}
    engine = start_engine(COMPRESSED, **sizes, **options)
    request = engine.add(prompt_of(0, tokens), new_tokens=200)
    engine.drain()
    # The bytes of a token: heads, K and V's channels, bytes. There are three resume points: the
    # prompt's last two chunks, and the answer's last.
    full, state = 2 * 8 * 2, 2 * 128 * 2
    assert engine.stats["stored_bytes"] == (tokens + 199) // 64 * 64 * full + 3 * 8 * state
    assert engine.hit(prompt_of(0, tokens)) == tokens // 64 * 64
    assert engine.hit([*request.all_token_ids, 1]) == (tokens + 199) // 64 * 64


@pytest.mark.parametrize("layers", [(WINDOW, FULL), (MAMBA, FULL)], ids=["window", "recurrent"])
def test_the_third_prompt_resumes_where_the_second_left_the_first(start_engine, layers):
    """Each goes to a new engine, so only the daemon can tell where they branch."""
    options = {"settings": {"chunk_tokens": 16}, **OWN_CACHE}
    prompts = [prompt_of(0, 64) + prompt_of(number, 150) for number in (1, 2, 3)]
    assert [start_engine(layers, **options).hit(prompt) for prompt in prompts] == [0, 0, 64]


@pytest.mark.parametrize(("interval", "hit"), [(0, 0), (96, 96), (None, 128)])
def test_vllms_retention_interval_adds_resume_points(start_engine, interval, hit):
    engine = start_engine((WINDOW, FULL), prefix_cache_retention_interval=interval)
    engine.hit(prompt_of(0, 240))
    assert engine.hit(prompt_of(0, 140) + prompt_of(1, 20)) == hit


@pytest.mark.parametrize("kind", ["window", "chunked-local", "short-window"])
def test_a_preempted_request_resumes_on_its_last_window(start_engine, kind):
    layers, chunk = KINDS[kind]
    engine = start_engine(layers, settings={"chunk_tokens": chunk})
    request = engine.add(prompt_of(0, 20), new_tokens=200)
    engine.step_until(lambda: request.num_output_tokens == 130)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    engine.scheduler.waiting.remove_request(request)  # As when no blocks are free for a while.
    engine.add(prompt_of(1, 3))
    engine.step()
    engine.step_until(lambda: not engine.scheduler.connector.has_pending_push_work())
    engine.scheduler.waiting.add_request(request)
    engine.drain()
    engine.assert_answered(request)
    assert engine.computed[request.request_id] == 219 + (149 - 128)


def test_a_sleep_after_a_reset_cannot_spoil_a_held_window(start_engine):
    engine = start_engine((WINDOW, FULL))
    request = engine.add(prompt_of(0, 20), new_tokens=200)
    engine.step_until(lambda: request.num_output_tokens == 130)
    engine.step_until(lambda: not engine.scheduler.connector.has_pending_push_work())
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.models[0].scramble()
    engine.drain()
    engine.assert_answered(request)
    assert engine.hit([*request.all_token_ids[:140], 1]) in (0, 128)
