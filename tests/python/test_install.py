import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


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
    install = [python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", "-Cbuild-dir=build"]
    subprocess.run(install, check=True, cwd=tmp_path, env=os.environ | cached)
    subprocess.run(
        [python, "-m", "pytest", "test_package.py"], check=True, cwd=Path(__file__).parent
    )
