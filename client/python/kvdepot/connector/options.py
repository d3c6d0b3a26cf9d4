"""Puts the options that change a model's KV into its keys, and into words for an operator."""

import dataclasses
import json
from collections import deque
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

_MOST_DESCRIBED = 512
# These kinds of RoPE give a position the same angles whatever the longest sequence is.
_FIXED_ROPE = {"default", "deepseek_yarn", "linear", "llama3", "mrope", "yarn"}


def digest_of_values(*parts: object) -> bytes:
    return sha256(json.dumps(parts, default=repr).encode()).digest()


def model_options(config: Mapping[str, Any], max_model_len: int) -> dict[str, object]:
    """`config` is the model's own, from transformers."""
    architecture = plain(config)
    options: dict[str, object] = {"architecture": architecture}
    if not set(_rope_types(architecture)) <= _FIXED_ROPE:
        options["max_model_len"] = max_model_len
    return options


def plain(value: Any) -> object:
    """In a form that is equal in every process."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    match value:
        case dict():
            return {str(k): plain(v) for k, v in value.items() if k != "_name_or_path"}
        case set() | frozenset():
            return sorted(map(repr, value))
        case list() | tuple():
            return [plain(each) for each in value]
        case _:
            return value


def described(options: Mapping[str, object]) -> dict[str, str]:
    """As short texts, within the daemon's limits. It shows an operator those that differ."""
    texts: dict[str, str] = {}
    pending = deque(options.items())
    while pending:
        name, value = pending.popleft()
        if isinstance(value, dict) and len(texts) + len(pending) + len(value) <= _MOST_DESCRIBED:
            pending += ((f"{name}.{key}", each) for key, each in value.items())
        elif value is not None:
            text = json.dumps(value, default=repr, sort_keys=True).strip('"')
            texts[_short(ascii(name)[1:-1])] = _short(text)
    return texts


def _short(text: str) -> str:
    """Different texts stay different."""
    return text if len(text) <= 100 else f"{text[:80]}... {sha256(text.encode()).hexdigest()[:8]}"


def _rope_types(architecture: object) -> Iterator[str]:
    if isinstance(architecture, dict):
        if "rope_type" in architecture:
            yield str(architecture["rope_type"])
        for value in architecture.values():
            yield from _rope_types(value)
