"""What llm-d and Dynamo make of an engine's KV events, by the rules that they publish."""

from collections import Counter

import msgspec
import zmq


class Router:
    """Both name a block by all tokens up to its end. An event that either would drop or miscount
    fails the test.
    """

    def __init__(self, endpoint, block_tokens):
        self._block = block_tokens
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._prefixes = {}  # By vLLM's hash, while the block is in some medium.
        self._stores = Counter()  # By hash and medium. llm-d needs a removal for each.
        self._window_groups = set()  # Only full attention decides a prefix.
        self.events = []

    def close(self):
        self._socket.close(linger=0)

    def tokens_of(self, prompt, media=("CPU", "STORAGE")):
        """How much of the prompt the router expects to hit in those media."""
        while self._socket.poll(0):
            _topic, _number, batch = self._socket.recv_multipart()
            for event in msgspec.msgpack.decode(batch)[1]:
                self.events.append(event)
                if event.get("kv_cache_spec_kind") == "sliding_window":
                    self._window_groups.add(event["group_idx"])
                if event.get("group_idx") not in self._window_groups:
                    getattr(self, f"_on_{event['type']}")(event)
        held = {self._prefixes[each] for each, medium in +self._stores if medium in media}
        end = self._block
        while end <= len(prompt) and tuple(prompt[:end]) in held:
            end += self._block
        return end - self._block

    def _on_BlockStored(self, event):  # noqa: N802
        hashes, tokens = event["block_hashes"], event["token_ids"]
        parent = event["parent_block_hash"]
        assert event["block_size"] == self._block
        assert len(tokens) == len(hashes) * self._block > 0
        assert len({parent, *hashes}) == len(hashes) + 1
        prefix = () if parent is None else self._prefixes[parent]
        for i, each in enumerate(hashes):
            prefix += tuple(tokens[i * self._block : (i + 1) * self._block])
            assert self._prefixes.setdefault(each, prefix) == prefix
            assert event["medium"] == "GPU" or self._stores[each, event["medium"]] == 0
            self._stores[each, event["medium"]] += 1

    def _on_BlockRemoved(self, event):  # noqa: N802
        for each in event["block_hashes"]:
            assert self._stores[each, event["medium"]] > 0
            self._stores[each, event["medium"]] -= 1
            if not any(self._stores[each, medium] for medium in ("GPU", "CPU", "STORAGE")):
                del self._prefixes[each]

    def _on_AllBlocksCleared(self, event):  # noqa: N802
        self._prefixes.clear()
        self._stores.clear()
