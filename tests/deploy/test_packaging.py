"""The Helm chart, the Compose file, the systemd unit and the CMake package."""

import shlex
import shutil
import subprocess

import pytest
import yaml
from conftest import BUILD, ROOT, run

CHART = ROOT / "deploy/helm/kvdepot"
SIDECAR = ["--values", CHART / "examples/vllm-sidecar.yaml"]
METRICS = ["--set", "secretName=s,metrics.enabled=true,metrics.podMonitor.enabled=true"]
NO_POOL = ["--set", "keepPool=false"]
S3, MOONCAKE = (["--values", CHART / f"examples/{store}.yaml"] for store in ("s3", "mooncake"))
DISKS = ["--set-json", 'diskVolumes=[{"emptyDir": {}}, {"hostPath": {"path": "/mnt"}}]']
DISKS += ["--set", "settings.disk.size=1GiB"]
CLAIM = ["--set", "gpu.claimTemplateName=one-gpu"]

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="install helm, or micromamba")


def render(values):
    run("helm", "lint", "--strict", CHART, *values)
    documents = yaml.safe_load_all(run("helm", "template", "test", CHART, *values))
    return {document["kind"]: document for document in documents if document}


def check_flags(*flags):
    """The daemon reads its flags and files as at start, and stops there."""
    result = subprocess.run(
        ["kvdepotd", *flags, "--report", "settings"], capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr


@needs_helm
@pytest.mark.parametrize(
    "values",
    [[], METRICS + NO_POOL + S3 + DISKS, SIDECAR, SIDECAR + METRICS + CLAIM + MOONCAKE + DISKS],
)
def test_the_chart_gives_valid_objects_settings_and_probes(values, folder, start_daemon):
    objects = render(values)
    (folder / "objects.yaml").write_text(
        yaml.safe_dump_all(o for k, o in objects.items() if k != "PodMonitor")
    )
    run("kubernetes-validate", "--strict", folder / "objects.yaml")

    (folder / "kvdepot.yaml").write_text(objects["ConfigMap"]["data"]["kvdepot.yaml"])
    (folder / "secrets").mkdir()
    (folder / "secrets/tcp.token").write_text("0123456789abcdef")
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kvdepot -keyout tls.key -out tls.crt"
    )
    run(*make.split(), cwd=folder / "secrets")
    run("kvdepot", "config", "check", folder / "kvdepot.yaml")

    pod = objects.get("Deployment", objects.get("DaemonSet"))["spec"]["template"]["spec"]
    containers = {each["name"]: each for each in pod["initContainers"] + pod["containers"]}
    volumes = {volume["name"] for volume in pod["volumes"]}
    sockets = {"name": "kvdepot-sockets", "mountPath": "/run/kvdepot"}
    for name, container in containers.items():
        assert {mount["name"] for mount in container["volumeMounts"]} <= volumes
        assert (sockets in container["volumeMounts"]) == (name != "kvdepot-helper")
    pool = yaml.safe_load(objects["ConfigMap"]["data"]["kvdepot.yaml"])["host_pool"].get("path")
    mounts = {each["name"]: each["mountPath"] for each in containers["kvdepot"]["volumeMounts"]}
    assert pool == (None if NO_POOL[1] in values else mounts["kvdepot-pool"] + "/pool")
    daemon = start_daemon()
    for probe in ("startupProbe", "livenessProbe"):
        run(*containers["kvdepot"][probe]["exec"]["command"], "--socket", daemon.socket)


@needs_helm
def test_the_daemon_set_goes_to_gpu_nodes_and_owns_its_disks():
    objects = render(DISKS)
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    assert "runtimeClassName" not in pod
    (required,) = pod["affinity"]["nodeAffinity"].values()
    present = {"key": "nvidia.com/gpu.present", "operator": "In", "values": ["true"]}
    assert {"matchExpressions": [present]} in required["nodeSelectorTerms"]
    folders = yaml.safe_load(objects["ConfigMap"]["data"]["kvdepot.yaml"])["disk"]["path"]
    (owner,), (daemon,) = pod["initContainers"], pod["containers"]
    roots = {folder.removesuffix("/tier") for folder in folders}
    assert len(roots) == 2
    assert roots <= set(owner["command"])
    for container in owner, daemon:
        assert roots <= {mount["mountPath"] for mount in container["volumeMounts"]}

    chosen = render(["--set", "nodeSelector.pool=gpus,gpu.runtimeClassName=nvidia"])
    pod = chosen["DaemonSet"]["spec"]["template"]["spec"]
    assert (pod["runtimeClassName"], "affinity" in pod) == ("nvidia", False)


@needs_helm
def test_a_sidecar_starts_first_and_shares_the_workers_gpus():
    pod = render(SIDECAR + CLAIM)["Deployment"]["spec"]["template"]["spec"]
    (sidecar,), (worker,) = pod["initContainers"], pod["containers"]
    assert sidecar["restartPolicy"] == "Always"
    assert pod["shareProcessNamespace"]
    assert "readinessProbe" not in sidecar
    assert sidecar["resources"]["claims"] == worker["resources"]["claims"] == [{"name": "gpus"}]
    assert "nvidia.com/gpu" not in worker["resources"]["limits"]


@needs_helm
@pytest.mark.skipif(not shutil.which("kvdepot-s3"), reason="install kvdepot[mooncake,s3]")
@pytest.mark.parametrize("values", [S3, SIDECAR + MOONCAKE])
def test_a_helper_starts_first_and_listens_where_the_daemon_looks(values):
    objects = render([*values, "--set", "helper.container.env[0].name=MORE"])
    pod = objects.get("Deployment", objects.get("DaemonSet"))["spec"]["template"]["spec"]
    helper, *others = pod["initContainers"] + pod["containers"]
    socket = yaml.safe_load(objects["ConfigMap"]["data"]["kvdepot.yaml"])["cluster"]["helper"]
    assert (helper["restartPolicy"], helper["args"]) == ("Always", ["--socket", socket])
    assert [each["name"] for each in helper["env"]] == ["POD_IP", "MORE"]
    mount = {"name": "kvdepot-helper", "mountPath": socket.rpartition("/")[0]}
    sharing = [each["name"] for each in [helper, *others] if mount in each["volumeMounts"]]
    assert sharing == ["kvdepot-helper", "kvdepot"]
    # It reads its flags before it finds that it has nowhere to listen.
    with pytest.raises(AssertionError, match="cannot listen"):
        run(*helper["command"], "--socket", "/dev/null/helper.sock")


@needs_helm
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("mode=side", "mode must be node or sidecar"),
        ("mode=sidecar", "needs worker.container"),
        ("diskVolumes[0].emptyDir.medium=Memory", "needs settings.disk.size"),
        ("metrics.enabled=true", "needs secretName"),
        ("gpu.claimTemplateName=x", "is for mode sidecar"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(values, message):
    with pytest.raises(AssertionError, match=message):
        run("helm", "template", CHART, "--set", values)


def test_the_compose_file_gives_flags_that_the_daemon_takes_and_one_set_of_gpus():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    script = 'HELPER=$0; eval "printf %s \\"$1\\""'  # Compose expands variables as a shell does.
    for helper in "", "a helper":
        flags = run("sh", "-c", script, helper, services["kvdepot"]["command"]).split()
        check_flags(*flags)
    assert services["helper"]["command"].endswith(f"--socket {flags[-1]}")
    assert services["kvdepot"]["deploy"] == services["vllm"]["deploy"]
    assert "pool:/var/lib/kvdepot/pool" in services["kvdepot"]["volumes"]
    assert "--host-pool-path=/var/lib/kvdepot/pool" in services["kvdepot"]["command"]
    for service in (services["kvdepot"], services["vllm"]):
        assert (ROOT / service["build"]["dockerfile"]).is_file()
        assert "sockets:/run/kvdepot" in service["volumes"]


def test_systemd_accepts_the_unit_and_finds_it_hardened(folder):
    text = (ROOT / "deploy/systemd/kvdepot.service").read_text()
    unit = folder / "kvdepot.service"
    unit.write_text(text.replace("/usr/local/bin", str(BUILD / "bin")))
    mount = shutil.copy(ROOT / "deploy/systemd/var-lib-kvdepot-pool.mount", folder)
    # It reports an unknown key, but does not fail for it.
    assert "kvdepot" not in run("sh", "-c", 'systemd-analyze verify "$0" "$1" 2>&1', unit, mount)
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)

    line = text.replace("\\\n", "").partition("ExecStart=")[2].splitlines()[0]
    line = line.replace("/etc/kvdepot", str(ROOT / "config")).replace("group kvdepot", "group root")
    check_flags(*shlex.split(line)[1:])


def test_an_installed_package_can_be_moved_and_found_by_another_project(folder, start_daemon):
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "moved")
    assert not (prefix / "bin/kvdepot-tests").exists()
    for file in (prefix / "lib").glob("**/cmake/kvdepot/*"):
        assert str(ROOT) not in file.read_text()

    consumer = ROOT / "tests/deploy/consumer"
    run("cmake", "-GNinja", "-S", consumer, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    assert "their bytes match" in run(folder / "build/worker", start_daemon().socket)
    run(prefix / "bin/kvdepot", "config", "check", prefix / "share/kvdepot/kvdepot.yaml")
