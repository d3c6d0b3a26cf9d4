"""Real `vllm serve` on a GPU: a loaded prefix gives the log probabilities of vLLM's own hit.

They are compared exactly, except after a preemption. With pytest-xdist the engines start side by
side; then leave out the test that needs the GPU to itself, with `-k "not whole_gpu"`.
"""

import base64
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest
import torch
from support.daemon import Daemon, eventually

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SCHEDULER = "kvdepot.vllm.scheduler.KvdepotScheduler"
EAGER = ("--enforce-eager",)
GRAPHS = ("--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}')
SMALL_CACHE = ("--kv-cache-memory-bytes", "48M", "--gpu-memory-utilization", "0.02")
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cuda",  # The other tests run vLLM's scheduler on the CPU.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Tuning the recurrent layers' kernels takes minutes.
}


def prompt_of(seed, tokens=1025):
    """All but its last token are whole chunks, so that both caches hit as much."""
    chance = random.Random(seed)
    return [chance.randrange(3, 1024) for _ in range(tokens)]


@pytest.fixture
def daemon():
    with Daemon(pool="1GiB") as running:
        yield running


@pytest.fixture
def serve(daemon, tmp_path):
    from support.gpu_models import save_model

    from bench.serving.engine import Engine

    def start(model, *flags, memory=SMALL_CACHE, **settings):
        if isinstance(model, str):
            model = save_model(model, tmp_path / "model")
            flags += ("--skip-tokenizer-init",)
        transfer = {
            "kv_connector": "KvdepotConnector",
            "kv_connector_module_path": "kvdepot.vllm.connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"socket": daemon.socket, **settings},
        }
        flags = ("--max-model-len", "2048", "--max-num-seqs", "8", *flags, *memory)
        flags += ("--kv-transfer-config", json.dumps(transfer))
        engine = Engine(model, flags, ENVIRONMENT, tmp_path / "vllm.log")
        cleanup.callback(engine.stop)
        engine.wait_until_ready()
        return engine

    with ExitStack() as cleanup:
        yield start


def overwrite_blocks(engine):
    """So that a load which wrote nothing cannot find the right bytes left over."""
    engine.forget_prefixes()
    for seed in range(min(engine.capacity_tokens() // 2000 + 2, 20)):
        engine.complete(
            prompt_of(f"filler {seed}", 2000), kv_transfer_params={"max_offload_tokens": 0}
        )
    engine.forget_prefixes()


def own_hit(ask):
    assert ask().cached_tokens == 0
    answer = ask()
    assert answer.cached_tokens > 0
    return answer


def assert_exact(engine, daemon, ask, control, between=overwrite_blocks):
    """`control` asks what `ask` does, but for a small change in the part that is cached."""
    expected, other = own_hit(ask), control()
    assert other.logprobs != expected.logprobs
    daemon.holds(pending_transfers=0)
    between(engine)
    before = daemon.status()["counters"]["loaded_bytes"]
    assert ask() == expected
    assert daemon.status()["counters"]["loaded_bytes"] > before


def assert_prompt_exact(engine, daemon, between=overwrite_blocks, seed=0, **more):
    prompt = prompt_of(seed)
    changed = [*prompt[:16], *reversed(prompt[16:32]), *prompt[32:]]

    def control():
        engine.complete(changed, 8, **more)
        return engine.complete(changed, 8, **more)

    assert_exact(engine, daemon, lambda: engine.complete(prompt, 8, **more), control, between)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("full", GRAPHS, id="full"),
        pytest.param("full", (), id="compiled"),
        pytest.param("window", EAGER, id="window"),
        pytest.param("mla", EAGER, id="mla"),
        pytest.param("recurrent", (*EAGER, "--gdn-prefill-backend", "triton"), id="recurrent"),
        pytest.param("full", (*EAGER, "--kv-cache-dtype", "fp8"), id="fp8"),
    ],
)
def test_a_loaded_prefix_is_exact(serve, daemon, model, flags):
    assert_prompt_exact(serve(model, *flags), daemon)


def test_a_coded_prefix_is_exact(serve, daemon):
    daemon.kill()
    daemon.start("transfer:\n  codec: lossless\n")
    assert_prompt_exact(serve("full", *EAGER), daemon)
    status = daemon.status()
    assert status["host_pool"]["used_bytes"] < 0.8 * status["counters"]["stored_bytes"]


def test_a_prefix_loaded_by_layer_is_exact(serve, daemon):
    engine = serve("window", *EAGER, "--scheduler-cls", SCHEDULER, by_layer=True)
    assert_prompt_exact(engine, daemon)
    assert "loads by layer" in engine.process.log.read_text()
    assert engine.counters()["num_preemptions"] == 0


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_prefix_is_exact_with_a_drafter(serve, daemon, tmp_path, method):
    from support.gpu_models import save_model

    drafter = {"method": method, "num_speculative_tokens": 3}
    if method == "draft_model":
        drafter["model"] = str(save_model("drafter", tmp_path / "drafter"))
    assert_prompt_exact(serve("full", *EAGER, "--speculative-config", json.dumps(drafter)), daemon)


def test_an_adapters_prefix_is_exact_and_its_own(serve, daemon, tmp_path):
    from support.gpu_models import save_adapter

    adapter = f"tuned={save_adapter(tmp_path / 'adapter')}"
    engine = serve("full", *EAGER, "--enable-lora", "--lora-modules", adapter)
    assert_prompt_exact(engine, daemon, model="tuned")
    tuned, plain = engine.complete(prompt_of(0), 8, model="tuned"), engine.complete(prompt_of(0), 8)
    assert plain.cached_tokens == 0 and plain.logprobs != tuned.logprobs


def test_an_images_prefix_is_exact_and_its_own(serve, daemon, tmp_path):
    from PIL import Image
    from support.gpu_models import save_vision_model

    from bench.serving.engine import Answer

    flags = (*EAGER, "--mm-encoder-attn-backend", "TORCH_SDPA", "--limit-mm-per-prompt.image", "1")
    engine = serve(save_vision_model(tmp_path / "model"), *flags)

    def ask(seed):
        file = io.BytesIO()
        Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(3 << 12)).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        text = " ".join(f"w{token}" for token in prompt_of(0, 65))
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 8}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
        answer = engine.post("/v1/chat/completions", body)
        (choice,) = answer["choices"]
        cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return Answer(cached, choice["token_ids"], logprobs)

    assert_exact(engine, daemon, lambda: ask(1), control=lambda: own_hit(lambda: ask(2)))


def test_a_prefix_is_exact_after_a_sleep(serve, daemon):
    """Failure case 39, on the extensible KV cache that vLLM has by default."""

    def sleep(engine):
        engine.post("/sleep?level=1&reset_connector=false")
        assert daemon.status()["holdings"]["mapped_bytes"] < 16 << 20
        engine.post("/wake_up")

    memory = ("--gpu-memory-utilization", "0.5")
    engine = serve("full", *GRAPHS, "--enable-sleep-mode", memory=memory)
    assert "extensible KV cache on" in engine.process.log.read_text()
    for seed in range(2):
        assert_prompt_exact(engine, daemon, between=sleep, seed=seed)


def test_a_daemon_that_comes_late_finds_room_beside_an_engine_on_the_whole_gpu(serve, daemon):
    daemon.kill()
    engine = serve("full", *GRAPHS, memory=())
    assert "MiB of the GPU free for its daemon" in engine.process.log.read_text()
    daemon.start()
    daemon.holds(workers=2)
    assert daemon.status()["gpus"][0]["staging_bytes"] == 256 << 20
    assert_prompt_exact(engine, daemon)


def recomputed_logprobs(engine, prompt, tokens):
    """Those of `tokens` after the prompt, from one prefill that reads no cache."""
    body = {"prompt": prompt + tokens, "max_tokens": 1, "prompt_logprobs": 0}
    (choice,) = engine.post("/v1/completions", body)["choices"]
    scored = zip(tokens, choice["prompt_logprobs"][len(prompt) :], strict=True)
    return torch.tensor([each[str(token)]["logprob"] for token, each in scored])


@pytest.mark.parametrize("model", ["full", "window"])
def test_preempted_requests_resume_from_the_right_kv(serve, model):
    """Batches round differently, so here the error must only be far below that of a wrong chunk."""
    memory = ("--kv-cache-memory-bytes", "5M", "--gpu-memory-utilization", "0.02")
    engine = serve(model, *EAGER, memory=memory)
    prompts = [prompt_of(seed, 300) for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda prompt: engine.complete(prompt, 300), prompts))
    counts = engine.counters()
    assert counts["num_preemptions"] > 0 and counts["kvdepot_loads"] > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        given = torch.tensor(answer.logprobs)
        error, control = (
            (recomputed_logprobs(engine, each, answer.tokens) - given).abs().view(-1, 50).mean(1)
            for each in (prompt, prompt_of("control", 64) + prompt[64:])
        )
        assert (error < control / 10).all(), f"{error} against {control}"


def test_answers_stay_exact_when_the_daemon_is_killed_under_load(serve, daemon):
    """One request runs at a time and hits wholly or not at all, so it has two right answers."""
    engine = serve("full", *EAGER, "--no-enable-prefix-caching", "--max-num-seqs", "1")
    prompts = [prompt_of(seed) for seed in range(12)]
    computed = [engine.complete(prompt, 4) for prompt in prompts]
    daemon.holds(pending_transfers=0)
    loaded = [engine.complete(prompt, 4) for prompt in prompts]
    assert {each.cached_tokens for each in loaded} == {1024}
    assert loaded[0].logprobs != loaded[1].logprobs
    done = Event()

    def ask_until_done(seed):
        chance = random.Random(seed)
        while not done.is_set():
            number = chance.randrange(len(prompts))
            assert engine.complete(prompts[number], 4) in (computed[number], loaded[number])

    def await_loads():
        enough = engine.counters()["kvdepot_loads"] + 20
        eventually(lambda: engine.counters()["kvdepot_loads"] >= enough, pause=0.1)

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(ask_until_done, seed) for seed in range(4)]
        try:
            for _ in range(3):
                await_loads()
                daemon.kill()
                daemon.start()
            await_loads()
        finally:
            done.set()
            for client in clients:
                client.result()
    counts = engine.counters()
    assert counts["kvdepot_failed_lookups"] + counts["kvdepot_failed_loads"] > 0
