"""What the benchmark runs inside vLLM's worker, through --worker-extension-cls."""

import statistics
import time
import zlib
from typing import Any

import torch

from .shapes import HEAD_SIZE

# How far the channels of keys and of values differ in size: the standard deviation of the logarithm
# of their root mean squares. The codec has more to do the larger these are. They are the most that
# any layer of SmolLM2-135M-Instruct shows.
_KEY_SPREAD = 0.7
_VALUE_SPREAD = 0.4


class Extension:
    model_runner: Any
    model_config: Any

    @torch.no_grad()
    def make_weights(self) -> None:
        """Replaces vLLM's dummy weights, whose KV is nearly zero and decides no answer.

        These are random, equal in every engine, and keep the activations near 1.
        """
        kv_rows = self.model_config.get_total_num_kv_heads() * HEAD_SIZE
        for name, weight in self.model_runner.model.named_parameters():
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            if weight.dim() == 1:
                weight.fill_(1)
                continue
            size = 1 if "embed_tokens" in name else weight.shape[1] ** -0.5
            weight.normal_(0, size, generator=generator)
            if "qkv_proj" in name:
                keys, values = weight[-2 * kv_rows : -kv_rows], weight[-kv_rows:]
                for rows, spread in (keys, _KEY_SPREAD), (values, _VALUE_SPREAD):
                    scales = torch.empty_like(rows[:, :1])
                    rows *= scales.log_normal_(-(spread**2), spread, generator=generator)

    def measure_pcie(self) -> float | None:
        """The bytes a second of a contiguous copy from pinned memory. None without a GPU."""
        if not torch.cuda.is_available():
            return None
        host = torch.ones(256 << 20, dtype=torch.uint8).pin_memory()
        gpu = host.cuda()
        times = []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(4):
                gpu.copy_(host, non_blocking=True)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return 4 * len(host) / statistics.median(times)
