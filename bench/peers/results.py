"""What a system's run yields, and how that is printed."""

import json
import textwrap
from dataclasses import asdict, dataclass

from shape import Shape

HEADER = (
    f"{'':<26}{'page KiB':>9}{'MiB':>7}{'load GB/s':>11}{'ratio':>7}{'store GB/s':>12}{'ratio':>7}"
)


@dataclass(frozen=True)
class Speeds:
    system: str
    shape: Shape
    load_gb_per_s: float
    load_ratio: float
    store_gb_per_s: float
    store_ratio: float


@dataclass(frozen=True)
class Failure:
    system: str
    shape: Shape | None  # None stands for every shape that has no result yet.
    did_not_run: str


Result = Speeds | Failure


def as_json(result: Result) -> str:
    fields = asdict(result)
    if result.shape:
        fields["shape"].update(page_bytes=result.shape.page_bytes, bytes=result.shape.prompt_bytes)
    return json.dumps(fields)


def as_row(result: Result) -> str:
    row = f"{result.system:<26}"
    if result.shape:
        row += f"{result.shape.page_bytes // 2**10:>9}{result.shape.prompt_bytes / 2**20:>7.0f}"
    if isinstance(result, Failure):
        return f"{row}  did not run:\n{textwrap.indent(result.did_not_run, '    ')}"
    return (
        f"{row}{result.load_gb_per_s:>11.1f}{result.load_ratio:>7.2f}"
        f"{result.store_gb_per_s:>12.1f}{result.store_ratio:>7.2f}"
    )
