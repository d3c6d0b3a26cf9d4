"""Sends requests with the code of `vllm bench serve`, whose command cannot take these prompts."""

import asyncio
import contextlib
import gc
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.serve import TaskType, benchmark

from .deployment import Deployment
from .engine import MODEL_NAME

Figures = dict[str, float]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int


def measure(
    deployment: Deployment, batches: Sequence[Sequence[Request]], concurrency: int, forget: bool
) -> Figures:
    """Sends one batch after another. With `forget`, vLLM's own cache is emptied before each."""
    before = deployment.counters()
    results = []
    for batch in batches:
        if forget:
            deployment.forget_prefixes()
        results.append(send(deployment, batch, concurrency))
    counts = deployment.counters() - before

    seconds = sum(result["duration"] for result in results)
    ttfts = [ttft for result in results for ttft in result["ttfts"]]
    tpots = [
        (latency - ttft) / (tokens - 1)
        for result in results
        for latency, ttft, tokens in zip(
            result["latencies"], result["ttfts"], result["output_lens"], strict=True
        )
        if tokens > 1
    ]
    prompt_tokens = sum(len(request.prompt) for batch in batches for request in batch)
    loaded = counts["external_prefix_cache_hits"]
    figures = {
        "requests_per_s": len(ttfts) / seconds,
        "output_tokens_per_s": sum(result["total_output_tokens"] for result in results) / seconds,
        "hit_rate": (counts["prefix_cache_hits"] + loaded) / prompt_tokens,
        "loaded_documents_per_batch": loaded / deployment.shape.document_tokens / len(batches),
        "loaded_bytes_per_s": loaded * deployment.shape.token_bytes / seconds,
    }
    for name, times in ("ttft", ttfts), ("tpot", tpots):
        if times:
            median, p99 = 1e3 * numpy.percentile(times, [50, 99])
            figures |= {f"{name}_ms": float(median), f"p99_{name}_ms": float(p99)}
    return figures


def send(deployment: Deployment, requests: Sequence[Request], concurrency: int) -> dict[str, Any]:
    samples = [
        SampleRequest(each.prompt, len(each.prompt), each.output_tokens) for each in requests
    ]
    run = benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type="vllm",
        api_url=f"{deployment.url}/v1/completions",
        base_url=deployment.url,
        model_id=MODEL_NAME,
        model_name=MODEL_NAME,
        tokenizer=None,
        input_requests=samples,
        logprobs=None,
        request_rate=math.inf,
        burstiness=1.0,
        disable_tqdm=True,
        num_warmups=0,
        profile=False,
        selected_percentile_metrics=[],
        selected_percentiles=[99],
        ignore_eos=True,
        goodput_config_dict={},
        max_concurrency=concurrency,
        lora_modules=None,
        extra_headers=None,
        extra_body={"temperature": 0, "return_token_ids": False},
        ready_check_timeout_sec=0,
    )
    gc.freeze()  # Or a collection would walk all of vLLM's modules in the middle of a measurement.
    with contextlib.redirect_stdout(io.StringIO()):
        result: dict[str, Any] = asyncio.run(run)
    if result["failed"]:
        cause = next(filter(None, result["errors"]), "")
        raise deployment.engines[0].process.error(f"failed {result['failed']} requests ({cause})")
    return result
