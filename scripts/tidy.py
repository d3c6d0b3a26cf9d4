"""Runs clang-tidy on the given files, but not on one that has passed with the same inputs.

Usage, from the root of the repository: tidy.py CACHE_FOLDER FILE...
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-19"
# The last is for libstdc++ 12, whose stable_sort calls a function that it has deprecated.
CLANG_FLAGS = ["-Wthread-safety", "-Wno-unknown-warning-option", "-Wno-deprecated-declarations"]
# clang-tidy takes the value of nanobind's macro for a subtraction without parentheses.
LEFT_OUT_FLAGS = re.compile(r" (-Werror|-DNB_BACKEND_PYPI=\S+)(?= )")
ROOT = Path.cwd()
BUILD = ROOT / "build"


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)


@functools.cache
def commands() -> dict[Path, list[str]]:
    """The compiler and the flags of each C++ file. Only the wheel's build has the binding's."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    if (wheel := ROOT / "build-wheel/compile_commands.json").exists():
        entries += [each for each in json.loads(wheel.read_text()) if "/_native." in each["file"]]
    return {
        Path(entry["file"]): shlex.split(
            LEFT_OUT_FLAGS.sub("", entry["command"].partition(" -o ")[0])
        )
        for entry in entries
        if entry["file"].endswith((".cc", ".cxx"))
    }


@functools.cache
def units() -> dict[Path, Path]:
    """What the compiler is given for each source file: itself, or a batch that includes it."""
    found = {unit: unit for unit in commands() if unit.suffix == ".cc"}
    for unit in commands().keys() - found.keys():
        found |= {Path(name): unit for name in re.findall(r'#include "(.*)"', unit.read_text())}
    return found


def command_for(unit: Path) -> list[str] | None:
    """A stand-in for CUDA code takes a neighbour's flags. CUDA code itself needs the Toolkit."""
    if unit in commands() or not unit.name.startswith("no_"):
        return commands().get(unit)
    return commands()[units()[min(file for file in units() if file.parent == unit.parent)]]


@functools.cache
def digest_of(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes().replace(bytes(ROOT), b"")).digest()


@functools.cache
def version() -> str:
    return run(TIDY, "--version").stdout


def fingerprint(source: Path, command: list[str]) -> str:
    """Covers the tool, its settings, the flags and every included file, but not where they lie."""
    included = run(*command, "-M", str(source)).stdout.replace("\\\n", " ").partition(":")[2]
    settings = [folder / ".clang-tidy" for folder in source.parents]
    digest = hashlib.sha256(f"{version()} {command} {source}".replace(str(ROOT), "").encode())
    for file in [source, *filter(Path.exists, settings), *map(Path, shlex.split(included))]:
        digest.update(digest_of(BUILD / file))
    return digest.hexdigest()


def check(cache: Path, source: Path) -> bool:
    command = command_for(source)
    if command is None:
        print(f"{source.relative_to(ROOT)} is not in this build, so it was not checked")
        return True
    stamp = cache / fingerprint(source, command)
    if not stamp.exists():
        result = run(TIDY, "--quiet", str(source), "--", *command[1:], *CLANG_FLAGS)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
    return True


def main() -> int:
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    sources = sorted({units().get(ROOT / name, ROOT / name) for name in sys.argv[2:]})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(functools.partial(check, cache), sources))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
