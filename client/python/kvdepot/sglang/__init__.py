"""Lets SGLang keep its KV in the daemon, as its external linker. docs/sglang.md is the manual."""

from kvdepot.sglang import _releases  # noqa: F401 - First, for it refuses other releases.
from kvdepot.sglang._linker import KvdepotLinker

__all__ = ["KvdepotLinker"]
