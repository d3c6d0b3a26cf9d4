#!python
"""Starts the wheel's program of the same name, wherever pip has put the package."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

package = find_spec("kvdepot")
if package is None or package.origin is None:
    sys.exit(f"{sys.executable} cannot find the package kvdepot; add its folder to PYTHONPATH")
program = Path(package.origin).parents[1] / "kvdepot.scripts" / Path(__file__).resolve().name
os.execv(program, sys.argv)
