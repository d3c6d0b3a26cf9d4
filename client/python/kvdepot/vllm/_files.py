"""Identifies a folder of weights by its contents."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class Watch:
    """Tells whether a folder's files have changed since it was made, without listing them again.

    An entry that comes or goes changes its folder's time, and a changed link leads elsewhere.
    """

    def __init__(self, folder: Path) -> None:
        self._stamps = {str(each): _stamp_of(str(each)) for each in [folder, *_entries(folder)]}

    def have_changed(self) -> bool:
        return any(_stamp_of(path) != stamp for path, stamp in self._stamps.items())


def is_hub_snapshot(folder: Path) -> bool:
    """Whether all its files are still the links that the Hub's client made, into its blobs."""
    blobs = folder.parent.parent / "blobs"
    return all(each.is_dir() or each.resolve().parent == blobs for each in _entries(folder))


def _stamp_of(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - Path.stat takes longer.
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _last_change(folder: Path) -> int | None:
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
        changed = _last_change(folder)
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
