"""Turns a prompt into keys, the same ones that the C++ client makes."""

from collections.abc import Iterable, Sequence

from kvdepot import _native


def keys_from_tokens(
    tokens: Sequence[int],
    chunk_tokens: int,
    *,
    adapter: str = "",
    salt: str = "",
    media: Iterable[tuple[int, bytes]] = (),
) -> list[bytes]:
    """One key for each whole chunk.

    `adapter` identifies an adapter's weights, not just its name. Requests share only if their
    salts are equal. `media` gives the first token and a cryptographic digest of each image or other
    input that stands behind placeholder tokens.
    """
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens is {chunk_tokens}; give the client's chunk_tokens")
    return _native.keys_from_tokens(tokens, chunk_tokens, adapter, salt, list(media))


def keys_from_hashes(hashes: Sequence[bytes], *, adapter: str = "", salt: str = "") -> list[bytes]:
    """The same from an engine's own hashes, one for each chunk.

    They must be cryptographic, equal in every process, and cover any media.
    """
    return _native.keys_from_hashes(hashes, adapter, salt)
