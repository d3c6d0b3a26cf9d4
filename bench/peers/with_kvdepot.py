"""kvdepot, through its own benchmark, which times a transfer from submission to completion."""

import json
import subprocess
from collections.abc import Iterator

from results import Failure, Result, Speeds
from shape import Shape

FIGURES = ("load_gb_per_s", "load_ratio", "store_gb_per_s", "store_ratio")


def run(shapes: list[Shape], rounds: int, program: str) -> Iterator[Result]:
    for shape in shapes:
        # Left to choose, it would measure host memory where it cannot use the GPU.
        command = [program, "transfer", "--json", "--backend=cuda", f"--rounds={rounds}"]
        command += [f"--heads={shape.heads}", f"--tokens={shape.tokens}"]
        command += [f"--layers={shape.layers}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            yield Failure("kvdepot", shape, f"{program} exited with status {done.returncode}")
        else:
            report = json.loads(done.stdout)
            yield Speeds("kvdepot", shape, **{figure: report[figure] for figure in FIGURES})
