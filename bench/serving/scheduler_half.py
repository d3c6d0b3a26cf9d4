"""Times the scheduler's half of the connector on a CPU: python -m bench.serving.scheduler_half

vLLM's real scheduler decodes many long requests through a real daemon. There is no model: a rank
holds tiny KV tensors, and every step samples token 0. Only the time inside the connector counts.
"""

import argparse
import copy
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .shapes import SHAPES
from .systems import Setting, start_kvdepot

_BLOCK_TOKENS = 16
_CALLS = [
    *("on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc"),
    *("build_connector_meta", "update_connector_output", "has_pending_push_work"),
    "get_kv_connector_stats",
]


class Loop:
    """vLLM's scheduler and one rank's connector."""

    def __init__(self, model: Path, transfer: Any, requests: int, tokens: int) -> None:
        import torch
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_planning as planning
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import AttentionSpec
        from vllm.v1.structured_output import StructuredOutputManager

        from kvdepot.vllm.connector import KvdepotConnector

        blocks = requests * (tokens // _BLOCK_TOKENS + 1) + 1
        config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            block_size=_BLOCK_TOKENS,
            num_gpu_blocks_override=blocks,
            max_model_len=tokens,
            max_num_seqs=requests,
            max_num_batched_tokens=tokens + requests,
            kv_transfer_config=transfer,
        ).create_engine_config()
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks = "LBHNC", blocks
        spec = AttentionSpec(
            block_size=_BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.half
        )
        layers = [{"layer": FullAttentionManager.layer_config(spec)}]
        groups = planning.get_global_kv_cache_groups(config, layers)
        cache, (rank_cache,) = planning.plan_kv_cache(config, layers, [1 << 40], groups)

        self.rank = KvdepotConnector(copy.copy(config), KVConnectorRole.WORKER, rank_cache)
        self.rank.register_kv_caches({"layer": torch.zeros(blocks, 1, _BLOCK_TOKENS, 2).half()})
        self.rank.on_kv_cache_ready()
        structured = StructuredOutputManager(config)
        self.scheduler = Scheduler(config, cache, structured, _BLOCK_TOKENS, _BLOCK_TOKENS)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(_BLOCK_TOKENS, sha256)
        self._seconds = 0.0
        for name in _CALLS:
            setattr(
                self.scheduler.connector, name, self._timed(getattr(self.scheduler.connector, name))
            )

    def admit(self, number: int, tokens: int) -> None:
        """Returns once a new prompt has been computed and stored."""
        from vllm import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(max_tokens=1 << 20, ignore_eos=True)
        request = Request(str(number), [number] * tokens, params, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)
        while request.num_output_tokens == 0:
            self.step()

    def step(self) -> None:
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

        plan = self.scheduler.schedule()
        jobs = self._timed(pickle.dumps)(plan.kv_connector_metadata)
        self.rank.bind_connector_metadata(pickle.loads(jobs))
        self.rank.wait_for_save()
        self.rank.get_transfer_results(set())
        names = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(names, sampled_token_ids=[[0] for _ in names])
        report = self.rank.build_connector_worker_meta()
        output.kv_connector_output = KVConnectorOutput(kv_connector_worker_meta=report)
        self.scheduler.update_from_output(plan, output)

    def milliseconds_of(self, work: Callable[[], None]) -> float:
        self._seconds = 0
        work()
        return 1e3 * self._seconds

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            self._seconds += time.perf_counter() - start
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128 * 1024)
    arguments = parser.parse_args()
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "WARNING"}
    from vllm.config import KVTransferConfig
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    with ExitStack() as cleanup:
        # On x86 vLLM insists on a Triton that PyPI lacks, though no kernel runs here.
        other = patch.object(CpuPlatform, "get_cpu_architecture", return_value=CpuArchEnum.OTHER)
        cleanup.enter_context(other)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        setting = Setting(512 << 20, 1, folder / "daemon.log", cleanup)
        options: Any = start_kvdepot(setting, "--host-pool-max-objects=1000000")()
        transfer = KVTransferConfig(**options)
        loop = Loop(
            SHAPES["tiny"].save_config(folder), transfer, arguments.requests, arguments.tokens
        )
        prompt_tokens = arguments.tokens - 4 * arguments.requests - 1024
        admissions = [
            loop.milliseconds_of(partial(loop.admit, number, prompt_tokens))
            for number in range(arguments.requests)
        ]
        steps = [loop.milliseconds_of(loop.step) for _ in range(640)][128:]
        assert len(loop.scheduler.running) == arguments.requests
    print(
        f"{arguments.requests} running requests of about {arguments.tokens} tokens: a step takes "
        f"{statistics.mean(steps):.2f} ms on average, and {statistics.median(steps):.2f} at the "
        f"median. Looking up, admitting and storing a new one takes "
        f"{statistics.median(admissions):.1f} ms."
    )


if __name__ == "__main__":
    main()
