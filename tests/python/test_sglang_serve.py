"""SGLang's server generates through the linker. `./run test engines` installs SGLang."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from support.daemon import Daemon, eventually
from support.models import SMALL, WINDOW, load_model, plain_generate
from support.server import await_health, running, unused_port

pytest.importorskip("sglang", reason="`./run test engines` installs SGLang")
pytestmark = pytest.mark.timeout(1800)

PAGE = 16
ON_A_CPU = {
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "SGLANG_NCCL_SO_PATH": "none",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def make_model(kind, folder, changed=False):
    if kind == "full":
        model = load_model(kind)
    elif kind == "windowed":
        kinds = ["sliding_attention", "full_attention", "sliding_attention"]
        config = transformers.Olmo3Config(**SMALL, sliding_window=WINDOW, layer_types=kinds)
        model = from_config(config)
    elif kind == "recurrent":
        config = transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention", "conv"])
        model = from_config(config)
    else:
        rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
        config = transformers.DeepseekV3Config(
            **SMALL | {"num_key_value_heads": 4},
            **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
            **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 32),
            first_k_dense_replace=SMALL["num_hidden_layers"],
            max_position_embeddings=2048,
            moe_layer_freq=1,
            rope_parameters=rope | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
        )
        model = from_config(config)
    if changed:
        model.get_input_embeddings().weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return model


def from_config(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def random_prompt(tokens=85):
    return torch.randint(3, 512, (tokens,)).tolist()


def expected_tokens(model, prompt):
    return plain_generate(model, torch.tensor([prompt]))[0, len(prompt) :].tolist()


class Server:
    def __init__(self, http):
        self.http = http

    def generate(self, prompt, **fields):
        """Returns how many tokens hit, the new ones, and their logprobs."""
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        answer = self.http.post("/generate", json=body | fields).raise_for_status().json()
        facts = answer["meta_info"]
        logprobs = [logprob for logprob, *_ in facts["output_token_logprobs"]]
        return facts["cached_tokens"], answer["output_ids"], logprobs

    def flush(self):
        """Empties SGLang's own cache, which it refuses until its stores have ended."""
        eventually(lambda: self.http.post("/flush_cache").is_success, pause=0.1)

    def hit(self, prompt, **fields):
        self.flush()
        return self.generate(prompt, **fields)[0]


def start_node(daemon, folder, port, *flags, kind="full", device="cpu", **settings):
    linker = {
        "linker_module_path": "support.sglang_faults",
        "linker": "Linker",
        "linker_extra_config": {"socket": daemon.socket, **settings},
    }
    command = [
        *(sys.executable, "-m", "support.sglang_server", "--model-path", folder),
        *("--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"),
        *("--device", device, "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--skip-tokenizer-init"),
        *("--skip-server-warmup", "--max-total-tokens", "4096"),
        *("--page-size", "1" if kind == "recurrent" else str(PAGE), "--max-running-requests", "8"),
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(linker), *flags),
    ]
    return running(command, ON_A_CPU | {"MODEL_KIND": kind})


@contextmanager
def serve(daemon, folder, *flags, **options):
    port = unused_port()
    with start_node(daemon, folder, port, *flags, **options) as process:
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)
        await_health(http, process)
        yield Server(http)


@pytest.mark.parametrize(
    ("kind", "ranks"), [("full", 1), ("windowed", 2), ("latent", 2), ("recurrent", 1)]
)
def test_a_prompt_hits_after_a_restart(daemon, tmp_path, device, kind, ranks):
    make_model(kind, tmp_path / "model")
    make_model(kind, tmp_path / "changed", changed=True)
    first_turn, control = random_prompt(70), random_prompt(70)
    hit = 81 if kind == "recurrent" else 80
    ranks = ranks if device.type == "cpu" else 1

    def start(folder):
        flags = "--tp-size", str(ranks)
        options = {"kind": kind, "device": device.type, "model_name": "m", "revision": "1"}
        return serve(daemon, tmp_path / folder, *flags, **options)

    with start("model") as server:
        missed, answer, _ = server.generate(first_turn)
        server.flush()
        stored_bytes = daemon.status()["counters"]["stored_bytes"]
        # A recurrent state is kept only at the end of a request, so the prompt is a second turn.
        prompt = first_turn + answer + random_prompt(9)
        server.generate(first_turn, cache_salt="own hit")
        own_hit = server.generate(prompt, cache_salt="own hit")
        computed = server.generate(prompt, cache_salt="no hit")
        assert (missed, own_hit[0], computed[0]) == (0, hit, 0)
        assert own_hit[2] == pytest.approx(computed[2], abs=1e-3)
    if kind == "latent":  # One copy serves both ranks.
        assert stored_bytes == 80 * SMALL["num_hidden_layers"] * (32 + 16) * 4

    # The control: other weights under the same name leave KV that must give other logprobs.
    with start("changed") as server:
        control += server.generate(control)[1] + random_prompt(9)
        server.flush()

    with start("model") as server:
        assert server.generate(prompt) == own_hit
        wrong, right = server.generate(control), server.generate(control, cache_salt="no hit")
        assert (wrong[0], right[0]) == (hit, 0)
        assert wrong[2] != pytest.approx(right[2], abs=0.05)
        daemon.holds(leases=0, pending_transfers=0)

        # It dies between the lookup and the load, and is then away.
        server.flush()
        Path(f"{daemon.socket}.kill").write_text(str(daemon.pid))
        for _ in range(2):
            assert server.generate(prompt)[:2] == (0, own_hit[1])
            server.flush()
        assert not Path(f"{daemon.socket}.kill").exists()
        daemon.kill()
        daemon.start()
        daemon.holds(workers=ranks)
        assert (server.hit(first_turn), server.hit(prompt)) == (0, hit)


@pytest.fixture(scope="module")
def running_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = make_model("full", folder)
    with (
        Daemon("1MiB", "  eviction: lru") as daemon,
        serve(daemon, folder, "--chunked-prefill-size", "64") as server,
    ):
        yield model, daemon, server


def test_the_daemon_sees_whole_prompts_though_it_is_given_their_tails(running_engine):
    _, daemon, server = running_engine
    prompt = random_prompt(150)
    server.generate(prompt[:100])
    assert server.generate(prompt, rid="second-turn")[0] == 96  # From SGLang's own cache.
    server.flush()
    assert daemon.run("pin", "--request", "second-turn").returncode == 0
    for _ in range(8):  # The pool holds 85 pages.
        server.hit(random_prompt(300))
    assert daemon.status()["counters"]["evicted_objects"] > 0
    assert server.hit(prompt) == 144


def test_a_prompt_that_was_stored_in_parts_is_evicted_from_its_end(running_engine):
    _, daemon, server = running_engine
    daemon.run("purge", "--all", "--yes")
    prompt = random_prompt(640)  # Its first part is the oldest.
    server.hit(prompt)
    server.hit(random_prompt(65 * PAGE))
    assert 15 * PAGE <= server.hit(prompt) <= 25 * PAGE


def test_a_burst_hits_exactly_and_leaves_no_lease(running_engine):
    model, daemon, server = running_engine
    shared = random_prompt(100)
    server.hit(shared)
    server.flush()
    prompts = [shared + random_prompt(tokens) for tokens in range(1, 13)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(server.generate, prompts))
    assert [each[:2] for each in answers] == [(96, expected_tokens(model, it)) for it in prompts]
    daemon.holds(leases=0, pending_transfers=0)


def test_a_purge_by_salt_finds_one_users_pages(running_engine):
    _, daemon, server = running_engine
    prompt = random_prompt()
    assert [server.hit(prompt, cache_salt=salt) for salt in "abab"] == [0, 0, 80, 80]
    server.flush()
    assert "Purged 6 objects" in daemon.run("purge", "--salt", "a", "--yes").stdout
    assert [server.hit(prompt, cache_salt=salt) for salt in "ba"] == [80, 0]


def test_other_weights_or_options_do_not_hit(daemon, tmp_path):
    folder, prompt = tmp_path / "model", random_prompt()
    make_model("full", folder)
    changed = make_model("full", tmp_path / "changed", changed=True)
    with serve(daemon, folder, "--admin-api-key", "test") as server:
        server.http.headers["Authorization"] = "Bearer test"
        assert [server.hit(prompt), server.hit(prompt)] == [0, 80]
        server.flush()
        update = {"model_path": str(tmp_path / "changed")}
        server.http.post("/update_weights_from_disk", json=update).raise_for_status()
        assert server.generate(prompt)[:2] == (0, expected_tokens(changed, prompt))
    with serve(daemon, folder, "--max-prefill-tokens", "999") as server:
        assert server.hit(prompt) == 80
    with serve(daemon, folder, "--json-model-override-args", '{"rms_norm_eps": 0.1}') as server:
        assert server.hit(prompt, rid="request") == 0
        assert "model.architecture.rms_norm_eps is 0.1" in daemon.run("explain", "request").stdout
    make_model("full", folder, changed=True)
    with serve(daemon, folder) as server:
        assert server.generate(prompt)[:2] == (0, expected_tokens(changed, prompt))


def test_two_ranks_hit_what_one_stored(daemon, tmp_path):
    make_model("windowed", tmp_path)
    prompt, options = random_prompt(), {"kind": "windowed", "share_across_tp": True}
    with serve(daemon, tmp_path, **options) as server:
        missed, tokens, logprobs = server.generate(prompt)
        server.flush()
    with serve(daemon, tmp_path, "--tp-size", "2", **options) as server:
        assert missed == 0
        assert server.generate(prompt) == (80, tokens, pytest.approx(logprobs, abs=1e-3))


def test_ranks_on_two_daemons_agree_on_a_length(daemon, tmp_path):
    make_model("windowed", tmp_path)
    prompt, meeting = random_prompt(200), f"127.0.0.1:{unused_port()}"
    flags = "--tp-size", "2", "--nnodes", "2", "--dist-init-addr", meeting, "--node-rank"
    with (
        Daemon() as other,
        start_node(other, tmp_path, unused_port(), *flags, "1", kind="windowed"),
        serve(daemon, tmp_path, *flags, "0", kind="windowed") as server,
    ):
        _, *expected = server.generate(prompt, cache_salt="no hit")
        expected[1] = pytest.approx(expected[1], abs=1e-3)
        server.hit(prompt[:70])
        server.flush()
        other.run("drain")
        server.hit(prompt)
        server.flush()
        other.run("resume")
        assert server.generate(prompt) == (64, *expected)
        server.flush()
        assert server.generate(prompt) == (192, *expected)
        server.flush()
        other.kill()
        assert server.generate(prompt) == (0, *expected)
        daemon.holds(leases=0, pending_transfers=0)
