import zlib
from dataclasses import asdict

import torch


def next_token(tokens):
    return zlib.crc32(repr(tokens).encode()) % 1000


def _prefix_digests(tokens):
    digests = [0]
    for token in tokens:
        digests.append(zlib.crc32(token.to_bytes(4, "little"), digests[-1]))
    return torch.tensor(digests[1:])


class PretendModel:
    """One rank's layers. A token's KV is a hash of the weights, shard, layer and whole prefix."""

    def __init__(self, cache, tensors, shard):
        self.weights = "first"
        self._groups = cache.kv_cache_groups
        self._shard = shard
        # As [block, page of the block, head, token, word].
        self._pages = {
            name: tensor.view(torch.int32).unflatten(0, (cache.num_blocks, -1))
            for name, tensor in tensors.items()
        }
        self.scramble()

    def scramble(self):
        for pages in self._pages.values():
            pages.random_()

    def prepare(self, blocks_to_zero, copies):
        for pages in self._pages.values():
            pages[list(blocks_to_zero)] = 0
            for source, target in copies:
                pages[target] = pages[source]

    def forward(self, tokens, start, tables):
        """Checks what the tokens from `start` on would read, and then writes theirs."""
        digests = _prefix_digests(tokens)
        for group, table in zip(self._groups, tables, strict=True):
            params = asdict(group.manager_config.params)
            first, written = 0, torch.arange(start, len(tokens))
            if "sliding_window" in params:
                first = start - params["sliding_window"] + 1
            elif "attention_chunk_size" in params:
                first = start - start % params["attention_chunk_size"]
            elif "num_speculative_blocks" in params:  # One state, after the last token.
                first, written = start - 1, written[-1:]
            read = torch.arange(max(first, 0), start)
            for name in group.layer_names:
                pages = self._pages[name]
                found = pages[self._places(pages, group, table, read)]
                assert torch.equal(found, self._kv(name, digests[read])), f"{name} has wrong KV"
                pages[self._places(pages, group, table, written)] = self._kv(name, digests[written])

    def _places(self, pages, group, table, positions):
        blocks = torch.tensor(table)[positions // group.block_size]
        assert blocks.all(), "a token is in the null block"
        _, pages_per_block, _, slots, _ = pages.shape
        place = positions % (pages_per_block * slots)
        return blocks, place // slots, slice(None), place % slots

    def _kv(self, name, digests):
        _, _, heads, _, words = self._pages[name].shape
        seed = zlib.crc32(f"{self.weights} {self._shard} {name}".encode())
        spread = 2 * torch.arange(heads * words).view(heads, words) + 1
        return ((digests[:, None, None] + seed) * spread).to(torch.int32)
