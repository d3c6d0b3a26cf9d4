"""A disk tier that was filled under version 1 of the connector's keys."""

import subprocess
from pathlib import Path

import pytest
from fixtures.make_keys_v1 import ARCHIVE, ENGINES, PROMPT, disk_settings, prepare
from support import releases
from support.engine import SCHEDULER, make_model_folder

pytestmark = pytest.mark.skipif(releases.RELEASE != (0, 35), reason="those keys name vLLM 0.35")


@pytest.fixture
def start(start_engine, daemon, tmp_path, monkeypatch):
    """Starts one of the engines that filled the disk, and returns it with its request's options."""
    monkeypatch.chdir(tmp_path)
    subprocess.run(["tar", "-xf", ARCHIVE], check=True)
    daemon.kill()
    daemon.start(disk_settings(tmp_path / "disk"))

    def start(name, settings=None, **changes):
        request = prepare(name)
        settings = ENGINES[name].get("settings", {}) | (settings or {})
        return start_engine(**ENGINES[name] | changes | {"settings": settings}), request

    return start


@pytest.mark.parametrize(
    "name", [name for name in ENGINES if name not in ("quantized", "recurrent")]
)
def test_what_the_released_connector_stored_still_hits(start, daemon, name):
    engine, request = start(name)
    assert engine.hit(PROMPT, **request) == 128
    counters = daemon.status()["counters"]
    assert counters["lookup_tokens"] == counters["hit_tokens"] == 128
    daemon.holds(leases=0)


@pytest.mark.parametrize("name", ["quantized", "recurrent"])
def test_ambiguous_keys_miss_and_say_so(start, name, caplog):
    assert start(name)[0].hit(PROMPT) == 0
    assert "loads nothing stored under version 1 of its keys" in caplog.text


def test_options_of_recurrent_state_do_not_matter_without_any(start, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    assert start("full", mamba_ssm_cache_dtype="float32")[0].hit(PROMPT) == 128


def test_other_weights_miss(start, start_engine):
    make_model_folder(Path("full"), b"other weights")
    assert start_engine(model="full").hit(PROMPT) == 0


def test_what_hits_is_stored_again_under_the_current_keys(start):
    assert start("full", {"former_keys": False}, role="kv_consumer")[0].hit(PROMPT) == 0
    assert start("full")[0].hit(PROMPT) == 128
    assert start("full", {"former_keys": False}, max_model_len=512)[0].hit(PROMPT) == 128


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("name", ["full", "window", "short-window"])
def test_a_hit_goes_on_from_the_current_keys_into_the_former(start, daemon, name, by_layer):
    start(name, {"former_keys": False})[0].hit(PROMPT[:100])
    options = {"scheduler_cls": SCHEDULER} if by_layer else {}
    engine, _ = start(name, {"by_layer": by_layer}, **options)
    assert (engine.hit(PROMPT), engine.stats["loads"]) == (128, 2)
    daemon.holds(leases=0)
