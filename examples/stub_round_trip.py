"""Attaches, stores and loads with the generated stubs alone: stub_round_trip.py SOCKET

The KV is in a memfd here. docs/protocol.md explains each step.
"""

import hashlib
import mmap
import os
import socket
import sys

import grpc

from kvdepot.v1 import cache_pb2, cache_pb2_grpc, layout_pb2

BLOCKS, BLOCK_TOKENS, TOKEN_BYTES = 8, 16, 256
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES

memfd = os.memfd_create("kv", os.MFD_ALLOW_SEALING)
os.ftruncate(memfd, BLOCKS * BLOCK_BYTES)
cache = mmap.mmap(memfd, 0)

Axis = layout_pb2.Axis
axes = [
    Axis(role=Axis.ROLE_PAGE, size=BLOCKS, stride=BLOCK_BYTES),
    Axis(role=Axis.ROLE_SLOT, size=BLOCK_TOKENS, stride=TOKEN_BYTES),
    Axis(role=Axis.ROLE_CHANNEL, size=TOKEN_BYTES // 2, stride=2),
]
layer = layout_pb2.Layer(
    name="layers.0",
    dtype=layout_pb2.DataType(name="bfloat16", bytes=2),
    tensors=[layout_pb2.Tensor(region=0, offset=0, axes=axes)],
)
stub = cache_pb2_grpc.CacheStub(grpc.insecure_channel(f"unix:{sys.argv[1]}"))

# A file descriptor cannot cross gRPC, so it goes over the second socket, under a ticket.
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as descriptors:
    descriptors.connect(f"{sys.argv[1]}.fd")
    ticket = descriptors.recv(16)
    socket.send_fds(descriptors, [b"+"], [memfd])
    descriptors.recv(1)
    stream = stub.Attach(
        cache_pb2.AttachRequest(
            namespace=cache_pb2.Namespace(model="stub example", revision="1"),
            regions=[layout_pb2.Region(memfd=layout_pb2.MemfdRegion(descriptor_index=0))],
            layout=layout_pb2.Layout(layers=[layer]),
            descriptor_ticket=ticket,
        )
    )
    attachment = next(stream).attachment  # It lasts as long as the stream.

# Each key is a hash of its chunk and of everything before it.
tokens = bytes(range(2 * BLOCK_TOKENS))
keys = b"".join(hashlib.sha256(tokens[: n * BLOCK_TOKENS]).digest()[:16] for n in (1, 2))


def transfer(blocks: list[int]) -> cache_pb2.Transfer:
    addresses = cache_pb2.Addresses(blocks=cache_pb2.Addresses.List(values=blocks))
    return cache_pb2.Transfer(attachment=attachment, keys=keys, addresses=[addresses])


cache[: 2 * BLOCK_BYTES] = hashlib.shake_128(tokens).digest(2 * BLOCK_BYTES)
stub.Store(cache_pb2.StoreRequest(transfer=transfer([0, 1]), ends_request=True))

hit = stub.Lookup(cache_pb2.LookupRequest(attachment=attachment, keys=keys))
loaded = stub.Load(cache_pb2.LoadRequest(transfer=transfer([5, 6]), lease=hit.lease))
if loaded.HasField("failure"):
    sys.exit(loaded.failure.message)
stub.Detach(cache_pb2.DetachRequest(attachment=attachment))

same = cache[: 2 * BLOCK_BYTES] == cache[5 * BLOCK_BYTES : 7 * BLOCK_BYTES]
print(hit.hit_chunks, "chunks hit, and their bytes", "match" if same else "differ")
