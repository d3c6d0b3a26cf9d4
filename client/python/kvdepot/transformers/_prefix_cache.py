import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any, Self

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from kvdepot import Client, Operation, keys_from_tokens
from kvdepot.connector.startup import await_daemon, log
from kvdepot.outputs import ScheduledRequest, TokenOutputs
from kvdepot.transformers._buffer import Buffer, RecordingCache, cache_argument
from kvdepot.transformers._generation import Generation, generation_of
from kvdepot.transformers._identity import check_supported, edits_of, name_of, namespace_of


class PrefixCache:
    """Runs a causal model's `generate` on one sequence at a time, from the longest cached prefix.

    It caches the first `max_tokens` of a sequence, and keeps a buffer of that much KV on the
    model's device. The weights are identified by a digest, unless `revision` names them. Without a
    daemon, everything is computed. Calls from several threads run in turn, as they share that
    buffer.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        revision: str = "",
        max_tokens: int = 4096,
        chunk_tokens: int = 16,
        hidden_states: bool = False,
        socket: str | os.PathLike[str] = "",
        tenant: str = "",
        token: str = "",
    ) -> None:
        _check_type("model", model, PreTrainedModel, "a loaded model of transformers")
        for name, number in (("max_tokens", max_tokens), ("chunk_tokens", chunk_tokens)):
            _check_type(name, number, int, "a whole number")
        for name, text in (("revision", revision), ("tenant", tenant), ("token", token)):
            _check_type(name, text, str, "a string")
        _check_type("socket", socket, (str, os.PathLike), "a path")
        if not 0 < chunk_tokens <= max_tokens:
            raise ValueError(f"chunk_tokens is {chunk_tokens}; it must be from 1 to max_tokens")
        check_supported(model)
        self._model = model
        self._parameters = list(model.parameters())
        self._edits = edits_of(self._parameters)
        self._cache_argument = cache_argument(model)
        # `generate` passes any other on to the model.
        self._options = {
            *vars(GenerationConfig()),
            *signature(model.generate).parameters,
            "tokenizer",
        }
        self._lock = threading.Lock()

        sample = DynamicCache(config=model.config)
        ids = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
        with torch.no_grad():
            hidden = model.base_model(ids, use_cache=True, **{self._cache_argument: sample})[0]
        chunks = max_tokens // chunk_tokens
        self._buffer = Buffer(sample, chunks * chunk_tokens)
        groups = self._buffer.groups(chunk_tokens)
        self._outputs = None
        if hidden_states:
            rows = {"hidden": (hidden.shape[2:], hidden.dtype)}
            self._outputs = TokenOutputs(rows, chunks, chunk_tokens, hidden.device)
            groups.append(self._outputs.group)

        namespace = namespace_of(model, revision)
        self._client = Client(
            namespace,
            groups,
            socket=socket,
            tenant=tenant,
            token=token,
            display_name=name_of(model),
        )
        await_daemon(self._client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def generate(self, input_ids: torch.Tensor, *, salt: str = "", **options: Any) -> Generation:
        """Takes the model's options. Calls share only if their salts are equal."""
        _check_type("salt", salt, str, "a string")
        self._check(input_ids, options)
        config = options.get("generation_config") or self._model.generation_config
        is_dict = bool(options.get("return_dict_in_generate", config.return_dict_in_generate))
        with self._lock:
            # The last token is always computed, for its logits.
            cache = self._load(self._keys(input_ids[0, :-1], salt), salt)
            hit_tokens = cache.get_seq_length()
            options |= {
                self._cache_argument: cache,
                "attention_mask": torch.ones_like(input_ids),
                "use_cache": True,
                "return_dict_in_generate": True,
            }
            cache.buffer = self._buffer
            with self._collect_hidden_states(cache) as hidden_states:
                output = self._model.generate(input_ids, **options)
            cache.buffer = None
            self._store(cache, input_ids[0], output.sequences[0, :-1], hit_tokens, salt)
        states = torch.cat(hidden_states) if hidden_states else output.hidden_states
        return generation_of(output, hit_tokens, states, is_dict)

    def _check(self, input_ids: torch.Tensor, options: dict[str, Any]) -> None:
        check_supported(self._model)
        if edits_of(self._parameters) != self._edits:
            raise RuntimeError("the model's weights have changed; make a new PrefixCache")
        tensor = 'a tensor, as in **tokenizer(text, return_tensors="pt")'
        _check_type("input_ids", input_ids, torch.Tensor, tensor)
        if input_ids.dim() != 2 or len(input_ids) != 1 or input_ids.numel() == 0:
            raise ValueError(f"input_ids is {tuple(input_ids.shape)}; give one row of tokens")
        if input_ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"input_ids holds {input_ids.dtype}; give token ids as torch.int64")
        if options.get("attention_mask") is not None:
            _check_type("attention_mask", options["attention_mask"], torch.Tensor, tensor)
        for name, value in options.items():
            unpadded = name == "attention_mask" and (value is None or value.all())
            if not unpadded and name not in self._options:
                raise ValueError(
                    f"{name} is not an option of generate, so it may change the KV; keys cover "
                    "only unpadded tokens"
                )

    def _keys(self, tokens: torch.Tensor, salt: str) -> list[bytes]:
        cached = tokens[: self._buffer.tokens].tolist()
        return keys_from_tokens(cached, self._client.chunk_tokens, salt=salt)

    def _load(self, keys: list[bytes], salt: str) -> RecordingCache:
        hit = self._client.lookup(keys, salt=salt).wait()
        blocks = [range(hit.chunks)] * len(self._client.groups)
        with _ended(self._client.load(keys[: hit.chunks], blocks, lease=hit.lease)) as load:
            cache = RecordingCache(config=self._model.config)
            if hit.chunks:
                self._buffer.resume(cache, hit.chunks * self._client.chunk_tokens)
            if error := load.wait().error:
                log.warning("kvdepot could not load a prefix, so it is computed: %s", error)
                return RecordingCache(config=self._model.config)
        return cache

    def _store(
        self, cache: DynamicCache, prompt: torch.Tensor, read: torch.Tensor, hit: int, salt: str
    ) -> None:
        chunk = self._client.chunk_tokens
        if min(len(read), self._buffer.tokens) < hit + chunk:
            return
        # Some options rewrite the prompt or read it twice, and then the cache is not its KV.
        if cache.get_seq_length() != len(read) or not torch.equal(read[: len(prompt)], prompt):
            return
        self._buffer.write_full_layers(cache, hit)
        keys, first = self._keys(read, salt), hit // chunk
        # A later prompt may resume from the end of this one, or from the end of the answer.
        for part in (keys[: (len(prompt) - 1) // chunk], keys):
            blocks = [range(first, len(part))] * len(self._client.groups)
            store = self._client.store(
                part, blocks, first_chunk=first, ends_request=True, salt=salt
            )
            with _ended(store):
                store.wait()
            first = len(part)

    @contextmanager
    def _collect_hidden_states(self, cache: DynamicCache) -> Iterator[list[torch.Tensor]]:
        """Yields a list that gains the rows of each forward pass, the first with the hit's."""
        parts: list[torch.Tensor] = []
        if (outputs := self._outputs) is None:
            yield parts
            return

        def collect(module: object, args: object, kwargs: dict[str, Any], result: Any) -> None:
            if kwargs.get(self._cache_argument) is not cache:
                return
            rows = result[0][0]
            start = cache.get_seq_length() - len(rows)
            fit = max(min(len(rows), self._buffer.tokens - start), 0)
            blocks = range(self._buffer.tokens // self._client.chunk_tokens)
            if fit or not parts:
                outputs.announce([ScheduledRequest("", blocks, start, fit, hit=not parts)])
                parts.append(outputs.materialize(outputs.save({"hidden": rows}))[""]["hidden"])
            parts.append(rows[fit:].cpu())

        with self._model.base_model.register_forward_hook(collect, with_kwargs=True):
            yield parts


def _check_type(name: str, value: object, kind: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is of type {type(value).__name__}; give {wanted}")


@contextmanager
def _ended(transfer: Operation) -> Iterator[Operation]:
    """Even when interrupted, leaves no transfer running on a buffer that the next call reuses."""
    try:
        yield transfer
    finally:
        transfer.cancel()
        transfer.wait()
