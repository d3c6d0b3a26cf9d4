"""The systems that are compared, and how each is started with a given amount of host memory."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .process import HOST, Process, ServerError, free_port, is_listening


@dataclass
class Setting:
    """What a system is started with. `cleanup` stops what it starts."""

    host_bytes: int  # For all its engines together.
    engines: int
    log: Path
    cleanup: ExitStack
    # Set by a system whose pool outlives its server. It ends the server with this signal.
    restart_server: Callable[[int], None] | None = None


# Returns vLLM's --kv-transfer-config for one more engine.
TransferConfig = Callable[[], dict[str, object] | None]


@dataclass(frozen=True)
class System:
    name: str
    start: Callable[[Setting], TransferConfig]
    flags: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # A variant of another system runs only the workloads that load documents.
    is_variant: bool = False

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("kvdepot")

    @property
    def offloads(self) -> bool:
        return self.name != "none"


def _transfer(connector: str, extra: Mapping[str, object], **more: object) -> dict[str, object]:
    return {
        "kv_connector": connector,
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
        **more,
    }


def _start_builtin(connector: str, setting: Setting) -> TransferConfig:
    def config() -> dict[str, object]:
        engine_id = uuid.uuid4().hex
        setting.cleanup.callback(_remove_shared_memory, engine_id)
        extra = {"cpu_bytes_to_use": setting.host_bytes // setting.engines}
        return _transfer(connector, extra, engine_id=engine_id)

    return config


def _remove_shared_memory(engine_id: str) -> None:
    """OffloadingConnector's pool may outlive an engine that is killed."""
    for file in Path("/dev/shm").glob(f"vllm_offload_{engine_id}*"):
        file.unlink()


def _program(name: str) -> str:
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise ServerError(f"{name} is not installed")
    return found


def start_kvdepot(
    setting: Setting, *flags: str, by_layer: bool = False, surviving: bool = False
) -> TransferConfig:
    folder = setting.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    socket = f"{folder}/socket"
    flags += (f"--host-pool-size={setting.host_bytes}",)
    if surviving:
        pool = setting.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        flags += (f"--host-pool-path={pool}",)
    daemon = Process([_program("kvdepotd"), "--socket", socket, *flags], {}, setting.log)
    setting.cleanup.callback(daemon.kill)
    setting.restart_server = daemon.restart if surviving else None

    def is_ready() -> bool:
        command = [_program("kvdepot"), "--socket", socket, "status", "--json"]
        status = subprocess.run(command, capture_output=True, check=False)
        pool = json.loads(status.stdout)["host_pool"] if status.returncode == 0 else None
        return bool(pool and pool["ready_bytes"] == pool["capacity_bytes"])

    daemon.wait_until(is_ready)
    # The weights are made in memory, so they have no files to be identified by.
    extra = {"socket": socket, "revision": "random", "by_layer": by_layer}
    module = "kvdepot.vllm.connector"
    return lambda: _transfer("KvdepotConnector", extra, kv_connector_module_path=module)


def _start_peer(
    setting: Setting, command: Sequence[str], environment: Mapping[str, str], port: int
) -> None:
    server = Process(command, environment, setting.log)
    setting.cleanup.callback(server.kill)
    server.wait_until(lambda: is_listening(port))


def _start_pegaflow(setting: Setting) -> TransferConfig:
    if find_spec("pegaflow") is None:
        raise ServerError("it is not installed; pip install pegaflow-llm-cu13")
    from pegaflow._bin_utils import binary_env, find_binary

    port = free_port()
    command = [
        find_binary("pegaflow-server-py"),
        f"--addr={HOST}:{port}",
        f"--http-addr={HOST}:{free_port()}",
        f"--pool-size={setting.host_bytes >> 20}mb",
        "--devices=0",
        "--disable-numa-affinity",  # Virtual machines hide the GPU's node, which it then demands.
        "--log-level=warn",
    ]
    environment = binary_env()
    # It opens the CUDA runtime by name, and without a toolkit only torch's wheels have that.
    libraries = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "lib")
    environment["LD_LIBRARY_PATH"] = f"{environment.get('LD_LIBRARY_PATH', '')}:{libraries}"
    _start_peer(setting, command, environment, port)
    extra = {"pegaflow.host": f"http://{HOST}", "pegaflow.port": port}
    module = "pegaflow.connector"
    return lambda: _transfer("PegaKVConnector", extra, kv_connector_module_path=module)


_LMCACHE_QUIET = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "LMCACHE_REQUEST_TELEMETRY_TYPE": "noop",
    "LMCACHE_TRACK_USAGE": "false",
}


def _start_lmcache(setting: Setting) -> TransferConfig:
    if find_spec("lmcache") is None:
        raise ServerError("it is not installed; pip install lmcache")
    port, gib = free_port(), setting.host_bytes / (1 << 30)
    command = [
        *(sys.executable, "-m", "lmcache.v1.multiprocess.server", f"--host={HOST}"),
        *(f"--port={port}", f"--l1-size-gb={gib}", f"--l1-init-size-gb={max(int(gib), 1)}"),
        *("--eviction-policy=LRU", "--eviction-trigger-watermark=0.98"),
        "--disable-observability",  # It costs time, and would listen on every interface.
    ]
    _start_peer(setting, command, _LMCACHE_QUIET, port)
    extra = {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": port}
    return lambda: _transfer("LMCacheMPConnector", extra)


_BLOCK_MAJOR = {"VLLM_KV_CACHE_LAYOUT": "BLNHC"}
_offloading = partial(_start_builtin, "OffloadingConnector")
_simple = partial(_start_builtin, "SimpleCPUOffloadConnector")

SYSTEMS = {
    system.name: system
    for system in (
        System("kvdepot", start_kvdepot),
        System("none", lambda _: lambda: None),
        System("offloading", _offloading, environment=_BLOCK_MAJOR),
        System("simple", _simple, environment=_BLOCK_MAJOR),
        System("kvdepot-codec", lambda each: start_kvdepot(each, "--transfer-codec=lossless")),
        System("offloading-default-layout", _offloading, is_variant=True),
        System("simple-default-layout", _simple, is_variant=True),
        System(
            "kvdepot-by-layer",
            partial(start_kvdepot, by_layer=True),
            flags=("--scheduler-cls", "kvdepot.vllm.scheduler.KvdepotScheduler"),
            is_variant=True,
        ),
        System(
            "kvdepot-default-layout",
            start_kvdepot,
            environment={"VLLM_KV_CACHE_LAYOUT": "LBNHC"},
            is_variant=True,
        ),
        System("kvdepot-surviving", partial(start_kvdepot, surviving=True), is_variant=True),
        System("pegaflow", _start_pegaflow),
        System("lmcache", _start_lmcache, environment=_LMCACHE_QUIET),
    )
}
