"""kvdepot-mooncake: the helper for Mooncake Store."""

import argparse
import os
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from kvdepot.tier_helpers._command import make_parser, serve
from kvdepot.tier_helpers._store import Buffer, Store, StoreError
from kvdepot.v1.tier_helper_pb2 import DescribeStoreResponse, ValueRange

# Mooncake's error codes.
_NO_ROOM = -200
_BUFFER_TOO_SMALL = -600
_ABSENT = (-703, -704)  # Still being written, and not found.

_COPIES_OF_KEPT_VALUES = 3
_LONG_TRANSFER_BYTES = 1 << 20


def _error(action: str, code: int) -> StoreError:
    fix = "add memory with --segment-size" if code == _NO_ROOM else "check its master and nodes"
    return StoreError(f"Mooncake cannot {action} (error {code}); {fix}")


class Mooncake(Store):
    def __init__(self, options: argparse.Namespace) -> None:
        # Otherwise every transfer over TCP opens a connection.
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        self._name = f"Mooncake Store at {options.master} over {options.protocol.upper()}"
        self._master_http = options.master_http or f"{options.master.rpartition(':')[0]}:9003"
        self._ordinary, self._kept = ReplicateConfig(), ReplicateConfig()
        self._kept.replica_num, self._kept.with_hard_pin = _COPIES_OF_KEPT_VALUES, True
        self._long_transfers = threading.Semaphore(max(1, len(os.sched_getaffinity(0)) // 4))
        self._store = MooncakeDistributedStore()
        code = self._store.setup(
            *(options.host, options.metadata, options.segment_size, 0),
            *(options.protocol, options.devices, options.master),
        )
        if code != 0:
            raise StoreError(
                f"cannot join Mooncake Store (error {code}); check --master, --host and "
                "--protocol, and see its lines above"
            )

    def describe(self, record_prefix: str) -> DescribeStoreResponse:
        self.exists([record_prefix])
        warnings = []
        try:
            self._ask_master("metrics/summary")
        except StoreError as error:
            warnings.append(f"`purge --erase` and `--dry-run` would fail: {error}")
        return DescribeStoreResponse(name=self._name, answer_ms=100, warnings=warnings)

    def exists(self, keys: Sequence[str]) -> Sequence[bool]:
        codes = self._store.batch_is_exist(keys)
        if min(codes) < 0:
            raise _error("look for keys", min(codes))
        return [code == 1 for code in codes]

    def get(
        self, buffer: Buffer, ranges: Sequence[ValueRange]
    ) -> Sequence[int | StoreError | None]:
        codes = [_BUFFER_TOO_SMALL] * len(ranges)
        if whole := [i for i, each in enumerate(ranges) if each.is_whole]:
            read = self._transfer(self._store.batch_get_into, buffer, [ranges[i] for i in whole])
            for i, code in zip(whole, read, strict=True):
                codes[i] = code
        if partial := [i for i, code in enumerate(codes) if code == _BUFFER_TOO_SMALL]:
            read = self._get_parts(buffer, [ranges[i] for i in partial])
            for i, code in zip(partial, read, strict=True):
                codes[i] = code
        return [
            code if code >= 0 else None if code in _ABSENT else _error("read", code)
            for code in codes
        ]

    def put(
        self, buffer: Buffer, ranges: Sequence[ValueRange], *, replace: bool, keep: bool
    ) -> Sequence[bool | StoreError]:
        write = self._store.batch_upsert_from if replace else self._store.batch_put_from
        config = self._kept if keep else self._ordinary
        codes = self._transfer(write, buffer, ranges, config)
        # A full store begins to evict only now, and a value cannot be replaced while it is in use.
        for pause in 0.02, 0.1, 0.3:
            if not any(code == _NO_ROOM or (replace and code < 0) for code in codes):
                break
            time.sleep(pause)
            codes = self._transfer(write, buffer, ranges, config)
        return [code == 0 or _error("write", code) for code in codes]

    def delete(self, keys: Sequence[str]) -> None:
        for code in self._store.batch_remove(keys, True):  # Even those that were read just now.
            if code != 0 and code not in _ABSENT:
                raise _error("delete", code)

    def keys(self, prefix: str) -> Iterator[str]:
        lines = self._ask_master("get_all_keys").splitlines()
        return (line for line in lines if line.startswith(prefix))

    def register(self, address: int, size: int) -> None:
        if code := self._store.register_buffer(address, size):
            raise StoreError(f"Mooncake cannot register it (error {code}); raise `ulimit -l`")

    def unregister(self, address: int) -> None:
        self._store.unregister_buffer(address)

    def close(self) -> None:
        self._store.close()  # Tells the master that this helper's segment is gone.

    def _transfer(
        self,
        call: Callable[..., list[int]],
        buffer: Buffer,
        ranges: Sequence[ValueRange],
        *more: object,
    ) -> list[int]:
        """Mooncake's caller spins until its transfer ends. Too many of those at once would take the
        CPU from the threads that move the bytes.
        """
        keys, sizes = [each.key for each in ranges], [each.bytes for each in ranges]
        addresses = [buffer.address + each.buffer_offset for each in ranges]
        with self._long_transfers if sum(sizes) >= _LONG_TRANSFER_BYTES else nullcontext():
            return call(keys, addresses, sizes, *more)

    def _get_parts(self, buffer: Buffer, ranges: Sequence[ValueRange]) -> list[int]:
        """Mooncake reads a range only if the value covers it."""
        keys = [each.key for each in ranges]
        replicas = self._store.batch_get_replica_desc(keys)
        if unknown := [key for key in keys if not replicas.get(key)]:
            self.exists(unknown)  # The call above does not tell a miss from a failure.
        codes = [_ABSENT[-1]] * len(ranges)
        for i, each in enumerate(ranges):
            if replicas.get(each.key):
                size = replicas[each.key][0].get_memory_descriptor().buffer_descriptor.size
                codes[i] = max(0, min(each.bytes, size - each.offset))
        if wanted := [i for i, code in enumerate(codes) if code > 0]:
            (read,) = self._store.get_into_ranges(
                [buffer.address],
                [[keys[i] for i in wanted]],
                [[[ranges[i].buffer_offset] for i in wanted]],
                [[[ranges[i].offset] for i in wanted]],
                [[[codes[i]] for i in wanted]],
            )
            for i, (code,) in zip(wanted, read, strict=True):
                codes[i] = code
        return codes

    def _ask_master(self, path: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self._master_http}/{path}", timeout=30) as answer:
                return str(answer.read(), errors="replace")
        except OSError as error:
            raise StoreError(
                f"cannot reach the master's HTTP port at {self._master_http}: {error}; "
                "give it as --master-http"
            ) from error


def _size(text: str) -> int:
    found = re.fullmatch(r"0|(\d+) ?([MGT])iB", text.strip())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it like 512MiB or 64GiB")
    return int(found[1]) << {"M": 20, "G": 30, "T": 40}[found[2]] if found[1] else 0


def main() -> None:
    parser = make_parser("kvdepot-mooncake", "a Mooncake Store")
    add = parser.add_argument
    add("--master", required=True, metavar="HOST:PORT", help="where mooncake_master listens")
    add("--master-http", metavar="HOST:PORT", help="its metrics port, if that is not 9003")
    add("--host", required=True, help="this machine's address, as the store's other nodes reach it")
    add("--protocol", choices=("tcp", "rdma"), default="tcp", help="tcp unless it is given")
    add("--devices", default="", help="RDMA devices, such as mlx5_0,mlx5_1; all if unset")
    add("--segment-size", type=_size, default=0, help="memory to give to the store; none if unset")
    add("--metadata", default="P2PHANDSHAKE", help="a metadata server, if the store uses one")
    options = parser.parse_args()
    serve(parser.prog, options.socket, lambda: Mooncake(options))
