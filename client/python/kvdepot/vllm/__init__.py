"""kvdepot for vLLM; see docs/vllm.md. Importing this does not import vLLM."""

from kvdepot.vllm._layout import engine_groups

__all__ = ["engine_groups"]
