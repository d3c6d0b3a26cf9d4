"""The upgrade of docs/upgrading.md, from a real earlier release, which `./run` builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemon import Daemon
from support.server import running, unused_port

RELEASE = Path(os.environ.get("KVDEPOT_RELEASE", "/nowhere"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not RELEASE.exists(), reason="run `./run test upgrade`"),
]

# For each line "store N" or "load N", it prints how many chunks of prompt N are cached and exact.
WORKER = """
import sys, time, torch, kvdepot
cache = torch.zeros((2, 8, 16, 4, 64), dtype=torch.bfloat16)
layer = kvdepot.Layer("layers.0", cache, axes=("kv", "page", "slot", "head", "channel"))
groups = [kvdepot.EngineGroup([layer], tokens_per_block=16)]
with kvdepot.Client(kvdepot.Namespace("model", "1"), groups, socket=sys.argv[1]) as client:
    print(kvdepot.__file__, flush=True)
    for action, prompt in map(str.split, sys.stdin):
        client.wait_until_attached()
        keys = kvdepot.keys_from_tokens([int(prompt)] * 64, client.chunk_tokens)
        cache.normal_(generator=torch.Generator().manual_seed(int(prompt)))
        if action == "store":
            client.store(keys, [range(4)]).wait()
        hit = client.lookup(keys).wait()
        client.load(keys[: hit.chunks], [range(4, 4 + hit.chunks)], lease=hit.lease).wait()
        print(sum(torch.equal(cache[:, i], cache[:, 4 + i]) for i in range(4)), flush=True)
"""


@pytest.mark.parametrize("tier", ["disk", "cluster"])
def test_the_tiers_still_hit_for_a_worker_of_the_old_release(tier, tmp_path):
    port = unused_port()
    (tmp_path / "redis-server").symlink_to(shutil.which("redis-check-rdb"))
    redis = [tmp_path / "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    settings = {
        "disk": f"disk: {{path: {tmp_path}/disk, size: 64MiB}}",
        "cluster": f"cluster: {{addresses: '127.0.0.1:{port}'}}",
    }[tier]
    with (
        running(redis, {}),
        Daemon(settings=settings, programs=RELEASE / "kvdepot.scripts") as daemon,
        subprocess.Popen(
            [sys.executable, "-c", WORKER, daemon.socket],
            env=os.environ | {"PYTHONPATH": str(RELEASE)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as worker,
    ):

        def chunks_after(order):
            daemon.holds(workers=1)
            print(order, file=worker.stdin, flush=True)
            return int(worker.stdout.readline())

        assert worker.stdout.readline().startswith(str(RELEASE))
        assert chunks_after("store 1") == 4
        assert daemon.run("flush").returncode == 0
        daemon.stop()
        daemon.upgrade()
        daemon.start(settings)
        assert [chunks_after(order) for order in ("load 1", "load 2", "store 2")] == [4, 0, 4]
        assert daemon.status()["tiers"][0]["hit_tokens"] == 64
        assert daemon.run("purge", "model", "--yes").returncode == 0
        assert chunks_after("load 1") == 0
