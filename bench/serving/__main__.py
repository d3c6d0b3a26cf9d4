"""Compares kvdepot with vLLM's offloaders, PegaFlow and LMCache in real `vllm serve`.

It writes results.json, results.svg and the servers' logs, and prints the tables. The exit status is
1 if a system that was asked for did not run to the end, or loaded KV that gave other answers.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from . import report, workloads
from .deployment import Plan
from .results import Results, ShapeResults
from .runner import Runner
from .shapes import SHAPES
from .systems import SYSTEMS

_PEERS = ["pegaflow", "lmcache"]
_WORKLOADS = [
    *(each.name for each in workloads.ONE_ENGINE),
    *("daemon-restart", "full-pool", "agents", "replicas", "capacity"),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run serving", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build-serving"), help="a folder for what it writes")
    add("--shapes", nargs="+", choices=SHAPES, default=["8b", "70b-rank"])
    add("--systems", nargs="+", choices=SYSTEMS, help="by default, all that are installed")
    add("--workloads", nargs="+", choices=_WORKLOADS, help="`replicas` includes the restart")
    add("--rounds", type=int, default=3)
    add("--eviction-rounds", type=int, default=3, help="rounds of full-pool and agents")
    add("--agents-trace", type=Path, help="in the format of `kvdepot replay`, or its .xz")
    add("--agents-requests", type=int, default=300, help="in each round")
    add("--engine-flags", type=shlex.split, default=[], help="more flags for every `vllm serve`")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.eviction_rounds, arguments.agents_requests) < 1:
        parser.error("rounds and requests must be at least 1")
    if arguments.agents_trace and not arguments.agents_trace.is_file():
        parser.error(f"--agents-trace: {str(arguments.agents_trace)!r} is not a file")
    if not arguments.agents_trace:
        if "agents" in (arguments.workloads or ()):
            parser.error("the workload `agents` needs --agents-trace")
        if not arguments.workloads:
            print(
                "The workload `agents` is left out, for it needs --agents-trace.", file=sys.stderr
            )
    if not arguments.systems:
        absent = [peer for peer in _PEERS if find_spec(peer) is None]
        arguments.systems = [name for name in SYSTEMS if name not in absent]
        for peer in absent:
            print(f"{peer} is left out, for it is not installed.", file=sys.stderr)
    arguments.workloads = arguments.workloads or _WORKLOADS
    return arguments


def find_gpu() -> tuple[str, int | None]:
    """Its name and its bytes. This process takes none of them."""
    if not shutil.which("nvidia-smi"):
        return "none", None
    query = [
        "nvidia-smi",
        "--id=0",
        "--query-gpu=name,memory.free",
        "--format=csv,noheader,nounits",
    ]
    name, mib = subprocess.check_output(query, text=True).split(",")
    return name, int(mib) << 20


def run_shape(runner: Runner, arguments: argparse.Namespace) -> None:
    systems = [SYSTEMS[name] for name in arguments.systems]
    rows = [(each, arguments.rounds) for each in workloads.ONE_ENGINE]
    rows.append((workloads.DAEMON_RESTART, arguments.rounds))
    rows.append((workloads.FULL_POOL, arguments.eviction_rounds))
    if rows := [row for row in rows if row[0].name in arguments.workloads]:
        runner.one_engine(systems, rows)
    if "agents" in arguments.workloads and arguments.agents_trace:
        agents = workloads.agents(arguments.agents_trace, arguments.agents_requests)
        runner.agents([s for s in systems if not s.is_variant], agents, arguments.eviction_rounds)
    if "replicas" in arguments.workloads:
        offloaders = [each for each in systems if each.offloads and not each.is_variant]
        runner.replicas_and_restart(offloaders, arguments.rounds)
    if "capacity" in arguments.workloads:
        runner.capacity([each for each in systems if each.name in ("none", "kvdepot")])


def main() -> int:
    arguments = parse_arguments()
    logs = arguments.out / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    gpu, gpu_bytes = find_gpu()
    packages = [
        "vllm",
        "torch",
        *(p for p in ["lmcache"] if p in arguments.systems and find_spec(p)),
    ]
    results = Results({"GPU": gpu} | {name: version(name) for name in packages})

    def save() -> None:
        results.save(arguments.out / "results.json")

    with tempfile.TemporaryDirectory() as models:
        for shape in (SHAPES[name] for name in arguments.shapes):
            model, flags = shape.save_config(Path(models)), arguments.engine_flags
            plan = Plan(shape, model, logs, flags, shape.host_kv_bytes, shape.gpu_kv_bytes)
            measured = results.shapes[shape.name] = ShapeResults(shape.title)
            run_shape(Runner(plan, gpu_bytes, measured, save), arguments)
    print("\n".join(report.tables(results)))
    report.plot(results, arguments.out / "results.svg")
    return any(each.did_not_run or not all(each.exact.values()) for each in results.shapes.values())


if __name__ == "__main__":
    sys.exit(main())
