import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def test_the_programs_run_from_a_users_own_packages(tmp_path):
    (wheel,) = ROOT.glob("build-wheel/dist/*.whl")
    venv, user = tmp_path / "venv", tmp_path / "user"
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", venv], check=True)
    environment = os.environ | {"PYTHONUSERBASE": str(user)}
    install = [venv / "bin/pip", "install", "--user", "--no-deps", "--ignore-installed", wheel]
    subprocess.run(install, check=True, env=environment)
    for program in "kvdepot", "kvdepotd":
        text = subprocess.check_output([user / "bin" / program, "--help"], env=environment)
        assert f"{program} [OPTIONS]".encode() in text


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_last_commit_installs_from_its_git_url(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "shared.pth").write_text(str(Path(torch.__file__).parents[1]))
    # These only let the build find its objects in ccache.
    cached = {"CCACHE_BASEDIR": str(tmp_path), "TMPDIR": str(tmp_path), "CXX": "c++"}
    cached |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
    python = tmp_path / "bin/python"
    url = f"git+{ROOT.as_uri()}"
    install = [python, "-m", "pip", "install", url, "--config-settings=build-dir=build"]
    subprocess.run(install, check=True, cwd=tmp_path, env=os.environ | cached)
    # Only `./run wheel` gives the libraries private names.
    tests = ["test_package.py", "-k", "not another_packages_libraries"]
    subprocess.run([python, "-m", "pytest", *tests], check=True, cwd=Path(__file__).parent)
