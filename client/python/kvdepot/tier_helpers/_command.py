"""What the helpers' commands share."""

import argparse
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import grpc

from kvdepot.tier_helpers._buffers import Buffers
from kvdepot.tier_helpers._service import Service
from kvdepot.tier_helpers._store import Store, StoreError
from kvdepot.v1.tier_helper_pb2_grpc import add_TierHelperServicer_to_server

_log = logging.getLogger(__name__)
_CALLS_AT_ONCE = 32


def make_parser(name: str, store: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name,
        description=f"Serves {store} to kvdepotd as its cluster tier. See docs/tier-helpers.md.",
    )
    parser.add_argument(
        "--socket", type=Path, required=True, help="where to listen: the daemon's cluster.helper"
    )
    return parser


def serve(name: str, socket: Path, open_store: Callable[[], Store]) -> NoReturn:
    """Until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvdepot").setLevel(logging.INFO)
    os.umask(0o007)
    socket = socket.absolute()
    descriptor_socket = Path(f"{socket}.fd")
    try:
        buffers = Buffers(descriptor_socket)
    except (OSError, StoreError) as error:
        sys.exit(f"{name}: cannot listen at {str(socket)!r}: {error}")
    try:
        store = open_store()
        server = grpc.server(ThreadPoolExecutor(_CALLS_AT_ONCE))
        add_TierHelperServicer_to_server(Service(store, buffers), server)
        server.add_insecure_port(f"unix:{quote(os.fsencode(socket))}")
    except (StoreError, RuntimeError) as error:
        descriptor_socket.unlink()
        sys.exit(f"{name}: {error}")
    except ImportError as error:
        descriptor_socket.unlink()
        extra = name.removeprefix("kvdepot-")
        sys.exit(
            f"{name}: {error}; install kvdepot[{extra}], and the libraries in docs/tier-helpers.md"
        )

    stopping = threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: stopping.set())
    server.start()
    threading.Thread(target=buffers.serve, args=(store,), daemon=True).start()
    _log.info("listening at %r", str(socket))
    while not stopping.wait(0.5):  # A signal that another thread receives wakes nobody.
        pass
    descriptor_socket.unlink(missing_ok=True)
    server.stop(grace=2).wait(3)
    socket.unlink(missing_ok=True)
    store.close()
    os._exit(0)  # Calls that hang in the store would hold up an ordinary exit.
