import zlib

import torch

from support.releases import params_of


def next_token(tokens):
    return zlib.crc32(repr(tokens).encode()) % 1000


def _prefix_digests(tokens):
    digests = [0]
    for token in tokens:
        digests.append(zlib.crc32(token.to_bytes(4, "little"), digests[-1]))
    return torch.tensor(digests[1:])


class PretendModel:
    """One rank's layers. A token's KV is a hash of the weights, shard, layer and whole prefix."""

    # With decode context parallelism, the ranks take turns to hold a token.
    dcp_rank, dcp_size = 0, 1

    def __init__(self, cache, tensors, shard, first_head=0):
        self._first_head = first_head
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

    def forward(self, work, before_layer):
        """Takes each request's tokens, the first to compute, and its block tables. Checks what
        those tokens would read, and writes their KV. Returns the requests that read a wrong byte.
        """
        digests = {request: _prefix_digests(tokens) for request, (tokens, *_) in work.items()}
        wrong = set()
        for name, pages in sorted(self._pages.items()):
            before_layer(name)
            for request, each in work.items():
                (read, read_places), (written, written_places) = self._touched(name, *each)
                if not torch.equal(pages[read_places], self._kv(name, digests[request][read])):
                    wrong.add(request)
                pages[written_places] = self._kv(name, digests[request][written])
        return wrong

    def export_states(self, work, checkpoints):
        """Writes the recurrent states that vLLM wants from the middle of a prefill."""
        for group, requests in checkpoints.items():
            for request, (offset, block) in requests.items():
                tokens, start, _ = work[request]
                digest = _prefix_digests(tokens[: start + offset])[-1:]
                for name in self._groups[group].layer_names:
                    self._pages[name][block, 0, :, 0] = self._kv(name, digest)[0]

    def spoil(self, tokens, start, tables):
        """Makes the KV of these tokens wrong, as a wrong input on any rank would."""
        for name, pages in self._pages.items():
            _, (_, written_places) = self._touched(name, tokens, start, tables)
            pages[written_places] += 1

    def _touched(self, name, tokens, start, tables):
        """The positions that a layer reads, and those that it writes, each with their places."""
        group, table = next(
            (group, table)
            for group, table in zip(self._groups, tables, strict=True)
            if name in group.layer_names
        )
        params, _ = params_of(group)
        first, written = 0, torch.arange(start, len(tokens))
        if "sliding_window" in params:
            first = start - params["sliding_window"] + 1
        elif "attention_chunk_size" in params:
            first = start - start % params["attention_chunk_size"]
        elif "num_speculative_blocks" in params:  # One state, after the last token.
            first, written = start - 1, written[-1:]
        read = torch.arange(max(first, 0), start)
        pages = self._pages[name]
        ranks = self.dcp_size if getattr(group, "kv_cache_spec", group).dcp_sharded else 1
        own = [each[each % ranks == self.dcp_rank % ranks] for each in (read, written)]
        return [(each, self._places(pages, group, table, each // ranks)) for each in own]

    def _places(self, pages, group, table, positions):
        blocks = torch.tensor(table)[positions // params_of(group)[1]]
        assert blocks.all(), "a token is in the null block"
        _, pages_per_block, _, slots, _ = pages.shape
        place = positions % (pages_per_block * slots)
        return blocks, place // slots, slice(None), place % slots

    def _kv(self, name, digests):
        _, _, heads, _, words = self._pages[name].shape
        seed = zlib.crc32(f"{self.weights} {self._shard} {name}".encode())
        spread = 2 * (torch.arange(heads * words) + self._first_head * words).view(heads, words) + 1
        return ((digests[:, None, None] + seed) * spread).to(torch.int32)
