"""What SGLang's page hashes leave out: which weights computed the KV, and with which options."""

import json
import socket
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from sglang.srt import runtime_context as context

from kvdepot import Namespace
from kvdepot.connector.lookups import keys_in_scope
from kvdepot.connector.options import described, digest_of_values
from kvdepot.connector.settings import Settings
from kvdepot.connector.startup import log
from kvdepot.connector.weights import Source, digest_of_folder, source_of
from kvdepot.sglang._options import keyed_options
from kvdepot.sglang._releases import VERSION, WeightUpdates

_Value = TypeVar("_Value")

# The loaders that take the weights from the model's own files.
_FILE_LOADERS = {"auto", "fastsafetensors", "layered", "mistral", "pt", "safetensors"}


class Identity:
    """Equal on all ranks of one attention group, which must all make theirs at the same time."""

    def __init__(self, model_config: Any, group: Any, settings: Settings) -> None:
        """`group` is those ranks' process group on the CPU, or None for a single rank."""
        self._group = group
        self.rank = torch.distributed.get_rank(group) if group else 0
        self.ranks = torch.distributed.get_world_size(group) if group else 1
        self.run = self._gather(f"sglang {uuid.uuid4()}")[0]

        source = _source()
        is_shared = settings.share_across_tp
        self.namespace = Namespace(
            settings.model_name or source.name,
            settings.revision or source.commit or "unnamed",
            ranks=1 if is_shared else self.ranks,
            attributes={
                "engine": f"sglang {VERSION}",
                "split": f"tp {'any' if is_shared else self.ranks}",
            },
        )

        weights = self._on_each_machine(lambda: _weights(source, settings))
        if None in weights:
            log.warning(
                "kvdepot cannot tell which weights the engine has, so it shares nothing with other "
                "runs; see 'Which engines share' in its docs/sglang.md"
            )
        known = self.run if None in weights else " ".join(sorted(filter(None, weights)))
        options = {"weights": known, **keyed_options(model_config)}
        self.key_options = described(options)
        text = json.dumps(options, default=repr, sort_keys=True)
        self._scope = digest_of_values("kvdepot sglang keys 1", text)
        self._flushes = 0
        WeightUpdates.watch()

    def keys(self, hashes: Iterable[str]) -> list[bytes]:
        """One for each of SGLang's page hashes."""
        scope = self._scope
        if WeightUpdates.count:  # No other engine is known to have these weights.
            scope = digest_of_values(self.run, WeightUpdates.count, self._flushes)
        return keys_in_scope(scope, map(bytes.fromhex, hashes))

    def flushed(self) -> None:
        """Until a flush, SGLang may go on computing from the KV of weights that were replaced."""
        self._flushes += 1

    def _gather(self, own: _Value) -> list[_Value]:
        values = [own] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(values, own, self._group)
        return values

    def _on_each_machine(self, read: Callable[[], _Value]) -> set[_Value]:
        """Only the first rank of a machine reads, since that may take every file of the model."""
        hosts = self._gather(socket.gethostname())
        is_first = hosts.index(hosts[self.rank]) == self.rank
        return {value for its in self._gather([read()] if is_first else []) for value in its}


def _source() -> Source:
    model = context.get_model()
    if not Path(model.model_path).exists():
        with suppress(HFValidationError):  # It is a URL, or a folder that has been deleted.
            file = try_to_load_from_cache(
                model.model_path, "config.json", model.download_dir, model.revision
            )
            if isinstance(file, str):
                return source_of(str(Path(file).parent))
    return source_of(model.model_path, model.revision)


def _weights(source: Source, settings: Settings) -> str | None:
    """Names the model's, and those of the adapters that it starts with. None if it cannot.

    SGLang's hashes name such an adapter by its path. One that is loaded later has a random id.
    """
    model, started = context.get_model(), int(psutil.Process().create_time() * 1e9)
    names: list[str | None] = [settings.revision]
    if not settings.revision:
        if model.load_format not in _FILE_LOADERS:
            return None
        names = [source.commit or digest_of_folder(Path(model.model_path), started)]
    for adapter in context.get_lora().lora_paths or ():
        revision = settings.adapter_revisions.get(adapter.lora_name)
        names.append(revision or digest_of_folder(Path(adapter.lora_path), started))
    return " ".join(filter(None, names)) if all(names) else None
