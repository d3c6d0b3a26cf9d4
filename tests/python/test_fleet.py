"""`vllm serve` behind Dynamo's own indexer, and with prefill and decode apart."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch
from support.daemon import Daemon, eventually
from support.models import load_model, plain_generate
from support.routers import Router
from support.server import await_health, running, unused_port
from support.vllm_server import complete, serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXAMPLE = Path(__file__).parents[2] / "deploy/prefill-decode"


@pytest.fixture
def model(tmp_path):
    model = load_model("full", head_dim=32)
    model.save_pretrained(tmp_path / "model")
    return model


def test_both_routers_end_with_the_prefixes_that_hit(daemon, model, tmp_path):
    pytest.importorskip("dynamo.indexer")
    small = "  max_objects: 12\n"
    on_disk = f"{small}disk: {{path: {tmp_path}/disk, size: 64MiB}}"
    daemon.kill()
    daemon.start(small)
    events_port, port = unused_port(), unused_port()
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{events_port}"}
    endpoint = f"tcp://127.0.0.1:{events_port}"
    options = "--block-size", "32", "--port", str(port), "--workers", f"1={endpoint}"
    trunk = torch.randint(3, 512, (64,)).tolist()
    prompts = [trunk + tail for tail in torch.randint(3, 512, (8, 136)).tolist()]

    with (
        serve(daemon, str(tmp_path / "model"), "--kv-events-config", json.dumps(events)) as http,
        running([sys.executable, "-m", "dynamo.indexer", *options], {}) as process,
    ):
        router, dynamo = Router(endpoint, 32), httpx.Client(base_url=f"http://127.0.0.1:{port}")
        await_health(dynamo, process)
        eventually(lambda: dynamo.get("/workers").json()[0]["status"] == "active")

        def dynamo_expects(prompt):
            answer = dynamo.post("/query", json={"token_ids": prompt, "model_name": "default"})
            return answer.raise_for_status().json()["instances"].get("1", {}).get("disk", 0)

        def agreed():
            """Asks the routers first, since a request changes what is cached."""
            daemon.holds(pending_transfers=0)
            time.sleep(2)
            expected = [router.tokens_of(prompt) for prompt in prompts]
            assert [dynamo_expects(prompt) for prompt in prompts] == expected
            no_store = {"kv_transfer_params": {"max_offload_tokens": 0}, "max_tokens": 1}
            assert [complete(http, prompt, **no_store)[0] for prompt in prompts] == expected
            return expected

        def fill():
            for prompt in prompts:
                complete(http, prompt, max_tokens=1)

        fill()
        hits = agreed()
        assert (min(hits), max(hits)) == (64, 192)
        assert daemon.run("purge", "--all", "--yes").returncode == 0
        assert agreed() == [0] * 8
        fill()
        daemon.kill()
        daemon.start(on_disk)
        daemon.holds(workers=2)
        assert agreed() == [0] * 8
        fill()
        daemon.stop()
        daemon.start(on_disk)
        daemon.holds(workers=2)
        assert agreed() == [192] * 8
        assert agreed() == [192] * 8  # Now some are in the host pool too.
        router.close()


def test_prefill_and_decode_each_hit_what_they_have_seen(model, tmp_path, monkeypatch):
    pytest.importorskip("nixl")
    prompt = torch.randint(3, 512, (150,)).tolist()
    expected = plain_generate(model, torch.tensor([prompt]))[0, len(prompt) :].tolist()
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with ExitStack() as stack:
        servers, daemons = {}, {}
        for role in "prefill", "decode":
            daemons[role] = daemon = stack.enter_context(Daemon())
            monkeypatch.setenv("KVDEPOT_SOCKET", daemon.socket)
            monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(unused_port()))
            flags = "--config", str(EXAMPLE / f"{role}.yaml")
            servers[role] = stack.enter_context(serve(daemon, str(tmp_path / "model"), *flags))

        def through_both():
            """As a router does. Returns the prefill's hit, and the decode's hit and answer."""
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
            body["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
            answer = servers["prefill"].post("/v1/completions", json=body, timeout=300)
            answer = answer.raise_for_status().json()
            hit = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            handed = answer["kv_transfer_params"]
            return hit, *complete(servers["decode"], prompt, kv_transfer_params=handed)

        def loaded(role):
            return daemons[role].status()["counters"]["loaded_bytes"]

        assert through_both()[::2] == (0, expected)
        assert through_both()[::2] == (128, expected)
        assert loaded("prefill") > loaded("decode") == 0
        # The decode instance has stored what NIXL brought it, and so needs no prefill instance.
        assert complete(servers["decode"], prompt) == (128, expected)
        for daemon in daemons.values():
            daemon.holds(leases=0, pending_transfers=0)
            daemon.kill()
        assert through_both()[::2] == (0, expected)
