"""The installed package, as seen by programs outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemon import PROGRAMS

import kvdepot

EXAMPLES = Path(__file__).parents[2] / "examples"
MATCH = "2 chunks hit, and their bytes match\n"


def run(*command):
    return subprocess.run(command, cwd="/", check=True, stdout=subprocess.PIPE, text=True).stdout


def without(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"


def run_example(name, daemon, preamble=""):
    script = f"{preamble}\nimport runpy; runpy.run_path('{EXAMPLES / name}')"
    return run(sys.executable, "-c", script, daemon.socket)


def test_the_demo_runs():
    result = json.loads(run(PROGRAMS / "kvdepot", "--json", "demo", "--tokens", "256"))
    assert (result["tokens_hit"], result["bytes_verified"]) == (256, 256 * 128 * 1024)


def test_the_stubs_make_a_round_trip_alone(daemon):
    assert run_example("stub_round_trip.py", daemon, without("torch", "numpy")) == MATCH


@pytest.mark.parametrize("first", ["kvdepot", "ssl, grpc, google.protobuf.message, torch"])
def test_it_lives_beside_torch_grpcio_and_protobuf(daemon, first):
    stubs = f"import {first}, ssl, runpy; runpy.run_path('{EXAMPLES / 'stub_round_trip.py'}')"
    assert run_example("round_trip.py", daemon, stubs) == 2 * MATCH


def test_it_exports_none_of_its_libraries():
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", kvdepot._native.__file__)
    assert "PyInit__native" in symbols
    assert not any(name in symbols for name in ("cuda", "grpc", "protobuf"))


def test_it_cannot_bind_to_another_packages_libraries():
    symbols = run("nm", "--dynamic", "--undefined-only", kvdepot._native.__file__).split()
    ours = [name for name in symbols if "grpc" in name or "protobuf" in name]
    assert ours
    assert [name for name in ours if ".kvdepot" not in name] == []


def test_all_but_the_connector_imports_without_vllm():
    modules = "kvdepot.vllm, kvdepot.vllm._worker, kvdepot.vllm._scheduler"
    script = f"{without('vllm', 'torch')}import {modules}; print(kvdepot.vllm.__all__)"
    assert run(sys.executable, "-c", script) == "['engine_groups']\n"
