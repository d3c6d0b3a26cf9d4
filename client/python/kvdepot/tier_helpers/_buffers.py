"""The socket over which daemons hand a helper their buffers."""

import ctypes
import logging
import mmap
import os
import socket
import threading
import weakref
from pathlib import Path

from kvdepot.tier_helpers._store import Buffer, Store, StoreError

_log = logging.getLogger(__name__)
_ID_BYTES = 16


class Buffers:
    """Keeps each buffer while its daemon is connected, or a call still refers to it."""

    def __init__(self, path: Path) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise StoreError("another helper listens there; stop it, or choose another socket")
        if path.is_socket():
            path.unlink()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(path))
        self._listener.listen()
        self._by_id: dict[bytes, Buffer] = {}

    def find(self, buffer_id: bytes) -> Buffer | None:
        return self._by_id.get(buffer_id)

    def serve(self, store: Store) -> None:
        """Never returns."""
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._keep, args=(connection, store), daemon=True).start()

    def _keep(self, connection: socket.socket, store: Store) -> None:
        buffer_id = b""
        try:
            with connection:
                buffer_id, files, _, _ = socket.recv_fds(connection, _ID_BYTES, maxfds=1)
                if not files:
                    return
                self._by_id[buffer_id] = _mapped(files[0], store)
                connection.send(b"\1")
                connection.recv(1)
        except (OSError, ValueError, StoreError) as error:
            _log.warning("cannot share a daemon's buffer: %s", error)
        finally:
            self._by_id.pop(buffer_id, None)


def _mapped(file: int, store: Store) -> Buffer:
    try:
        memory = mmap.mmap(file, 0)
    finally:
        os.close(file)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    store.register(address, len(memory))
    buffer = Buffer(memoryview(memory), address)
    # The argument keeps the memory mapped until the store has let go of it.
    finalizer = weakref.finalize(buffer, lambda _memory: store.unregister(address), memory)
    finalizer.atexit = False  # type: ignore[misc]
    return buffer
