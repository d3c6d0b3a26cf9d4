"""Which of vLLM's options and releases change the keys, and which do not."""

import dataclasses
import logging
import subprocess
import sys
import typing

import pytest
from support.engine import FULL, MAMBA
from vllm import envs
from vllm.config import VllmConfig

from kvdepot.vllm import _options

PROMPT = list(range(70))
RECURRENT = {"layers": (MAMBA, FULL), "enable_prefix_caching": True}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 128, "rope_theta": 1e4}
LONG_ROPE |= {"short_factor": [1] * 64, "long_factor": [2] * 64, "factor": 16.0}


def fields_of(config_class, table):
    for field in dataclasses.fields(config_class):
        if field.name in _options.TABLES:
            (below,) = filter(dataclasses.is_dataclass, [field.type, *typing.get_args(field.type)])
            yield from fields_of(below, field.name)
        else:
            yield table, field.name


def test_every_option_of_this_release_has_been_judged():
    """If it fails, put the new options on a list in options.toml."""
    names = [*fields_of(VllmConfig, "vllm_config")]
    names += [("environment", name) for name in envs.environment_variables]
    assert {table for table, _ in names} == set(_options.TABLES)
    assert [name for name in names if _options.list_of(*name) is None] == []


def test_an_option_that_has_not_been_judged_is_keyed(start_engine, monkeypatch):
    def hit(value):
        monkeypatch.setitem(envs.environment_variables, "VLLM_SOMETHING_NEW", lambda: value)
        return start_engine().hit(PROMPT)

    assert [hit(1), hit(2), hit(1)] == [0, 0, 64]


def online(scheme, **config):
    return {"quantization": "online", "quantization_config": {"linear": scheme, **config}}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (online("fp8_per_tensor"), online("mxfp4")),
        (online("fp8_per_tensor"), online("fp8_per_tensor", ignore=["re:.*k_proj"])),
        (
            RECURRENT | {"mamba_cache_dtype": "float16"},
            RECURRENT | {"mamba_cache_dtype": "bfloat16"},
        ),
        (RECURRENT, RECURRENT | {"mamba_ssm_cache_dtype": "float16"}),
        ({"enable_lora": True}, {"enable_lora": True, "lora_target_modules": ["o_proj"]}),
        ({}, {"additional_config": {"a plugin's": 1}}),
        (
            {"hf_overrides": {"rope_parameters": LONG_ROPE}, "max_model_len": 128},
            {"hf_overrides": {"rope_parameters": LONG_ROPE}, "max_model_len": 256},
        ),
    ],
    ids=["scheme", "ignore", "state", "ssm-state", "lora-modules", "additional", "long-rope"],
)
def test_an_option_that_changes_the_kv_misses(start_engine, first, second):
    """Failure case 40."""
    engines = [start_engine(**each) for each in (first, second, first)]
    asked = second.get("mamba_ssm_cache_dtype")
    if asked and engines[1].scheduler.cache_config.mamba_ssm_cache_dtype != asked:
        pytest.skip("vLLM overrides the option on this processor")
    assert [engine.hit(PROMPT) for engine in engines] == [0, 0, 64]


def test_a_variable_that_changes_the_kv_misses(start_engine, monkeypatch):
    def hit(layout):
        monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", layout)
        return start_engine(**RECURRENT).hit(PROMPT)

    assert [hit("SD"), hit("DS"), hit("SD")] == [0, 0, 64]


def test_what_leaves_the_kv_as_it_is_hits(start_engine, monkeypatch):
    """Failure case 41."""
    start_engine(layout="LBNHC").hit(PROMPT)
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "3")
    for options in (
        {"max_model_len": 1024},
        {"seed": 7, "served_model_name": "other", "max_num_seqs": 2},
        {"blocks": 64, "enable_prefix_caching": True},
        {"layout": "BLNHC"},
    ):
        assert start_engine(**{"layout": "LBNHC"} | options).hit(PROMPT) == 64, options


@pytest.mark.parametrize("release", ["0.32.1", "0.37.0.dev7+gabc", "1.0.0"])
def test_another_release_is_refused_by_name(tmp_path, release):
    (tmp_path / "vllm-1.dist-info").mkdir()
    (tmp_path / "vllm-1.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {release}\n")
    (tmp_path / "vllm.py").touch()
    command = [sys.executable, "-c", "import kvdepot.vllm.connector"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert f"supports vLLM 0.33 to 0.36, but {release} is installed" in last_line


def test_one_line_says_what_was_chosen(start_engine, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm.kvdepot"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.kvdepot"), "propagate", False)
    start_engine()
    assert [each.message for each in caplog.records if each.name == "vllm.kvdepot"] == [
        f"kvdepot caches '{tmp_path}/model': layout LBHNC, extensible KV cache off, chunks of 32 "
        "tokens, loads in the background, codec none, host pool 0.1 GiB, the daemon takes about "
        "556 MiB of each GPU"
    ]
