"""Runs clang-tidy on the given files, but not on one that has passed with the same inputs.

Usage, from the root of the repository: tidy.py CACHE_FOLDER FILE...
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-16"
ROOT = Path.cwd()
BUILD = ROOT / "build"


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)


@functools.cache
def commands() -> dict[Path, list[str]]:
    """The compiler and the flags of each C++ file in the build."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    return {
        Path(entry["file"]): shlex.split(
            entry["command"].partition(" -o ")[0].replace(" -Werror ", " ")
        )
        for entry in entries
        if entry["file"].endswith(".cc")
    }


def command_for(source: Path) -> list[str] | None:
    """A stand-in for CUDA code takes a neighbour's flags. CUDA code itself needs the Toolkit."""
    if source in commands() or not source.name.startswith("no_"):
        return commands().get(source)
    return next(flags for file, flags in commands().items() if file.is_relative_to(source.parent))


@functools.cache
def digest_of(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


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


def check(cache: Path, name: str) -> bool:
    source = ROOT / name
    command = command_for(source)
    if command is None:
        print(f"{name} is not in this build, so it was not checked")
        return True
    stamp = cache / fingerprint(source, command)
    if not stamp.exists():
        result = run(TIDY, "--quiet", str(source), "--", *command[1:], "-Wthread-safety")
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
    return True


def main() -> int:
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(functools.partial(check, cache), sys.argv[2:]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
