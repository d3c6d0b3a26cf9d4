"""`vllm serve` generates through the connector, with its own prefix cache off."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from support.daemon import eventually
from support.engine import SCHEDULER
from support.models import PRETRAINED, STORY, load_model, plain_generate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@contextmanager
def serve(daemon, model, *flags, worker="cpu_kernels", **settings):
    transfer = {
        "kv_connector": "KvdepotConnector",
        "kv_connector_module_path": "kvdepot.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"socket": daemon.socket, **settings},
    }
    address = f"{daemon.socket}.http"
    command = [
        *(sys.executable, "-m", "support.serve", "serve", model, "--uds", address),
        *("--kv-transfer-config", json.dumps(transfer), "--no-enable-prefix-caching"),
        *("--enable-prompt-tokens-details", "--skip-tokenizer-init", "--enforce-eager"),
        *("--dtype", "float32", "--block-size", "32", "--max-model-len", "256"),
        *("--kv-cache-memory-bytes", "64M", "--worker-cls", f"support.{worker}.Worker"),
        *("--compilation-config", '{"custom_ops": ["none"]}', *flags),
    ]
    local = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
    server = subprocess.Popen(
        command, cwd=Path(__file__).parent, env=os.environ | local, start_new_session=True
    )
    http = httpx.Client(base_url="http://vllm", transport=httpx.HTTPTransport(uds=address))

    def is_up():
        assert server.poll() is None, "vLLM has exited"
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        eventually(is_up, seconds=900, pause=0.5)
        yield http
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        Path(address).unlink(missing_ok=True)


def complete(http, prompt):
    """Returns how many tokens hit, and the new ones."""
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    answer = http.post("/v1/completions", json=body, timeout=300).raise_for_status().json()
    details = answer["usage"]["prompt_tokens_details"] or {}
    return details.get("cached_tokens", 0), answer["choices"][0]["token_ids"]


@pytest.mark.parametrize("name", ["pretrained", "windowed"])
def test_a_prompt_hits_after_a_restart(daemon, tmp_path, name):
    model = load_model(name)
    if name == "pretrained":
        path, flags = PRETRAINED, ()
        prompt = transformers.AutoTokenizer.from_pretrained(path)(STORY).input_ids
    else:
        path, flags = str(tmp_path), ("--tensor-parallel-size", "2")
        prompt = torch.randint(3, 512, (85,)).tolist()
        model.save_pretrained(path)
    expected = plain_generate(model, torch.tensor([prompt]))[0, len(prompt) :].tolist()

    with serve(daemon, path, *flags) as http:
        assert complete(http, prompt) == (0, expected)
        daemon.holds(pending_transfers=0)
    with serve(daemon, path, *flags) as http:
        assert complete(http, prompt) == (64, expected)
        loaded = re.search(
            r"^vllm:kvdepot_loaded_bytes_total.* (.+)", http.get("/metrics").text, re.M
        )
        assert float(loaded[1]) == daemon.status()["counters"]["loaded_bytes"] > 0
        daemon.kill()
        assert complete(http, prompt) == (0, expected)


def test_a_load_by_layer_fails_on_one_rank_and_then_succeeds(daemon, tmp_path):
    model = load_model("windowed")
    model.save_pretrained(tmp_path)
    other, prompt = torch.randint(3, 512, (2, 85)).tolist()
    expected = plain_generate(model, torch.tensor([prompt]))[0, len(prompt) :].tolist()
    flags = "--tensor-parallel-size", "2", "--scheduler-cls", SCHEDULER

    with serve(daemon, str(tmp_path), *flags, worker="failing_load", by_layer=True) as http:

        def count(name):
            metrics = http.get("/metrics").text
            return float(re.search(rf"^vllm:{name}_total.* (.+)", metrics, re.M)[1])

        assert complete(http, prompt) == (0, expected)
        for _ in range(2):
            complete(http, other[:30])  # Overwrites what the prompt has left in the free blocks.
            daemon.holds(pending_transfers=0)
            assert complete(http, prompt) == (64, expected)
        assert (count("kvdepot_failed_loads"), count("kvdepot_loads")) == (1, 3)
        assert count("num_preemptions") == 1
