"""A prefix cache for Hugging Face transformers' `generate`, shared between processes."""

from kvdepot.transformers._prefix_cache import Generation, PrefixCache

__all__ = ["Generation", "PrefixCache"]
