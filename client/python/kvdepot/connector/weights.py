"""Names a model alike however its path is spelled, and identifies its weights."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Source:
    """Where a model comes from."""

    name: str  # Its name on the Hub, or its folder's resolved path.
    commit: str | None  # On the Hub. Without one, only a digest of the files identifies it.


def source_of(model: str, revision: str | None = None) -> Source:
    """`model` is a name on the Hub or a folder."""
    if not Path(model).exists():
        return Source(model, revision if re.fullmatch("[0-9a-f]{40}", revision or "") else None)
    # A folder may be given any revision, and engines ignore it.
    folder = Path(model).resolve()
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", str(folder)):
        return Source(cached[1].replace("--", "/"), cached[2] if _is_hub_snapshot(folder) else None)
    return Source(str(folder), None)


def digest_of_folder(folder: Path, unchanged_since: int) -> str | None:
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


def digest_of_tensors(weights: Mapping[str, torch.Tensor]) -> str:
    """For weights in memory: the files that they came from may have changed, and so may they."""
    import torch

    def digest(name: str, tensor: torch.Tensor) -> bytes:
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            raise ValueError(f"cannot take a digest of the weight {name}; give a revision")
        result = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        result.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return result.digest()

    with ThreadPoolExecutor(max_workers=8) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, weights, weights.values()))).hexdigest()


class Watch:
    """Tells whether a folder's files have changed since it was made, without listing them again.

    An entry that comes or goes changes its folder's time, and a changed link leads elsewhere.
    """

    def __init__(self, folder: Path) -> None:
        self._stamps = {str(each): _stamp_of(str(each)) for each in [folder, *_entries(folder)]}

    def have_changed(self) -> bool:
        return any(_stamp_of(path) != stamp for path, stamp in self._stamps.items())


def _is_hub_snapshot(folder: Path) -> bool:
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


def _entries(folder: Path) -> list[Path]:
    """Without the hidden ones, such as .git, which hold no weights and can be as large."""
    entries = []
    for entry in sorted(folder.glob("[!.]*")):
        entries += [entry, *(_entries(entry) if entry.is_dir() else [])]
    return entries
