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
@pytest.mark.parametrize("values", [[], METRICS + NO_POOL, SIDECAR, SIDECAR + METRICS + CLAIM])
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
    for container in containers.values():
        assert {mount["name"] for mount in container["volumeMounts"]} <= volumes
        assert {"name": "kvdepot-sockets", "mountPath": "/run/kvdepot"} in container["volumeMounts"]
    pool = yaml.safe_load(objects["ConfigMap"]["data"]["kvdepot.yaml"])["host_pool"].get("path")
    mounts = {each["name"]: each["mountPath"] for each in containers["kvdepot"]["volumeMounts"]}
    assert pool == (None if NO_POOL[1] in values else mounts["kvdepot-pool"] + "/pool")
    daemon = start_daemon()
    for probe in ("startupProbe", "livenessProbe"):
        run(*containers["kvdepot"][probe]["exec"]["command"], "--socket", daemon.socket)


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
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("mode=side", "mode must be node or sidecar"),
        ("mode=sidecar", "needs worker.container"),
        ("metrics.enabled=true", "needs secretName"),
        ("gpu.claimTemplateName=x", "is for mode sidecar"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(values, message):
    with pytest.raises(AssertionError, match=message):
        run("helm", "template", CHART, "--set", values)


def test_the_compose_file_gives_flags_that_the_daemon_takes_and_one_set_of_gpus():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    check_flags(*services["kvdepot"]["command"])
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
