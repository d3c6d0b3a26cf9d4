"""All that the linker takes from SGLang's insides, and so depends on its release.

Importing this raises an error for any other release, before an import from SGLang can fail.
"""

import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from kvdepot.connector.lookups import prompt_id_of

VERSION = version("sglang")
if not re.fullmatch(r"1\.0\.1(\D.*)?", VERSION):
    raise RuntimeError(
        f"kvdepot's linker supports SGLang 1.0.1, but {VERSION} is installed; install that release"
    )


@dataclass(frozen=True)
class Prefix:
    """What comes before the pages that SGLang passes to a linker, and whose they are.

    SGLang passes only the pages that it lacks, or has just added to its tree. But the daemon evicts
    a prompt from its end, pins it whole, and purges it by its salt. So the two functions below read
    the rest from the arguments of SGLang's calls that are under way.
    """

    pages: int = 0
    last_hash: str | None = None
    salt: str = ""
    session: str = ""
    prompt_id: bytes = b""


def prefix_of_lookup(page_size: int) -> Prefix:
    caller = _locals_of("prefetch", "req")
    if caller is None:
        return Prefix()
    request = caller["req"]
    salt = request._user_cache_salt or ""
    pages = request.prefix_len // page_size
    return Prefix(
        pages,
        caller["self"].cache.get_last_hash_value(request.last_node) if pages else None,
        salt,
        request.session_id or "",
        b"" if pages else prompt_id_of(request.origin_input_ids, salt, request.lora_id),
    )


def prefix_of_offload() -> Prefix:
    caller, insert = _locals_of("_offload_node", "node_id"), _locals_of("insert", "params")
    if caller is None:
        return Prefix()
    hashes: Sequence[str] = caller["cache"].get_prefix_hash_values(caller["node_id"])
    salt = insert["params"].key.request_cache_salt if insert else None
    return Prefix(len(hashes), hashes[-1] if hashes else None, salt or "")


def _locals_of(function: str, argument: str) -> dict[str, Any] | None:
    """Of the nearest caller that has this name and this argument. None if it is not SGLang."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == function and argument in frame.f_code.co_varnames:
            return dict(frame.f_locals)
    return None


class WeightUpdates:
    """Counts the attempts to replace the weights in memory, of which SGLang tells no linker."""

    count = 0

    @classmethod
    @functools.cache
    def watch(cls) -> None:
        from sglang.srt.managers.scheduler_components import weight_updater

        manager = weight_updater.SchedulerWeightUpdaterManager
        observe = manager._observe_weight_load

        def counted(*arguments: object) -> object:
            cls.count += 1
            return observe(*arguments)

        manager._observe_weight_load = counted
