"""A prefix cache for Hugging Face transformers' `generate`, shared between processes."""

from kvdepot.transformers._generation import Generation
from kvdepot.transformers._prefix_cache import PrefixCache

__all__ = ["Generation", "PrefixCache"]
