"""How the engine integrations start: a missing daemon is worth a warning, and no more."""

import logging

from kvdepot._client import Client
from kvdepot._error import Error

log = logging.getLogger("kvdepot")

_PATIENCE = 5.0  # The daemon may have a GPU to open.


def await_daemon(client: Client) -> None:
    """Gives the first request a chance to be cached. Raises if the daemon refuses the layout."""
    try:
        client.wait_until_attached(_PATIENCE)
    except Error as error:
        if error.code in ("INVALID_ARGUMENT", "OUT_OF_RANGE"):
            client.close()
            raise
        log.warning("kvdepot caches nothing until it is attached: %s", error)
