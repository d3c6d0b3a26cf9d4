"""Nothing that users may rely on is removed or changed. interfaces/*.txt list what that is.

After an addition, `KVDEPOT_PIN=1 ./run test -R Deploy.interfaces` adds its lines. It removes none.
"""

import os
import shutil

import pytest
from conftest import ROOT, get
from interfaces import cpp, programs, protocol, python

LISTS = ROOT / "tests/deploy/interfaces"
PACKAGE = ROOT / "client/python/kvdepot"


def compare(facts, file):
    """Returns the promises that are broken, and the facts that are not promised yet."""
    facts, promised = set(facts), set(file.read_text().splitlines())
    return sorted(promised - facts), sorted(facts - promised)


def pin(facts, file):
    promised = file.read_text().splitlines() if file.exists() else []
    file.write_text("".join(f"{line}\n" for line in sorted({*promised, *facts})))


def check(facts, name):
    facts, file = list(facts), LISTS / f"{name}.txt"
    if os.environ.get("KVDEPOT_PIN") == "1":
        pin(facts, file)
    broken, new = compare(facts, file)
    if broken:
        advice = f"{file.name} promises these. Restore them, and add any new form beside them:"
        pytest.fail("\n".join([advice, *broken]), pytrace=False)
    if new:
        command = "KVDEPOT_PIN=1 ./run test -R Deploy.interfaces"
        advice = f"Nothing is broken. Add these lines to {file.name}, as `{command}` does:"
        pytest.fail("\n".join([advice, *new]), pytrace=False)


def test_the_protocol():
    check(protocol.facts(ROOT / "proto"), "protocol")


def test_the_commands_and_flags():
    ours = [*programs.commands("kvdepot"), *programs.commands("kvdepotd")]
    check([*ours, *python.flags_of_helpers(PACKAGE)], "commands")


def test_the_settings():
    check(programs.settings(), "settings")


def test_the_metrics(start_daemon, folder):
    disk = ["--disk-path", folder / "disk", "--disk-size", "64MiB"]
    daemon = start_daemon("--tcp-metrics", "127.0.0.1:0", *disk)
    daemon.cli("quota", "default", "8MiB")
    page = get(f"http://{daemon.cli('status')['metrics_address']}/metrics")
    check(programs.metrics(page), "metrics")


def test_the_python_package():
    check(python.facts(PACKAGE), "python")


def test_the_cpp_headers():
    check(cpp.facts(ROOT), "cpp")


@pytest.fixture
def plant(folder):
    """Edits a copy of a source file, and compares the copy with the original."""

    def plant(name, old, new):
        reader, sources = {
            "proto": (protocol, ROOT / "proto"),
            "py": (python, PACKAGE),
            "h": (cpp, ROOT / "client"),
        }[name.partition(".")[2]]
        copy = shutil.copytree(sources, folder / sources.name)
        pin(reader.facts(copy), folder / "list")
        (file,) = copy.rglob(name)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        facts = list(reader.facts(copy))
        broken, added = compare(facts, folder / "list")
        pin(facts, folder / "list")
        assert compare(facts, folder / "list") == (broken, [])  # Pinning mends nothing.
        return broken, added

    return plant


@pytest.mark.parametrize(
    ("name", "old", "new", "broken"),
    [
        ("cache.proto", "keep_lease = 3", "keep_lease = 99", "LoadRequest.keep_lease = 3: bool"),
        ("cache.proto", "bool keep_lease", "uint32 keep_lease", "LoadRequest.keep_lease = 3: bool"),
        ("cache.proto", "bool keep_lease", "bool hold_lease", "LoadRequest.keep_lease = 3: bool"),
        ("cache.proto", "bool keep_lease = 3;", "", "LoadRequest.keep_lease = 3: bool"),
        ("cache.proto", "repeated sint64", "sint64", "Addresses.List.values = 1: repeated sint64"),
        ("cache.proto", "oneof form", "oneof kind", "Addresses.blocks = 1"),
        ("cache.proto", "DetachResponse", "Detached", "DetachResponse is in"),
        ("cache.proto", "rpc Release", "rpc Free", "Cache.Release("),
        ("cache.proto", "stream AttachResponse", "AttachResponse", "Cache.Attach("),
        ("layout.proto", "optional uint32 null_block", "uint32 null_block", "EngineGroup.null"),
        ("layout.proto", "ROLE_HEAD = 4", "ROLE_HEAD = 99", "Axis.Role.ROLE_HEAD = 4"),
        ("layout.proto", "ROLE_HEAD = 4;", "", "Axis.Role.ROLE_HEAD = 4"),
        ("_client.py", "keep_lease", "hold_lease", "kvdepot.Client.load takes keep_lease"),
        ("_client.py", "lease: int) ->", "lease: int, why: str) ->", "kvdepot.Client.release("),
        ("_client.py", "def lookup", "def _lookup", "kvdepot.Client.lookup(keys)"),
        ("_results.py", "    lease: int", "    ticket: int", "kvdepot.Hit.lease"),
        ("kernels.py", '    "gather_kv",\n', "", "kvdepot.kernels.gather_kv("),
        ("client.h", "bool keep_lease", "int keep_lease", "client.h: kvdepot::LoadRequest:: bool"),
        ("client.h", "timeout{500}", "timeout{50}", "client.h: kvdepot::ClientOptions::"),
        ("client.h", "kOwn = 2", "kOwn = 3", "client.h: kvdepot::LookupRanks:: kOwn = 2"),
        ("keys.h", "scope = {}", "scope", "keys.h: kvdepot:: std::vector<Key> KeysFromTokens"),
        ("_settings.py", "by_layer", "layerwise", "vLLM setting by_layer"),
    ],
)
def test_a_planted_change_breaks_a_promise(plant, name, old, new, broken):
    assert any(line.startswith(broken) for line in plant(name, old, new)[0])


@pytest.mark.parametrize(
    ("name", "place", "addition", "line"),
    [
        ("cache.proto", "keep_lease = 3;", "bool x = 99;", "LoadRequest.x = 99: bool"),
        ("cache.proto", "Cache {", "rpc X(Layer) returns (Axis);", "Cache.X(Layer) returns (Axis)"),
        ("layout.proto", "ROLE_HEAD = 4;", "ROLE_X = 99;", "Axis.Role.ROLE_X = 99"),
        (
            "client.h",
            "void Release(uint64_t lease",
            ", int x = 0",
            "client.h: kvdepot::Client:: void Release(uint64_t lease, int x = 0)",
        ),
        ("_client.py", "keep_lease: bool = False,", "x: int = 0,", "kvdepot.Client.load takes x"),
    ],
)
def test_a_planted_addition_only_adds_its_line(plant, name, place, addition, line):
    assert plant(name, place, place + addition) == ([], [line])
