"""One `vllm serve`, which takes prompts as token ids."""

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from .process import HOST, Process, free_port

MODEL_NAME = "model"

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": HOST,
    # Otherwise vLLM may close an idle connection just as a client uses it again.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache, /sleep and /collective_rpc.
}


@dataclass(frozen=True)
class Answer:
    cached_tokens: int
    tokens: list[int]
    logprobs: list[float]


class Engine:
    """It starts in the background. KVDEPOT_VLLM_COMMAND, if set, stands for `vllm`."""

    def __init__(
        self, model: Path, flags: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        usual = shlex.join([sys.executable, "-m", "vllm.entrypoints.cli.main"])
        port = free_port()
        command = [
            *shlex.split(os.environ.get("KVDEPOT_VLLM_COMMAND", usual)),
            *("serve", str(model), "--served-model-name", MODEL_NAME),
            *("--host", HOST, "--port", str(port), "--disable-uvicorn-access-log"),
            "--enable-prompt-tokens-details",
            *flags,
        ]
        self.url = f"http://{HOST}:{port}"
        self.process = Process(command, {**_ENVIRONMENT, **environment}, log)
        self._http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def wait_until_ready(self) -> None:
        self.process.wait_until(self._is_healthy)

    def stop(self) -> None:
        self._http.close()
        self.process.kill()

    def post(self, path: str, body: object = None) -> Any:
        response = self._request("POST", path, body)
        return response.json() if response.content else None

    def complete(self, prompt: Sequence[int], tokens: int = 1, **more: object) -> Answer:
        """Greedily, with the log probability of each token."""
        body = {
            "prompt": list(prompt),
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        answer = self.post("/v1/completions", body | more)
        (choice,) = answer["choices"]
        details = answer["usage"]["prompt_tokens_details"] or {}
        logprobs = choice["logprobs"]["token_logprobs"]
        return Answer(details.get("cached_tokens", 0), choice["token_ids"], logprobs)

    def call_worker(self, method: str) -> Any:
        return self.post("/collective_rpc", {"method": method})["results"][0]

    def forget_prefixes(self) -> None:
        """Empties vLLM's own prefix cache, and leaves the offloader's."""
        deadline = time.monotonic() + 60
        while not self.post("/reset_prefix_cache")["success"]:  # A store may still hold blocks.
            if time.monotonic() > deadline:
                raise self.process.error("never let go of its blocks")
            time.sleep(0.02)

    def counters(self) -> Counter[str]:
        """Of vLLM's metrics, by their names without `vllm:` and `_total`."""
        counts = Counter[str]()
        for sample in self._samples():
            if sample.name.endswith("_total"):
                counts[sample.name.removeprefix("vllm:").removesuffix("_total")] += int(
                    sample.value
                )
        return counts

    def capacity_tokens(self) -> int:
        """Of the KV cache on the GPU."""
        (cache,) = (s.labels for s in self._samples() if s.name == "vllm:cache_config_info")
        return int(cache["num_gpu_blocks"]) * int(cache["block_size"])

    def _request(self, method: str, path: str, body: object = None) -> httpx.Response:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.TransportError as error:
            raise self.process.error(f"did not answer {path} ({error})") from error
        if not response.is_success:
            raise self.process.error(f"refused {path} ({response.text})")
        return response

    def _samples(self) -> list[Any]:
        lines = self._request("GET", "/metrics").text.splitlines()
        # Parsing the histograms would take longer than some workloads do.
        wanted = (line for line in lines if line.startswith("vllm:") and "_bucket{" not in line)
        families = text_string_to_metric_families("\n".join(wanted))
        return [sample for family in families for sample in family.samples]

    def _is_healthy(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False
