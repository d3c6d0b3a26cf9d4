"""Takes one shape through the workloads.

As many systems as fit are started at once, and take turns round by round, so that whatever else
happens on the machine reaches them alike. An idle engine does not use the GPU.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import psutil

from . import workloads
from .deployment import Deployment, Plan
from .engine import Answer
from .process import ServerError
from .results import ShapeResults
from .systems import System
from .workloads import Workload

# What an engine takes besides weights and KV, with room for an offloader's own process.
_ENGINE_GPU_BYTES = 4 << 30
_ENGINE_HOST_BYTES = 5 << 30
_CHECKED_DOCUMENTS = (0, 7, 15)
# In blocks of the agents' trace. With this pool, LRU hits about 30% of the part that is replayed.
_AGENTS_HOST_BLOCKS = 5000
_AGENTS_GPU_BLOCKS = 1600


@dataclass
class Runner:
    plan: Plan
    gpu_bytes: int | None  # None without a GPU.
    results: ShapeResults
    save: Callable[[], None]

    def one_engine(self, systems: Sequence[System], rows: Sequence[tuple[Workload, int]]) -> None:
        """Each of `rows` is a workload and its number of rounds."""
        for wave in self._waves(systems, self.plan):
            references: dict[str, list[Answer]] = {}
            self._each(wave, partial(self._store_documents, references))
            for workload, rounds in rows:
                if workload is workloads.DAEMON_RESTART:
                    self._measure([d for d in wave if d.setting.restart_server], workload, rounds)
                elif workload.loads_documents:
                    self._measure(wave, workload, rounds)
            self._each(wave, partial(self._check_documents, references))
            self._each(wave, self._measure_pcie)
            for workload, rounds in rows:
                if not workload.loads_documents:
                    self._measure([d for d in wave if not d.system.is_variant], workload, rounds)

    def agents(self, systems: Sequence[System], workload: Workload, rounds: int) -> None:
        """The engines are new, and their memory is scaled down as the trace is. The systems do not
        take turns, since a pause would add to the gaps in every conversation.
        """
        block_bytes = workloads.trace_block_tokens(self.plan.shape) * self.plan.shape.token_bytes
        host_bytes, gpu_bytes = _AGENTS_HOST_BLOCKS * block_bytes, _AGENTS_GPU_BLOCKS * block_bytes
        plan = replace(self.plan, host_bytes=host_bytes, gpu_kv_bytes=gpu_bytes)
        for wave in self._waves(systems, plan):
            for deployment in wave:
                self._measure([deployment], workload, rounds)

    def replicas_and_restart(self, systems: Sequence[System], rounds: int) -> None:
        """The documents fill 0.8 of the host memory, which two engines share."""
        host_bytes = workloads.DOCUMENTS * self.plan.shape.document_bytes * 5 // 4
        for wave in self._waves(systems, replace(self.plan, engines=2, host_bytes=host_bytes)):
            self._measure(wave, workloads.REPLICAS, rounds)
            self._each(wave, Deployment.stop_engines, at_once=True)
            self._each(wave, lambda deployment: deployment.start_engines(1))
            self._each(wave, Deployment.wait_until_ready, at_once=True)
            self._measure(wave, workloads.RESTART, min(rounds, workloads.MOST_ROUNDS_AFTER_RESTART))

    def capacity(self, systems: Sequence[System]) -> None:
        """Each engine has the GPU to itself, and sizes its own KV cache."""

        def read(deployment: Deployment) -> None:
            figures = {"tokens": deployment.engines[0].capacity_tokens()}
            self.results.add(
                "capacity", "GPU KV capacity", "tokens", deployment.system.name, figures
            )

        for system in systems:
            with self._started([system], replace(self.plan, gpu_kv_bytes=None)) as wave:
                self._each(wave, read)

    def _waves(self, systems: Sequence[System], plan: Plan) -> Iterator[list[Deployment]]:
        gpu = plan.engines * (plan.shape.weight_bytes + _ENGINE_GPU_BYTES) + (
            plan.gpu_kv_bytes or 0
        )
        most = max(self.gpu_bytes // gpu, 1) if self.gpu_bytes else len(systems)
        waiting = [each for each in systems if each.name not in self.results.did_not_run]
        while waiting:
            wave: list[System] = []
            room = psutil.virtual_memory().available
            while waiting and len(wave) < most:
                room -= plan.engines * _ENGINE_HOST_BYTES + plan.host_bytes * waiting[0].offloads
                if room < 0 and wave:
                    break
                wave.append(waiting.pop(0))
            with self._started(wave, plan) as deployments:
                yield deployments

    @contextmanager
    def _started(self, systems: Sequence[System], plan: Plan) -> Iterator[list[Deployment]]:
        deployments = [Deployment(system, plan) for system in systems]
        try:
            _say(f"starting {', '.join(system.name for system in systems)}")
            self._each(deployments, Deployment.start, at_once=True)
            self._each(deployments, Deployment.wait_until_ready, at_once=True)
            _say("started")
            yield deployments
        finally:
            with ThreadPoolExecutor() as threads:
                list(threads.map(Deployment.stop, deployments))

    def _measure(self, wave: Sequence[Deployment], workload: Workload, rounds: int) -> None:
        def run(number: int, deployment: Deployment) -> None:
            name, figures = deployment.system.name, workload.run_round(deployment, number)
            self.results.add(workload.name, workload.title, workload.headline, name, figures)

        for number in range(rounds):
            self._each(wave[::-1] if number % 2 else wave, partial(run, number))
        _say(f"measured {workload.name}")

    def _store_documents(self, references: dict[str, list[Answer]], deployment: Deployment) -> None:
        if not deployment.system.offloads:
            return
        own_hits = references[deployment.system.name] = []
        for number in _CHECKED_DOCUMENTS:
            _ask(deployment, number)
            own_hits.append(_ask(deployment, number))
        workloads.store_documents(deployment)

    def _check_documents(self, references: dict[str, list[Answer]], deployment: Deployment) -> None:
        """A loaded document must give what vLLM's own hit on it gave."""
        if deployment.system.offloads:
            deployment.forget_prefixes()
            loaded = [_ask(deployment, number) for number in _CHECKED_DOCUMENTS]
            self.results.exact[deployment.system.name] = (
                loaded == references[deployment.system.name]
            )

    def _measure_pcie(self, deployment: Deployment) -> None:
        if speed := deployment.engines[0].call_worker("measure_pcie"):
            self.results.pcie_bytes_per_s.append(float(speed))  # vLLM sends it as text.

    def _each(
        self,
        wave: Sequence[Deployment],
        action: Callable[[Deployment], None],
        at_once: bool = False,
    ) -> None:
        """A system that fails is reported, and left out from then on."""

        def attempt(deployment: Deployment) -> None:
            name = deployment.system.name
            try:
                if name not in self.results.did_not_run:
                    action(deployment)
            except ServerError as error:
                self.results.did_not_run[name] = str(error)
                _say(f"{name} has failed")
                deployment.stop()

        with ThreadPoolExecutor(max(len(wave), 1)) as threads:
            list((threads.map if at_once else map)(attempt, wave))
        self.save()


def _ask(deployment: Deployment, document: int) -> Answer:
    return deployment.engines[0].complete([*workloads.document(deployment.shape, document), 0], 4)


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
