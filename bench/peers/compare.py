"""Stores and loads a prompt's KV on one GPU through kvdepot and its peers, and checks every byte.

Each layer is a bfloat16 tensor [2, blocks, 16, heads, 128]. After one round of warming up, a round
stores 2 to 8 new prompts one at a time from shuffled blocks, and loads them into others. A store is
timed from its submission until the worker may overwrite the blocks, and a load until it may read
them; each with_*.py says what that means for its system. Making keys, looking them up and emptying
a peer's pool are not timed, nor is a round's first transfer. The limit is one contiguous pinned
copy of as many bytes in the same rounds, and a ratio is its median time over the system's.

The peers are `pip install pegaflow-llm-cu13==0.25.1 lmcache==0.5.3`, beside torch 2.11. The exit
status is 1 if anything did not run.
"""

import argparse
import shutil
import signal
import sys
from pathlib import Path

import with_batch_copy
import with_kvdepot
import with_lmcache
import with_pegaflow
from isolation import Run, run_isolated
from results import HEADER, Failure, as_json, as_row
from shape import CHUNK_TOKENS, Shape, default_tokens

SYSTEMS = ["kvdepot", "vllm", "pegaflow", "lmcache"]


def parse_options() -> argparse.Namespace:
    built = Path(__file__).resolve().parents[2] / "build" / "bin" / "kvdepot-bench"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--heads", type=int, nargs="+", default=[8], help="4 KiB of a page each")
    parser.add_argument("--tokens", type=int, help="default: as many as fit in 1 GiB")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each system in all")
    parser.add_argument(
        "--kvdepot-bench", metavar="PATH", default=shutil.which("kvdepot-bench") or str(built)
    )
    parser.add_argument("--json", action="store_true", help="print one object on each line")
    options = parser.parse_args()
    if min(*options.heads, options.layers, options.rounds, options.timeout) <= 0:
        parser.error("--heads, --layers, --rounds and --timeout must be positive")
    if options.tokens is not None and (options.tokens <= 0 or options.tokens % CHUNK_TOKENS):
        parser.error(f"--tokens must be a positive multiple of {CHUNK_TOKENS}")
    return options


def main() -> int:
    options = parse_options()
    shapes = [
        Shape(heads, options.tokens or default_tokens(heads, options.layers), options.layers)
        for heads in options.heads
    ]
    runs: dict[str, Run] = {
        "kvdepot": lambda _: with_kvdepot.run(shapes, options.rounds, options.kvdepot_bench),
        "vllm": lambda _: with_batch_copy.run(shapes, options.rounds),
        "pegaflow": lambda log: with_pegaflow.run(shapes, options.rounds, log),
        "lmcache": lambda log: with_lmcache.run(shapes, options.rounds, log),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server outlives us.
    if not options.json:
        print(HEADER, flush=True)
    failed = False
    for system in options.systems:
        for result in run_isolated(system, runs[system], options.timeout):
            print(as_json(result) if options.json else as_row(result), flush=True)
            failed |= isinstance(result, Failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
