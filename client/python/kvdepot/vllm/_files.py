"""Identifies a folder of weights by its contents."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def last_change(folder: Path) -> int | None:
    """When what the path leads to last changed, in nanoseconds. None unless it is a folder.

    This is the time of the last change of status, which no copy or `touch` can set back.
    """
    try:
        if not folder.is_dir():
            return None
        links = [each for each in folder.absolute().parents if each.is_symlink()]
        entries = [folder, *_entries(folder)]
        times = [each.lstat().st_ctime_ns for each in links + entries]
        return max(times + [each.stat().st_ctime_ns for each in entries])
    except OSError:
        return None


def digest_of(folder: Path, unchanged_since: int) -> str | None:
    """None if it has changed since then, because the engine may have read something else."""

    def settled() -> bool:
        changed = last_change(folder)
        return changed is not None and changed < unchanged_since

    def digest(file: Path) -> bytes:
        with file.open("rb") as stream:
            contents = hashlib.file_digest(stream, "sha256").digest()
        return hashlib.sha256(bytes(file.relative_to(folder)) + contents).digest()

    if not settled():
        return None
    try:
        with ThreadPoolExecutor(max_workers=16) as pool:
            digests = b"".join(pool.map(digest, filter(Path.is_file, _entries(folder))))
    except OSError:
        return None
    return hashlib.sha256(digests).hexdigest() if settled() else None


def _entries(folder: Path) -> list[Path]:
    """Without the hidden ones, such as .git, which hold no weights and can be as large."""
    entries = []
    for entry in sorted(folder.glob("[!.]*")):
        entries += [entry, *(_entries(entry) if entry.is_dir() else [])]
    return entries
