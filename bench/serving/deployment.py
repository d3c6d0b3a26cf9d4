"""One system at work: its server, if it has one, and one or two engines."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .engine import Engine
from .process import HOST, Process, free_port, is_listening
from .shapes import Shape
from .systems import Setting, System

# As by default, decoding runs in full CUDA graphs and short prefills in piecewise ones. Without the
# latter, the CPU's time for launching kernels hides all that an offloader does. Breakable graphs
# need no torch.compile, which takes minutes for each engine.
_COMPILATION = {
    "mode": 0,
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "cudagraph_capture_sizes": [1, 2, 4, 6, 8, 16, 32, 48, 64, 96, 128, 192, 256],
}
_BREAKABLE_GRAPHS = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


@dataclass(frozen=True)
class Plan:
    """What every system gets alike."""

    shape: Shape
    model: Path
    logs: Path
    more_flags: Sequence[str]
    host_bytes: int
    gpu_kv_bytes: int | None  # For all its engines together. None leaves it to vLLM.
    engines: int = 1


class Deployment:
    """Its engines start in the background, so that several systems can start at once."""

    def __init__(self, system: System, plan: Plan) -> None:
        self.system = system
        self.shape = plan.shape
        self.engines: list[Engine] = []
        self.url = ""
        self._plan = plan
        self._name = f"{plan.shape.name}.{system.name}"
        self._cleanup = ExitStack()
        log = plan.logs / f"{self._name}.server.log"
        self.setting = Setting(plan.host_bytes, plan.engines, log, self._cleanup)

    def start(self) -> None:
        self._transfer_config = self.system.start(self.setting)
        self.start_engines(self._plan.engines)

    def start_engines(self, count: int) -> None:
        plan = self._plan
        flags = [
            *("--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", "256"),
            *("--worker-extension-cls", f"{__package__}.worker.Extension"),
            *("--compilation-config", json.dumps(_COMPILATION)),
            *self.system.flags,
        ]
        if plan.gpu_kv_bytes:
            share = plan.gpu_kv_bytes // plan.engines
            flags += ["--kv-cache-memory-bytes", str(share)]
            flags += ["--max-model-len", str(share // self.shape.token_bytes * 7 // 8)]
            # It is not used, but vLLM checks that this much is free, and other engines are there.
            flags += ["--gpu-memory-utilization", "0.05"]
        for number in range(count):
            transfer = self._transfer_config()
            connector = ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
            log = plan.logs / f"{self._name}.{number}.log"
            all_flags = [*flags, *connector, *plan.more_flags]
            environment = {**_BREAKABLE_GRAPHS, **self.system.environment}
            self.engines.append(Engine(plan.model, all_flags, environment, log))

    def wait_until_ready(self) -> None:
        for engine in self.engines:
            engine.wait_until_ready()
            engine.call_worker("make_weights")
            engine.complete(range(self.shape.document_tokens // 16), tokens=2)
        self.url = self.engines[0].url if len(self.engines) == 1 else self._start_router()

    def stop_engines(self) -> None:
        while self.engines:
            self.engines.pop().stop()

    def stop(self) -> None:
        self.stop_engines()
        self._cleanup.close()

    def forget_prefixes(self) -> None:
        for engine in self.engines:
            engine.forget_prefixes()

    def counters(self) -> Counter[str]:
        return sum((engine.counters() for engine in self.engines), Counter[str]())

    def _start_router(self) -> str:
        port, urls = free_port(), [engine.url for engine in self.engines]
        command = [sys.executable, "-m", f"{__package__}.router", str(port), *urls]
        router = Process(command, {}, self._plan.logs / f"{self._name}.router.log")
        self._cleanup.callback(router.kill)
        router.wait_until(lambda: is_listening(port))
        return f"http://{HOST}:{port}"
