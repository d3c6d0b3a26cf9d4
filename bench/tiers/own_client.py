"""Uses a private store through its maker's own client, for the benchmarks and the tests.

prepare             makes the S3 bucket
write COUNT BYTES   stores so many values
read COUNT BYTES    reads them, each to its own place, checks them, and prints the bytes a second
dump                prints the keys and values of kvdepot's records, in hexadecimal
"""

import argparse
import ctypes
import mmap
import os
import random
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor


class S3:
    # Threads, and values in each one's batch. The best of these counts.
    SHAPES = ((4, 1), (16, 1))

    def __init__(self, address: str) -> None:
        import boto3
        from botocore.config import Config

        config = Config(max_pool_connections=32, response_checksum_validation="when_required")
        self._client = boto3.client("s3", endpoint_url=f"http://{address}", config=config)

    def prepare(self) -> None:
        self._client.create_bucket(Bucket="kvdepot")

    def register(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def put(self, key: str, value: bytes) -> None:
        self._client.put_object(Bucket="kvdepot", Key=key, Body=value)

    def get(self, key: str) -> bytes:
        return bytes(self._client.get_object(Bucket="kvdepot", Key=key)["Body"].read())

    def read(self, numbers: Sequence[int], size: int) -> None:
        for number in numbers:
            self._memory[number * size : (number + 1) * size] = self.get(f"own/{number}")

    def list_keys(self) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket="kvdepot")
        return [item["Key"] for page in pages for item in page.get("Contents", ())]


class Mooncake:
    SHAPES = ((1, 64), (4, 16))

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        os.environ.update(MC_TCP_ENABLE_CONNECTION_POOL="1", MC_TCP_BIND_ADDRESS=host)
        from mooncake.store import MooncakeDistributedStore

        self._listing = f"http://{host}:{int(port) + 1}/get_all_keys"
        self._store = MooncakeDistributedStore()
        if self._store.setup(host, "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", address) != 0:
            sys.exit("cannot join the store")

    def prepare(self) -> None:
        """It needs nothing."""

    def register(self, memory: mmap.mmap) -> None:
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._store.register_buffer(self._address, len(memory))

    def put(self, key: str, value: bytes) -> None:
        if self._store.upsert(key, value) != 0:
            sys.exit(f"cannot store {key}")

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(key))

    def read(self, numbers: Sequence[int], size: int) -> None:
        keys = [f"own/{number}" for number in numbers]
        places = [self._address + number * size for number in numbers]
        self._store.batch_get_into(keys, places, [size] * len(numbers))

    def list_keys(self) -> list[str]:
        with urllib.request.urlopen(self._listing) as answer:
            return str(answer.read(), "utf-8").split()


def value_of(number: int, size: int) -> bytes:
    return random.Random(number).randbytes(4096) * (size // 4096)


def best_rate(store: S3 | Mooncake, count: int, size: int) -> float:
    memory = mmap.mmap(-1, count * size)
    store.register(memory)
    rates = []
    for threads, batch in store.SHAPES:
        ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(memory)), 0, len(memory))
        batches = [range(first, min(first + batch, count)) for first in range(0, count, batch)]
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(store.read, batches, [size] * len(batches)))
            rates.append(count * size / (time.perf_counter() - start))
        if any(memory[n * size : (n + 1) * size] != value_of(n, size) for n in range(count)):
            sys.exit("the store's own client read wrong bytes")
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=("mooncake", "s3"))
    parser.add_argument("address")
    parser.add_argument("action", choices=("prepare", "write", "read", "dump"))
    parser.add_argument("count", type=int, nargs="?")
    parser.add_argument("bytes", type=int, nargs="?")
    options = parser.parse_args()
    store = S3(options.address) if options.kind == "s3" else Mooncake(options.address)
    if options.action == "prepare":
        store.prepare()
    elif options.action == "write":
        for number in range(options.count):
            store.put(f"own/{number}", value_of(number, options.bytes))
    elif options.action == "read":
        print(best_rate(store, options.count, options.bytes))
    else:
        for key in sorted(key for key in store.list_keys() if "/records/" in key):
            print(key, store.get(key).hex())


if __name__ == "__main__":
    main()
