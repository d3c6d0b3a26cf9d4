"""Runs `vllm serve` on a CPU, with the connector and with its own prefix cache off."""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from support.machines import CARD
from support.server import await_health, running


def command_of(daemon, model, flags, worker, settings):
    """With --config, the file names the connectors."""
    transfer = {
        "kv_connector": "KvdepotConnector",
        "kv_connector_module_path": "kvdepot.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"socket": daemon.socket, **settings},
    }
    return [
        *(sys.executable, "-m", "support.serve", "serve", model),
        *(() if "--config" in flags else ("--kv-transfer-config", json.dumps(transfer))),
        "--no-enable-prefix-caching",
        *("--enable-prompt-tokens-details", "--skip-tokenizer-init", "--enforce-eager"),
        *("--dtype", "float32", "--block-size", "32", "--max-model-len", "256"),
        *("--kv-cache-memory-bytes", "64M", "--worker-cls", f"support.{worker}.Worker"),
        *("--compilation-config", '{"custom_ops": ["none"]}', *flags),
    ]


@contextmanager
def _served(daemon, commands):
    """Takes each command with its host's address and card. The first has the HTTP server."""
    address = f"{daemon.socket}.http"
    commands[0][0].extend(["--uds", address])
    with ExitStack() as stack:
        stack.callback(Path(address).unlink, missing_ok=True)
        processes = []
        for command, host, card in commands:
            network = {"VLLM_HOST_IP": host, "GLOO_SOCKET_IFNAME": card}
            environment = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | network
            processes.append(stack.enter_context(running(command, environment)))
        http = httpx.Client(base_url="http://vllm", transport=httpx.HTTPTransport(uds=address))
        await_health(http, *processes)
        yield http


def serve(daemon, model, *flags, worker="cpu_kernels", **settings):
    return _served(
        daemon, [(command_of(daemon, model, flags, worker, settings), "127.0.0.1", "lo")]
    )


def serve_on(machines, model, flags_of, **settings):
    """`flags_of` takes a machine's number."""
    commands = []
    for number, machine in enumerate(machines):
        flags = [*flags_of(number), *(["--headless"] if number else [])]
        command = command_of(machine.daemon, model, flags, "cpu_kernels", settings)
        commands.append((machine.prefix + command, machine.address, CARD))
    return _served(machines[0].daemon, commands)


def complete(http, prompt, headers=None, **fields):
    """Returns how many tokens hit, and the new ones."""
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True} | fields
    answer = http.post("/v1/completions", json=body, headers=headers, timeout=300)
    answer = answer.raise_for_status().json()
    details = answer["usage"]["prompt_tokens_details"] or {}
    return details.get("cached_tokens", 0), answer["choices"][0]["token_ids"]
