"""kvdepot for vLLM; see docs/vllm.md. Only the module `connector` imports vLLM."""

from kvdepot.vllm._layout import engine_groups

__all__ = ["engine_groups"]
