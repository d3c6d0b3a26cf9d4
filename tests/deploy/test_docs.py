"""Runs the shell blocks of each page as written, in order, in one shell.

Each page has namespaces of its own, so the default socket and the ports are not the machine's.
"""

import re
import shutil
import subprocess

import pytest
from conftest import BUILD, ROOT, run

# A block is left out if it has one of these. docs/deployment.md tells users so.
CANNOT_RUN_HERE = re.compile(
    "|".join(
        [
            r"\./run (test|demo)",  # This is part of the first, and the demo has tests of its own.
            r"\./run wheel|\b(vllm|sglang) serve\b",  # tests/python does these.
            r"\bpip install\b",  # TiersFleet runs the helpers, on stores of its own.
            r"\./run (asan|tsan|fuzz)",  # Each builds everything again.
            r"\b(docker|micromamba|kubectl|sudo|systemctl|helm install)\b",
            # These take minutes, or need a GPU. CliPrograms runs small ones.
            r"\bkvdepot-bench (kernels|transfer|latency|overlap|lookup|scale|start|soak)\b",
            r"\bbench/(peers|kv_sample)\b|\./run serving",
        ]
    )
)

# A suite's name starts with its area.
TEST_NAME = re.compile(r"`((?:Cli|Client|Faults|Kernels|Layout|Tiers)[A-Z]\w*\.[A-Z]\w+|test_\w+)`")

SANDBOX = """
mkdir -p -m 700 /tmp/kvdepot-$(id -u)
mount -t tmpfs -o mode=700 none /tmp/kvdepot-$(id -u)
mount -t tmpfs none /run
ip link set lo up
exec bash -euo pipefail -xc "$0"
"""


def script_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(block for block in blocks if not CANNOT_RUN_HERE.search(block))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_work_as_written(page, folder):
    unshare = ["unshare", "-mpnf", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("cannot make namespaces")
    if "helm " in script_of(page) and not shutil.which("helm"):
        pytest.skip("install helm, or micromamba")
    for name in ("config", "deploy", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "build").symlink_to(BUILD)
    # The build is what is under test, and has been made.
    (folder / "run").write_text('#!/bin/sh\n[ "$*" = build ]\n')
    (folder / "run").chmod(0o755)
    run(*unshare, "sh", "-ec", SANDBOX, script_of(page), cwd=folder, stdin=subprocess.DEVNULL)


def test_every_link_within_the_repository_has_its_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)# ]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def names_of_tests():
    names = set()
    for file in ROOT.glob("tests/**/*.cc"):
        found = re.findall(r"^TEST(?:_[FP])?\(\s*(\w+),\s*(\w+)\)", file.read_text(), re.MULTILINE)
        names.update(map(".".join, found))
    for file in ROOT.glob("tests/**/test_*.py"):
        names.update(re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE))
    return names


def test_every_test_that_a_page_names_exists():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = set(TEST_NAME.findall(text))
    assert named - names_of_tests() == set()


def test_every_failure_case_names_a_test():
    table = (ROOT / "docs/failure-cases.md").read_text().split("\n## ")[0]
    rows = re.findall(r"^\| (\d+) \|.*\|(.*)\|$", table, re.MULTILINE)
    numbers = [int(number) for number, _ in rows]
    assert numbers == sorted({*range(1, 56), *numbers})
    for number, tests in rows:
        assert len(TEST_NAME.findall(tests)) == tests.count("`") / 2 > 0, number
